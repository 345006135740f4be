"""One fold of a cross-validation: train, predict its test cases, and score them."""

import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import TEST, Case
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.evaluation.scorer import Scorer
from mpunet_variants.inference.batch import Request, file_name
from mpunet_variants.inference.model_file import ModelFile, Origin, models_digest
from mpunet_variants.inference.prediction_folder import read_quality, remove_predictions
from mpunet_variants.planning.descriptions import describe_budget
from mpunet_variants.planning.project import CHECKPOINT, MODEL_NAME
from mpunet_variants.settings.schema import Reading, Settings
from mpunet_variants.support.console import notice
from mpunet_variants.support.files import digest_text, locked
from mpunet_variants.support.provenance import RECORDS, OutputFolder
from mpunet_variants.training.checkpoint import Checkpoint
from mpunet_variants.training.history import read_history
from mpunet_variants.training.job import Job, discard_training
from mpunet_variants.training.starting_model import StartingModel

RESULT, PREDICTIONS = "result.json", "predictions"
RESULT_FORMAT = 3  # a fold with an earlier one is scored again


class FoldResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = 1
    inputs: str  # a digest of the model and the test cases
    scores: list[dict[str, Any]]
    training: dict[str, float | int]
    curve: list[dict[str, float]]
    reference_values: dict[str, list[int]] = {}


def _read_result(folder: Path) -> FoldResult | None:
    try:
        return FoldResult.model_validate_json((folder / RESULT).read_bytes())
    except (OSError, ValidationError):
        return None


def _remove_result(folder: Path) -> None:
    output = OutputFolder(folder)
    if (result := _read_result(folder)) and result.format == 1:  # it has no stamp, but only mpv writes such a file
        output.adopt(RESULT, [str(output.digest(RESULT))])
    output.remove(RESULT)


def discard_run(folder: Path, new_folds: Collection[Path]) -> None:
    """Remove what mpv wrote for one architecture at one number of views. The user's files and corrections stay."""
    if (folder / PREDICTIONS).is_dir():
        remove_predictions(folder / PREDICTIONS)
    for fold in sorted(folder.glob("fold_*/")):
        discard_training(fold)
        _remove_result(fold)
        if {path.name for path in fold.iterdir()} <= {RECORDS, ".lock"}:
            shutil.rmtree(fold)
        elif fold not in new_folds:  # it would pass for a member of the ensemble
            kept = next(path for n in count(1) if not (path := folder / f"earlier{n}_{fold.name}").exists())
            fold.rename(kept)
            notice(f"{fold} holds files that mpv has no record of, so it is kept as {kept}.")


@dataclass(frozen=True)
class Fold:
    """Everything that a worker needs. Calling it does whatever is not yet done."""

    folder: Path
    cache: Path
    settings: Settings
    cases: list[Case]
    case_properties: dict[str, CaseProperties]
    minutes: float | None
    steps: int | None
    chosen_keys: list[str]  # the settings that the user chose
    start: StartingModel | None = None
    unlabelled: list[Case] = field(default_factory=list)

    @property
    def tests(self) -> list[Case]:
        return [case for case in self.cases if case.role == TEST]

    @property
    def predictions(self) -> Path:
        return self.folder.parent / PREDICTIONS

    def prediction(self, case: Case) -> Path:
        return self.predictions / file_name(case.name, case.image)

    def _corrected(self) -> list[str]:
        """The test cases whose label maps are no longer the model's."""
        quality = read_quality(self.predictions)
        return [case.name for case in self.tests if case.name in quality and quality[case.name].corrected]

    def _job(self) -> Job:
        return Job(
            self.folder,
            self.settings,
            self.cases,
            self.case_properties,
            Cache(self.cache),
            self.start,
            chosen_keys=self.chosen_keys,
            unlabelled=self.unlabelled,
        )

    def _inputs(self) -> str:
        tests = [(case.name, self.case_properties[case.name].key) for case in self.tests]
        return digest_text(models_digest([ModelFile.open(self.folder)]), tests)

    def finished(self) -> FoldResult | None:
        """The result, if nothing is left to do. Raises if what is there belongs to another study."""
        if (self.folder / CHECKPOINT).exists():
            state = Checkpoint.load(self.folder / CHECKPOINT).state
            self._check_budget((state.minutes, state.steps))
            self._check_start(state.origin)
        elif (self.folder / MODEL_NAME).exists():
            run = ModelFile.open(self.folder).manifest.run
            self._check_budget(run.budget)
            self._check_start(run.origin)
        if not self._job().is_finished():
            return None
        result = _read_result(self.folder)
        if not result or (result.format, result.inputs) != (RESULT_FORMAT, self._inputs()):
            return None
        kept = all(self.prediction(case).exists() for case in self.tests)
        return result if kept and not self._corrected() else None

    def _check_budget(self, used: tuple[float | None, int | None]) -> None:
        if used != (self.minutes, self.steps):
            raise MpvError(
                f"In {self.folder}, {describe_budget(*used)}, but now {describe_budget(self.minutes, self.steps)}. "
                "Folds must share one budget: give the earlier one, or start again with --restart."
            )

    def _check_start(self, used: Origin | None) -> None:
        if (used and used.digest) != (self.start and self.start.origin.digest):
            earlier = "give the same --init-from" if used else "leave out --init-from"
            began = ("another model" if self.start else "a model") if used else "random weights"
            raise MpvError(
                f"The training in {self.folder} started from {began}. "
                f"Folds must share one start: {earlier}, or start again with --restart."
            )

    def __call__(self) -> FoldResult:
        with locked(self.folder):
            if not (job := self._job()).is_finished():
                remove_predictions(self.predictions, [case.name for case in self.tests])  # a deleted model's
                import_module("mpunet_variants.training.pipeline")  # not charged, or a process's first fold would lose
                job.run(self.minutes, self.steps, time.monotonic())
            remove_predictions(self.predictions, self._corrected())
            request = Request(
                self.folder / MODEL_NAME, self.predictions, None, Reading(series=self.settings.data.series)
            )
            raise_all(request.run({case.name: case.image for case in self.tests}).failures)
            run = ModelFile.open(self.folder).manifest.run
            data = self.settings.data
            scorer = Scorer(data.classes, data)
            scored = {case.name: scorer.score(scorer.open(case, self.prediction(case))) for case in self.tests}
            result = FoldResult(
                format=RESULT_FORMAT,
                inputs=self._inputs(),
                scores=[{"case": name} | row for name, case in scored.items() for row in case.rows(data.classes)],
                reference_values={name: sorted(case.reference_values) for name, case in scored.items()},
                training={"minutes": run.seconds / 60, "steps": run.steps, "parameters": run.parameters},
                curve=read_history(self.folder),
            )
            _remove_result(self.folder)
            OutputFolder(self.folder).write(RESULT, result.model_dump_json().encode())
        return result
