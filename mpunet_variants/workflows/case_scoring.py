"""Score one case from its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from mpunet_variants.analysis.pooled import Counts
from mpunet_variants.analysis.scores import score_case
from mpunet_variants.cohort.cases import Case
from mpunet_variants.errors import MpvError
from mpunet_variants.settings.schema import Reading
from mpunet_variants.volumes.reading import (
    blaming,
    check_same_grid,
    open_scan,
    read_labels,
    split_name,
)
from mpunet_variants.volumes.source import Source
from mpunet_variants.volumes.volume import IGNORED, LabelMap
from mpunet_variants.volumes.writing import fractions, output_suffix
from mpunet_variants.workflows.outputs import probability_names

Scored = tuple[list[dict[str, Any]], dict[int, Counts]]  # a case's rows, and its share of the pooled scores


@dataclass(frozen=True)
class Scorer:
    guesses: dict[str, Path]
    masked: bool
    classes: list[int]  # the model's, where the predictions are this toolkit's
    white: list[int]  # its one spelling, where all labels are black and white pictures
    reading: Reading
    tolerance_mm: float

    def __call__(self, case: Case) -> Scored | str:
        """A case's scores, or why it has none."""
        try:
            return self._scored(case)
        except MpvError as error:
            return str(error)

    def _scored(self, case: Case) -> Scored:
        if case.name not in self.guesses or (self.masked and not case.mask):
            kind = "mask" if case.name in self.guesses else "prediction"
            raise MpvError(f"{case.labels[0]} has no {kind} of the same name. Add it, or remove the reference.")
        path, ignore = self.guesses[case.name], self.reading.ignore_label
        reference, *others = (open_scan(p, self.reading.orientation) for p in (case.labels, path, case.mask) if p)
        for other in others:
            check_same_grid(other, reference)
        truth, guess, *mask = map(read_labels, (reference, *others))
        truth, guess = truth.respelt(self.white), guess.respelt(self.white)
        inside = mask[0].indices > 0 if mask else None
        rows = score_case(truth, guess, reference.grid, ignore=ignore, inside=inside, tolerance_mm=self.tolerance_mm)
        return rows, self._counts(path, others[0], truth, guess, inside)

    def _counts(
        self, path: Path, source: Source, truth: LabelMap, guess: LabelMap, inside: np.ndarray | None
    ) -> dict[int, Counts]:
        names = probability_names(split_name(path.name)[0], output_suffix(path), self.classes)
        files = [path.parent / name for name in names]
        classes = self.classes or [value for value in guess.values[1:].tolist() if len(guess.values) == 2]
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
    with blaming(file):
        if source.grid.shape != like.grid.shape or source.channels != (1 if like.is_picture_file else count + 1):
            raise MpvError("does not match its prediction. Make both again with `mpv predict --probabilities`.")
        if not like.is_picture_file:
            volumes: Any = nib.load(file)
            return like.grid.to_canonical(fractions(volumes.dataobj[..., index + 1]))
        pixels = source.load()[..., 0]
        return like.grid.to_canonical(fractions(pixels / np.iinfo(pixels.dtype).max))
