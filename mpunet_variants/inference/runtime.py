"""Run a network on ONNX Runtime."""

import os
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from mpunet_variants.networks.registry import RECEPTIVE_RADIUS
from mpunet_variants.support.console import warn
from mpunet_variants.support.machine import nvidia_gpus

# ONNX Runtime's official builds report to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
LEAST_GPU_SIDE, GPU_BATCH_FACTOR = 64, 8
GPU_SESSIONS = 24


class Runtime:
    """An ONNX graph, ready to run from several threads. If a GPU fails, the work goes on without it."""

    def __init__(
        self, graph: bytes, classes: int, multiple: int = 1, *, quantised: bytes | None = None, cpu: bool = False
    ) -> None:
        """The sides of its input are multiples of `multiple`. A CPU runs the `quantised` graph, where there is one."""
        self._classes, self._multiple = classes, multiple
        self._cpu = _session(graph, CPU)  # first, so that a damaged graph is not blamed on CUDA
        self._input = self._cpu.get_inputs()[0].name
        self.receptive_radius = int(self._cpu.get_modelmeta().custom_metadata_map.get(RECEPTIVE_RADIUS, 0))
        if quantised:
            self._cpu = _session(quantised, CPU)
        self.on_gpu = not cpu and has_cuda() and bool(nvidia_gpus())
        # A CUDA session plans its convolutions anew whenever the shape changes, so each shape has its own.
        self._gpu_session = lru_cache(GPU_SESSIONS)(lambda shape: _session(graph, (CUDA, CUDA_OPTIONS)))
        self._gpu_lock = threading.Lock()
        if self.on_gpu:
            self.run(np.zeros((1, self._cpu.get_inputs()[0].shape[1], multiple, multiple), np.float32))

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """From (n, channels, rows, columns) to (n, rows, columns, classes) probabilities."""
        probabilities = self._run_on_gpu(pixels) if self.on_gpu else None
        if probabilities is None:
            probabilities = self._cpu.run(None, {self._input: pixels})[0]
        # The mapping kernel does not check bounds.
        if probabilities.shape != (len(pixels), *pixels.shape[2:], self._classes):
            raise ValueError(f"the network turned {pixels.shape} into {probabilities.shape}")
        return probabilities

    def _run_on_gpu(self, pixels: np.ndarray) -> np.ndarray | None:
        count, channels, rows, columns = pixels.shape
        least = self._multiple * -(-LEAST_GPU_SIDE // self._multiple)
        shape = _grown(1, GPU_BATCH_FACTOR, count), channels, _grown(least, 2, rows), _grown(least, 2, columns)
        padded = np.pad(pixels, [(0, wanted - side) for wanted, side in zip(shape, pixels.shape, strict=True)], "edge")
        with self._gpu_lock:
            if not self.on_gpu:
                return None
            try:
                result = self._gpu_session(shape).run(None, {self._input: padded})[0]
            except Exception as error:  # ONNX Runtime has a class for each status
                self.on_gpu = False
                self._gpu_session.cache_clear()
                warn(f"The GPU failed, so prediction goes on with the CPU: {' '.join(str(error).split())[:400]}")
                return None
        return np.ascontiguousarray(result[:count, :rows, :columns])


def has_cuda() -> bool:
    """Whether this build of ONNX Runtime can use a GPU at all."""
    return CUDA in onnxruntime.get_available_providers()


def _grown(size: int, factor: int, least: int) -> int:
    while size < least:
        size *= factor
    return size


def _session(graph: bytes, provider: str | tuple[str, dict[str, str]]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a box to each thread scales better than splitting a convolution
    options.enable_mem_pattern = False  # boxes come in many shapes
    # A graph must not read weights from other files.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if provider != CPU:
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=0)
    if provider != CPU and CUDA not in session.get_providers():  # it only logs this
        raise RuntimeError("ONNX Runtime could not load CUDA 12 and cuDNN 9. Install the `gpu` extra again.")
    return session
