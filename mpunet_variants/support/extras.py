"""Say what to install where a light installation lacks it. Nothing is imported, so asking is cheap."""

from importlib.util import find_spec

from mpunet_variants.errors import MpvError


def check_training_is_installed() -> None:
    has_backend = any(map(find_spec, ("tensorflow", "jax", "torch")))
    if not (has_backend and find_spec("keras") and find_spec("onnx")):
        raise MpvError(
            "Training needs Keras and TensorFlow, which this installation lacks: in the mpunet-variants folder, "
            "run `bin/setup train`, or `pip install .` if you installed with pip."
        )


def check_pictures_are_installed() -> None:
    if not find_spec("cv2"):
        raise MpvError(
            "Pre-processing 2D pictures needs OpenCV, which this installation lacks: in the mpunet-variants folder, "
            "run `bin/setup pictures`, or `pip install .` if you installed with pip."
        )
