"""Cross-validate cores and view counts on the same folds."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from mpunet_variants.analysis.results import COLUMNS, Results
from mpunet_variants.analysis.statistics import model_tests
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.splitting import folds_of, without_tests
from mpunet_variants.cohort.store import Summary
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.reports.study import write_report
from mpunet_variants.reports.tables import main_table
from mpunet_variants.settings.config_file import differences
from mpunet_variants.settings.schema import Settings
from mpunet_variants.settings.words import budget_in_words
from mpunet_variants.support.console import say, say_table
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.support.tables import read_table, write_table
from mpunet_variants.training.plan import make_plan
from mpunet_variants.workflows.executors import Cluster, run_tasks
from mpunet_variants.workflows.folds import Fold, FoldResult
from mpunet_variants.workflows.initialising import check_views
from mpunet_variants.workflows.project import Project
from mpunet_variants.workflows.training import check_budget

FOLD_COLUMNS = ("fold", "case", "subject", "role")
Key = tuple[str, int, int]  # core, views, fold


def cv(
    project: PathLike,
    *,
    folds: int = 5,
    models: str | Iterable[str] = (),
    views: int | Iterable[int] = (),
    minutes: float | None = None,
    steps: int | None = None,
    restart: bool = False,
    cluster: Cluster | None = None,
) -> pd.DataFrame:
    """Train every core at every number of views on each fold, write the report, and return the scores.

    The budget is each training's. Finished work is not repeated. A failed fold does not end the others;
    an `MpvError` at the end lists the failures.
    """
    check_budget(minutes, steps)
    root = Path(project)
    store = Project(root).store
    settings, everyone = Project(root).read()
    models, views = [models] if isinstance(models, str) else models, [views] if isinstance(views, int) else views
    cores = [network_settings(name, settings.preset).core for name in models] or [settings.network.core]
    counts = [check_views(count) for count in views] or [len(settings.planes.views)]
    minutes = minutes or (None if steps else settings.training.minutes)
    cases, folder = without_tests(everyone), root / "cv"
    splits = folds_of(cases, folds, settings.seed)
    if len(cases) < len(everyone):
        say(f"The project's {len(everyone) - len(cases)} test cases stay out of the cross-validation.")
    with locked(root):
        # Without their roles, since any two subjects will be on both sides of some fold.
        summaries = survey([replace(case, role="") for case in cases], settings.data, store)
        edits = _edits(settings, list(summaries.values()))
        tasks = {
            (core, count, number): Fold(
                folder.resolve() / f"{quote(core, safe='')}_{count}v" / f"fold_{number}",
                store.folder.resolve(),
                _planned(settings, [summaries[case.name] for case in without_tests(split)], core, count, edits),
                split,
                summaries,
                minutes,
                steps,
            )
            for core, count, (number, split) in product(cores, counts, enumerate(splits))
        }
        for run in {task.folder.parent for task in tasks.values() if restart and task.folder.parent.exists()}:
            shutil.rmtree(run)
        _keep_folds(folder / "folds.csv", splits, restart=restart)
        done, failures = _run(tasks, cluster)
        if done:
            results = _collected(root.resolve().name, tasks, done)
            _publish(folder, results, failures)
    raise_all(failures)
    return results.scores


def _planned(settings: Settings, scans: list[Summary], core: str, views: int, edits: dict[str, Any]) -> Settings:
    if own_views := edits.get("planes.views"):
        if views > len(own_views):
            raise MpvError(f"config.yaml lists {len(own_views)} views of your own, so --views cannot be {views}.")
        edits = edits | {"planes.views": own_views[:views]}
    preset, seed = settings.preset, settings.seed
    return make_plan(scans, settings.data, core=core, preset=preset, views=views, seed=seed, overrides=edits)


def _edits(settings: Settings, scans: list[Summary]) -> dict[str, Any]:
    """What the user changed in the plan. The rest is planned again for each fold, without its test cases."""
    return differences(settings, _planned(settings, scans, settings.network.core, len(settings.planes.views), {}))


def _keep_folds(path: Path, splits: list[list[Case]], *, restart: bool) -> None:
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
    write_table(path, rows)


def _run(tasks: dict[Key, Fold], cluster: Cluster | None) -> tuple[dict[Key, FoldResult], list[str]]:
    done, failures = {}, []
    for key, task in tasks.items():
        if result := task.finished():
            done[key] = result
    left = {key: task for key, task in tasks.items() if key not in done}
    example = next(iter(tasks.values()))
    say(f"{len(tasks)} folds in all, {len(done)} already done; each {budget_in_words(example.minutes, example.steps)}.")
    for count, (key, outcome) in enumerate(run_tasks(left, cluster), len(done) + 1):
        title = "{}, views: {}, fold {}".format(*key)
        if isinstance(outcome, Exception):
            failures.append(f"{title} failed: {outcome if isinstance(outcome, MpvError) else repr(outcome)}")
            say(f"[{count}/{len(tasks)}] {failures[-1]}")
        else:
            done[key] = outcome
            say(f"[{count}/{len(tasks)}] {title}: Dice {pd.DataFrame(outcome.scores)['dice'].mean():.4f}")
    return done, failures


def _collected(name: str, tasks: dict[Key, Fold], done: dict[Key, FoldResult]) -> Results:
    rows: dict[str, list[dict[str, Any]]] = {part: [] for part in COLUMNS}
    for key, task in tasks.items():
        if result := done.get(key):
            run, data = dict(zip(("model", "views", "fold"), map(str, key), strict=True)), task.settings.data
            subject_of = {case.name: case.subject for case in task.tests}
            rows["scores"] += [
                run | row | {"name": data.classes[row["label"]], "subject": subject_of[row["case"]]}
                for row in result.scores
            ]
            reading = {"orientation": data.orientation or "", "ignore_label": str(data.ignore_label or "")}
            rows["files"] += [
                run
                | reading
                | {"case": c.name, "prediction": (task.prediction(c),), "labels": c.labels, "image": c.image}
                for c in task.tests
            ]
            rows["trainings"].append(run | result.training)
            rows["curves"] += [run | row for row in result.curve]
    return Results.of_rows(name, rows)


def _publish(folder: Path, results: Results, failures: list[str]) -> None:
    results.write(folder)
    tests = model_tests(results.scores)
    write_table(folder / "tests.csv", tests.to_dict("records"), list(tests))
    report = write_report(folder, [results], [f"Incomplete: {failure}" for failure in failures])
    table = main_table(results)
    say_table("Out-of-fold results:", table.header, table.cells)
    run = results.files["prediction"].iloc[0][0].parents[1].name
    say(f"Wrote {report}, scores.csv and tests.csv. Next, as an ensemble: mpv predict {folder / run} SCANS -o DIR")
