"""Train a project, or continue its training."""

import math
import time
from pathlib import Path

from mpunet_variants.cohort.cases import TRAIN, VALIDATION
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.info import say_validation
from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import (
    CHECKPOINT,
    LOCALISER_WEIGHTS,
    MODEL_NAME,
    WEIGHTS,
    ModelFile,
    Origin,
    model_paths,
    models_digest,
)
from mpunet_variants.networks.registry import architecture_names, find_architecture
from mpunet_variants.planning.project import CASES, CONFIG, Project
from mpunet_variants.settings.schema import Network, Settings
from mpunet_variants.support.console import say
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.training.checkpoint import Arrays
from mpunet_variants.training.job import HISTORY, Job, discard_checkpoint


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
    `init_from` is a model to fine-tune; the network then has that model's size.
    """
    started = started or time.monotonic()
    check_budget(minutes, steps)
    folder = Path(project)
    settings, cases = Project(folder).read()
    find_architecture(settings.network.core)
    for role in (TRAIN, VALIDATION):
        if not any(case.role == role for case in cases):
            raise MpvError(f"{folder / CASES} has no case with the role '{role}'. Give it to at least one subject.")
    start = _starting_point(init_from, settings) if init_from else None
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
            job.rename_classes()
            say(f"{folder / MODEL_NAME} is already trained, and was left as it is. To train again, add --restart.")
            say(f"Next: mpv predict {folder} SCANS -o PREDICTIONS")
            return folder / MODEL_NAME
        manifest = job.run(minutes, steps, started)
    say_validation(manifest)
    say(f"Wrote {folder / MODEL_NAME}, {HISTORY} and history.png. Next: mpv predict {folder} SCANS -o PREDICTIONS")
    return folder / MODEL_NAME


def _starting_point(model: PathLike, settings: Settings) -> tuple[Origin, Arrays]:
    file = ModelFile.open(model_paths(model)[0])
    theirs, ours, scout = file.manifest.settings.network.core, settings.network.core, file.manifest.scout
    # A user's own core is imported, which a model file must never bring about.
    if theirs != ours and (ours != Network().core or theirs not in architecture_names()):
        raise MpvError(f"{file.path} is a {theirs}, but the project's core is {ours}. Set network.core in {CONFIG}.")
    members = [WEIGHTS, LOCALISER_WEIGHTS] if scout and settings.search.block_mm else [WEIGHTS]
    origin = Origin(
        digest=models_digest([file]), settings=file.manifest.settings, scout=scout.settings if scout else None
    )
    return origin, {member: file.weights(member) for member in members}


def check_budget(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and steps is not None:
        raise MpvError("Give --minutes or --steps, not both.")
    if any(value is not None and not 0 < value < math.inf for value in (minutes, steps)):
        raise MpvError("--minutes and --steps must be above 0.")
