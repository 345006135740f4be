"""What the training scans were like, and how a new scan differs from them."""

import numpy as np

from mpunet_variants.cohort.cache import CaseProperties
from mpunet_variants.errors import ScanError
from mpunet_variants.formats.headers import SPACING_FACTOR
from mpunet_variants.formats.source import spacing_text
from mpunet_variants.settings.schema import Section
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.padding import unpadded, without_borders, without_fill
from mpunet_variants.volumes.volume import Image

FAR_FACTOR = 1.5  # a spacing, extent or volume this many times beyond the training scans' is unlike them
FINGERPRINT_SHARE, FINGERPRINT_SLACK = 0.25, 0.25  # it may leave its training range by this share of it, plus this
FEW_SCANS = 10  # span little of what is normal, so the share grows by this over their number

Span = tuple[list[float], list[float]]  # the lowest and the highest


def span(rows: list[np.ndarray] | list[list[float]]) -> Span:
    return np.min(rows, axis=0).tolist(), np.max(rows, axis=0).tolist()


class DatasetFingerprint(Section):
    scans: int
    oriented: bool
    channel_files: bool  # named as in nnU-Net: case_0000, case_0001, ...
    spacing_mm: Span  # for each canonical axis
    extent_mm: Span
    fingerprint: Span
    volume_mm3: dict[int, tuple[float, float]]  # by label value; it starts at 0 for a class that some scan lacks
    unpadded: bool = False  # whether the scans were stripped of every border and fill; in format 1 they were not

    def as_trained(self, image: Image) -> Image:
        """The image without its padding. A model that learnt from scans with their own borders gets to see those."""
        if self.unpadded or image.grid.is_picture:
            return unpadded(image)
        image = without_borders(image, keep_own=True)
        emptied = without_fill(image, keep_own=True)
        is_nearer = emptied.fill is not None and self._distance(emptied) < self._distance(image)
        return emptied if is_nearer else image

    def _distance(self, image: Image) -> float:
        """How far the fingerprint lies outside the training scans' range."""
        found = np.array(image.fingerprint())
        return float(np.abs(found - found.clip(*np.array(self.fingerprint))).sum())

    @property
    def always_present(self) -> list[int]:
        return [value for value, (lowest, _) in self.volume_mm3.items() if lowest]

    def check_spacing(self, grid: Grid) -> None:
        """Refuse what a cohort's check would: a spacing that is plainly in another unit."""
        low, high = np.array(self.spacing_mm)
        usual = f"the training scans' were {spacing_text(low)} to {spacing_text(high)} mm"
        if grid.spacing.min() > SPACING_FACTOR * low.min() or SPACING_FACTOR * grid.spacing.min() < low.min():
            raise ScanError(
                f"has voxels of {spacing_text(grid.spacing)} mm, but {usual}: a hundred times apart or more. "
                "Correct the spacing or its unit in the header."
            )

    def unlike_grid(self, grid: Grid) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """The name, value and training range of whatever is far off."""
        return [
            (name, found, low, high)
            for name, found, (low, high) in [
                ("spacing", grid.spacing, np.array(self.spacing_mm)),
                ("field of view", grid.extent_mm, np.array(self.extent_mm)),
            ]
            if _is_far(found, low, high)
        ]

    def flags(self, image: Image, volumes: dict[int, float], names: dict[int, str]) -> list[str]:
        """Reasons to look at a prediction with these volumes. `image` is without its padding."""
        low, high = np.array(self.fingerprint)
        slack = (FINGERPRINT_SHARE + FEW_SCANS / self.scans) * (high - low) + FINGERPRINT_SLACK
        found = np.array(image.fingerprint())
        unlike = [name for name, *_ in self.unlike_grid(image.grid)]
        unlike += ["intensities"] * bool((found < low - slack).any() or (found > high + slack).any())
        unlike += [f"{names[v]} volume" for v, mm3 in volumes.items() if mm3 and _is_far(mm3, *self.volume_mm3[v])]
        expected = self.always_present or ([] if any(volumes.values()) else list(volumes))
        empty = [f"empty: {names[value]}" for value in expected if not volumes[value]]
        return empty + [f"unlike training: {what}" for what in unlike]


def _is_far(found: np.ndarray | float, low: np.ndarray | float, high: np.ndarray | float) -> bool:
    return bool(np.any(found > FAR_FACTOR * high) or np.any(found < low / FAR_FACTOR))


def fingerprint_of(scans: list[CaseProperties], classes: list[int], *, channel_files: bool) -> DatasetFingerprint:
    counts = [dict(zip(scan.values, np.multiply(scan.counts, scan.grid.voxel_mm3), strict=True)) for scan in scans]
    volumes = span([[float(scan.get(value, 0)) for value in classes] for scan in counts])
    return DatasetFingerprint(
        scans=len(scans),
        oriented=scans[0].oriented,
        channel_files=channel_files,
        unpadded=True,
        spacing_mm=span([scan.grid.spacing for scan in scans]),
        extent_mm=span([scan.grid.extent_mm for scan in scans]),
        fingerprint=span([scan.fingerprint for scan in scans]),
        volume_mm3=dict(zip(classes, zip(*volumes, strict=True), strict=True)),
    )
