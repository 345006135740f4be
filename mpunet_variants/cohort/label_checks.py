"""Problems with label values that show only once a cohort's voxels have been read."""

from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import combinations
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.settings.schema import MAX_CLASSES
from mpunet_variants.support.console import listed, warn

Surveyed = list[tuple[Case, CaseProperties]]


def two_whites(values_of: Mapping[Path, Container[int]], known: Container[int], hint: str = "") -> list[str]:
    """Tools save a mask as 1, 255 or 65535. Volumes that never hold two of these may well mean one class.

    `known` are the values that have been given a meaning, and `hint` is a further remedy, for the larger `{value}`.
    """
    holders = {white: [path for path, values in values_of.items() if white in values] for white in (1, 255, 65535)}
    return [
        f"The label {high} is in {listed(holders[high], 50)}, and the label {low} in {listed(holders[low])}, but no "
        f"file has both. If they are one class, add --relabel {high}={low}; if they are two, add --relabel {high}=2."
        + hint.format(value=high)
        for low, high in combinations(holders, 2)
        if holders[low] and holders[high] and set(holders[low]).isdisjoint(holders[high])
        if not (low in known and high in known)
    ]


def labels_in_padding(read: Surveyed, ignore: int | None) -> list[str]:
    """Warn of labels that spill into the padding, and refuse those that lie mostly there."""
    problems, spilt = [], []
    for case, properties in read:
        kept = dict(zip(properties.values, properties.counts, strict=True))
        lost = {value: count for value, count in properties.in_padding.items() if value != ignore}
        if mostly := [value for value, count in lost.items() if count > kept.get(value, 0)]:
            problems.append(
                f"{case.labels[0]} has most of its label {mostly[0]} in the constant border of its image. "
                f"Correct the labels; if it marks unlabelled voxels, use --set ignore_label={mostly[0]}."
            )
        elif lost:
            spilt.append(f"{case.name} ({sum(lost.values())})")
    if spilt:
        warn(f"Labelled voxels in an image's constant border are not trained on: {listed(spilt, 50)}.")
    return problems


def value_problems(read: Surveyed, ignore: int | None, *, complete: bool) -> list[str]:
    """Values that cannot be classes, and too many classes. In a `complete` survey, also none at all."""
    problems, classes = [], set[int]()
    for case, properties in read:
        values = [value for value in properties.values if value != ignore]
        classes.update(values)
        if wrong := [value for value in values if not 0 < value < 2**31]:
            problems.append(
                f"{case.labels[0]} has the label {wrong[0]}, but classes run from 1 to {2**31 - 1}. "
                f"If it marks unlabelled voxels, use --set ignore_label={wrong[0]}."
            )
    folder = read[0][0].labels[0].parent if read else None
    if len(classes) > MAX_CLASSES:
        problems.append(
            f"The labels in {folder} have {len(classes)} values, above the limit of {MAX_CLASSES} classes. Merge some."
        )
    if complete and not classes:
        problems.append(f"The labels in {folder} are all background. Label some structures.")
    return problems


def undeclared_labels(read: Surveyed, declared: set[int | None]) -> list[str]:
    holders = defaultdict(list)
    for case, properties in read:
        for value in set(properties.values) - declared:
            holders[value].append(case.labels[0])
    return [
        f"The label {value} is not in dataset.json, but is in {listed(paths)}. Correct those files, add it to "
        f"dataset.json, or name it with --set classes.{value}=NAME."
        for value, paths in sorted(holders.items())
    ]
