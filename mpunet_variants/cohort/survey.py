"""Check every case of a cohort, headers before voxels, and report all problems at once."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.splitting import leaks
from mpunet_variants.cohort.store import Scan, Store, Summary, summarise
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.settings.schema import MAX_CLASSES, Reading
from mpunet_variants.support.console import listed, progress, warn
from mpunet_variants.support.files import digest_files, digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.reading import blaming, check_same_grid, open_scan, read_image, read_labels, source_path
from mpunet_variants.volumes.source import Source
from mpunet_variants.volumes.volume import is_white

MOST_UNSTATED_CHANNELS = 4  # a longer fourth axis is more likely time
SECONDS_AFTER_A_PROBLEM = 15  # a project that is bound to fail looks this long for further problems
READERS = 4  # each holds a whole scan


@dataclass(frozen=True)
class Pair:
    """A case whose headers have been read and agree."""

    case: Case
    image: Source
    labels: Source
    mask: Source | None = None

    @classmethod
    def open(cls, case: Case, orientation: str | None) -> "Pair":
        sources, problems = [], []
        for paths in (case.image, case.labels, *([(case.mask,)] if case.mask else [])):
            try:
                sources.append(open_scan(paths, orientation))
            except MpvError as error:
                problems.append(str(error))
        if problems:
            raise MpvError("\n- ".join(problems))
        image, *others = sources
        for other in others:
            if image.oriented != other.oriented:
                raise MpvError(_mixed_orientation([source_path(other if image.oriented else image)]))
            check_same_grid(other, image)
        return cls(case, *sources)

    def read(self, key: str = "") -> tuple[Summary, Scan]:
        labels = read_labels(self.labels)  # first, since a swap shows there
        image = read_image(self.image)
        if self.mask:
            inside = read_labels(self.mask).indices > 0
            if np.count_nonzero(labels.indices * inside) * 2 < np.count_nonzero(labels.indices) or not inside.any():
                raise MpvError(f"{self.case.mask} hides most of the labels. Make it white inside the field of view.")
            if np.array_equal(inside, labels.indices > 0):
                raise MpvError(f"{self.case.mask} is a copy of the labels, not a field of view. Remove its folder.")
            labels = labels.masked(inside, image)
        return summarise(key, image, labels, oriented=self.image.oriented)


def survey(
    cases: list[Case], reading: Reading, store: Store | None, known_problems: Iterable[str] = ()
) -> dict[str, Summary]:
    """Return each case's summary, keeping the scans in `store`. Any problem raises, together with the others."""
    pairs, problems = [], list(known_problems)
    for case in cases:
        try:
            pairs.append(Pair.open(case, reading.orientation))
        except MpvError as error:
            problems += str(error).split("\n- ")
    for note in (note for pair in pairs for note in (*pair.image.notes, *pair.labels.notes)):
        warn(note)
    if len({pair.image.oriented for pair in pairs}) > 1:
        problems.append(_mixed_orientation(pair.case.image[0] for pair in pairs if not pair.image.oriented))
    if 0 < len(flat := [pair.case.image[0] for pair in pairs if pair.image.grid.is_picture]) < len(pairs):
        problems.append(f"{listed(flat, 50)}: a single plane, while other scans are volumes. Keep one kind.")
    pairs = _with_right_channels(pairs, reading.channels, problems)

    def examine(pair: Pair) -> Summary | tuple[Summary, Scan] | MpvError:
        try:
            if not store:
                return pair.read()[0]
            with blaming(pair.case.labels[0]):
                files = tuple(digest_files(source.files) for source in (pair.image, pair.labels, pair.mask) if source)
            key = digest_text(files, reading.orientation)
            return store.summary(key) or pair.read(key)
        except MpvError as error:
            return error

    summaries = {}
    last_clean = time.monotonic()
    with progress("Reading scans") as update:
        results = threaded(examine, pairs, min(cores(), READERS))
        for done, (pair, result) in enumerate(zip(pairs, results, strict=True), 1):
            last_clean = last_clean if problems else time.monotonic()
            if store and time.monotonic() > last_clean + SECONDS_AFTER_A_PROBLEM:
                problems.append(
                    f"The voxels of {len(pairs) - done + 1} more cases were not read; `mpv check` reads all."
                )
                break
            if isinstance(result, MpvError):
                problems.append(str(result))
                continue
            if isinstance(result, tuple) and store and not problems:
                store.put(*result)
            summaries[pair.case.name] = result[0] if isinstance(result, tuple) else result
            update(done / len(pairs), pair.case.name)
    problems += leaks(cases, {name: summary.digest for name, summary in summaries.items()})
    raise_all(problems + _label_problems(pairs, summaries, reading.ignore_label, complete=not problems))
    return _with_one_white(summaries, reading.ignore_label)


def _with_one_white(summaries: dict[str, Summary], ignore: int | None) -> dict[str, Summary]:
    """Black and white pictures of different bit depths show one class, 255, not two."""
    spellings = {tuple(s.values) if s.grid.is_picture else (0,) for s in summaries.values() if s.values}
    if spellings != {(1,), (255,)} or is_white({ignore or 0}):
        return summaries
    return {name: s.model_copy(update={"values": [255] * len(s.values)}) for name, s in summaries.items()}


def _mixed_orientation(paths: Iterable[object]) -> str:
    return (
        f"{listed(paths, 50)}: no orientation in the header (neither qform nor sform), while other files have one. "
        "Correct the headers, or state where the axes point, as in --set orientation=RAS."
    )


def _with_right_channels(pairs: list[Pair], stated: int | None, problems: list[str]) -> list[Pair]:
    plausible = Counter(
        pair.image.channels for pair in pairs if pair.image.channels <= MOST_UNSTATED_CHANNELS * len(pair.case.image)
    )
    expected = stated or (plausible.most_common(1)[0][0] if plausible else 1)
    for pair in pairs:
        if (found := pair.image.channels) != expected:
            problems.append(
                f"{pair.case.image[0]} has {found} channels or time points, but {expected} were expected. Save one "
                f"volume of a time series; if every scan has {found} channels, say so with --set channels={found}."
            )
    return [pair for pair in pairs if pair.image.channels == expected]


def _label_problems(
    pairs: list[Pair], summaries: dict[str, Summary], ignore: int | None, *, complete: bool
) -> list[str]:
    values = {name: set(summary.values) - {ignore} for name, summary in summaries.items()}
    problems = [
        f"{pair.case.labels[0]} has the label {low}, but classes run from 1 to {2**31 - 1}. "
        f"If it marks unlabelled voxels, use --set ignore_label={low}."
        for pair in pairs
        if (low := next((value for value in values.get(pair.case.name, ()) if not 0 < value < 2**31), None))
    ]
    count = len(set().union(*values.values()))
    if count > MAX_CLASSES:
        problems.append(
            f"The labels in {pairs[0].case.labels[0].parent} have {count} values, "
            f"above the limit of {MAX_CLASSES} classes. Merge some."
        )
    if complete and not count:
        problems.append(f"The labels in {pairs[0].case.labels[0].parent} are all background. Label some structures.")
    return problems
