"""Multiplanar 3D segmentation. Each command of `mpv` is one function here."""

from importlib import import_module
from typing import Any

from mpunet_variants.errors import MpvError, MpvWarning

__version__ = "0.1.0"

# Imported on first use, so that `mpv --help` starts at once.
_MODULE_OF = {
    "Cluster": "commands.executors",
    "Grid": "volumes.grid",
    "Image": "volumes.volume",
    "LabelMap": "volumes.volume",
    "Prediction": "inference.prediction",
    "Segmenter": "inference.segmenter",
    "add": "commands.add",
    "check": "commands.check",
    "compare": "commands.compare",
    "cv": "commands.cv",
    "demo": "commands.demo",
    "evaluate": "commands.evaluate",
    "info": "commands.info",
    "init_project": "commands.init_project",
    "measure": "commands.measure",
    "predict": "commands.predict",
    "read_image": "formats.objects",
    "read_labels": "formats.objects",
    "score": "commands.score",
    "set_verbose": "support.console",
    "synthesise": "commands.synthesise",
    "train": "commands.train",
}
__all__ = ["MpvError", "MpvWarning", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name == "networks":
        return import_module(f"{__name__}.networks")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "networks", "__version__"]
