"""Write a Keras network as an ONNX graph from (n, channels, rows, columns) to (n, rows, columns, classes).

Translating the built-in layers directly takes milliseconds on any back end, and yields a channels-first
graph that ONNX Runtime fuses whole. A user's architecture with other layers goes through Keras's exporter.
"""

import math
import tempfile
from collections.abc import Callable
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mpunet_variants.errors import MpvError
from mpunet_variants.networks.backend import keras, layers, ops
from mpunet_variants.networks.lstm import Gates
from mpunet_variants.networks.parts import Subpixels
from mpunet_variants.networks.registry import RECEPTIVE_RADIUS

OPSET, IR_VERSION = 17, 8
ACTIVATIONS = {"linear": "Identity", "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "hard_gate": "HardSigmoid"}


class _UntranslatedError(Exception):
    pass


def to_onnx(network: Any) -> bytes:
    graph = _Graph()
    try:
        *_, last = map(graph.translated, _in_order(network))
        output = graph.add("Transpose", last, perm=[0, 2, 3, 1])
    except _UntranslatedError as error:
        return _through_keras(network, str(error))
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["n", network.input_shape[-1], "h", "w"])
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["n", "h", "w", network.output_shape[-1]])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "core", [pixels], [result], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    helper.set_model_props(model, {RECEPTIVE_RADIUS: str(receptive_radius(network))})
    return bytes(model.SerializeToString())


def receptive_radius(network: Any) -> int:
    """A bound on how far away, in pixels, an input can lie and still affect an output."""

    @cache
    def scale_and_radius(tensor: Any) -> tuple[float, float]:
        layer, inputs = _origin(tensor)
        scale, far = max(map(scale_and_radius, inputs), default=(1, 0))
        half_kernel = (max(getattr(layer, "kernel_size", [1])) - 1) / 2
        if isinstance(layer, layers.Conv2DTranspose | layers.UpSampling2D | Subpixels):
            factor = getattr(layer, "factor", 0) or max(getattr(layer, "size", None) or layer.strides)
            blends = half_kernel > 0.5 or getattr(layer, "interpolation", "") == "bilinear"
            return scale / factor, far + scale * (1 if blends else (1 - 1 / factor) / 2)
        window = (max(getattr(layer, "pool_size", [1])) - 1) / 2 + half_kernel
        return scale * max(getattr(layer, "strides", [1])), far + scale * window

    return math.ceil([*map(scale_and_radius, _in_order(network))][-1][1])


def _in_order(network: Any) -> list[Any]:
    """Tensors from the input to the output. Visiting them in turn keeps the recursion shallow in a long chain."""
    return [*(keras.tree.flatten(layer.output)[0] for layer in network.operations), network.outputs[0]]


def _origin(tensor: Any) -> tuple[Any, list[Any]]:
    """The layer that made a Keras tensor, and what from."""
    layer, call, _ = tensor._keras_history
    return layer, layer._inbound_nodes[call].input_tensors


def _through_keras(network: Any, layer: str) -> bytes:
    channels = network.input_shape[-1]
    pixels = keras.Input((channels, None, None))
    wrapped = keras.Model(pixels, network(layers.Permute((2, 3, 1))(pixels)))
    wrapped(np.zeros((1, channels, 256, 256), np.float32))  # Keras exports only a model that has been called
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "core.onnx"
        signature = [keras.InputSpec(shape=(None, channels, None, None), dtype="float32")]
        try:
            wrapped.export(str(path), format="onnx", verbose=False, input_signature=signature)
        except ImportError as error:
            raise MpvError(
                f"Exporting this architecture's {layer} layer needs the `custom` extra. Install it."
            ) from error
        return path.read_bytes()


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names: dict[int, str] = {}

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return f"t{len(self.nodes) - 1}"

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return f"c{len(self.constants) - 1}"

    def translated(self, tensor: Any) -> str:
        """The name of a Keras tensor in this graph, after adding whatever leads to it."""
        if id(tensor) not in self._names:
            layer, inputs = _origin(tensor)
            _require(type(layer) in _TRANSLATIONS, layer)
            name = _TRANSLATIONS[type(layer)](self, layer, *map(self.translated, inputs))
            if isinstance(layer, Gates):
                first = tensor._keras_history[2] * tensor.shape[-1]
                name = self.add("Slice", name, *np.array([[first], [first + tensor.shape[-1]], [1]], np.int64))
            self._names[id(tensor)] = name
        return self._names[id(tensor)]


def _require(condition: bool, layer: Any) -> None:
    if not condition:
        raise _UntranslatedError(type(layer).__name__)


def _array(variable: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(variable.value), np.float32)


def _activation(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.activation.__name__ in ACTIVATIONS, layer)
    return graph.add(ACTIVATIONS[layer.activation.__name__], x)


def _conv(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.dilation_rate == (1, 1) and getattr(layer, "groups", 1) == 1, layer)
    # Sides are multiples of the stride, so "same" pads by a fixed amount, the odd pixel at the end.
    total = np.maximum(np.subtract(layer.kernel_size, layer.strides), 0) * (layer.padding == "same")
    pads = [*(total // 2).tolist(), *(total - total // 2).tolist()]
    weights = [_array(layer.kernel).transpose(3, 2, 0, 1), *([_array(layer.bias)] if layer.use_bias else [])]
    operator = "ConvTranspose" if isinstance(layer, layers.Conv2DTranspose) else "Conv"
    x = graph.add(operator, x, *weights, kernel_shape=layer.kernel_size, strides=layer.strides, pads=pads)
    return _activation(graph, layer, x)


def _batch_norm(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.scale and layer.center and layer.axis in (-1, 3), layer)
    return graph.add("BatchNormalization", x, *map(_array, layer.weights), epsilon=layer.epsilon)


def _relu(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.max_value is None and not layer.negative_slope and not layer.threshold, layer)
    return graph.add("Relu", x)


def _max_pool(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.pool_size == layer.strides, layer)
    return graph.add("MaxPool", x, kernel_shape=layer.pool_size, strides=layer.strides)


def _up_sampling(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.interpolation in ("nearest", "bilinear"), layer)
    scales = np.array([1, 1, *layer.size], np.float32)
    if layer.interpolation == "bilinear":
        return graph.add("Resize", x, "", scales, mode="linear")
    return graph.add("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _padded(graph: _Graph, x: str, sides: np.ndarray) -> str:
    """`sides` has what to add before and after, for rows and for columns; negative amounts crop."""
    return graph.add("Pad", x, np.pad(sides.T, ((0, 0), (2, 0))).reshape(-1).astype(np.int64))


def _rescaling(graph: _Graph, layer: Any, x: str) -> str:
    _require(np.ndim(layer.scale) == 0 and not np.any(layer.offset), layer)
    return graph.add("Mul", x, np.array(layer.scale, np.float32))


def _concatenate(graph: _Graph, layer: Any, *inputs: str) -> str:
    _require(layer.axis in (-1, 3), layer)
    return graph.add("Concat", *inputs, axis=1)


def _softmax(graph: _Graph, layer: Any, x: str) -> str:
    _require(layer.axis in (-1, 3), layer)
    # Spelt out, it runs along whole planes; the Softmax operator would loop over a few classes per pixel.
    powers = graph.add("Exp", graph.add("Sub", x, graph.add("ReduceMax", x, axes=[1])))
    return graph.add("Div", powers, graph.add("ReduceSum", powers, np.array([1], np.int64)))


_TRANSLATIONS: dict[type, Callable[..., str]] = {
    layers.InputLayer: lambda graph, layer: "pixels",
    layers.Conv2D: _conv,
    layers.Conv2DTranspose: _conv,
    layers.Activation: _activation,
    layers.BatchNormalization: _batch_norm,
    layers.ReLU: _relu,
    layers.MaxPooling2D: _max_pool,
    layers.UpSampling2D: _up_sampling,
    layers.Concatenate: _concatenate,
    layers.Softmax: _softmax,
    layers.Add: lambda graph, layer, *inputs: graph.add("Sum", *inputs),
    layers.Multiply: lambda graph, layer, *inputs: reduce(partial(graph.add, "Mul"), inputs),
    layers.Rescaling: _rescaling,
    layers.ZeroPadding2D: lambda graph, layer, x: _padded(graph, x, np.array(layer.padding)),
    layers.Cropping2D: lambda graph, layer, x: _padded(graph, x, -np.array(layer.cropping)),
    Gates: lambda graph, layer, x: x,  # each of its outputs is sliced from that
    layers.Average: lambda graph, layer, *inputs: graph.add("Mean", *inputs),
    layers.Dropout: lambda graph, layer, x: x,
    layers.SpatialDropout2D: lambda graph, layer, x: x,
    Subpixels: lambda graph, layer, x: graph.add("DepthToSpace", x, blocksize=layer.factor, mode="DCR"),
}
