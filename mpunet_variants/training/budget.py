"""Share a training's time between its steps and what follows them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpunet_variants.training.checkpoint import Progress, State
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.volumes.grid import Grid

EXIT_SECONDS = 4.0  # the 8-bit copy, writing the model and the plot, and Python's exit
FUSION_SECONDS = 1.5
VALIDATION_SHARE = 0.04  # of a time budget; further validation scans are then left out
LATE_VALIDATION = 0.5  # after a longer last phase, the network is no longer the one that was validated
AGREEMENT_SCANS = 9
PREDICTION_COST = 0.25  # of a training step's time, per pixel
LOCALISED_PIXELS, PADDED_PIXELS = 0.3, 1.5  # about the share of a view that boxes cover, with a localiser and without
LOCALISER_STEP_RATIO = 2  # its step is about this many times quicker


@dataclass(frozen=True)
class Budget:
    """Where a schedule ends: at a step, at a moment of `time.monotonic`, or not at all."""

    steps: int | None = None
    deadline: Callable[[], float] | None = None

    def advanced(self, progress: Progress, seconds: float) -> float:
        """The schedule's fraction after a step of `seconds`. What is left of it stretches over what is left."""
        if self.steps:
            left = self.steps - progress.step
        elif self.deadline:
            left = int((self.deadline() - time.monotonic()) / seconds + 0.5)
        else:
            return progress.fraction
        return 1.0 if left <= 0 else progress.fraction + (1 - progress.fraction) / (left + 1)


def validation_seconds(state: State) -> float:
    return VALIDATION_SHARE * 60 * state.minutes if state.minutes else np.inf


def localiser_budget(state: State, progress: Progress) -> Budget:
    share = state.settings.search.budget
    if not state.minutes:
        return Budget(steps=round(share * LOCALISER_STEP_RATIO * (state.steps or 10_000)) or 1)
    end = time.monotonic() + (1 - progress.fraction) * share * 60 * state.minutes
    return Budget(deadline=lambda: end)


def prediction_steps(grid: Grid, state: State, views: int) -> float:
    """About how many training steps take as long as predicting one scan."""
    settings, planes = state.settings, state.settings.planes
    pixels = (
        (views + len(planes.spins) * planes.stored_slices)
        * grid.size
        * grid.voxel_mm3
        / (planes.pixel_mm**2 * planes.step_mm)
    )
    pixels *= planes.passes * (settings.crop / (planes.patch_stride or settings.crop)) ** 2
    pixels *= 1 + (planes.whole_slices and settings.augmentation.mirror)
    pixels *= LOCALISED_PIXELS if state.margins else PADDED_PIXELS
    return PREDICTION_COST * pixels / (settings.crop**2 * (state.main or settings.training).batch_size)


def main_deadline(data: TrainingData, checkpointer: Checkpointer) -> Callable[[], float] | None:
    """When the steps must end, to leave time for what follows them."""
    state, end = checkpointer.checkpoint.state, checkpointer.deadline
    main = state.main
    if end is None or main is None:
        return None
    steps = [prediction_steps(case.grid, state, len(data.settings.planes.views)) for case in data.validation] or [0]

    def deadline() -> float:
        first, every = np.multiply([steps[0], sum(steps)], main.step_seconds / max(1, main.step - 1)).tolist()
        validation = 0.0
        if state.stage != "last":
            validation += max(first, min(every, validation_seconds(state))) + FUSION_SECONDS
        if state.round and data.settings.training.last_share > LATE_VALIDATION:
            validation += min(AGREEMENT_SCANS * first, first + validation_seconds(state) / 2)
        return end - EXIT_SECONDS - min(validation, 30 * (state.minutes or 0))  # steps keep half the budget

    return deadline
