"""One fold of a cross-validation: train, predict its test cases, and score them."""

import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from mpunet_variants.analysis.scores import score_case, with_undefined
from mpunet_variants.cohort.cases import TEST, Case
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.cohort.store import Store, Summary
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.inference.model_file import MODEL_NAME, ModelFile
from mpunet_variants.settings.schema import Settings
from mpunet_variants.settings.words import budget_in_words
from mpunet_variants.support.files import digest_files, digest_text, locked, write_bytes
from mpunet_variants.support.tables import read_table
from mpunet_variants.training.checkpoint import load_checkpoint
from mpunet_variants.volumes.reading import open_scan, read_labels
from mpunet_variants.workflows.outputs import write_overview
from mpunet_variants.workflows.prediction_batch import Request, file_name
from mpunet_variants.workflows.training_job import CHECKPOINT, HISTORY, Job

RESULT = "result.json"


class FoldResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    inputs: str  # a digest of the model and the test cases
    scores: list[dict[str, Any]]
    training: dict[str, float | int]
    curve: list[dict[str, float]]


@dataclass(frozen=True)
class Fold:
    """Everything that a worker needs. Calling it does whatever is not yet done."""

    folder: Path
    cache: Path
    settings: Settings
    cases: list[Case]
    summaries: dict[str, Summary]
    minutes: float | None
    steps: int | None

    @property
    def tests(self) -> list[Case]:
        return [case for case in self.cases if case.role == TEST]

    def prediction(self, case: Case) -> Path:
        return self.folder.parent / "predictions" / file_name(case.name, case.image)

    def _job(self) -> Job:
        return Job(self.folder, self.settings, without_tests(self.cases), self.summaries, Store(self.cache))

    def _inputs(self) -> str:
        tests = [(case.name, self.summaries[case.name].key) for case in self.tests]
        return digest_text(digest_files([self.folder / MODEL_NAME]), tests)

    def finished(self) -> FoldResult | None:
        """The result, if nothing is left to do. Raises if what is there belongs to another study."""
        if (self.folder / CHECKPOINT).exists():
            state = load_checkpoint(self.folder / CHECKPOINT)[0]
            self._check_budget((state.minutes, state.steps))
        if not self._job().is_finished():
            return None
        self._check_budget(ModelFile.open(self.folder).manifest.effort.budget)
        try:
            result = FoldResult.model_validate_json((self.folder / RESULT).read_bytes())
        except (OSError, ValidationError):
            return None
        kept = all(self.prediction(case).exists() for case in self.tests)
        return result if kept and result.inputs == self._inputs() else None

    def _check_budget(self, used: tuple[float | None, int | None]) -> None:
        if used != (self.minutes, self.steps):
            raise MpvError(
                f"In {self.folder}, {budget_in_words(*used)}, but now {budget_in_words(self.minutes, self.steps)}. "
                "Folds must share one budget: give the earlier one, or start again with --restart."
            )

    def __call__(self) -> FoldResult:
        with locked(self.folder):
            if not (job := self._job()).is_finished():
                for case in self.tests:  # left by a model that has since been deleted
                    self.prediction(case).unlink(missing_ok=True)
                import_module("mpunet_variants.training.stages")  # not charged, or a process's first fold would lose
                job.run(self.minutes, self.steps, time.monotonic())
            request = Request(self.folder / MODEL_NAME, self.folder.parent / "predictions")
            raise_all(request.run({case.name: case.image for case in self.tests}).failures)
            write_overview(request.output, self.settings.data)
            effort = ModelFile.open(self.folder).manifest.effort
            columns = ("step", "loss", "validation_dice")
            result = FoldResult(
                inputs=self._inputs(),
                scores=[{"case": case.name} | row for case in self.tests for row in self._scored(case)],
                training={"minutes": effort.seconds / 60, "steps": effort.steps, "parameters": effort.parameters},
                curve=[
                    {c: float(row[c] or "nan") for c in columns} for row in read_table(self.folder / HISTORY, columns)
                ],
            )
            write_bytes(self.folder / RESULT, result.model_dump_json().encode())
        return result

    def _scored(self, case: Case) -> list[dict[str, Any]]:
        data = self.settings.data
        reference, prediction = (open_scan(path, data.orientation) for path in (case.labels, self.prediction(case)))
        truth, guess = read_labels(reference).respelt(data.classes), read_labels(prediction)
        inside = read_labels(open_scan(case.mask, data.orientation)).indices > 0 if case.mask else None
        rows = score_case(truth, guess, reference.grid, classes=data.classes, ignore=data.ignore_label, inside=inside)
        return with_undefined(rows, data.classes)
