"""Make an 8-bit copy of a trained network, and keep it if validation slices show no loss."""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.training.batches import VALIDATION_STREAM, Batch, confusion_of
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.fusion_fit import loses_nothing
from mpunet_variants.training.fusion_samples import dice_of

QUANTISED = ["Conv", "Relu", "MaxPool", "Concat", "Resize"]
HEAD_OPERATORS = {"DepthToSpace", "ReduceMax", "Sub", "Exp", "ReduceSum", "Div", "Mean", "Transpose"}
CALIBRATION_BATCHES, CHECKED_BATCHES = 4, 32


def quantised_if_lossless(graph: bytes, data: TrainingData) -> bytes | None:
    classes, size = data.settings.data.class_count, data.settings.training.batch_size
    training, cases = data.batches(data.training), data.validation
    if not {value for case in cases for value in case.values} >= set(data.settings.data.classes):
        cases = cases + data.training  # no class may go unchecked
    calibration = [training.draw((VALIDATION_STREAM, index), size, 0.8) for index in range(CALIBRATION_BATCHES)]
    if (small := quantised(graph, [_channels_first(batch) for batch in calibration])) is None:
        return None
    slices, runtimes = data.batches(cases, strength=0), [Runtime(each, classes, cpu=True) for each in (graph, small)]
    counts = np.zeros((2, classes, classes), int)
    for index in range(CHECKED_BATCHES):
        batch = slices.draw((VALIDATION_STREAM, index), size, 0.8)
        counts += [confusion_of(batch[1], runtime.run(_channels_first(batch))) for runtime in runtimes]
    return small if loses_nothing(np.nan_to_num(dice_of(counts[0]) - dice_of(counts[1]))) else None


def _channels_first(batch: Batch) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(batch[0], -1, 1))


def quantised(graph: bytes, calibration: list[np.ndarray]) -> bytes | None:
    """None for a graph with layers that would keep converting between the two types, which saves nothing."""
    from onnxruntime import quantization  # Deferred: `runtime` must load ONNX Runtime first.

    model = onnx.load_from_string(graph)
    nodes = model.graph.node
    is_bilinear = any(attribute.s == b"linear" for node in nodes for attribute in node.attribute)
    if is_bilinear or {node.op_type for node in nodes} - {
        *QUANTISED,
        *HEAD_OPERATORS,
        "BatchNormalization",
        "Identity",
    }:
        return None
    _batch_norms_as_convolutions(model)
    for node in nodes:
        node.name = node.output[0]
    batches = iter({model.graph.input[0].name: pixels} for pixels in calibration)
    with tempfile.TemporaryDirectory() as folder:
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it advises a pre-processing that these graphs do not need
        try:
            quantization.quantize_static(
                model,
                Path(folder) / "small.onnx",
                SimpleNamespace(get_next=lambda: next(batches, None)),
                op_types_to_quantize=QUANTISED,
                nodes_to_exclude=_heads(nodes),  # 256 levels are too few for logits
                per_channel=True,
                reduce_range=True,  # with 7-bit weights, a processor without VNNI cannot saturate
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.disable(disabled)
        return (Path(folder) / "small.onnx").read_bytes()


def _heads(nodes: Any) -> list[str]:
    """The convolutions whose output is the logits."""
    to_heads = {name for node in nodes if node.op_type in HEAD_OPERATORS for name in node.input}
    return [node.input[0] for node in nodes if node.op_type == "Identity" and node.output[0] in to_heads]


def _batch_norms_as_convolutions(model: Any) -> None:
    """ONNX Runtime has no 8-bit batch normalisation, but one filter for each channel does the same."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "BatchNormalization"):
        gamma, beta, mean, variance = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        gain = gamma / np.sqrt(variance + np.float32(helper.get_node_attr_value(node, "epsilon")))
        for name, values in zip(node.input[1:3], (gain.reshape(-1, 1, 1, 1), beta - mean * gain), strict=True):
            constants[name].CopyFrom(numpy_helper.from_array(values, name))
        node.CopyFrom(helper.make_node("Conv", node.input[:3], node.output, group=len(gain), kernel_shape=[1, 1]))
