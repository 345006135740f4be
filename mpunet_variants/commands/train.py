"""Train a project, or continue its training."""

import time
from pathlib import Path

from mpunet_variants.cohort.cases import TRAIN, VALIDATION
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.info import say_validation
from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import ModelFile, models_digest
from mpunet_variants.networks.registry import find_architecture
from mpunet_variants.planning.adaptation import adaptation_plan
from mpunet_variants.planning.project import CASES, CHECKPOINT, MODEL_NAME, Project
from mpunet_variants.reports.history import write_history_plot
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import say
from mpunet_variants.support.extras import check_training_is_installed
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.training.earlier_models import kept_copy, note_learnt
from mpunet_variants.training.history import HISTORY
from mpunet_variants.training.job import Job, check_budget, discard_checkpoint
from mpunet_variants.training.starting_model import StartingModel, starting_file


def train(
    project: PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    restart: bool = False,
    init_from: PathLike | None = None,
    started: float | None = None,
) -> Path:
    """Train until the budget is spent, fit the fusion, and return the path of `model.mpv`.

    `minutes` bounds the whole call, counted from `started` (a `time.monotonic`, now by default).
    `init_from` is a model to fine-tune; the network then has that model's size. A project without labels adapts
    it to its scans. After `add`, training goes on from the project's present model. ::

        model = train("study", minutes=15)
    """
    started = started or time.monotonic()
    check_training_is_installed()
    check_budget(minutes, steps)
    folder = Path(project)
    own = Project(folder)
    settings, cases = own.read()
    find_architecture(settings.network.core)
    for role in (TRAIN, VALIDATION) if cases else ():
        if not any(case.role == role for case in cases):
            raise MpvError(f"{folder / CASES} has no case with the role '{role}'. Give it to at least one subject.")
    with locked(folder):
        resuming = (folder / CHECKPOINT).exists() and not restart
        earlier = None if resuming else kept_copy(folder)
        if not cases:
            is_trained = resuming or ((folder / MODEL_NAME).exists() and not restart)
            settings = _planned_for_adaptation(own, settings, init_from, is_trained=is_trained)
        start = StartingModel.open(init_from, settings) if init_from else None
        own.name_what_is_unused(cases)
        cache = own.cache
        case_properties = survey(cases, settings.data, cache) if cases else {}
        cache.keep_only({properties.key for properties in case_properties.values()}, with_derived=resuming)
        job = Job(folder, settings, cases, case_properties, cache, start, unlabelled=own.pool())
        if restart:
            discard_checkpoint(folder)
        elif earlier and ModelFile.open(earlier).manifest.run.data_digest != job.data_digest:
            job.start = start or StartingModel.open(earlier, settings, is_own=True)
            say(f"Training on the added scans too, from {init_from or 'the present model'}. Kept: {earlier}.")
        elif job.is_finished():
            say(f"{folder / MODEL_NAME} is already trained, and was left as it is. To train again, add --restart.")
            say(f"Next: mpv predict {folder} SCANS -o PREDICTIONS")
            return folder / MODEL_NAME
        if not resuming:
            note_learnt(folder, cases, job.unlabelled, goes_on=bool(job.start and job.start.origin.is_own))
        manifest = job.run(minutes, steps, started)
        write_history_plot(folder)
    say_validation(manifest)
    say(f"Wrote {folder / MODEL_NAME}, {HISTORY} and history.png. Next: mpv predict {folder} SCANS -o PREDICTIONS")
    return folder / MODEL_NAME


def _planned_for_adaptation(
    project: Project, settings: Settings, model: PathLike | None, *, is_trained: bool
) -> Settings:
    """A project without labels takes its settings from the model that it adapts."""
    plan = project.plan()
    if is_trained:
        return settings
    if not (model and plan):
        raise MpvError(f"{project.folder} has no labels. Name a model to adapt, as in --init-from builtin:knee.")
    file = starting_file(model)
    if (digest := models_digest([file])) != plan.adapts:
        StartingModel.open(model, settings)  # refuses an architecture that the user has not named
        written = adaptation_plan(settings, edits := project.overrides([]), file.manifest.settings, str(model))
        project.write_plan(plan.model_copy(update={"written": written, "overrides": edits, "adapts": digest}))
    return project.settings()
