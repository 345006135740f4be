"""Check every case of a cohort, headers before voxels, and report all problems at once."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mpunet_variants.cohort.cache import Cache, CachedCase, CaseProperties, describe_case
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.splitting import leaks
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.formats.label_names import relabelled_classes, renumbering, shared_classes
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels, shared_white
from mpunet_variants.formats.reading import errors_about, load_image
from mpunet_variants.formats.source import Source
from mpunet_variants.settings.schema import MAX_CLASSES, Data, Reading
from mpunet_variants.support.console import listed, progress, warn
from mpunet_variants.support.files import digest_files, digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.padding import unpadded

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
    classes: Mapping[int, str] = field(default_factory=dict)  # the values for labels that carry names

    @classmethod
    def open(cls, case: Case, reading: Reading, classes: Mapping[int, str]) -> "Pair":
        openers = [
            lambda: case.open_image(reading),
            lambda: case.open_labels(reading, classes),
            *([lambda: open_labels(case.mask or (), reading.orientation)] if case.mask else []),
        ]
        sources, problems = [], []
        for opener in openers:
            try:
                sources.append(opener())
            except MpvError as error:
                problems.append(str(error))
        if not problems and len({source.oriented for source in sources}) > 1:
            problems = header_problems(sources)
        if problems:
            raise MpvError("\n- ".join(problems))
        image, labels, *mask = sources
        return cls(case, image, on_grid_of(labels, image), on_grid_of(mask[0], image) if mask else None, classes)

    def key(self, orientation: str | None) -> str:
        """What names this case in the cache, and so in a checkpoint."""
        with errors_about(self.case.labels[0]):
            files = tuple(digest_files(source.files) for source in (self.image, self.labels, self.mask) if source)
            names = self.labels.label_names
            further = [renumbering(names, self.classes) if names else None, self.labels.relabelled, self.image.echo]
            return digest_text(files, orientation, *(further if any(further) else ()))

    def read(self, key: str = "") -> tuple[CaseProperties, CachedCase]:
        # Labels first, since a swap shows there. The cache keeps white as stored, because its key does not say.
        labels = load_labels(self.labels, self.classes if self.labels.label_names else None)
        image = load_image(self.image)
        if self.mask:
            inside = load_labels(self.mask).indices > 0
            if np.count_nonzero(labels.indices * inside) * 2 < np.count_nonzero(labels.indices) or not inside.any():
                raise MpvError(f"{self.case.mask} hides most of the labels. Make it white inside the field of view.")
            if np.array_equal(inside, labels.indices > 0):
                raise MpvError(f"{self.case.mask} is a copy of the labels, not a field of view. Remove its folder.")
            labels = labels.masked(inside, image)
        image, in_padding = unpadded(image), {}
        if image.grid.shape != labels.grid.shape:
            before, labels = labels.counts(), labels.on(image.grid)
            after = labels.counts()
            in_padding = {value: before[value] - after[value] for value in before if before[value] > after[value]}
            labels = labels.renumbered({value: value for value in after if after[value]})
        properties, scan = describe_case(key, image, labels, oriented=self.image.oriented)
        return properties.model_copy(update={"in_padding": in_padding}), scan


def survey(
    cases: list[Case], reading: Reading, cache: Cache | None, known_problems: Iterable[str] = ()
) -> dict[str, CaseProperties]:
    """Return each case's properties, keeping the scans in `cache`. Any problem raises, together with the others."""
    pairs, problems = [], list(known_problems)
    classes = reading.classes if isinstance(reading, Data) else relabelled_classes(reading.relabel)
    for case in cases:
        try:
            pairs.append(Pair.open(case, reading, classes))
        except MpvError as error:
            problems += str(error).split("\n- ")
    warn_of_notes(source for pair in pairs for source in (pair.image, pair.labels))
    problems += header_problems([pair.image for pair in pairs])
    if 0 < len(flat := [pair.case.image[0] for pair in pairs if pair.image.grid.is_picture]) < len(pairs):
        problems.append(f"{listed(flat, 50)}: a single plane, while other scans are volumes. Keep one kind.")
    pairs = _with_right_channels(pairs, reading.channels, problems)
    pairs = _matched_by_name(pairs, reading, classes, problems)

    def examine(pair: Pair) -> CaseProperties | tuple[CaseProperties, CachedCase] | MpvError:
        try:
            if not cache:
                return pair.read()[0]
            key = pair.key(reading.orientation)
            return cache.properties(key) or pair.read(key)
        except MpvError as error:
            return error

    case_properties = {}
    last_clean = time.monotonic()
    with progress("Reading scans") as update:
        results = threaded(examine, pairs, min(cores(), READERS))
        for done, (pair, result) in enumerate(zip(pairs, results, strict=True), 1):
            last_clean = last_clean if problems else time.monotonic()
            if cache and time.monotonic() > last_clean + SECONDS_AFTER_A_PROBLEM:
                problems.append(
                    f"The voxels of {len(pairs) - done + 1} more cases were not read; `mpv check` reads all."
                )
                break
            if isinstance(result, MpvError):
                problems.append(str(result))
                continue
            if isinstance(result, tuple) and cache and not problems:
                cache.put(*result)
            properties = result[0] if isinstance(result, tuple) else result
            names = {value: pair.classes[value] for value in properties.values if pair.labels.label_names}
            case_properties[pair.case.name] = properties.model_copy(update={"names": names})
            update(done / len(pairs), pair.case.name)
    problems += leaks(cases, {name: properties.digest for name, properties in case_properties.items()})
    read = [(pair, case_properties[pair.case.name]) for pair in pairs if pair.case.name in case_properties]
    problems += _two_whites(read, reading.ignore_label, classes) + _labels_in_padding(read, reading.ignore_label)
    raise_all(problems + _label_problems(pairs, case_properties, reading.ignore_label, complete=not problems))
    labelled = {name: properties for name, properties in case_properties.items() if properties.values}
    values = (properties.values if properties.grid.is_picture else None for properties in labelled.values())
    if white := shared_white(values, reading.ignore_label):
        case_properties |= {name: each.model_copy(update={"values": [white]}) for name, each in labelled.items()}
    return case_properties


def label_names(case_properties: Mapping[str, CaseProperties]) -> dict[int, str]:
    """The names that a surveyed cohort's files give their labels, by the values that the survey gave those."""
    return dict(sorted(item for properties in case_properties.values() for item in properties.names.items()))


def _matched_by_name(
    pairs: list[Pair], reading: Reading, classes: Mapping[int, str], problems: list[str]
) -> list[Pair]:
    """Give labels that carry names the same values in every case: those of `classes`, where it has any."""
    colours = {item for pair in pairs for item in pair.labels.label_colours.items()}
    shared = any(len(set(p.labels.label_colours.values())) < len(p.labels.label_colours) for p in pairs)
    if not shared and len({colour for _, colour in colours}) < len(colours):  # palettes in different orders
        pairs = [replace(pair, labels=replace(pair.labels, label_names=pair.labels.label_colours)) for pair in pairs]
    if not (named := [pair for pair in pairs if pair.labels.label_names]):
        return pairs
    try:
        with errors_about(named[0].labels.path.parent):
            classes = shared_classes([pair.labels.label_names for pair in named], classes)
        # Only now does a case's lone mask show as one.
        pairs = [
            replace(pair, classes=classes) if pair.labels.label_names else Pair.open(pair.case, reading, classes)
            for pair in pairs
        ]
    except MpvError as error:
        problems.append(str(error))
        return []
    nameless = [pair.labels for pair in pairs if not pair.labels.label_names]
    if paths := [labels.path for labels in nameless if labels.label_colours or not labels.is_picture_file]:
        problems.append(
            f"{listed(paths, 50)}: labels without names, while other cases have {listed(classes.values())}. "
            "Save every case's labels in the same way."
        )
    return pairs


def _two_whites(read: list[tuple[Pair, CaseProperties]], ignore: int | None, classes: Mapping[int, str]) -> list[str]:
    """Tools save a mask as 1 or as 255. Volumes that never hold both may well mean one class."""
    ones, whites = (
        [
            pair.case.labels[0]
            for pair, properties in read
            if value in properties.values and not properties.grid.is_picture
        ]
        for value in (1, 255)
    )
    if not (ones and whites) or set(ones) & set(whites) or ignore in (1, 255) or {1, 255} <= set(classes):
        return []
    return [
        f"The label 255 is in {listed(whites, 50)}, and the label 1 in {listed(ones)}, but no file has both. If they "
        "are one class, add --relabel 255=1. If 255 marks unlabelled voxels, use --set ignore_label=255; "
        "if they are two classes, add --relabel 255=2."
    ]


def _labels_in_padding(read: list[tuple[Pair, CaseProperties]], ignore: int | None) -> list[str]:
    """Warn of labels that spill into the padding, and refuse those that lie mostly there."""
    problems, spilt = [], []
    for pair, properties in read:
        kept = dict(zip(properties.values, properties.counts, strict=True))
        lost = {value: count for value, count in properties.in_padding.items() if value != ignore}
        if mostly := [value for value, count in lost.items() if count > kept.get(value, 0)]:
            problems.append(
                f"{pair.case.labels[0]} has most of its label {mostly[0]} in the constant border of its image. "
                f"Correct the labels; if it marks unlabelled voxels, use --set ignore_label={mostly[0]}."
            )
        elif lost:
            spilt.append(f"{pair.case.name} ({sum(lost.values())})")
    if spilt:
        warn(f"Labelled voxels in an image's constant border are not trained on: {listed(spilt, 50)}.")
    return problems


def _with_right_channels(pairs: list[Pair], stated: int | None, problems: list[str]) -> list[Pair]:
    plausible = Counter(
        pair.image.channels
        for pair in pairs
        if pair.image.echo_times_ms or pair.image.channels <= MOST_UNSTATED_CHANNELS * len(pair.case.image)
    )
    expected = stated or (plausible.most_common(1)[0][0] if plausible else 1)
    for pair in pairs:
        if (found := pair.image.channels) != expected:
            problems.append(
                f"{pair.case.image[0]} has {found} channels, echoes or time points, but {expected} were expected. "
                f"Pick one with --echo; if every scan has {found} channels, say so with --set channels={found}."
            )
    return [pair for pair in pairs if pair.image.channels == expected]


def _label_problems(
    pairs: list[Pair], case_properties: dict[str, CaseProperties], ignore: int | None, *, complete: bool
) -> list[str]:
    values = {name: set(properties.values) - {ignore} for name, properties in case_properties.items()}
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
