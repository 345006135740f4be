"""Run a network on ONNX Runtime."""

import os

import numpy as np

from mpunet_variants.networks.registry import RECEPTIVE_RADIUS
from mpunet_variants.support.machine import nvidia_gpus

# ONNX Runtime's official builds report to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Runtime:
    """An ONNX graph, ready to run from several threads."""

    def __init__(self, graph: bytes, classes: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a box to each thread scales better than splitting a convolution
        options.enable_mem_pattern = False  # boxes come in many shapes
        # A graph must not read weights from other files.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        providers: list[object] = [CPU]
        if nvidia_gpus() and CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()
            providers.insert(0, (CUDA, {"cudnn_conv_algo_search": "HEURISTIC"}))
        self._session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=0)
        self._input, self._classes = self._session.get_inputs()[0].name, classes
        self.on_gpu = CUDA in self._session.get_providers()
        self.receptive_radius = int(self._session.get_modelmeta().custom_metadata_map.get(RECEPTIVE_RADIUS, 0))

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """From (n, channels, rows, columns) to (n, rows, columns, classes) probabilities."""
        probabilities: np.ndarray = self._session.run(None, {self._input: pixels})[0]
        # The mapping kernel does not check bounds.
        if probabilities.shape != (len(pixels), *pixels.shape[2:], self._classes):
            raise ValueError(f"the network turned {pixels.shape} into {probabilities.shape}")
        return probabilities
