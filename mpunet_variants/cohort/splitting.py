"""Give cases their roles, by subject."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from mpunet_variants.cohort.cases import TEST, TRAIN, VALIDATION, Case
from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed

VALIDATION_SHARE = 0.1


def with_roles(cases: list[Case], values: Mapping[str, set[int]], seed: int) -> list[Case]:
    """Keep any given split, and set about a tenth of the subjects aside if it has no validation cases.

    `values` has each case's label values: validation needs some foreground, and must not take a class's only subject.
    """
    given = {case.subject: case.role for case in cases if case.role}
    cases = [replace(case, role=case.role or given.get(case.subject, TRAIN)) for case in cases]
    if any(case.role == VALIDATION for case in cases):
        return cases
    if len(subjects := dict.fromkeys(case.subject for case in cases if case.role == TRAIN)) < 2:
        raise MpvError(
            f"Training needs two subjects, one of them for validation, but has only "
            f"{listed(subjects) or 'test cases'}. Add scans, or correct the grouping with --subjects."
        )
    return with_validation(cases, values, seed, subjects)


def with_validation(cases: list[Case], values: Mapping[str, set[int]], seed: int, free: Collection[str]) -> list[Case]:
    """Move `free` subjects from training to validation, until that has its share of them all."""
    classes: dict[str, set[int]] = defaultdict(set)
    for case in without_tests(cases):
        classes[case.subject] |= values[case.name]
    chosen = sorted({case.subject for case in cases if case.role == VALIDATION})
    order = [str(subject) for subject in np.random.default_rng(seed).permutation(sorted(classes.keys() - set(chosen)))]
    for _ in range(max(1, round(VALIDATION_SHARE * len(classes))) - len(chosen)):
        holders = np.unique([value for subject in order for value in classes[subject]], return_counts=True)
        scarce = set(holders[0][holders[1] == 1].tolist())
        covered = set().union(*(classes[subject] for subject in chosen))
        if len(order) > 1 and (candidates := [subject for subject in order if subject in free]):
            best = min(candidates, key=lambda s: (bool(classes[s] & scarce), -len(classes[s] - covered)))
            chosen.append(order.pop(order.index(best)))
    return [replace(case, role=VALIDATION) if case.subject in chosen else case for case in cases]


def folds_of(cases: list[Case], count: int, seed: int) -> list[list[Case]]:
    """Each fold's roles. Every subject is tested once; the next fold's subjects, about a fifth of all, validate."""
    from sklearn.model_selection import KFold  # Deferred: it is slow to load.

    subjects = sorted({case.subject.casefold() for case in cases})
    if not 2 <= count <= len(subjects) or len(subjects) - math.ceil(len(subjects) / count) < 2:
        raise MpvError(
            f"{len(subjects)} subjects cannot make {count} folds. Use from 2 folds up to one for each subject, "
            "leaving each fold two subjects for training and validation."
        )
    # GroupKFold's own shuffle draws another order from the same seed, which would change stored studies' folds.
    shuffled = np.random.default_rng(seed).permutation(subjects)
    parts = [shuffled[tested].tolist() for _, tested in KFold(count).split(shuffled)]
    folds = []
    for number, tested in enumerate(parts):
        rest = [subject for part in parts[number + 1 :] + parts[:number] for subject in part]
        validating = len(parts[(number + 1) % count]) if count == 5 else max(1, round(len(subjects) / 5))
        roles = dict.fromkeys(rest[: min(validating, len(rest) - 1)], VALIDATION) | dict.fromkeys(tested, TEST)
        folds.append([replace(case, role=roles.get(case.subject.casefold(), TRAIN)) for case in cases])
    return folds


def leaks(cases: list[Case], digests: Mapping[str, str]) -> list[str]:
    """Subjects, and identical scans, that are or could come to be on both sides of a split."""

    def groups(key: Callable[[Case], str]) -> list[list[Case]]:
        grouped = defaultdict(list)
        for case in cases:
            grouped[key(case)].append(case)
        return [group for name, group in grouped.items() if name]

    def named(group: list[Case]) -> str:
        return listed(f"{case.name} ({case.role})" if case.role else case.name for case in group)

    return [
        f"Subject {group[0].subject} has cases in more than one role: {named(group)}. Give them one role, "
        "or list them as different subjects."
        for group in groups(lambda case: case.subject.casefold())
        if len({case.role for case in group} - {""}) > 1
    ] + [
        f"{named(group)} are the same scan, which must not be on both sides of a split. "
        "Remove the copies, or list them as one subject."
        for group in groups(lambda case: digests.get(case.name, ""))
        if len({case.subject for case in group}) > 1 and len({case.role or case.subject for case in group}) > 1
    ]


def without_tests(cases: list[Case]) -> list[Case]:
    return [case for case in cases if case.role != TEST]
