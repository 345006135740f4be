"""The dataset fingerprint: what the training scans were like, and how a new scan differs from them."""

from collections.abc import Iterable

import numpy as np

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.errors import ScanError
from mpunet_variants.formats.headers import SPACING_FACTOR, has_identity_affine
from mpunet_variants.formats.source import spacing_text
from mpunet_variants.settings.schema import Section
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.padding import unpadded, without_borders, without_fill
from mpunet_variants.volumes.volume import Image

FAR_FACTOR = 1.5  # a spacing, extent or volume this many times beyond the training scans' is unlike them
FINGERPRINT_SHARE, FINGERPRINT_SLACK = 0.25, 0.25  # it may leave its training range by this share of it, plus this
CLEARLY_NEARER = 0.25  # in the units of `_distance`: as much as a side that is a quarter too long
FEW_SCANS = 10  # span little of what is normal, so the share grows by this over their number

Span = tuple[list[float], list[float]]  # the lowest and the highest


def span(rows: list[np.ndarray] | list[list[float]]) -> Span:
    return np.min(rows, axis=0).tolist(), np.max(rows, axis=0).tolist()


class DatasetFingerprint(Section):
    scans: int
    oriented: bool
    channel_files: bool  # named as in nnU-Net: case_0000, case_0001, ...
    contrasts: tuple[str, ...] = ()  # or by these endings, in the channels' order: case_flair, case_t1
    spacing_mm: Span  # for each canonical axis
    extent_mm: Span
    fingerprint: Span
    volume_mm3: dict[int, tuple[float, float]]  # by label value; it starts at 0 for a class that some scan lacks
    unpadded: bool = False  # whether the scans were stripped of every border and fill; in format 1 they were not
    any_contrast: bool = False  # the scans were synthetic, so no intensities are unlike theirs

    def of_synthesis(self, spacing_mm: tuple[float, float], sizes: tuple[float, float]) -> "DatasetFingerprint":
        """Synthesis shows any contrast, slices of any thickness in any plane, other sizes, and cropped scans."""
        (low, high), (smallest, largest) = np.array(self.extent_mm), sizes
        spans = {
            "spacing_mm": span([[mm] * 3 for mm in spacing_mm]),
            "extent_mm": span([[low.min() / 2] * 3, [high.max() * largest] * 3]),
            "volume_mm3": {
                value: (least * smallest**3, most * largest**3) for value, (least, most) in self.volume_mm3.items()
            },
        }
        return self.model_copy(update=spans | {"any_contrast": True})

    def as_trained(self, image: Image) -> Image:
        """The image without its padding. A model that learnt from scans with their own borders gets to see those."""
        if self.unpadded:
            return unpadded(image)
        image = self._with_own_borders(image)
        emptied = image if image.grid.is_picture else without_fill(image, keep_own=True)
        is_nearer = emptied.fill is not None and self._distance(emptied) < self._distance(image)
        return emptied if is_nearer else image

    def _with_own_borders(self, image: Image) -> Image:
        """Zero planes may be padding or the scan's own. The training scans settle it where they can."""
        likely, bare = without_borders(image, keep_own=True), without_borders(image, keep_own=False)
        if bare is image:
            return image
        are_zeros = np.count_nonzero(image.voxels) == np.count_nonzero(likely.voxels)
        if are_zeros and self._distance(image) == 0 < self._distance(likely):
            return image
        return bare if self._distance(bare) < self._distance(likely) - CLEARLY_NEARER else likely

    def _distance(self, image: Image) -> float:
        """How far the intensities and the extent lie outside the training scans' range."""
        found = np.array([*image.fingerprint(), *np.log(image.grid.extent_mm).round(4)])
        low, high = np.hstack([self.fingerprint, np.log(self.extent_mm).round(4)])
        return float(np.abs(found - found.clip(low, high)).sum())

    @property
    def always_present(self) -> list[int]:
        return [value for value, (lowest, _) in self.volume_mm3.items() if lowest]

    @property
    def expected_indices(self) -> list[int]:
        return [index for index, value in enumerate(self.volume_mm3, 1) if value in self.always_present]

    def check(self, grid: Grid, *, oriented: bool | None) -> None:
        """Refuse what a cohort's check would. `oriented` is None for an array, which has no header."""
        low, high = np.array(self.spacing_mm)
        if not 1 / SPACING_FACTOR <= grid.spacing.min() / low.min() <= SPACING_FACTOR:
            raise ScanError(
                f"has voxels of {spacing_text(grid.spacing)} mm, but the training scans' were {spacing_text(low)} to "
                f"{spacing_text(high)} mm: a hundred times apart or more. Correct the spacing or its unit."
            )
        if oriented is not False and has_identity_affine(grid) and _is_far(grid.canonical.spacing, low, high):
            raise ScanError(
                "has an identity affine, as if saved without its header, and the training scans' voxels are far from "
                "1 mm. Copy the scan's own header; if its voxels really are 1 mm, give it an origin other than 0."
            )
        if self.oriented and oriented is False:
            raise ScanError(
                "has no orientation in its header (neither qform nor sform), but the training scans had. "
                "State where its axes point, as in --orientation RAS."
            )
        if oriented and not self.oriented:
            raise ScanError(
                "has an orientation, but the training scans had none, so their axes cannot be matched. "
                "Train again after stating theirs, as in --set orientation=RAS."
            )

    def grid_notes(self, grid: Grid) -> list[str]:
        """Each continues a sentence that starts with the scan's name."""
        return [
            f"has a {name} of {spacing_text(found)} mm, far from the training scans' "
            f"({spacing_text(low)} to {spacing_text(high)})."
            for name, (found, low, high) in self._unlike_grid(grid).items()
        ]

    def unlike(self, grid: Grid, fingerprint: list[float]) -> list[str]:
        """What is far off in an image without its padding."""
        low, high = np.array(self.fingerprint)
        slack = (FINGERPRINT_SHARE + FEW_SCANS / self.scans) * (high - low) + FINGERPRINT_SLACK
        found = np.array(fingerprint)
        is_unlike = not self.any_contrast and ((found < low - slack).any() or (found > high + slack).any())
        return [*self._unlike_grid(grid), *(["intensities"] if is_unlike else [])]

    def unlike_volumes(self, volumes_mm3: dict[int, float]) -> list[int]:
        return [value for value, mm3 in volumes_mm3.items() if mm3 and _is_far(mm3, *self.volume_mm3[value])]

    def _unlike_grid(self, grid: Grid) -> dict[str, tuple[np.ndarray, ...]]:
        """By name, the value and the training range of whatever is far off."""
        facts = {
            "spacing": (grid.spacing, *np.array(self.spacing_mm)),
            "field of view": (grid.extent_mm, *np.array(self.extent_mm)),
        }
        return {name: values for name, values in facts.items() if _is_far(*values)}


def _is_far(found: np.ndarray | float, low: np.ndarray | float, high: np.ndarray | float) -> bool:
    return bool(np.any(found > FAR_FACTOR * high) or np.any(found < low / FAR_FACTOR))


def fingerprint_of(
    scans: list[CaseProperties], classes: list[int], *, channel_files: bool = False, contrasts: Iterable[str] = ()
) -> DatasetFingerprint:
    counts = [dict(zip(scan.values, np.multiply(scan.counts, scan.grid.voxel_mm3), strict=True)) for scan in scans]
    volumes = span([[float(scan.get(value, 0)) for value in classes] for scan in counts])
    return DatasetFingerprint(
        scans=len(scans),
        oriented=scans[0].oriented,
        channel_files=channel_files,
        contrasts=tuple(contrasts),
        unpadded=True,
        spacing_mm=span([scan.grid.spacing for scan in scans]),
        extent_mm=span([scan.grid.extent_mm for scan in scans]),
        fingerprint=span([scan.fingerprint for scan in scans]),
        volume_mm3=dict(zip(classes, zip(*volumes, strict=True), strict=True)),
    )
