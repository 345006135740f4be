"""Cross-validate architectures and view counts on the same folds."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from mpunet_variants.cohort.cases import TEST
from mpunet_variants.cohort.names import printable
from mpunet_variants.cohort.pool import for_training
from mpunet_variants.cohort.splitting import folds_of, without_tests
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.executors import Cluster, run_tasks
from mpunet_variants.commands.init_project import check_views
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.evaluation.cross_validation import (
    Key,
    collect_results,
    keep_folds,
    plan_fold,
    predicted_references,
    unlearnable_classes,
)
from mpunet_variants.evaluation.folds import Fold, FoldResult, discard_run
from mpunet_variants.evaluation.leaks import check_start
from mpunet_variants.evaluation.results import Results
from mpunet_variants.evaluation.scorer import unlisted_caveats
from mpunet_variants.evaluation.statistics import subject_dice
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.planning.descriptions import describe_budget
from mpunet_variants.planning.project import Project
from mpunet_variants.reports.history import write_history_plot
from mpunet_variants.reports.quality import write_overview
from mpunet_variants.reports.study import say_agreement, say_conditions, write_report
from mpunet_variants.reports.tables import main_table, model_test_table
from mpunet_variants.reports.training_methods import training_paragraph
from mpunet_variants.settings.config_file import changed
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import say, warn
from mpunet_variants.support.extras import check_training_is_installed
from mpunet_variants.support.files import PathLike, locked
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.training.job import check_budget
from mpunet_variants.training.starting_model import StartingModel


def cv(
    project: PathLike,
    *,
    folds: int = 5,
    models: str | Iterable[str] = (),
    views: int | Iterable[int] = (),
    minutes: float | None = None,
    steps: int | None = None,
    restart: bool = False,
    init_from: PathLike | None = None,
    cluster: Cluster | None = None,
) -> pd.DataFrame:
    """Train every architecture at every number of views on each fold, write the report, and return the scores.

    The budget is each training's; each fine-tunes `init_from`, if given. Finished work is not repeated. A failed fold
    does not end the others; an `MpvError` at the end lists the failures. The scores have a row for each model, view
    count, case and class. ::

        scores = cv("study", models=["unet", "unet3plus"], views=[3, 6], minutes=10)
    """
    check_training_is_installed()
    check_budget(minutes, steps)
    root = Path(project)
    cache = Project(root).cache
    settings, everyone = Project(root).read()
    models, views = [models] if isinstance(models, str) else models, [views] if isinstance(views, int) else views
    names = [network_settings(name, settings.preset).core for name in models] or [settings.network.core]
    counts = [check_views(count) for count in views] or [len(settings.planes.views)]
    minutes = minutes or (None if steps else settings.training.minutes)
    cases, folder = without_tests(everyone), root / "cv"
    if not everyone:
        raise MpvError(f"{root} has no labels to test on. Give it some with `mpv add`.")
    pool = for_training(Project(root).pool(), [case for case in everyone if case.role == TEST])
    starts = {core: _start(init_from, settings, core) for core in names}
    splits = folds_of(cases, folds, settings.seed)
    if len(cases) < len(everyone):
        say(f"The project's {len(everyone) - len(cases)} test cases stay out of the cross-validation.")
    with locked(root):
        # Without their roles, since any two subjects will be on both sides of some fold.
        case_properties = survey([replace(case, role="") for case in cases], settings.data, cache)
        Project(root).name_what_is_unused(everyone)
        caveats = check_start(init_from, [(case, case_properties[case.name]) for case in cases]) if init_from else []
        edits = Project(root).overrides(list(case_properties.values()))
        tasks = {
            (core, count, number): Fold(
                folder.resolve() / f"{quote(core, safe='')}_{count}v" / f"fold_{number}",
                cache.folder.resolve(),
                plan_fold(
                    settings,
                    [case_properties[case.name] for case in without_tests(split)],
                    core,
                    count,
                    edits,
                    has_pool=bool(pool),
                ),
                split,
                case_properties,
                minutes,
                steps,
                list(edits),
                starts[core],
                pool,
            )
            for core, count, (number, split) in product(names, counts, enumerate(splits))
        }
        if restart:
            for run in {task.folder.parent for task in tasks.values()}:
                discard_run(run, {task.folder for task in tasks.values()})
        output = OutputFolder(folder)
        keep_folds(output, splits, restart=restart)
        caveats += unlearnable_classes(settings.data.classes, splits, case_properties) + predicted_references(cases)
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
            results = collect_results(printable(root.resolve().name), tasks, done, caveats)
            manifests = [ModelFile.open(task.folder).manifest for key, task in tasks.items() if key in done]
            paragraph = training_paragraph(splits, manifests, len(tasks), init_from or "")
            results.methods = pd.DataFrame({"paragraph": [paragraph]})
            _publish(output, results)
    raise_all(failures)
    return results.scores


def _start(model: PathLike | None, settings: Settings, core: str) -> StartingModel | None:
    if not model:
        return None
    start = StartingModel.open(model, changed(settings, core=core))
    if (theirs := start.origin.settings.network.core) != core:  # the report would name the wrong architecture
        raise MpvError(f"{model} is a {theirs}, so it cannot start a {core}. Give --model {theirs} alone.")
    return start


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
            fold = collect_results("", tasks, {key: outcome}, [])
            [dice] = subject_dice(fold.scores).values()
            limits = f", limited by {fold.limited_by}" if fold.limited_by else ""
            say(f"[{count}/{len(tasks)}] {title}: Dice {dice.mean():.4f}{limits}")
    return done, failures


def _publish(output: OutputFolder, results: Results) -> None:
    results.write(output)
    output.write("tests.csv", model_test_table(results).csv())
    report = write_report(output, [results])
    main_table(results).say("Out-of-fold results")
    say_agreement(results)
    say_conditions(results)
    run = results.files["prediction"].iloc[0][0].parents[1].name
    say(f"Wrote {report}, scores.csv and tests.csv. Next, as an ensemble: mpv predict {output.path / run} SCANS -o DIR")
