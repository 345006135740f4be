"""Run a network on ONNX Runtime over one view of a region."""

import os
from functools import reduce
from itertools import chain, product
from operator import iadd

import numpy as np

from mpunet_variants.planes.mapping import map_back
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.sampling import sample_input
from mpunet_variants.planes.stacks import Box, Stack
from mpunet_variants.planes.views import SYMMETRIES, view_steps
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.machine import cores, nvidia_gpus, threaded
from mpunet_variants.volumes.volume import Image

# ONNX Runtime's official builds report to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
RECEPTIVE_RADIUS = "reach"  # a graph's note of how many pixels away an input can affect an output
PATCHES_AT_ONCE = 32
ROWS_BYTES = 64 * 2**20  # one view's probabilities for one piece of a region


class Runtime:
    """A trained network with the settings that say how to cut planes for it."""

    def __init__(self, graph: bytes, settings: Settings) -> None:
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
        self._input = self._session.get_inputs()[0].name
        self.on_gpu = CUDA in self._session.get_providers()
        self.settings = settings
        self._reach = int(
            self._session.get_modelmeta().custom_metadata_map.get(RECEPTIVE_RADIUS, 6 * settings.network.multiple)
        )
        self.classes = settings.data.class_count
        self.most_rows = ROWS_BYTES // (4 * self.classes)

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """From (n, channels, rows, columns) to (n, rows, columns, classes) probabilities."""
        probabilities: np.ndarray = self._session.run(None, {self._input: pixels})[0]
        # The mapping kernel does not check bounds.
        if probabilities.shape != (len(pixels), *pixels.shape[2:], self.classes):
            raise ValueError(f"the network turned {pixels.shape} into {probabilities.shape}")
        return probabilities

    def _run_turned(self, pixels: np.ndarray) -> np.ndarray:
        """Average over the first `passes` of a square's symmetries."""
        if (passes := self.settings.planes.passes) == 1:
            return self.run(pixels)

        def turned(symmetry: tuple[int, int]) -> np.ndarray:
            turns, flip = symmetry
            answer = self.run(np.ascontiguousarray(np.rot90(pixels[..., ::flip], turns, (2, 3))))
            return np.rot90(answer, -turns, (1, 2))[:, :, ::flip]

        return np.asarray(reduce(iadd, threaded(turned, SYMMETRIES[:passes], min(2, cores()))) / np.float32(passes))

    def _run_in_patches(self, pixels: np.ndarray, stride: int) -> np.ndarray:
        """The retina paper's way with a picture: pad it with zeros, and average overlapping patches."""
        crop, sides = self.settings.crop, pixels.shape[2:]
        padding = [(0, max(crop - side, (crop - side) % stride)) for side in sides]
        padded = np.pad(pixels[0], [(0, 0), *padding])
        starts = product(*(range(0, side - crop + 1, stride) for side in padded.shape[1:]))
        windows = [np.s_[row : row + crop, column : column + crop] for row, column in starts]
        groups = [windows[start : start + PATCHES_AT_ONCE] for start in range(0, len(windows), PATCHES_AT_ONCE)]
        answers = threaded(lambda group: self._run_turned(np.stack([padded[:, *w] for w in group])), groups, cores())
        total = np.zeros((*padded.shape[1:], self.classes), np.float32)
        for window, answer in zip(windows, chain.from_iterable(answers), strict=True):
            total[window] += answer
        total = total[None, : sides[0], : sides[1]]
        return np.ascontiguousarray(total / total.sum(axis=-1, keepdims=True))

    def view_probabilities(self, image: Image, priors: Image | None, region: Region, view: int) -> np.ndarray:
        """Return the region's (rows, classes) probabilities as one view sees them."""
        planes, crop, multiple = self.settings.planes, self.settings.crop, self.settings.network.multiple
        stack = Stack(region, view_steps(image.grid, planes, view))

        def predict(box: Box) -> tuple[Box, np.ndarray]:
            count, rows, columns = (box.stop - box.start).tolist()
            pixels = sample_input(image, priors, planes, stack.box_to_voxel(box), (count, rows, columns))
            stride = planes.patch_stride
            return box, self._run_in_patches(pixels, stride) if stride else self._run_turned(pixels)

        if planes.pictures:
            boxes = stack.tiles(multiple, None if planes.patch_stride else self._reach, planes.passes)
        else:
            # A network that learnt from whole slices must see whole slices.
            least = crop if self.settings.training.placement == "slices" else crop // 2
            boxes = stack.boxes(multiple, max(4, crop // 8), least, self._reach)
        rows = np.zeros((region.rows, self.classes), np.float32)
        for box, probabilities in threaded(predict, boxes, cores()):  # in order, so that sums repeat exactly
            map_back(stack, box, probabilities, rows, linear=planes.linear)
        return rows
