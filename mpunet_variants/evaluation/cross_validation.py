"""What concerns all folds of a cross-validation: their plans, their record, and their collected results."""

from typing import Any

from mpunet_variants.cohort.cases import ACCEPTED, TRAIN, Case
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.errors import MpvError
from mpunet_variants.evaluation.folds import Fold, FoldResult
from mpunet_variants.evaluation.results import COLUMNS, FROM_PROJECT, Results, file_row
from mpunet_variants.evaluation.thickness import without_chance_plates
from mpunet_variants.planning.plan import make_plan
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import read_table, table_bytes

FOLD_COLUMNS = ("fold", "case", "subject", "role")
Key = tuple[str, int, int]  # architecture, views, fold


def plan_fold(
    settings: Settings,
    scans: list[CaseProperties],
    core: str,
    views: int,
    edits: dict[str, Any],
    *,
    has_pool: bool = False,
) -> Settings:
    if own_views := edits.get("planes.views"):
        if views > len(own_views):
            raise MpvError(f"config.yaml lists {len(own_views)} views of your own, so --views cannot be {views}.")
        edits = edits | {"planes.views": own_views[:views]}
    preset, seed = settings.preset, settings.seed
    return make_plan(
        scans, settings.data, core=core, preset=preset, views=views, seed=seed, overrides=edits, has_pool=has_pool
    )


def unlearnable_classes(
    classes: dict[int, str], splits: list[list[Case]], case_properties: dict[str, CaseProperties]
) -> list[str]:
    taught = [
        {v for case in split if case.role == TRAIN for v in case_properties[case.name].values} for split in splits
    ]
    return [
        f"No training subject of fold{'s' * (len(folds) > 1)} {listed(folds)} has '{name}' (label {value}), so it "
        "cannot be learnt there, and its scores understate the method. Add subjects that have it, or remove the class."
        for value, name in classes.items()
        if (folds := [number for number, values in enumerate(taught) if value not in values])
    ]


def predicted_references(cases: list[Case]) -> list[str]:
    if not (marked := [case for case in cases if case.began_as_prediction]):
        return []
    unchanged = sum(case.labels_from == ACCEPTED for case in marked)
    return [
        f"The labels of {len(marked)} of the {len(cases)} cases began as a model's predictions "
        f"({listed((case.name for case in marked), 4)}); {unchanged} were accepted unchanged. They lie closer to "
        "a model's answers than labels drawn from nothing would, so these scores flatter the model."
    ]


def keep_folds(output: OutputFolder, splits: list[list[Case]], *, restart: bool) -> None:
    path = output.path / "folds.csv"
    rows = [
        dict(zip(FOLD_COLUMNS, (str(number), case.name, case.subject, case.role), strict=True))
        for number, split in enumerate(splits)
        for case in split
    ]
    if path.exists() and not restart and any(path.parent.glob("*/fold_*")):
        earlier = {tuple(row[column] for column in FOLD_COLUMNS) for row in read_table(path, FOLD_COLUMNS)}
        if earlier != {tuple(row.values()) for row in rows}:
            raise MpvError(
                f"The cases, subjects, seed or number of folds have changed since {path} was made. "
                "Undo the change, or start again with --restart."
            )
    output.write(path.name, table_bytes(rows))


def collect_results(name: str, tasks: dict[Key, Fold], done: dict[Key, FoldResult], caveats: list[str]) -> Results:
    rows: dict[str, list[dict[str, Any]]] = {part: [] for part in COLUMNS}
    rows["caveats"] = [{"caveat": caveat} for caveat in caveats]
    for key, task in tasks.items():
        if result := done.get(key):
            run, data = dict(zip(("model", "views", "fold"), map(str, key), strict=True)), task.settings.data
            subject_of = {case.name: case.subject for case in task.tests}
            rows["scores"] += [
                run | row | {"name": data.classes[row["label"]], "subject": subject_of[row["case"]]}
                for row in result.scores
            ]
            rows["files"] += [run | file_row(case, task.prediction(case), data) for case in task.tests]
            rows["trainings"].append(run | result.training)
            rows["curves"] += [run | row for row in result.curve]
    for row in rows["files"]:
        row["subject_from"] = row["subject_from"] or FROM_PROJECT
    rows["scores"] = without_chance_plates(rows["scores"])
    return Results.of_rows(name, rows)
