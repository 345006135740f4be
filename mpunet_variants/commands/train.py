"""Train a project, or continue its training."""

import time
from pathlib import Path

from mpunet_variants.cohort.cases import TRAIN, VALIDATION
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.info import say_validation
from mpunet_variants.errors import MpvError
from mpunet_variants.networks.registry import find_architecture
from mpunet_variants.planning.project import CASES, CHECKPOINT, MODEL_NAME, Project
from mpunet_variants.reports.history import write_history_plot
from mpunet_variants.support.console import say
from mpunet_variants.support.extras import check_training_is_installed
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.training.history import HISTORY
from mpunet_variants.training.job import Job, check_budget, discard_checkpoint
from mpunet_variants.training.starting_model import StartingModel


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
    `init_from` is a model to fine-tune; the network then has that model's size. ::

        model = train("study", minutes=15)
    """
    started = started or time.monotonic()
    check_training_is_installed()
    check_budget(minutes, steps)
    folder = Path(project)
    settings, cases = Project(folder).read()
    find_architecture(settings.network.core)
    for role in (TRAIN, VALIDATION):
        if not any(case.role == role for case in cases):
            raise MpvError(f"{folder / CASES} has no case with the role '{role}'. Give it to at least one subject.")
    start = StartingModel.open(init_from, settings) if init_from else None
    with locked(folder):
        cache = Project(folder).cache
        Project(folder).name_what_is_unused(cases)
        case_properties = survey(cases, settings.data, cache)
        resuming = (folder / CHECKPOINT).exists() and not restart
        cache.keep_only({properties.key for properties in case_properties.values()}, with_derived=resuming)
        job = Job(folder, settings, without_tests(cases), case_properties, cache, start)
        if restart:
            discard_checkpoint(folder)
        elif job.is_finished():
            say(f"{folder / MODEL_NAME} is already trained, and was left as it is. To train again, add --restart.")
            say(f"Next: mpv predict {folder} SCANS -o PREDICTIONS")
            return folder / MODEL_NAME
        manifest = job.run(minutes, steps, started)
        write_history_plot(folder)
    say_validation(manifest)
    say(f"Wrote {folder / MODEL_NAME}, {HISTORY} and history.png. Next: mpv predict {folder} SCANS -o PREDICTIONS")
    return folder / MODEL_NAME
