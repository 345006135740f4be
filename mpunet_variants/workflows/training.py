"""Train a project, or continue its training."""

import math
import time
from pathlib import Path

import numpy as np

from mpunet_variants.cohort.cases import TRAIN, VALIDATION, Case
from mpunet_variants.cohort.layouts import has_channel_files
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.cohort.store import Store, Summary
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import MODEL_NAME, Effort, Manifest, ModelFile, Seen, write_model
from mpunet_variants.inference.search import Scout
from mpunet_variants.networks.registry import find_core
from mpunet_variants.planes.views import check_extent
from mpunet_variants.reports.history import save_history_plot
from mpunet_variants.settings.config_file import changed, differences
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, say, warn
from mpunet_variants.support.files import PathLike, digest_text, locked
from mpunet_variants.support.machine import cores, nvidia_gpus
from mpunet_variants.support.tables import write_table
from mpunet_variants.training.checkpoint import Arrays, State, load_checkpoint
from mpunet_variants.training.keeper import Keeper
from mpunet_variants.training.plan import scout_settings
from mpunet_variants.volumes.reading import blaming
from mpunet_variants.workflows.info import say_validation
from mpunet_variants.workflows.initialising import budget_in_words, plan_in_words
from mpunet_variants.workflows.project import CASES, CONFIG, Project

CHECKPOINT, HISTORY = "checkpoint.npz", "history.csv"


def train(
    project: PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    restart: bool = False,
    started: float | None = None,
) -> Path:
    """Train until the budget is spent, fit the fusion, and return the path of `model.mpv`.

    `minutes` bounds the whole call, counted from `started` (a `time.monotonic`, now by default).
    """
    started = started or time.monotonic()
    check_budget(minutes, steps)
    folder = Path(project)
    settings, cases = Project(folder).read()
    find_core(settings.network.core)
    for role in (TRAIN, VALIDATION):
        if not any(case.role == role for case in cases):
            raise MpvError(f"{folder / CASES} has no case with the role '{role}'. Give it to at least one subject.")
    with locked(folder):
        store = Project(folder).store
        summaries = survey(cases, settings.data, store)
        resuming = (folder / CHECKPOINT).exists() and not restart
        store.keep_only({summary.key for summary in summaries.values()}, with_derived=resuming)
        job = Job(folder, settings, without_tests(cases), summaries, store)
        if restart:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        elif job.is_finished():
            say(f"{folder / MODEL_NAME} is already trained, and was left as it is. To train again, add --restart.")
            return folder / MODEL_NAME
        manifest = job.run(minutes, steps, started)
    say_validation(manifest)
    say(f"Wrote {folder / MODEL_NAME}, {HISTORY} and history.png. Next: mpv predict {folder} SCANS -o PREDICTIONS")
    return folder / MODEL_NAME


def check_budget(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and steps is not None:
        raise MpvError("Give --minutes or --steps, not both.")
    if any(value is not None and not 0 < value < math.inf for value in (minutes, steps)):
        raise MpvError("--minutes and --steps must be above 0.")


class Job:
    """The training of one model into one folder, from cases that have been checked and stored."""

    def __init__(
        self, folder: Path, settings: Settings, cases: list[Case], summaries: dict[str, Summary], store: Store
    ) -> None:
        self.folder, self.settings, self.store = folder, settings, store
        self.cases = sorted(cases, key=lambda case: case.name)  # sorting the table must not change the run
        self._summaries = [summaries[case.name] for case in self.cases]
        self.scans = {role: [summaries[c.name] for c in self.cases if c.role == role] for role in (TRAIN, VALIDATION)}
        self.data_digest = digest_text([[scan.key for scan in scans] for scans in self.scans.values()])

    def is_finished(self) -> bool:
        if (self.folder / CHECKPOINT).exists() or not (self.folder / MODEL_NAME).exists():
            return False
        manifest = ModelFile.open(self.folder).manifest
        self._check_unchanged(manifest.settings, manifest.effort, MODEL_NAME)
        return True

    def _check_unchanged(self, used: Settings, run: State | Effort, name: str) -> None:
        # Class names and the planned budget may change without making it another run.
        keys = set(differences(_scaled(self.settings, run.scale), used)) - {"training.minutes", "preset", "format"}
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
        for case, scan in zip(self.cases, self._summaries, strict=True):
            with blaming(case.image[0]):
                check_extent(scan.grid, self.settings.planes)
        self._warn_of_unlisted_labels()
        from mpunet_variants.networks.backend import ON_GPU, keras  # Deferred: mistakes show before this slow import.
        from mpunet_variants.training.stages import Stages

        state, arrays = resumed or self._new_state(on_gpu=ON_GPU)
        if minutes or steps:
            state.minutes, state.steps = minutes, steps
        settings = _scaled(self.settings, state.scale)
        device = f"{'GPU' if ON_GPU else f'CPU, cores: {cores()}'} ({keras.backend.backend()})"
        say(f"Device: {device}. {plan_in_words(settings)}; {budget_in_words(state.minutes, state.steps)}.")
        if nvidia_gpus() and not ON_GPU:
            warn("This machine has a GPU, but training is not using it. Install the `gpu` extra.")
        if resumed:
            say(f"Resuming from step {state.main.step if state.main else 0}, after {state.seconds:.0f} s.")
        keeper = Keeper(self.folder / CHECKPOINT, state, arrays, started)
        with keeper.signals_deferred():
            keeper.save()  # from here on, `mpv train` continues this run rather than finding an older model
            parameters, networks = Stages(
                settings,
                self.store,
                self.scans[TRAIN],
                self.scans[VALIDATION],
                keeper,
                lambda progress: write_table(self.folder / HISTORY, progress.history),
            ).run()
            assert state.main and state.validation
            save_history_plot(self.folder / "history.png", state.main.history)
            manifest = Manifest(
                settings=settings,
                fusions=state.fusions,
                scout=Scout(settings=scout_settings(settings), margins=state.margins) if state.scout else None,
                seen=self._seen(),
                validation=state.validation,
                effort=Effort(
                    budget=(state.minutes, state.steps),
                    steps=state.main.step,
                    seconds=keeper.seconds,
                    waiting_seconds=state.main.waiting_seconds,
                    parameters=parameters,
                    device=device,
                    scale=state.scale,
                    data_digest=self.data_digest,
                ),
            )
            write_model(self.folder / MODEL_NAME, manifest, networks)
            (self.folder / CHECKPOINT).unlink()
        if state.minutes and keeper.seconds > 60 * state.minutes + 1:
            warn(
                f"Start-up and validation did not fit in {state.minutes:g} minutes; it took {keeper.seconds / 60:.2g}."
            )
        return manifest

    def _new_state(self, *, on_gpu: bool) -> tuple[State, Arrays]:
        scale = self.settings.training.gpu_scale if on_gpu else 1
        return State(
            settings=_scaled(self.settings, scale),
            data_digest=self.data_digest,
            minutes=self.settings.training.minutes,
            steps=None,
            scale=scale,
            mixed_precision=on_gpu,
        ), {}

    def _warn_of_unlisted_labels(self) -> None:
        data = self.settings.data
        values = {value for scans in self.scans.values() for scan in scans for value in scan.values}
        if unlisted := values - {*data.classes, data.ignore_label}:
            warn(
                f"The labels {listed(sorted(unlisted))} are not among the classes in {CONFIG}, so they are background."
            )

    def _seen(self) -> Seen:
        scans = self.scans[TRAIN] + self.scans[VALIDATION]

        def span(values: list[np.ndarray]) -> tuple[list[float], list[float]]:
            return np.min(values, axis=0).round(6).tolist(), np.max(values, axis=0).round(6).tolist()

        return Seen(
            scans=len(scans),
            oriented=scans[0].oriented,
            channel_files=all(map(has_channel_files, self.cases)),
            spacing_mm=span([scan.grid.spacing for scan in scans]),
            extent_mm=span([scan.grid.extent_mm for scan in scans]),
            always_present=[v for v in self.settings.data.classes if all(v in scan.values for scan in scans)],
        )


def _scaled(settings: Settings, scale: int) -> Settings:
    network, batch = settings.network, settings.training.batch_size
    return changed(settings, width=network.width * scale, max_width=network.max_width * scale, batch_size=batch * scale)
