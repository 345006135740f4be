"""Settings and splits in a sentence."""

from collections import Counter

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.pool import for_training
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed


def describe_split(cases: list[Case], pool: list[Case]) -> str:
    counts, free = sorted(Counter(case.role for case in cases).items()), len(for_training(pool, cases))
    parts = [f"{count} {role}" for role, count in counts] + [f"{free} unlabelled"] * bool(pool)
    held_out = f" Another {len(pool) - free} unlabelled scans are of validation or test subjects, and are not used."
    return f"Split: {listed(parts)}." + held_out * (free < len(pool))


def describe_plan(settings: Settings) -> str:
    planes = settings.planes
    if planes.pictures:
        return f"{settings.network.core} ({settings.preset}), crops of {settings.crop} x {settings.crop} pixels"
    return (
        f"{settings.network.core} ({settings.preset}), views: {len(planes.views)}, "
        f"slices of {settings.crop} x {settings.crop} pixels at {planes.pixel_mm:.3g} mm"
        + (", CT in a window of {:g} to {:g} HU".format(*planes.window) if planes.window else "")
    )


def describe_budget(minutes: float | None, steps: int | None) -> str:
    if steps:
        return f"training takes {steps} steps"
    return (
        f"training takes {minutes:g} minutes"
        if minutes
        else "training runs until validation stalls (days, at full size)"
    )
