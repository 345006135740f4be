"""Score one case from its files. Cross-validation and evaluation both do it here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from mpunet_variants.cohort.cases import Case
from mpunet_variants.errors import ScanError
from mpunet_variants.evaluation.pooled import Counts
from mpunet_variants.evaluation.results import joined_limits
from mpunet_variants.evaluation.scores import TOLERANCE_MM, read_as_scored, score_case, with_undefined
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels, widened
from mpunet_variants.formats.reading import errors_about, open_scan, split_name
from mpunet_variants.formats.source import Source
from mpunet_variants.formats.writing import fractions, output_suffix
from mpunet_variants.inference.prediction_folder import probability_names
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import listed
from mpunet_variants.volumes.volume import IGNORED, LabelMap


@dataclass(frozen=True)
class Opened:
    """A case whose headers have been read and agree."""

    case: Case
    path: Path  # the prediction's
    reference: Source
    prediction: Source
    mask: Source | None


@dataclass(frozen=True)
class Scored:
    measures: list[dict[str, Any]]  # for each value in either map
    conditions: dict[str, Any]
    reference_values: set[int]  # without the background and the ignore label
    predicted_values: set[int]
    counts: dict[int, Counts]  # the case's share of the pooled scores

    def rows(self, classes: Iterable[int]) -> list[dict[str, Any]]:
        """The rows of scores.csv. Any other value is background."""
        return [row | self.conditions for row in with_undefined(self.measures, classes)]


def unlisted_caveats(reference_values: Mapping[str, Iterable[int]], classes: Iterable[int]) -> list[str]:
    """Name the values in each case's reference that were not scored."""
    values = {case: set(found) for case, found in reference_values.items()}
    return [
        f"The reference label {value} is not among the model's classes, so it counts as background. "
        f"It is in {listed((case for case in values if value in values[case]), 4)}."
        for value in sorted(set().union(*values.values()) - set(classes))
    ]


@dataclass(frozen=True)
class Scorer:
    classes: Mapping[int, str]  # those that are known before any file is read
    reading: Reading
    tolerance_mm: float = TOLERANCE_MM
    pooled: bool = False  # whether to count pixels, in pictures and where there are probabilities
    model_classes: tuple[int, ...] = ()  # the order of the probabilities, where the predictions are this toolkit's

    def open(self, case: Case, prediction: Path) -> Opened:
        orientation = self.reading.orientation
        reference, predicted = case.open_labels(self.reading, self.classes), open_labels(prediction, orientation)
        reference = widened(reference, predicted)
        predicted = on_grid_of(predicted, reference)
        mask = on_grid_of(open_labels(case.mask, orientation), reference) if case.mask else None
        return Opened(case, prediction, reference, predicted, mask)

    def score(self, files: Opened) -> Scored:
        ignore = self.reading.ignore_label
        reference, prediction = (read_as_scored(s, self.classes, ignore) for s in (files.reference, files.prediction))
        inside, limits = None, []
        if files.mask:
            inside = load_labels(files.mask).indices > 0
            limits.append("mask")
        if ignore in reference.values:
            labelled = reference.indices != reference.values.tolist().index(ignore)
            inside = labelled if inside is None else inside & labelled
            limits.append(f"ignore label {ignore}")
        conditions = {
            "limited_by": joined_limits(limits),
            "voxels_left_out": 0 if inside is None else inside.size - int(np.count_nonzero(inside)),
            "tolerance_mm": self.tolerance_mm,
        }
        grid = files.reference.grid
        return Scored(
            score_case(reference, prediction, grid, ignore=ignore, inside=inside, tolerance_mm=self.tolerance_mm),
            conditions,
            set(reference.values[1:].tolist()) - {ignore},
            set(prediction.values[1:].tolist()) - {ignore},
            self._counts(files.path, files.prediction, reference, prediction, inside) if self.pooled else {},
        )

    def _counts(
        self, path: Path, source: Source, truth: LabelMap, guess: LabelMap, inside: np.ndarray | None
    ) -> dict[int, Counts]:
        names = probability_names(split_name(path.name)[0], output_suffix(path), self.model_classes)
        files = [path.parent / name for name in names]
        classes = list(self.model_classes) or [value for value in guess.values[1:].tolist() if len(guess.values) == 2]
        mapped = all(file.is_file() for file in files)
        if not (mapped or truth.grid.is_picture):
            return {}
        values = sorted(
            {*classes, *truth.values[1:].tolist(), *guess.values[1:].tolist()} - {self.reading.ignore_label}
        )
        true = truth.lookup(values, self.reading.ignore_label)[truth.indices]
        counted = true != IGNORED if inside is None else inside & (true != IGNORED)
        true, said = true[counted], guess.lookup(values)[guess.indices[counted]]
        counts = {0: Counts.of(np.zeros(len(true), bool), np.zeros(len(true), bool), None)}
        for index, value in enumerate(values, 1):
            known = mapped and value in classes
            levels = _probability(files, classes.index(value), len(classes), source)[counted] if known else None
            counts[value] = Counts.of(true == index, said == index, levels)
        return counts


def _probability(files: list[Path], index: int, count: int, like: Source) -> np.ndarray:
    """The 16-bit map of one of `count` foreground classes, on the canonical grid."""
    file = files[index if len(files) > 1 else 0]
    source = open_scan(file)
    with errors_about(file):
        if source.grid.shape != like.grid.shape or source.channels != (1 if like.is_picture_file else count + 1):
            raise ScanError("does not match its prediction. Make both again with `mpv predict --probabilities`.")
        if not like.is_picture_file:
            volumes: Any = nib.load(file)
            return like.grid.to_canonical(fractions(volumes.dataobj[..., index + 1]))
        pixels = source.load()[..., 0]
        return like.grid.to_canonical(fractions(pixels / np.iinfo(pixels.dtype).max))
