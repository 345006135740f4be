"""Check every case of a cohort, headers before voxels, and report all problems at once."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.label_checks import labels_in_padding, two_whites, value_problems
from mpunet_variants.cohort.properties import CachedCase, CaseProperties, describe_case
from mpunet_variants.cohort.splitting import leaks
from mpunet_variants.cohort.structures import lone_mask_classes
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.formats.label_names import relabelled_classes, renumbering, shared_classes
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels, shared_white, warn_of_unused_names
from mpunet_variants.formats.reading import errors_about, load_image
from mpunet_variants.formats.source import Source
from mpunet_variants.settings.schema import Data, Reading
from mpunet_variants.support.console import listed, progress
from mpunet_variants.support.files import digest_files, digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.padding import unpadded

MOST_UNSTATED_CHANNELS = 4  # a longer fourth axis is more likely time
SECONDS_AFTER_A_PROBLEM = 15  # a project that is bound to fail looks this long for further problems
READERS = 4  # each holds a whole scan


@dataclass(frozen=True)
class _OpenCase:
    """A case whose headers have been read and agree."""

    case: Case
    image: Source
    labels: Source
    mask: Source | None = None
    classes: Mapping[int, str] = field(default_factory=dict)  # the values for labels that carry names

    @classmethod
    def open(cls, case: Case, reading: Reading, classes: Mapping[int, str]) -> "_OpenCase":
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
    opened, problems = [], list(known_problems)
    classes = reading.classes if isinstance(reading, Data) else relabelled_classes(reading.relabel)
    classes = classes or lone_mask_classes({case.name: case.labels for case in cases})
    for case in cases:
        try:
            opened.append(_OpenCase.open(case, reading, classes))
        except MpvError as error:
            problems += str(error).split("\n- ")
    warn_of_notes(source for each in opened for source in (each.image, each.labels))
    if not isinstance(reading, Data):  # a project's cases may be a few of those that its settings were made for
        warn_of_unused_names(reading.relabel, (each.labels for each in opened))
    problems += header_problems([each.image for each in opened])
    flat = [each.case.image[0] for each in opened if each.image.grid.is_picture]
    if 0 < len(flat) < len(opened):
        problems.append(f"{listed(flat, 50)}: a single plane, while other scans are volumes. Keep one kind.")
    opened = _with_right_channels(opened, reading.channels, problems)
    opened = _matched_by_name(opened, reading, classes, problems)
    case_properties = _read_all(opened, reading, cache, problems)
    problems += leaks(cases, {name: properties.digest for name, properties in case_properties.items()})
    read = [(case, case_properties[case.name]) for case in cases if case.name in case_properties]
    volumes = {case.labels[0]: set(p.values) - {reading.ignore_label} for case, p in read if not p.grid.is_picture}
    problems += two_whites(volumes, classes, " If {value} marks unlabelled voxels, use --set ignore_label={value}.")
    problems += labels_in_padding(read, reading.ignore_label)
    raise_all(problems + value_problems(read, reading.ignore_label, complete=not problems))
    labelled = {name: properties for name, properties in case_properties.items() if properties.values}
    values = (properties.values if properties.grid.is_picture else None for properties in labelled.values())
    if white := shared_white(values, reading.ignore_label):
        case_properties |= {name: each.model_copy(update={"values": [white]}) for name, each in labelled.items()}
    return case_properties


def _read_all(
    opened: list[_OpenCase], reading: Reading, cache: Cache | None, problems: list[str]
) -> dict[str, CaseProperties]:
    """Read the voxels of the cases that the cache lacks, adding to `problems`."""

    def examine(each: _OpenCase) -> tuple[CaseProperties, CachedCase | None] | MpvError:
        try:
            if not cache:
                return each.read()[0], None
            key = each.key(reading.orientation)
            stored = cache.properties(key)
            return (stored, None) if stored else each.read(key)
        except MpvError as error:
            return error

    case_properties = {}
    last_clean = time.monotonic()
    with progress("Reading scans") as update:
        results = threaded(examine, opened, min(cores(), READERS))
        for done, (each, result) in enumerate(zip(opened, results, strict=True), 1):
            last_clean = last_clean if problems else time.monotonic()
            if cache and time.monotonic() > last_clean + SECONDS_AFTER_A_PROBLEM:
                problems.append(
                    f"The voxels of {len(opened) - done + 1} more cases were not read; `mpv check` reads all."
                )
                break
            if isinstance(result, MpvError):
                problems.append(str(result))
                continue
            properties, scan = result
            if scan and cache and not problems:
                cache.put(properties, scan)
            names = {value: each.classes[value] for value in properties.values if each.labels.label_names}
            case_properties[each.case.name] = properties.model_copy(update={"names": names})
            update(done / len(opened), each.case.name)
    return case_properties


def read_case(case: Case, reading: Reading, classes: Mapping[int, str]) -> CachedCase:
    """One case as the cache would hold it."""
    return _OpenCase.open(case, reading, classes).read()[1]


def label_names(case_properties: Mapping[str, CaseProperties]) -> dict[int, str]:
    """The names that a surveyed cohort's files give their labels, by the values that the survey gave those."""
    return dict(sorted(item for properties in case_properties.values() for item in properties.names.items()))


def _matched_by_name(
    opened: list[_OpenCase], reading: Reading, classes: Mapping[int, str], problems: list[str]
) -> list[_OpenCase]:
    """Give labels that carry names the same values in every case: those of `classes`, where it has any."""
    colours = {item for each in opened for item in each.labels.label_colours.items()}
    shared = any(len(set(each.labels.label_colours.values())) < len(each.labels.label_colours) for each in opened)
    if not shared and len({colour for _, colour in colours}) < len(colours):  # palettes in different orders
        opened = [replace(each, labels=replace(each.labels, label_names=each.labels.label_colours)) for each in opened]
    if not (named := [each for each in opened if each.labels.label_names]):
        return opened
    try:
        with errors_about(named[0].labels.path.parent):
            classes = shared_classes([each.labels.label_names for each in named], classes)
        # Only now does a case's lone mask show as one.
        opened = [
            replace(each, classes=classes) if each.labels.label_names else _OpenCase.open(each.case, reading, classes)
            for each in opened
        ]
    except MpvError as error:
        problems.append(str(error))
        return []
    nameless = [each.labels for each in opened if not each.labels.label_names]
    if paths := [labels.path for labels in nameless if labels.label_colours or not labels.is_picture_file]:
        problems.append(
            f"{listed(paths, 50)}: labels without names, while other cases have {listed(classes.values())}. "
            "Save every case's labels in the same way."
        )
    return opened


def _with_right_channels(opened: list[_OpenCase], stated: int | None, problems: list[str]) -> list[_OpenCase]:
    plausible = Counter(
        each.image.channels
        for each in opened
        if each.image.echo_times_ms or each.image.channels <= MOST_UNSTATED_CHANNELS * len(each.case.image)
    )
    expected = stated or (plausible.most_common(1)[0][0] if plausible else 1)
    for each in opened:
        if (found := each.image.channels) != expected:
            problems.append(
                f"{each.case.image[0]} has {found} channels, echoes or time points, but {expected} were expected. "
                f"Pick one with --echo; if every scan has {found} channels, say so with --set channels={found}."
            )
    return [each for each in opened if each.image.channels == expected]
