"""Make a project from a data folder."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpunet_variants.cohort.cases import Case, read_cases
from mpunet_variants.cohort.checking import SubjectOptions, checked_cohort
from mpunet_variants.cohort.layouts import find_dataset
from mpunet_variants.cohort.pool import checked_pool, find_unlabelled, subject_tables
from mpunet_variants.cohort.splitting import with_roles, without_tests
from mpunet_variants.commands.check import describe, with_options
from mpunet_variants.errors import MpvError
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.planning.adaptation import provisional_plan
from mpunet_variants.planning.descriptions import describe_budget, describe_plan, describe_split
from mpunet_variants.planning.earlier import Earlier
from mpunet_variants.planning.plan import make_plan, plain_network
from mpunet_variants.planning.project import CASES, CONFIG, UNLABELLED, Plan, Project, check_schedule
from mpunet_variants.settings.config_file import overridden, validated
from mpunet_variants.settings.schema import MAX_VIEWS, Data, Reading, Settings
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.files import PathLike, as_paths, locked, relative


def init_project(
    project: PathLike,
    data: PathLike | None = None,
    *,
    unlabelled: PathLike | Iterable[PathLike] = (),
    model: str = "unet",
    preset: str = "fast",
    views: int | None = None,
    subjects: PathLike | None = None,
    subject_pattern: str | None = None,
    independent_cases: bool = False,
    series: str | None = None,
    echo: int | None = None,
    relabel: Mapping[int | str, int] | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Settings:
    """Check the data, split it, plan every setting, and write `config.yaml` and `cases.csv`.

    `unlabelled` are further scans, or folders of them, to learn from. With those alone, `train` adapts a model to them.
    `settings` overrides planned values, as in `{"batch_size": 4}`. With `overwrite`, test cases stay test cases, and
    what the project knew of its data (subjects, class names, the ignore label, the orientation, added cases and
    unlabelled scans) is kept.
    """
    folder = Path(project)
    overrides = with_options(settings, series=series, echo=echo, relabel=relabel)
    # These steer the plan, however they are given.
    model, seed = overrides.pop("network.core", model), overrides.pop("seed", seed)
    preset = str(overrides.pop("preset", preset)).lower()
    if isinstance(overrides.get("planes.views"), int):
        views = overrides.pop("planes.views")
    seed = _check_arguments(model, preset, views, seed, overrides)
    if not overwrite and (taken := [name for name in (CONFIG, CASES, UNLABELLED) if (folder / name).exists()]):
        raise MpvError(f"{folder / taken[0]} already exists. Choose another folder, or replace it with --overwrite.")
    who, pool_paths = SubjectOptions(subjects, subject_pattern, independent_cases), as_paths(unlabelled)
    if not data and not pool_paths:
        raise MpvError("Give labelled scans with --data, unlabelled ones with --unlabelled, or both.")
    if not data and (model, preset, views) != ("unet", "fast", None):
        raise MpvError("Without --data, the model that is adapted sets --model, --preset and --views. Leave them out.")

    is_new, own = not folder.exists(), Project(folder)
    try:
        with locked(folder):
            if data:
                plan_for = partial(make_plan, core=model, preset=preset, views=views, seed=seed)
                plan, cases, pool = _labelled(own, Path(data), pool_paths, who, overrides, plan_for, seed)
            else:
                plan, cases, pool = _unlabelled(own, pool_paths, who, overrides, seed)
            own.write_cases(cases, pool)
            own.write_plan(plan)
    except BaseException:
        if is_new and not (folder / CONFIG).exists():
            shutil.rmtree(folder, ignore_errors=True)
        raise
    say(describe_split(cases, pool))
    if cases:
        say(f"Plan: {describe_plan(plan.written)}; {describe_budget(plan.written.training.minutes, None)}.")
    start = "" if cases else " --init-from builtin:knee (or a model of your own)"
    say(f"Wrote {folder / CONFIG} and {folder / (CASES if cases else UNLABELLED)}. Next: mpv train {folder}{start}")
    return plan.written


def _labelled(
    project: Project,
    data: Path,
    pool_paths: list[Path],
    who: SubjectOptions,
    overrides: dict[str, Any],
    plan_for: Callable[..., Settings],
    seed: int,
) -> tuple[Plan, list[Case], list[Case]]:
    dataset = find_dataset(data, overrides.get("data.series"))
    found = find_unlabelled(pool_paths, overrides.get("data.series"), dataset.cases)
    earlier, pool = Earlier.read(project, dataset.cases), [] if pool_paths else project.pool()
    dataset.join_pool(found + pool)
    # Beside a table, independence is said of the unlabelled scans that it does not list.
    of_labelled = replace(who, independent=False) if found and (who.table or dataset.subjects_table) else who
    cohort = checked_cohort(dataset, of_labelled, earlier.reading() | overrides, project.cache)
    cohort = replace(cohort, class_names=cohort.class_names | earlier.class_names())
    cohort = earlier.with_added(cohort, project.cache)
    cases, ignored = earlier.applied(cohort, keep_subjects=not who), {cohort.reading.ignore_label}
    cases = with_roles(cases, {n: set(s.values) - ignored for n, s in cohort.case_properties.items()}, seed)
    # Earlier unlabelled scans too, since the labelled subjects may now have other names.
    tables = [*subject_tables(pool_paths), *filter(None, [dataset.subjects_table])]
    pool = checked_pool(found + pool, cohort.reading, cases, [], who, tables)
    used = without_tests(cases)
    classes = overrides.get("data.classes", cohort.classes(used))
    if not classes:
        raise MpvError(f"The training cases of {data} have no labels other than the background. Check the label files.")
    described = validated(Data, cohort.reading.model_dump() | {"classes": classes}, str(data))
    scans = [cohort.case_properties[case.name] for case in used]
    overrides.pop("data.relabel", None)  # `described` has it, with the files' own names
    written = plan_for(scans, described, overrides=overrides, has_pool=bool(pool))
    check_schedule(written, pool)
    earlier.name_new_classes(written.data.classes)
    describe(replace(cohort, cases=cases), written.data.classes, project.folder / "check.png", project.cache)
    plan = Plan(
        written=written,
        overrides=overrides,
        plain_network=plain_network(scans, described, written.preset),
        data=relative(data, project.folder),
        cases=cohort.digests,
    )
    return plan, cases, pool


def _unlabelled(
    project: Project, paths: list[Path], who: SubjectOptions, overrides: dict[str, Any], seed: int
) -> tuple[Plan, list[Case], list[Case]]:
    if (project.folder / CASES).exists() and read_cases(project.folder / CASES):
        raise MpvError(f"{project.folder} has labelled cases. Give --data too, or use `mpv add --unlabelled`.")
    if any(key.startswith("data.classes") for key in overrides):
        raise MpvError("Without --data, the classes are those of the model that is adapted. Leave out --set classes.")
    given = {name: overrides[f"data.{name}"] for name in Reading.model_fields if f"data.{name}" in overrides}
    reading = validated(Reading, given, "--set")
    pool = checked_pool(find_unlabelled(paths, reading.series, []), reading, [], [], who, subject_tables(paths))
    if not pool:
        raise MpvError(f"No scan of {listed(paths)} is left for training. Give others.")
    written = provisional_plan(pool[0].open_image(reading), reading, seed, overrides)
    return Plan(written=written, overrides=overrides, plain_network=written.network, data="", cases={}), [], pool


def _check_arguments(model: str, preset: str, views: int | None, seed: int, overrides: dict[str, Any]) -> int:
    """Find mistakes in the arguments before any scan is read."""
    if views is not None:
        check_views(views)
    example = {
        "seed": seed,
        "data": {"classes": {2**31 - 1: ""}},
        "network": network_settings(model, preset).model_dump(),
        "planes": {"views": [(1, 0, 0)], "pixel_mm": 1, "step_mm": 1, "crop": 2048, "context": 0},
        "training": {"schedule": "plateau"},
    }
    stated = {key: value for key, value in overrides.items() if not key.startswith("data.classes.")}
    with suppress(MpvError):  # the scans may be pictures or volumes
        return overridden(example, {"planes.pictures": True} | stated).seed
    return overridden(example, {"planes.pictures": False} | stated).seed


def check_views(views: int) -> int:
    if not 1 <= views <= MAX_VIEWS:
        raise MpvError(f"--views must be from 1 to {MAX_VIEWS}, not {views}.")
    return views
