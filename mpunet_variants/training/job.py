"""One model's training, from its checkpoint or from nothing, for a project or a fold."""

from pathlib import Path

from mpunet_variants.cohort.cache import Cache, CaseProperties
from mpunet_variants.cohort.cases import TRAIN, VALIDATION, Case
from mpunet_variants.cohort.fingerprint import fingerprint_of
from mpunet_variants.cohort.layouts import has_channel_files
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.reading import errors_about
from mpunet_variants.inference.localiser import Localiser
from mpunet_variants.inference.model_file import (
    CHECKPOINT,
    MODEL_NAME,
    Manifest,
    ModelFile,
    Origin,
    TrainingRun,
    model_bytes,
)
from mpunet_variants.planes.views import check_extent
from mpunet_variants.planning.descriptions import describe_budget, describe_plan
from mpunet_variants.planning.plan import localiser_settings
from mpunet_variants.planning.project import CASES, CONFIG
from mpunet_variants.reports.history import history_plot
from mpunet_variants.settings.config_file import changed, differences
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, say, warn
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.machine import cores, nvidia_gpus
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import table_bytes
from mpunet_variants.training.checkpoint import Arrays, State, load_checkpoint
from mpunet_variants.training.checkpointer import Checkpointer

HISTORY, HISTORY_PLOT = "history.csv", "history.png"
FINE_TUNING_RATE = 0.3  # of the planned one: a few scans at the full rate undo what many taught


def discard_checkpoint(folder: Path) -> None:
    """It is saved too often to be stamped; one that opens is mpv's own."""
    if (folder / CHECKPOINT).exists():
        try:
            load_checkpoint(folder / CHECKPOINT)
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


class Job:
    """The training of one model into one folder, from cases that have been checked and stored."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        cases: list[Case],
        case_properties: dict[str, CaseProperties],
        cache: Cache,
        start: tuple[Origin, Arrays] | None = None,
    ) -> None:
        self.folder, self.settings, self.cache = folder, settings, cache
        self._origin: Origin | None = start[0] if start else None
        self._start_weights = start[1] if start else {}
        self.cases = sorted(cases, key=lambda case: case.name)  # sorting the table must not change the run
        self._case_properties = [case_properties[case.name] for case in self.cases]
        self.scans = {
            role: [case_properties[c.name] for c in self.cases if c.role == role] for role in (TRAIN, VALIDATION)
        }
        self.data_digest = digest_text([[scan.key for scan in scans] for scans in self.scans.values()])

    def is_finished(self) -> bool:
        if (self.folder / CHECKPOINT).exists() or not (self.folder / MODEL_NAME).exists():
            return False
        manifest = ModelFile.open(self.folder).manifest
        self._check_unchanged(manifest.settings, manifest.effort, MODEL_NAME)
        return True

    def rename_classes(self) -> None:
        """Give the finished model the names that its classes have in the settings now."""
        model, classes = ModelFile.open(self.folder), self.settings.data.classes
        if model.manifest.settings.data.classes != classes:
            OutputFolder(self.folder).write(MODEL_NAME, model.renamed(classes))
            say(f"The classes of {model.path} are now called {listed(classes.values())}.")

    def _check_unchanged(self, used: Settings, run: State | TrainingRun, name: str) -> None:
        if self._origin and self._origin != run.origin:
            raise MpvError(f"{self.folder / name} did not start from that model. To replace it, add --restart.")
        # Class names and the planned budget may change without making it another run.
        keys = set(differences(_in_effect(self.settings, run.scale, run.origin), used)) - {
            "training.minutes",
            "preset",
            "format",
        }
        keys -= {"data.classes"} if self.settings.data.classes.keys() == used.data.classes.keys() else set()
        if keys or run.data_digest != self.data_digest:
            what = f"settings in {CONFIG} ({listed(sorted(keys))})"
            what = what if run.data_digest == self.data_digest else f"scans, labels or roles in {CASES}"
            raise MpvError(
                f"The {what} have changed since {self.folder / name} was made. "
                "Undo the change, or train again from nothing with --restart."
            )

    def run(self, minutes: float | None, steps: int | None, started: float) -> Manifest:
        resumed = load_checkpoint(self.folder / CHECKPOINT) if (self.folder / CHECKPOINT).exists() else None
        if resumed:
            self._check_unchanged(resumed[0].settings, resumed[0], CHECKPOINT)
        for case, scan in zip(self.cases, self._case_properties, strict=True):
            with errors_about(case.image[0]):
                check_extent(scan.grid, self.settings.planes)
        self._warn_of_unlisted_labels()
        from mpunet_variants.networks.backend import ON_GPU, keras  # Deferred: mistakes show before this slow import.
        from mpunet_variants.training.pipeline import Stages

        state, arrays = resumed or self._new_state(on_gpu=ON_GPU)
        if minutes or steps:
            state.minutes, state.steps = minutes, steps
        elif self.settings.training.minutes != state.settings.training.minutes:  # edited since the checkpoint
            state.minutes, state.steps = self.settings.training.minutes, None
        state.settings = settings = _in_effect(self.settings, state.scale, state.origin)
        device = f"{'GPU' if ON_GPU else f'CPU, cores: {cores()}'} ({keras.backend.backend()})"
        say(f"Device: {device}. {describe_plan(settings)}; {describe_budget(state.minutes, state.steps)}.")
        if nvidia_gpus() and not ON_GPU:
            warn("This machine has a GPU, but training is not using it. Install the `gpu` extra.")
        if resumed:
            say(f"Resuming from step {state.main.step if state.main else 0}, after {state.seconds:.0f} s.")
        files = OutputFolder(self.folder)
        checkpointer = Checkpointer(self.folder / CHECKPOINT, state, arrays, started)
        with checkpointer.signals_deferred():
            checkpointer.save()  # from here on, `mpv train` continues this run rather than finding an older model
            parameters, networks = Stages(
                settings,
                self.cache,
                self.scans[TRAIN],
                self.scans[VALIDATION],
                checkpointer,
                lambda progress: files.write(HISTORY, table_bytes(progress.history), durable=False),
            ).run()
            assert state.main and state.validation
            files.write(HISTORY_PLOT, history_plot(state.main.history))
            manifest = Manifest(
                settings=settings,
                fusions=state.fusions,
                scout=Localiser(settings=localiser_settings(settings), margins=state.margins) if state.scout else None,
                seen=fingerprint_of(
                    self._case_properties,
                    list(settings.data.classes),
                    channel_files=all(map(has_channel_files, self.cases)),
                ),
                validation=state.validation,
                postprocessing=state.postprocessing,
                effort=TrainingRun(
                    budget=(state.minutes, state.steps),
                    steps=state.main.step,
                    seconds=checkpointer.seconds,
                    waiting_seconds=state.main.waiting_seconds,
                    parameters=parameters,
                    device=device,
                    scale=state.scale,
                    origin=state.origin,
                    data_digest=self.data_digest,
                ),
            )
            files.write(MODEL_NAME, model_bytes(manifest, networks))
            (self.folder / CHECKPOINT).unlink()
        if state.minutes and checkpointer.seconds > 60 * state.minutes + 1:
            warn(
                f"Start-up and validation did not fit in {state.minutes:g} minutes; it took {checkpointer.seconds / 60:.2g}."
            )
        return manifest

    def _new_state(self, *, on_gpu: bool) -> tuple[State, Arrays]:
        scale = self.settings.training.gpu_scale if on_gpu else 1
        return State(
            settings=_in_effect(self.settings, scale, self._origin),
            origin=self._origin,
            data_digest=self.data_digest,
            minutes=self.settings.training.minutes,
            steps=None,
            scale=scale,
            mixed_precision=on_gpu,
        ), dict(self._start_weights)

    def _warn_of_unlisted_labels(self) -> None:
        data = self.settings.data
        values = {value for scans in self.scans.values() for scan in scans for value in scan.values}
        if unlisted := values - {*data.classes, data.ignore_label}:
            warn(
                f"The labels {listed(sorted(unlisted))} are not among the classes in {CONFIG}, so they are background."
            )


def _in_effect(settings: Settings, scale: int, origin: Origin | None) -> Settings:
    """A GPU scales the network and the batch; a model to fine-tune brings its own network."""
    network, batch = settings.network, settings.training.batch_size
    scaled = changed(
        settings, width=network.width * scale, max_width=network.max_width * scale, batch_size=batch * scale
    )
    if not origin:
        return scaled
    gentler = changed(scaled, learning_rate=FINE_TUNING_RATE * settings.training.learning_rate)
    return gentler.model_copy(update={"network": origin.settings.network})
