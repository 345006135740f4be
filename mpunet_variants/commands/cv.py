"""Cross-validate cores and view counts on the same folds."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from mpunet_variants.cohort.cases import TRAIN, Case
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.cohort.splitting import folds_of, without_tests
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.executors import Cluster, run_tasks
from mpunet_variants.commands.init_project import check_views
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.evaluation.folds import Fold, FoldResult, discard_run
from mpunet_variants.evaluation.results import COLUMNS, FROM_PROJECT, Results, file_row
from mpunet_variants.evaluation.scorer import unlisted_caveats
from mpunet_variants.evaluation.statistics import subject_dice
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.planning.descriptions import describe_budget
from mpunet_variants.planning.plan import make_plan
from mpunet_variants.planning.project import Project
from mpunet_variants.reports.history import write_history_plot
from mpunet_variants.reports.overlays import thumbnail
from mpunet_variants.reports.quality import write_overview
from mpunet_variants.reports.study import say_conditions, write_report
from mpunet_variants.reports.tables import main_table, model_test_table
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, say, warn
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import read_table, table_bytes
from mpunet_variants.training.job import check_budget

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
    cache = Project(root).cache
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
        case_properties = survey([replace(case, role="") for case in cases], settings.data, cache)
        Project(root).name_what_is_unused(everyone)
        edits = Project(root).overrides(list(case_properties.values()))
        tasks = {
            (core, count, number): Fold(
                folder.resolve() / f"{quote(core, safe='')}_{count}v" / f"fold_{number}",
                cache.folder.resolve(),
                _planned(settings, [case_properties[case.name] for case in without_tests(split)], core, count, edits),
                split,
                case_properties,
                minutes,
                steps,
                list(edits),
                thumbnail,
            )
            for core, count, (number, split) in product(cores, counts, enumerate(splits))
        }
        if restart:
            for run in {task.folder.parent for task in tasks.values()}:
                discard_run(run, {task.folder for task in tasks.values()})
        output = OutputFolder(folder)
        _keep_folds(output, splits, restart=restart)
        caveats = _unlearnable(settings.data.classes, splits, case_properties)
        for caveat in caveats:
            warn(caveat)
        done, failures = _run(tasks, cluster)
        for predictions in {tasks[key].predictions for key in done}:
            write_overview(predictions, settings.data)
        if done:
            values = {case: found for result in done.values() for case, found in result.reference_values.items()}
            for caveat in unlisted_caveats(dict(sorted(values.items())), settings.data.classes):
                warn(caveat)
                caveats.append(caveat)
            caveats += [f"Incomplete: {failure}" for failure in sorted(failures)]
            results = _collected(root.resolve().name, tasks, done, caveats)
            _publish(output, results)
    raise_all(failures)
    return results.scores


def _planned(settings: Settings, scans: list[CaseProperties], core: str, views: int, edits: dict[str, Any]) -> Settings:
    if own_views := edits.get("planes.views"):
        if views > len(own_views):
            raise MpvError(f"config.yaml lists {len(own_views)} views of your own, so --views cannot be {views}.")
        edits = edits | {"planes.views": own_views[:views]}
    preset, seed = settings.preset, settings.seed
    return make_plan(scans, settings.data, core=core, preset=preset, views=views, seed=seed, overrides=edits)


def _unlearnable(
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


def _keep_folds(output: OutputFolder, splits: list[list[Case]], *, restart: bool) -> None:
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


def _run(tasks: dict[Key, Fold], cluster: Cluster | None) -> tuple[dict[Key, FoldResult], list[str]]:
    done, failures = {}, []
    for key, task in tasks.items():
        if result := task.finished():
            done[key] = result
    left = {key: task for key, task in tasks.items() if key not in done}
    example = next(iter(tasks.values()))
    say(f"{len(tasks)} folds in all, {len(done)} already done; each {describe_budget(example.minutes, example.steps)}.")
    for count, (key, outcome) in enumerate(run_tasks(left, cluster), len(done) + 1):
        title = "{}, views: {}, fold {}".format(*key)
        if isinstance(outcome, Exception):
            failures.append(f"{title} failed: {outcome if isinstance(outcome, MpvError) else repr(outcome)}")
            say(f"[{count}/{len(tasks)}] {failures[-1]}")
        else:
            done[key] = outcome
            write_history_plot(tasks[key].folder)
            fold = _collected("", tasks, {key: outcome}, [])
            [dice] = subject_dice(fold.scores).values()
            limits = f", limited by {fold.limited_by}" if fold.limited_by else ""
            say(f"[{count}/{len(tasks)}] {title}: Dice {dice.mean():.4f}{limits}")
    return done, failures


def _collected(name: str, tasks: dict[Key, Fold], done: dict[Key, FoldResult], caveats: list[str]) -> Results:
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
    return Results.of_rows(name, rows)


def _publish(output: OutputFolder, results: Results) -> None:
    results.write(output)
    output.write("tests.csv", model_test_table(results).csv())
    report = write_report(output, [results])
    main_table(results).say("Out-of-fold results")
    say_conditions(results)
    run = results.files["prediction"].iloc[0][0].parents[1].name
    say(f"Wrote {report}, scores.csv and tests.csv. Next, as an ensemble: mpv predict {output.path / run} SCANS -o DIR")
