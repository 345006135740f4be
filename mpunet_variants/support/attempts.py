"""Work on many cases, where one bad case does not stop the others."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import progress
from mpunet_variants.support.machine import cores, threaded

Result = TypeVar("Result")
MOST_THREADS = 4
MOST_VOXELS_AT_ONCE = 2**30  # of all cases in memory together: a few gigabytes


def attempt_each(
    title: str, work: Callable[[str], Result], voxels: Mapping[str, int], problems: list[str]
) -> Iterator[tuple[str, Result]]:
    """Yield each case of `voxels` with its result, in order. A case's `MpvError` joins `problems` instead."""

    def attempt(case: str) -> Result | MpvError:
        try:
            return work(case)
        except MpvError as error:
            return MpvError(str(error))  # without the traceback, which holds on to the voxels

    fitting = MOST_VOXELS_AT_ONCE // max(voxels.values(), default=1)
    outcomes = threaded(attempt, voxels, max(1, min(cores(), MOST_THREADS, fitting)))
    with progress(title) as update:
        for done, (case, outcome) in enumerate(zip(voxels, outcomes, strict=True), 1):
            if isinstance(outcome, MpvError):
                problems.append(str(outcome))
            else:
                yield case, outcome
            update(done / len(voxels), case)
