"""The training loop: steps, epochs and the learning rate's schedule."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from mpunet_variants.networks.onnx_export import to_onnx
from mpunet_variants.support.console import progress, say
from mpunet_variants.support.machine import cores
from mpunet_variants.training.batches import TRAINING_STREAM, VALIDATION_STREAM, Batch, Batches
from mpunet_variants.training.budget import Budget
from mpunet_variants.training.checkpoint import Progress
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.fusion_samples import dice_of
from mpunet_variants.training.mixing import MixedBatches
from mpunet_variants.training.rounds import Rounds
from mpunet_variants.training.trainer import OutOfMemoryError, Trainer, non_finite, smaller_batch

CORES_PER_SAMPLER = 4
WARM_UP = 0.03  # of the schedule
AVERAGED_SHARE, AVERAGE_EVERY = 0.08, 8  # of the steps before a pause; steps


@dataclass
class Loop:
    trainer: Trainer
    state: Progress
    checkpointer: Checkpointer
    budget: Budget
    after_epoch: Callable[[Progress], object] = lambda _: None
    rounds: Rounds | None = None  # where there are unlabelled scans

    def run(self, title: str, batches: Batches, validation: Batches | None = None, until: float = 1) -> None:
        """Train until that fraction of the schedule, or until validation stalls."""
        state, pause = self.state, 1 - self.trainer.settings.training.last_share
        ahead: dict[tuple[int, int, float], Future[Batch]] = {}
        samplers = math.ceil(cores() / CORES_PER_SAMPLER)
        with ThreadPoolExecutor(samplers) as sampler, progress(title) as update:

            def order(step: int) -> Future[Batch]:
                key = step, state.batch_size, state.foreground
                return ahead.get(key) or ahead.setdefault(
                    key, sampler.submit(source.draw, (TRAINING_STREAM, step), *key[1:])
                )

            source: Batches | MixedBatches = batches
            previous, is_mixed = time.monotonic(), False
            while state.fraction < until and not self._stalled():
                if self.rounds and (not is_mixed or self.rounds.is_over(state.fraction)):
                    wait(ahead.values())
                    ahead.clear()
                    source = self._mixed(self.rounds, batches, lambda note: update(self._shown_fraction(), note))
                    previous, is_mixed = time.monotonic(), True
                began = time.monotonic()
                batch = order(state.step).result()
                for key in [key for key in ahead if key[0] <= state.step]:
                    del ahead[key]
                for later in range(samplers):
                    order(state.step + 1 + later)
                state.waiting_seconds += time.monotonic() - began
                if not self._step(batch):
                    continue
                now = time.monotonic()
                if state.step > 1:  # the first step builds the graph
                    state.step_seconds += now - began
                state.fraction = self.budget.advanced(state, max(1e-4, now - previous))
                previous = now
                pausing = state.fraction > (1 - AVERAGED_SHARE) * pause and until == pause < 1
                if state.step % AVERAGE_EVERY == 0 and (
                    pausing or (self.rounds and self.rounds.averages(state.fraction))
                ):
                    self._average_weights()
                if len(state.epoch_losses) * state.batch_size >= self.trainer.settings.training.epoch_slices:
                    self._end_epoch(validation)
                update(self._shown_fraction(), self._note())
                self.checkpointer.tick(self.trainer.state)
        self._end_epoch(validation)

    def take_kept_weights(self) -> None:
        """Go on from the best weights, or from their running mean."""
        checkpoint = self.checkpointer.checkpoint
        if checkpoint.kept_weights:
            self.trainer.network.set_weights(checkpoint.kept_weights)
        checkpoint.kept_weights, checkpoint.variables = [], self.trainer.state()
        self.state.averaged = 0

    def _mixed(self, rounds: Rounds, labelled: Batches, tell: Callable[[str], object]) -> Batches | MixedBatches:
        if rounds.is_over(self.state.fraction):
            self.take_kept_weights()
            rounds.begin(to_onnx(self.trainer.network), self.state.fraction)
        return rounds.mixed(labelled, tell)

    def _step(self, batch: Batch) -> bool:
        state = self.state
        try:
            loss = self.trainer.step(batch, self._learning_rate())
        except OutOfMemoryError:
            state.batch_size = smaller_batch(state.batch_size)
            say(f"Out of memory; trying batches of {state.batch_size}.")
            return False
        if not math.isfinite(loss):
            raise non_finite()
        state.step += 1
        state.epoch_losses.append(loss)
        return True

    def _average_weights(self) -> None:
        """A schedule that pauses early leaves noisy weights; their mean is much like the final ones."""
        self.state.averaged += 1
        weights = self.trainer.network.get_weights()
        means = self.checkpointer.checkpoint.kept_weights or weights
        self.checkpointer.checkpoint.kept_weights = [
            mean + (new - mean) / self.state.averaged for mean, new in zip(means, weights, strict=True)
        ]

    def _learning_rate(self) -> float:
        training, fraction = self.trainer.settings.training, self.state.fraction
        if training.schedule == "plateau":
            return training.learning_rate * self.state.rate_factor
        return training.learning_rate * min(0.1 + fraction / WARM_UP, 1 - fraction)

    def _stalled(self) -> bool:
        training, state = self.trainer.settings.training, self.state
        over = state.stalled_epochs >= training.patience or len(state.history) >= training.max_epochs
        return training.schedule == "plateau" and over

    def _shown_fraction(self) -> float:
        training = self.trainer.settings.training
        done = len(self.state.history) + len(self.state.epoch_losses) * self.state.batch_size / training.epoch_slices
        return max(self.state.fraction, done / training.max_epochs if training.schedule == "plateau" else 0)

    def _note(self) -> str:
        last = self.state.history[-1] if self.state.history else {}
        shown = (
            f", {name.replace('_', ' ')} {last[name]:.3f}" for name in ("loss", "validation_dice") if last.get(name)
        )
        return f"step {self.state.step}" + "".join(shown)

    def _end_epoch(self, validation: Batches | None) -> None:
        state = self.state
        if not state.epoch_losses:
            return
        rate, dice = self._learning_rate(), self._validate(validation) if validation else None
        row = {"epoch": len(state.history) + 1, "step": state.step, "minutes": state.step_seconds / 60}
        state.history.append(
            row | {"loss": float(np.mean(state.epoch_losses)), "learning_rate": rate, "validation_dice": dice}
        )
        state.epoch_losses = []
        self.after_epoch(state)

    def _validate(self, validation: Batches) -> float:
        """Score validation slices and, under the plateau schedule, act on the score."""
        training, state = self.trainer.settings.training, self.state
        plateau = training.schedule == "plateau"
        counts: list[tuple[np.ndarray, float]] = []
        for index in range(math.ceil(training.validation_slices / state.batch_size)):
            if counts and self.budget.deadline and time.monotonic() > self.budget.deadline():
                break
            # Fixed slices draw a smoother curve; the paper draws new ones.
            seed = VALIDATION_STREAM, len(state.history) if plateau else 0, index
            counts.append(self.trainer.scores(validation.draw(seed, state.batch_size, training.foreground)))
        confusion, loss = (np.mean(part, axis=0) for part in zip(*counts, strict=True))
        reference = confusion.sum(axis=1)[1:]
        dice = float(np.mean(dice_of(confusion)[reference > 0])) if reference.any() else 0.0
        if plateau:
            recall = np.diag(confusion)[1:][reference > 0] / reference[reference > 0]
            state.foreground = max(0.01, 1 - float(recall.sum()) / max(1, len(recall)))
            score = dice if training.monitor == "dice" else -float(loss)
            if state.best_score is None or score > state.best_score:
                state.stalled_epochs, state.best_score = 0, score
                self.checkpointer.checkpoint.kept_weights = self.trainer.network.get_weights()
            else:
                state.stalled_epochs += 1
                state.rate_factor *= 1 if state.stalled_epochs % training.plateau_epochs else training.plateau_factor
        return dice
