"""Measure the volume, area and thickness of what label maps show."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import numpy as np
import pandas as pd

from mpunet_variants.cohort.discovery import by_name, scans_at
from mpunet_variants.cohort.label_folders import Surroundings, with_masks_grouped
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.labels import load_layers
from mpunet_variants.morphometry.change import CHANGE_COLUMNS, changes, mixed_recipes, read_visits
from mpunet_variants.morphometry.inputs import LabelFile, open_label_files
from mpunet_variants.morphometry.measures import MID_SURFACE, NAME_COLUMNS, Roles, Row, measure_labels
from mpunet_variants.morphometry.plates import Plate
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading, unnamed
from mpunet_variants.support.console import listed, progress, say, say_table, warn
from mpunet_variants.support.files import PathLike, as_paths, digest_text, relative
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.support.provenance import OutputFolder, purpose_of
from mpunet_variants.support.tables import table_bytes

NUMBERS = ["volume_mm3", "area_mm2", "thickness_mm"]
COLUMNS = ["case", "label", *NUMBERS, "name", *NAME_COLUMNS]
VISIT_COLUMNS = ["subject", "side", "visit"]
CHECK_COLUMNS = ["islands_mm3", "flags"]
FAILURE = re.compile(r"empty: .*|unlike training: .* volume")  # other flags describe the scan, not its labels
_MESH = re.compile(r"label_-?\d+\.vtk")
_DRAWING = Lock()  # matplotlib's fonts are shared


def measure(
    labels: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    cartilage: Iterable[int] = (),
    bone: Iterable[int] = (),
    names: Mapping[int, str] | None = None,
    subjects: PathLike | None = None,
    maps: PathLike | None = None,
    orientation: str | None = None,
    relabel: Mapping[int | str, int] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write and return a row for each case and label; with visits in `subjects`, also write `<table>_change.csv`.

    The `cartilage` labels get an area and a thickness; if none is named, every plate-shaped label does. `names` are
    those of label values, and `orientation` the axis codes of files whose header has none. `maps` is a folder for
    thickness pictures and meshes. One bad file does not stop the others; an `MpvError` lists the failures.
    """
    paths, table, plates, bones = as_paths(labels), Path(output), set(cartilage), set(bone)
    if plates & bones or min(plates | bones, default=1) < 1:
        raise MpvError("--cartilage and --bone take label values above 0, and cannot share one.")
    if table.is_dir() or table.suffix.lower() not in (".csv", ".txt", ""):
        raise MpvError(f"The output {table} must be a CSV file. Name one, as in -o measures.csv.")
    reading = validated(Reading, {"orientation": orientation, "relabel": relabel or {}}, "The options")
    problems: list[str] = []
    clashes: list[str] = []
    single = by_name(scans_at(paths, problems), clashes)
    raise_all(clashes or ([] if single else problems))
    around = Surroundings(paths[0] if paths[0].is_dir() else paths[0].parent)
    files = with_masks_grouped(single, around.image_names if paths[0].is_dir() else ())
    opened = open_label_files(files, names or {}, reading, problems)
    beside = around.dataset.subjects_table if len(paths) == 1 else None
    known = Path(subjects) if subjects else beside
    visits = read_visits(known, list(files)) if known else {}
    has_visits = any(visit.name for visit in visits.values())
    if has_visits:
        raise_all(mixed_recipes(visits, {case: file.recipe for case, file in opened.items() if file.recipe}))

    inputs = [*single.values(), *([known] if known else [])]
    tables = OutputFolder(table.parent, digest_text([relative(path, table.parent) for path in paths]))
    change_table = table.with_name(f"{table.stem}_change.csv")
    written = [table, change_table] if has_visits else [table]
    tables.claim([path.name for path in written], overwrite=overwrite, inputs=inputs)
    drawn = _Maps(OutputFolder(Path(maps), purpose_of("measure", paths, Path(maps)))) if maps else None
    if drawn:
        drawn.folder.claim([name for case in files for name in drawn.names(case)], overwrite=overwrite, inputs=inputs)

    measured = _measure_all(opened, Roles(plates, bones), drawn, problems)
    if not measured:
        raise_all(problems)
    rows = _rows(measured, opened, plates, bones)
    for row in rows if visits else ():
        row |= dict(zip(VISIT_COLUMNS, visits[row["case"]], strict=False))
    columns = COLUMNS + VISIT_COLUMNS * bool(visits) + CHECK_COLUMNS
    tables.write(table.name, table_bytes(rows, columns))
    if has_visits:
        _write_changes(tables, change_table.name, changes(rows, visits))
    elif not (known and change_table.resolve() == known.resolve()):
        _clear_stale(tables, change_table.name)
    if drawn:
        drawn.keep_only(measured)

    frame = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys([*NUMBERS, "islands_mm3"], float))
    _say_means(frame, [case for case in measured if any(map(FAILURE.fullmatch, opened[case].flags))])
    _warn_of_plates(frame, bones)
    say(f"Wrote {listed([*written, *([maps] if maps else [])])}.")
    say("Next: look at the thickness maps." if maps else "Next: add --maps DIR to see where the plates are thin.")
    raise_all(problems)
    return frame


@dataclass(frozen=True)
class _Maps:
    folder: OutputFolder

    def names(self, case: str) -> list[str]:
        """A case's picture, and those of its meshes that are there."""
        meshes = (path.name for path in (self.folder.path / case).glob("*.vtk"))
        return [f"{case}.png", *(f"{case}/{name}" for name in meshes if _MESH.fullmatch(name))]

    def write(self, case: str, plates: dict[int, Plate], names: Mapping[int, str]) -> None:
        from mpunet_variants.reports.thickness import mesh_bytes, thickness_picture  # Deferred: slow.

        files = {f"{case}/label_{value}.vtk": mesh_bytes(plate) for value, plate in plates.items()}
        if plates:
            titled = {names.get(value, unnamed(value)): plate for value, plate in plates.items()}
            with _DRAWING:
                files[f"{case}.png"] = thickness_picture(case, titled)
        for stale in set(self.names(case)) - set(files):
            self.folder.remove(stale)
            if (self.folder.path / stale).exists():  # format 1 kept no record of single files
                self.folder.set_aside(stale)
        for name, content in files.items():
            self.folder.write(name, content)

    def keep_only(self, cases: Collection[str]) -> None:
        """Remove what an earlier run on these inputs drew for cases that have since gone, or failed."""
        for name in self.folder.names():
            case = name.partition("/")[0] if "/" in name else name.removesuffix(".png")
            if case not in cases and self.folder.is_this_work(name):
                self.folder.remove(name)


def _measure_all(
    opened: Mapping[str, LabelFile], given: Roles, drawn: _Maps | None, problems: list[str]
) -> dict[str, dict[int, Row]]:
    def rows_or_problem(case: str) -> dict[int, Row] | str:
        file = opened[case]
        try:
            layers = load_layers(file.source, file.values)
        except MpvError as error:
            return str(error)
        rows: dict[int, Row] = {}
        plates: dict[int, Plate] = {}
        for labels in layers:  # more than one only where segments overlap
            found = measure_labels(labels, Roles(given.cartilage, given.bone, file.names, file.ignore))
            rows, plates = rows | found[0], plates | found[1]
        if drawn:
            drawn.write(case, plates, file.names)
        return rows

    measured = {}
    with progress("Measuring") as update:
        results = threaded(rows_or_problem, opened, min(cores(), 4))
        for done, (case, result) in enumerate(zip(opened, results, strict=True), 1):
            if isinstance(result, str):
                problems.append(result)
            else:
                measured[case] = result
            update(done / len(opened), case)
    return measured


def _rows(
    measured: dict[str, dict[int, Row]], opened: Mapping[str, LabelFile], cartilage: set[int], bones: set[int]
) -> list[Row]:
    """Every case gets every label, so that a structure that has vanished shows as 0."""
    found = {value for rows in measured.values() for value in rows}
    if absent := sorted((cartilage | bones) - found):
        warn(f"No file has the label {listed(absent)}. The labels are {listed(sorted(found), 20) or 'all background'}.")
    plates = cartilage | {v for rows in measured.values() for v, row in rows.items() if "area_mm2" in row}
    values = sorted(found | cartilage | {value for case in measured for value in opened[case].classes})
    return [
        {"case": case, "label": value, "name": opened[case].names.get(value, unnamed(value))}
        | rows.get(value, {"volume_mm3": 0.0} | ({"area_mm2": 0.0} if value in plates else {}))
        | {"flags": "; ".join(opened[case].flags)}
        for case, rows in measured.items()
        for value in values
    ]


def _clear_stale(tables: OutputFolder, name: str) -> None:
    """An earlier run's change table would pass for this one's."""
    tables.remove(name)
    if (tables.path / name).exists():
        warn(f"{tables.path / name} is not from this run, which has no visits. It is left as it is.")


def _write_changes(tables: OutputFolder, name: str, rows: list[Row]) -> None:
    tables.write(name, table_bytes(rows, CHANGE_COLUMNS))
    if partial := [f"{row['case']} ({row['name']})" for row in rows if "note" in row]:
        warn(
            f"The change in area and thickness is left out for {listed(partial)}, since the two visits' values are "
            f"not of one definition. See the note column of {name}."
        )


def _say_means(frame: pd.DataFrame, failed: list[str]) -> None:
    sound = frame[~frame["case"].isin(failed)]
    present = sound[sound["volume_mm3"] > 0]
    rows = []
    for (label, name, surface), alike in present.groupby(["label", "name", "area_name"], dropna=False):
        means = ["-" if np.isnan(x) else f"{x:.2f}" if x >= 0.1 else f"{x:.3g}" for x in alike[NUMBERS].mean()]
        rows.append([name, label, len(alike), *means, "-" if pd.isna(surface) else surface])
    if rows:
        say_table(
            f"Means over {sound['case'].nunique()} cases, where the label is present:",
            ["name", "label", "cases", "volume (mm3)", "area (mm2)", "thickness (mm)", "over"],
            rows,
        )
    if failed:
        warn(
            f"{len(failed)} of {frame['case'].nunique()} predictions look failed, and are left out of the means: "
            f"{listed(failed)}. They are in the table, with the reasons in its flags column."
        )


def _warn_of_plates(frame: pd.DataFrame, bones: set[int]) -> None:
    for label, rows in frame[frame["volume_mm3"] > 0].groupby("label"):
        if 0 < len(cases := rows["case"][rows["area_mm2"].isna()]) < len(rows):
            warn(f"Label {label} is not plate-shaped in {listed(cases)}. If it is cartilage, name it with --cartilage.")
        if bones and len(cases := rows["case"][rows["area_name"] == MID_SURFACE]):
            warn(
                f"Label {label} does not lie on the named bone, or lies on two alike, in {listed(cases)}, "
                "so its area and thickness are the mid-surface's."
            )
    if cases := frame["case"][frame["islands_mm3"] > 0].unique().tolist():
        say(f"Far islands in {listed(cases)} are left out of area, thickness and maps. See the islands_mm3 column.")
