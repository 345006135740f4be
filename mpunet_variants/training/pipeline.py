"""One training from start to model: the scout, the network, the fusion, and a last phase on all scans."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from mpunet_variants.cohort.cache import Cache, CaseProperties
from mpunet_variants.inference.localiser import localiser_priors
from mpunet_variants.inference.model_file import LOCALISER, LOCALISER_WEIGHTS, NETWORK, WEIGHTS, packed
from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.networks.assembly import set_head_bias
from mpunet_variants.networks.backend import ON_GPU
from mpunet_variants.networks.onnx_export import to_onnx
from mpunet_variants.planes.region import Region, block_shape
from mpunet_variants.planning.plan import localiser_settings
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, progress, say
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.training.batches import VALIDATION_STREAM, Batches
from mpunet_variants.training.checkpoint import Progress
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.fine_tuning import match_polarity, matching_classes, transfer
from mpunet_variants.training.fusion_fit import choose_fusions
from mpunet_variants.training.fusion_samples import FusionSamples, collect_samples
from mpunet_variants.training.island_rules import dice_gains, learn_rules, without_losses
from mpunet_variants.training.localiser import choose_margins, coarse_case, safe_shares
from mpunet_variants.training.loop import Budget, Loop, non_finite
from mpunet_variants.training.trainer import Trainer
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.preprocessing import prepared
from mpunet_variants.volumes.volume import Image

EXIT_SECONDS = 3.0  # writing the model and the plot, and Python's exit
FUSION_SECONDS = 1.5
VALIDATION_SHARE = 0.04  # of a time budget; further validation scans are then left out
PREDICTION_COST = 0.25  # of a training step's time, per pixel
SEARCHED_PIXELS = 0.3  # about the share of a view that boxes cover after a search
SCOUT_STEP_RATIO = 2  # a scout's step is about this many times quicker
MARGIN_SCANS = 8  # validation scans, topped up with training scans
LAST_STRENGTH = 0.4  # of the augmentation: the network ends on slices like those that it will be given
LEAST_GAIN = 0.005  # of a fitted fusion; a smaller one does not outlast the last phase
POLARITY_BATCHES = 12  # of two slices, which always fit in memory
VOTES_BYTES = 96 * 2**20
RULE_SCANS, RULE_VOXELS = 200, 1e9  # rules for islands are learnt from no more than this, which takes a few seconds
RULE_SCANS_OF_CLASS = 20  # unless a rare class needs further scans


@dataclass
class Stages:
    settings: Settings
    cache: Cache
    training: list[CaseProperties]
    validation: list[CaseProperties]
    checkpointer: Checkpointer
    after_epoch: Callable[[Progress], object]

    def __post_init__(self) -> None:
        if self.settings.planes.pictures:
            self.training, self.validation = (list(map(self._prepared, s)) for s in (self.training, self.validation))

    def _prepared(self, scan: CaseProperties) -> CaseProperties:
        planes = self.settings.planes
        name = digest_text(planes.clahe, planes.detail_radius)[:8]
        return self.cache.derived(scan, name, partial(prepared, planes=planes))

    def run(self) -> tuple[int, dict[str, bytes]]:
        """Continue from the checkpointer's state. Return the number of parameters, and the model file's networks."""
        state = self.checkpointer.state
        if state.stage == "scout":
            self._train_scout()
            state.stage = "margins"
        priors = self._priors
        if state.stage == "margins":
            self._set_margins()
            self._learn_island_rules()
            state.stage = "main"
        trainer, state.main = self._trainer(self.settings, self.training, state.main, WEIGHTS)
        slices = Batches(self.cache, self.validation, priors, self.settings, strength=0)
        loop = self._loop(trainer, state.main, Budget(state.steps, self._deadline(state.main)), slices)
        if state.stage == "main":
            loop.run("Training", Batches(self.cache, self.training, priors, self.settings), until=1 - self._last_phase)
            loop.end_epoch()
            if best := self.checkpointer.arrays.pop("kept", None):
                trainer.network.set_weights(best)
            state.stage = "validation"
        if state.stage == "validation":
            self._validate(Runtime(self._exported(trainer, state.main)[0], self.settings))
            state.stage = "last"
        if self._last_phase:
            loop.validation = None  # its scans are now trained on
            loop.run(
                "Last phase", Batches(self.cache, self.training + self.validation, priors, self.settings, LAST_STRENGTH)
            )
            loop.end_epoch()
        networks = dict(zip((NETWORK, WEIGHTS), self._exported(trainer, state.main), strict=True))
        for name, content in zip(
            (LOCALISER, LOCALISER_WEIGHTS), self.checkpointer.arrays.get("scout", ()), strict=False
        ):
            networks[name] = content.tobytes()
        return trainer.network.count_params(), networks

    @property
    def _last_phase(self) -> float:
        return self.settings.training.last_phase * (self.settings.training.schedule == "linear")

    def _trainer(
        self, settings: Settings, scans: list[CaseProperties], state: Progress | None, member: str
    ) -> tuple[Trainer, Progress]:
        """`member` names any starting weights among the checkpointer's arrays."""
        trainer = Trainer(settings, mixed_precision=self.checkpointer.state.mixed_precision)
        if state:
            trainer.restore(self.checkpointer.arrays["trainer"])
        else:
            set_head_bias(trainer.network, _class_frequencies(scans, settings))
            self._adopt_weights(trainer, scans, member)
            state = Progress(batch_size=settings.training.batch_size, foreground=settings.training.foreground)
        if not ON_GPU and (size := trainer.batch_that_fits(state.batch_size)) < state.batch_size:
            say(f"Lowered the batch from {state.batch_size} to {size}, to fit the free memory.")
            state.batch_size = size

        def keep() -> None:
            self.checkpointer.arrays["trainer"] = _finite(trainer.state(), state)

        self.checkpointer.before_saving = keep
        return trainer, state

    def _adopt_weights(self, trainer: Trainer, scans: list[CaseProperties], member: str) -> None:
        origin, settings, main = self.checkpointer.state.origin, trainer.settings, member == WEIGHTS
        if not (origin and (weights := self.checkpointer.arrays.pop(member, None))):
            return
        old = origin.scout if origin.scout and not main else origin.settings
        classes = matching_classes(origin.settings.data, self.settings.data)
        facts = transfer(trainer.network, settings, weights, old, classes)
        slices = Batches(self.cache, scans, self._priors if main else {}, settings, strength=0)
        batches = [slices.draw((VALIDATION_STREAM, index), 2, 1) for index in range(POLARITY_BATCHES)]
        if inverted := match_polarity(trainer.network, settings, lambda: sum(trainer.scores(b)[1] for b in batches)):
            facts += f"; inverted to suit the contrast of channel {listed(inverted)}"
        say(f"Reused in the {'network' if main else 'coarse pass'}: {facts}.")

    def _loop(self, trainer: Trainer, state: Progress, budget: Budget, slices: Batches | None) -> Loop:
        def after_epoch() -> None:
            if state is self.checkpointer.state.main:
                self.after_epoch(state)

        return Loop(trainer, state, self.checkpointer.arrays, budget, slices, self.checkpointer.tick, after_epoch)

    def _exported(self, trainer: Trainer, state: Progress) -> tuple[bytes, bytes]:
        weights = _finite(trainer.network.get_weights(), state)
        return to_onnx(trainer.network), packed(weights)

    def _train_scout(self) -> None:
        state, share = self.checkpointer.state, self.settings.search.budget
        if not self.settings.search.block_mm:
            return
        settings = localiser_settings(self.settings)
        scans = list(threaded(self._coarse, self.training, cores()))
        trainer, state.scout = self._trainer(settings, scans, state.scout, LOCALISER_WEIGHTS)
        if state.minutes:
            end = time.monotonic() + (1 - state.scout.fraction) * share * 60 * state.minutes
            budget = Budget(deadline=lambda: end)
        else:
            budget = Budget(steps=round(share * SCOUT_STEP_RATIO * (state.steps or 10_000)) or 1)
        self._loop(trainer, state.scout, budget, None).run("Coarse pass", Batches(self.cache, scans, {}, settings))
        self.checkpointer.arrays["scout"] = [
            np.frombuffer(part, np.uint8) for part in self._exported(trainer, state.scout)
        ]

    def _coarse(self, scan: CaseProperties) -> CaseProperties:
        return coarse_case(self.cache, scan, self.settings)

    @cached_property
    def _priors(self) -> dict[str, CaseProperties]:
        """The trained scout's answer for each scan, by the scan's key."""
        if "scout" not in self.checkpointer.arrays:
            return {}
        graph = self.checkpointer.arrays["scout"][0].tobytes()
        scout, digest, priors = Runtime(graph, localiser_settings(self.settings)), digest_text(graph)[:16], {}
        scans = self.training + self.validation
        with progress("Applying the coarse pass") as update:
            for done, scan in enumerate(scans, 1):
                priors[scan.key] = self.cache.derived(self._coarse(scan), digest, partial(localiser_priors, scout))
                update(done / len(scans), "")
                self.checkpointer.tick()
        return priors

    def _hint(self, scan: CaseProperties) -> Image | None:
        return self.cache.scan(self._priors[scan.key]).image if self._priors else None

    def _set_margins(self) -> None:
        if not self.settings.search.block_mm:
            return
        shares, allowed = [], self._allowance() / 2
        unchecked = set(self.settings.data.classes)
        for index, scan in enumerate(self.validation + self.training):
            wanted = index < 2 or (allowed > 0 and index < max(MARGIN_SCANS, len(self.validation)))
            if wanted or unchecked & set(scan.values):  # a rare class must not go untested
                began, priors = time.monotonic(), self.cache.scan(self._priors[scan.key]).image
                shares.append(safe_shares(priors, self.cache, scan, self.settings))
                unchecked -= set(scan.values)
                allowed -= time.monotonic() - began
                self.checkpointer.tick()
        self.checkpointer.state.margins = choose_margins(shares)
        if not self.checkpointer.state.margins:
            say("The coarse pass missed structures or saved too little, so this model predicts whole scans.")

    def _learn_island_rules(self) -> None:
        # In a picture, a structure that leaves the plane and returns has any number of components.
        if not self.settings.training.remove_islands or self.settings.planes.pictures:
            return
        classes, chosen, voxels = self.settings.data.classes, list[CaseProperties](), 0
        shown: Counter[int] = Counter()
        for index in np.random.default_rng(self.settings.seed).permutation(len(self.training)):
            scan = self.training[index]
            rare = any(shown[value] < RULE_SCANS_OF_CLASS for value in scan.values if value in classes)
            if rare or (len(chosen) < RULE_SCANS and voxels < RULE_VOXELS):
                chosen.append(scan)
                shown.update(scan.values)
                voxels += scan.grid.size
        references = ((self._reference(scan), scan.grid) for scan in chosen)
        self.checkpointer.state.postprocessing = learn_rules(references, len(classes))

    def _reference(self, scan: CaseProperties) -> np.ndarray:
        """Its labels as class indices."""
        labels, data = self.cache.scan(scan).labels, self.settings.data
        return np.asarray(labels.lookup(data.classes, data.ignore_label)[labels.indices])

    def _allowance(self) -> float:
        minutes = self.checkpointer.state.minutes
        return VALIDATION_SHARE * 60 * minutes if minutes else np.inf

    def _deadline(self, main: Progress) -> Callable[[], float] | None:
        """When the steps must end, to leave time for what follows them."""
        state, planes, end = self.checkpointer.state, self.settings.planes, self.checkpointer.deadline
        if end is None:
            return None
        volumes = np.array([scan.grid.size * scan.grid.voxel_mm3 for scan in self.validation])
        pixels = len(planes.views) * volumes / (planes.pixel_mm**2 * planes.step_mm)
        pixels *= planes.passes * (self.settings.crop / (planes.patch_stride or self.settings.crop)) ** 2
        crops = pixels * (SEARCHED_PIXELS if state.margins else 1.5) / self.settings.crop**2  # 1.5: padding
        first, every = float(crops[0]), float(crops.sum())

        def deadline() -> float:
            if state.stage == "last":
                return end - EXIT_SECONDS
            per_crop = PREDICTION_COST * main.step_seconds / max(1, main.step - 1) / main.batch_size
            validation = max(first * per_crop, min(every * per_crop, self._allowance())) + FUSION_SECONDS
            return end - EXIT_SECONDS - min(validation, 30 * (state.minutes or 0))  # steps keep half the budget

        return deadline

    def _validate(self, runtime: Runtime) -> None:
        """Predict whole validation scans, to fit the fusion and to check the rules for islands."""
        state, stored = self.checkpointer.state, self.checkpointer.arrays.setdefault("votes", [])
        gains = self.checkpointer.arrays.setdefault("island_gains", [])
        parts = len(FusionSamples._fields)
        with progress("Validating") as update:
            for done in range(len(stored) // parts, len(self.validation)):
                if done and state.validation_seconds * (done + 1) / done > self._allowance():
                    break
                began, scan = time.monotonic(), self.cache.scan(self.validation[done])
                reference = self._reference(self.validation[done])
                priors = self._hint(self.validation[done])
                region = self._region(scan.image.grid, priors)
                most_bytes = VOTES_BYTES // len(self.validation)
                scan_votes, prediction = collect_samples(runtime, scan.image, priors, reference, region, most_bytes)
                stored += scan_votes
                if state.postprocessing:
                    gains.append(dice_gains(state.postprocessing, prediction, reference, scan.image.grid))
                state.validation_seconds += time.monotonic() - began
                update((done + 1) / len(self.validation), "")
                self.checkpointer.tick()
        votes = [FusionSamples(*stored[index : index + parts]) for index in range(0, len(stored), parts)]
        planes = self.settings.planes
        # A picture has nothing to fuse, and its probabilities are reported as the network gives them.
        least_gain = np.inf if planes.pictures else LEAST_GAIN if self._last_phase else 0
        state.fusions, state.validation = choose_fusions(
            votes, least_gain=least_gain, thick_slices=planes.stored_slices
        )
        if state.postprocessing:
            state.postprocessing = without_losses(state.postprocessing, gains)
        del self.checkpointer.arrays["votes"], self.checkpointer.arrays["island_gains"]

    def _region(self, grid: Grid, priors: Image | None) -> Region:
        margins, block_mm = self.checkpointer.state.margins, self.settings.search.block_mm
        if not (margins and block_mm and priors):
            return Region.whole(grid)
        return Region.from_mask(grid, block_shape(grid, block_mm), margins.mask(priors))


def _finite(arrays: list[np.ndarray], state: Progress) -> list[np.ndarray]:
    if not all(np.isfinite(array).all() for array in arrays):
        raise non_finite(state.step)
    return arrays


def _class_frequencies(scans: list[CaseProperties], settings: Settings) -> np.ndarray:
    counts = [dict(zip(scan.values, scan.counts, strict=True)) for scan in scans]
    voxels = sum(scan.grid.size for scan in scans)
    shares = [sum(scan.get(value, 0) for scan in counts) / voxels for value in settings.data.classes]
    return np.array([1 - sum(shares), *shares])
