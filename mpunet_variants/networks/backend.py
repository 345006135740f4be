"""Start Keras quietly, on the cores and the device that this process may use. Import `keras` from here."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from llvmlite.binding import get_host_cpu_features

from mpunet_variants.support.extras import check_training_is_installed
from mpunet_variants.support.machine import cores


@contextmanager
def _native_logs_dropped() -> Iterator[None]:
    """TensorFlow's start-up notices come before it reads its log level."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


for _name, _value in {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # off by default on AVX2, where it still saves a third of a step
    "TF_NUM_INTRAOP_THREADS": "1",  # the cores take a shard of the batch each, not a part of each layer
    "TF_NUM_INTEROP_THREADS": str(cores()),
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # validation shares the GPU
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}.items():
    os.environ.setdefault(_name, _value)


def _gpu_failure() -> str | None:
    """A card can be listed and still not work, as when cuDNN has dropped it or the driver is too old."""
    try:
        keras.ops.convert_to_numpy(keras.ops.conv(keras.ops.ones((1, 8, 8, 8)), keras.ops.ones((3, 3, 8, 8))))
    except Exception as error:  # each back end has its own classes
        return " ".join(str(error).split())[:400] or type(error).__name__
    return None


check_training_is_installed()
with _native_logs_dropped():
    import keras

    ON_GPU = bool(keras.distribution.list_devices("gpu")) if keras.backend.backend() == "tensorflow" else False
    if keras.backend.backend() == "tensorflow":
        sys.modules["tensorflow"].get_logger().setLevel("ERROR")
    elif keras.backend.backend() == "jax":
        ON_GPU = sys.modules["jax"].default_backend() == "gpu"
    elif keras.backend.backend() == "torch":
        ON_GPU = sys.modules["torch"].cuda.is_available()
    GPU_FAILURE = _gpu_failure() if ON_GPU else None
    ON_GPU = ON_GPU and not GPU_FAILURE


def on_device() -> AbstractContextManager[object]:
    """Keeps Keras off a GPU that has failed."""
    scope: AbstractContextManager[object] = keras.device("cpu:0") if GPU_FAILURE else nullcontext()
    return scope


def has_bfloat16() -> bool:
    """Whether oneDNN may use this processor's bfloat16 instructions. Without them, that type is far slower."""
    allowed = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    is_allowed = os.environ["TF_ENABLE_ONEDNN_OPTS"] != "0" and any(word in allowed for word in ("ALL", "16", "AMX"))
    return is_allowed and bool(get_host_cpu_features().get("avx512bf16"))


layers: Any = keras.layers
ops: Any = keras.ops

__all__ = ["GPU_FAILURE", "ON_GPU", "has_bfloat16", "keras", "layers", "on_device", "ops"]
