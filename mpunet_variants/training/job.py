"""One model's training, from its checkpoint or from nothing, for a project or a fold."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import TRAIN, VALIDATION, Case
from mpunet_variants.cohort.fingerprint import fingerprint_of
from mpunet_variants.cohort.layouts import has_channel_files, shared_contrasts
from mpunet_variants.cohort.pool import for_training
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.reading import errors_about
from mpunet_variants.inference.localiser import Localiser
from mpunet_variants.inference.model_file import (
    LOCALISER,
    LOCALISER_WEIGHTS,
    NETWORK,
    QUANTISED,
    WEIGHTS,
    Manifest,
    ModelFile,
    TrainingRun,
    model_bytes,
)
from mpunet_variants.planes.views import check_extent
from mpunet_variants.planning.descriptions import describe_budget, describe_plan
from mpunet_variants.planning.plan import localiser_settings
from mpunet_variants.planning.project import CASES, CHECKPOINT, CONFIG, MODEL_NAME, UNLABELLED, check_schedule
from mpunet_variants.settings.config_file import changed, differences
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, say, warn
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.machine import cores, nvidia_gpus
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import table_bytes
from mpunet_variants.synthesis.synthesiser import Synthesiser
from mpunet_variants.training.checkpoint import Checkpoint, Exported, State
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.history import HISTORY, HISTORY_PLOT
from mpunet_variants.training.in_effect import edits_since, in_effect
from mpunet_variants.training.rounds import POOL, NothingToLearnError, Pool
from mpunet_variants.training.starting_model import StartingModel

KEPT_WITHOUT_LABELS = "planes.views", "planes.context", "search.", "data.channels"


def discard_checkpoint(folder: Path) -> None:
    """It is saved too often to be stamped; one that opens is mpv's own."""
    if (folder / CHECKPOINT).exists():
        try:
            Checkpoint.load(folder / CHECKPOINT)
        except MpvError:
            OutputFolder(folder).set_aside(CHECKPOINT)
        else:
            (folder / CHECKPOINT).unlink()


def discard_training(folder: Path) -> None:
    """Delete a training's checkpoint, model and history, as far as they are mpv's own."""
    discard_checkpoint(folder)
    for name in (MODEL_NAME, HISTORY, HISTORY_PLOT):
        OutputFolder(folder).remove(name)
    if (folder / MODEL_NAME).exists():  # format 1 kept no record of it
        OutputFolder(folder).set_aside(MODEL_NAME)


def check_budget(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and steps is not None:
        raise MpvError("Give --minutes or --steps, not both.")
    if any(value is not None and not 0 < value < math.inf for value in (minutes, steps)):
        raise MpvError("--minutes and --steps must be above 0.")


@dataclass
class Job:
    """The training of one model into one folder, from cases that have been checked and cached."""

    folder: Path
    settings: Settings
    cases: list[Case]  # none, to adapt `start` to the unlabelled scans
    case_properties: dict[str, CaseProperties]
    cache: Cache
    start: StartingModel | None = None
    # A fold's settings are planned anew each time. Against an earlier release's, only these keys must still agree.
    chosen_keys: Collection[str] | None = None
    synthesiser: Synthesiser = field(default_factory=Synthesiser)
    unlabelled: list[Case] = field(default_factory=list)  # those of subjects that are held out are not used

    def __post_init__(self) -> None:
        self.unlabelled = for_training(self.unlabelled, self.cases)
        # Sorting the table must not change the run.
        self.cases = sorted(without_tests(self.cases), key=lambda case: case.name)
        self._training, self._validation = (
            [self.case_properties[case.name] for case in self.cases if case.role == role]
            for role in (TRAIN, VALIDATION)
        )
        keys = [[case.key for case in cases] for cases in (self._training, self._validation)]
        self.data_digest = digest_text(keys + [[case.name for case in self.unlabelled]] * bool(self.unlabelled))

    def is_finished(self) -> bool:
        """Raises if the finished model belongs to other settings or data. Renamed classes reach it here."""
        if (self.folder / CHECKPOINT).exists() or not (self.folder / MODEL_NAME).exists():
            return False
        model, classes = ModelFile.open(self.folder), self.settings.data.classes
        self._check_unchanged(model.manifest.settings, model.manifest.run, MODEL_NAME)
        if model.manifest.settings.data.classes != classes:
            OutputFolder(self.folder).write(MODEL_NAME, model.renamed(classes))
            say(f"The classes of {model.path} are now called {listed(classes.values())}.")
        return True

    def run(self, minutes: float | None, steps: int | None, started: float) -> Manifest:
        """`started` is the `time.monotonic` from which `minutes` count."""
        resumed = self._resumed() if (self.folder / CHECKPOINT).exists() else None
        self._check_cases()
        # Deferred: mistakes show before this slow import.
        from mpunet_variants.networks.backend import GPU_FAILURE, ON_GPU, keras, on_device
        from mpunet_variants.training.pipeline import run_pipeline

        checkpoint = resumed or self._new_checkpoint(
            None if steps else minutes or self.settings.training.minutes, on_gpu=ON_GPU
        )
        state = checkpoint.state
        if minutes or steps:
            state.minutes, state.steps = minutes, steps
        device = f"{'GPU' if ON_GPU else f'CPU, cores: {cores()}'} ({keras.backend.backend()})"
        say(f"Device: {device}. {describe_plan(state.settings)}; {describe_budget(state.minutes, state.steps)}.")
        if GPU_FAILURE:
            warn(f"The GPU failed, so training goes on with the CPU: {GPU_FAILURE}")
        elif nvidia_gpus() and not ON_GPU:
            warn("This machine has a GPU, but training is not using it. Install the `gpu` extra.")
        if resumed:
            say(f"Resuming from step {state.main.step if state.main else 0}, after {state.seconds:.0f} s.")
        files, checkpointer = OutputFolder(self.folder), Checkpointer(self.folder / CHECKPOINT, checkpoint, started)
        with checkpointer.signals_deferred(), on_device():
            checkpointer.save()  # from here on, `mpv train` continues this run rather than finding an older model
            data = TrainingData(state.settings, self.cache, self._training, self._validation, {}, self.synthesiser)
            pool = Pool(self.unlabelled, self.folder / POOL, {scan.digest for scan in self.case_properties.values()})
            try:
                trained = run_pipeline(
                    data, pool, checkpointer, lambda p: files.write(HISTORY, table_bytes(p.history), durable=False)
                )
            except NothingToLearnError:  # resuming could only end in the same way
                discard_checkpoint(self.folder)
                pool.clear()
                raise
            manifest = self._manifest(checkpointer, trained.parameters, trained.pseudo_labelled, device)
            members = dict(zip((NETWORK, WEIGHTS), trained.network, strict=True))
            members |= dict(zip((LOCALISER, LOCALISER_WEIGHTS), checkpoint.localiser or (), strict=False))
            if trained.quantised:
                members[QUANTISED], manifest = trained.quantised, manifest.model_copy(update={"quantised": True})
            files.write(MODEL_NAME, model_bytes(manifest, members))
            (self.folder / CHECKPOINT).unlink()
            pool.clear()
        if state.minutes and (taken := checkpointer.seconds / 60) > state.minutes + 1 / 60:
            warn(f"Start-up and validation did not fit in {state.minutes:g} minutes; it took {taken:.1f}.")
        return manifest

    def _new_checkpoint(self, minutes: float | None, *, on_gpu: bool) -> Checkpoint:
        origin, weights, localiser_weights, file = self.start or (None, [], [], None)
        scale = self.settings.training.gpu_scale if on_gpu else 1
        wider = not (on_gpu or origin) and (minutes or 0) >= (self.settings.training.wider_from_minutes or math.inf)
        state = State(
            settings=in_effect(self.settings, scale, origin, wider=wider),
            origin=origin,
            data_digest=self.data_digest,
            minutes=self.settings.training.minutes,
            steps=None,
            scale=scale,
            wider=wider,
            mixed_precision=on_gpu,
        )
        if self.cases or not file:
            return Checkpoint(state, list(weights), list(localiser_weights))
        # Only labels could improve on its localiser, its fusion and its rules for islands.
        theirs = state.adapted = file.manifest
        if altered := [
            key for key in differences(state.settings, theirs.settings) if key.startswith(KEPT_WITHOUT_LABELS)
        ]:
            raise MpvError(
                f"Without labels, these must stay as the model has them: {listed(altered)}. Undo that in {CONFIG}."
            )
        state.stage, state.fusions, state.postprocessing = "main", theirs.fusions, theirs.postprocessing
        if not theirs.localiser:
            return Checkpoint(state, list(weights))
        state.margins, state.sides = theirs.localiser.margins, theirs.localiser.sides
        return Checkpoint(state, list(weights), localiser=Exported(file.read(LOCALISER), file.read(LOCALISER_WEIGHTS)))

    def _resumed(self) -> Checkpoint:
        """With the class names and the budget that the settings have now."""
        checkpoint = Checkpoint.load(self.folder / CHECKPOINT)
        state, minutes = checkpoint.state, self.settings.training.minutes
        self._check_unchanged(state.settings, state, CHECKPOINT)
        if minutes != state.settings.training.minutes:
            state.minutes, state.steps = minutes, None
        state.settings = changed(state.settings, classes=self.settings.data.classes, minutes=minutes)
        return checkpoint

    def _check_unchanged(self, used: Settings, run: State | TrainingRun, name: str) -> None:
        if self.start and self.start.origin.digest != (run.origin.digest if run.origin else None):
            raise MpvError(f"{self.folder / name} did not start from that model. To replace it, add --restart.")
        keys = edits_since(self.settings, used, run)
        if self.chosen_keys is not None and used.format < self.settings.format:
            keys = {key for key in keys if key in self.chosen_keys or key.startswith(("data.", "seed"))}
        if keys or run.data_digest != self.data_digest:
            tables = f"{CASES} or {UNLABELLED}" if self.unlabelled else CASES
            what = f"settings in {CONFIG} ({listed(sorted(keys))})"
            what = what if run.data_digest == self.data_digest else f"scans, labels or roles in {tables}"
            raise MpvError(
                f"The {what} have changed since {self.folder / name} was made. "
                "Undo the change, or train again from nothing with --restart."
            )

    def _check_cases(self) -> None:
        data, values = self.settings.data, set[int]()
        check_schedule(self.settings, self.unlabelled)
        for case in self.cases:
            values.update(self.case_properties[case.name].values)
            with errors_about(case.image[0]):
                check_extent(self.case_properties[case.name].grid, self.settings.planes)
        if unlisted := sorted(values - {*data.classes, data.ignore_label}):
            warn(f"The labels {listed(unlisted)} are not among the classes in {CONFIG}, so they are background.")

    def _manifest(
        self, checkpointer: Checkpointer, parameters: int, pseudo_labelled: list[CaseProperties], device: str
    ) -> Manifest:
        state = checkpointer.checkpoint.state
        assert state.main and state.validation
        settings, files, adapted = state.settings, self.cases or self.unlabelled, state.adapted
        scans = [self.case_properties[case.name] for case in self.cases] + pseudo_labelled
        masked = any(case.mask for case in self.cases if case.role == VALIDATION)
        fingerprint = fingerprint_of(
            scans,
            list(settings.data.classes),
            channel_files=all(map(has_channel_files, files)),
            contrasts=shared_contrasts(files),
        )
        if settings.synthesis.share:
            spacing_mm = settings.planes.pixel_mm / 3, settings.synthesis.thick_mm[1]
            fingerprint = fingerprint.of_synthesis(spacing_mm, settings.synthesis.sizes)
        return Manifest(
            settings=settings,
            fusions=state.fusions,
            localiser=Localiser(settings=localiser_settings(settings), margins=state.margins, sides=state.sides)
            if checkpointer.checkpoint.localiser
            else None,
            fingerprint=fingerprint,
            validation=state.validation.model_copy(update={"masked": masked}),
            postprocessing=state.postprocessing,
            least_agreement=adapted.least_agreement if adapted else 0,
            card=adapted.card.adapted() if adapted and adapted.card else None,
            run=TrainingRun(
                budget=(state.minutes, state.steps),
                steps=state.main.step,
                seconds=checkpointer.seconds,
                waiting_seconds=state.main.waiting_seconds,
                parameters=parameters,
                device=device,
                scale=state.scale,
                wider=state.wider,
                origin=state.origin,
                labelled=len(self.cases),
                unlabelled=len(state.round.used) if state.round else 0,
                data_digest=self.data_digest,
            ),
        )
