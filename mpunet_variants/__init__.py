"""Multiplanar 3D segmentation. Each command of `mpv` is one function here."""

from importlib import import_module
from typing import Any

from mpunet_variants.errors import MpvError, MpvWarning

__version__ = "0.1.0"

# Imported on first use, so that `mpv --help` starts at once.
_MODULE_OF = {
    "Cluster": "workflows.executors",
    "Segmenter": "inference.segmenter",
    "check": "workflows.checking",
    "compare": "workflows.comparing",
    "cv": "workflows.cross_validating",
    "evaluate": "workflows.evaluating",
    "demo": "workflows.demo",
    "info": "workflows.info",
    "init_project": "workflows.initialising",
    "measure": "workflows.measuring",
    "predict": "workflows.predicting",
    "train": "workflows.training",
}
__all__ = ["MpvError", "MpvWarning", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name == "networks":
        return import_module(f"{__name__}.networks")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
