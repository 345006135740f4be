"""Measure the volume, area and thickness of what label maps show."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from mpunet_variants.analysis.change import CHANGE_COLUMNS, changes, read_visits
from mpunet_variants.analysis.plates import Plate, cut_out
from mpunet_variants.cohort.finding import by_name
from mpunet_variants.cohort.label_folders import Surroundings, scans_at
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.settings.schema import unnamed
from mpunet_variants.support.console import listed, progress, say, say_table, warn
from mpunet_variants.support.files import PathLike, as_paths, check_writable, digest_text, relative, write_bytes
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.support.tables import table_bytes
from mpunet_variants.volumes.reading import open_scan, read_labels
from mpunet_variants.volumes.volume import LabelMap
from mpunet_variants.workflows.claims import Stamped, claim_folder
from mpunet_variants.workflows.outputs import read_classes

COLUMNS = [
    "case",
    "label",
    "volume_mm3",
    "area_mm2",
    "thickness_mm",
    "name",
    "volume_name",
    "area_name",
    "thickness_name",
]
MID_SURFACE = "mid-surface"
Row = dict[str, Any]
_DRAWING = Lock()  # matplotlib's fonts are shared


def measure(
    labels: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    cartilage: Iterable[int] = (),
    bone: Iterable[int] = (),
    subjects: PathLike | None = None,
    maps: PathLike | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write and return a row for each case and label; with visits in `subjects`, also write `<table>_change.csv`.

    The `cartilage` labels get an area and a thickness; if none is named, every plate-shaped label does. `maps` is a
    folder for thickness pictures and meshes. One bad file does not stop the others; an `MpvError` lists the failures.
    """
    paths, table, plates, bones = as_paths(labels), Path(output), set(cartilage), set(bone)
    if plates & bones or min(plates | bones, default=1) < 1:
        raise MpvError("--cartilage and --bone take label values above 0, and cannot share one.")
    if table.is_dir() or table.suffix.lower() not in (".csv", ".txt", ""):
        raise MpvError(f"The output {table} must be a CSV file. Name one, as in -o measures.csv.")
    problems: list[str] = []
    found = scans_at(paths, problems)
    clashes: list[str] = []
    files = by_name(found, clashes)
    raise_all(clashes or ([] if files else problems))
    folder = next(iter(files.values())).parent
    dataset, made = Surroundings(folder).dataset, read_classes(folder)
    known = Path(subjects) if subjects else dataset.subjects_table if len(paths) == 1 else None
    visits = read_visits(known, list(files)) if known else {}
    purpose = digest_text([relative(path, table.parent) for path in paths])
    targets = [Stamped(table, purpose)]
    if any(visit.name for visit in visits.values()):
        targets.append(Stamped(table.with_name(f"{table.stem}_change.csv"), purpose))
    _claim([target for target in targets if target.is_other_work()], known, overwrite=overwrite)
    check_writable(table.parent)
    if maps:
        claim_folder(Path(maps), "measure", *paths, overwrite=overwrite, names=[f"{case}.png" for case in files])

    names = dataset.class_names | (made.classes if made else {})
    measurer = _Measurer(plates, bones, dataset.ignore_label, names, Path(maps) if maps else None)
    measured: dict[str, dict[int, Row]] = {}
    with progress("Measuring") as update:
        for done, (case, result) in enumerate(
            zip(files, threaded(measurer, files.items(), min(cores(), 4)), strict=True), 1
        ):
            if isinstance(result, str):
                problems.append(result)
            else:
                measured[case] = result
            update(done / len(files), case)
    if not measured:
        raise_all(problems)
    rows = _rows(measured, measurer, made.classes if made else ())
    for row in rows if visits else ():
        row |= dict(zip(("subject", "side", "visit"), visits[row["case"]], strict=False))
    columns = COLUMNS + ["subject", "side", "visit"] * bool(visits)
    targets[0].write(table_bytes(rows, columns))
    for target in targets[1:]:
        target.write(table_bytes(changes(rows, visits), CHANGE_COLUMNS))
    frame = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(COLUMNS[2:5], float))
    _summarise(frame, measurer)
    say(f"Wrote {listed([*(target.path for target in targets), *([maps] if maps else [])])}.")
    say("Next: look at the thickness maps." if maps else "Next: add --maps DIR to see where the plates are thin.")
    raise_all(problems)
    return frame


def _claim(taken: list[Stamped], subjects: Path | None, *, overwrite: bool) -> None:
    for target in taken:
        if subjects and target.path.samefile(subjects):
            raise MpvError(f"{target.path} is an input, and is never overwritten. Choose another name with -o.")
        if not overwrite:
            raise MpvError(f"{target.path} exists, from other work. Choose another name, or add --overwrite.")


@dataclass(frozen=True)
class _Measurer:
    cartilage: set[int]
    bone: set[int]
    ignore: int | None
    names: dict[int, str]
    maps: Path | None

    def name(self, value: int) -> str:
        return self.names.get(value, unnamed(value))

    def __call__(self, scan: tuple[str, Path]) -> dict[int, Row] | str:
        """A case's measures by label, or why it has none."""
        case, path = scan
        try:
            source = open_scan(path)
            if source.grid.is_picture:
                raise MpvError(f"{path} is a single plane, which has no volume. Give 3D label maps.")
            labels = read_labels(source)
        except MpvError as error:
            return str(error)
        found = zip(count(1), labels.values[1:].tolist(), ndimage.find_objects(labels.indices))
        parts = {value: (labels, index, box) for index, value, box in found if box and value != self.ignore}
        results = dict(
            zip(parts, threaded(lambda part: self._label(*part), parts.values(), min(cores(), 4)), strict=True)
        )
        plates = {value: plate for value, (_, plate) in results.items() if plate}
        if self.maps and plates:
            from mpunet_variants.reports.thickness import mesh_bytes, save_thickness_picture  # Deferred: slow.

            for value, plate in plates.items():
                write_bytes(self.maps / case / f"label_{value}.vtk", mesh_bytes(plate))
            with _DRAWING:
                save_thickness_picture(self.maps / f"{case}.png", case, {self.name(v): p for v, p in plates.items()})
        return {value: row for value, (row, _) in results.items()}

    def _label(self, labels: LabelMap, index: int, box: tuple[slice, ...]) -> tuple[Row, Plate | None]:
        value = labels.values[index]
        row: Row = {"volume_mm3": np.count_nonzero(labels.indices[box] == index) * labels.grid.voxel_mm3}
        if value in self.bone or (self.cartilage and value not in self.cartilage):
            return row, None
        part, grid = cut_out(labels.indices, box, labels.grid)
        plate = Plate(part == index, grid)
        if not (self.cartilage or plate.is_plate()):
            return row, None
        found = plate.measures(np.isin(labels.values, list(self.bone))[part] if self.bone else None)
        row |= {"area_mm2": found.area_mm2, "thickness_mm": found.thickness_mm, "volume_name": "VC"}
        return row | {"area_name": "cAB" if found.on_bone else MID_SURFACE, "thickness_name": "ThCcAB"}, plate


def _rows(measured: dict[str, dict[int, Row]], measurer: _Measurer, classes: Iterable[int]) -> list[Row]:
    """Every case gets every label, so that a structure that has vanished shows as 0."""
    found = {value for rows in measured.values() for value in rows}
    if absent := sorted((measurer.cartilage | measurer.bone) - found):
        warn(f"No file has the label {listed(absent)}. The labels are {listed(sorted(found), 20) or 'all background'}.")
    plates = measurer.cartilage | {v for rows in measured.values() for v, row in rows.items() if "area_mm2" in row}
    return [
        {"case": case, "label": value, "name": measurer.name(value)}
        | rows.get(value, {"volume_mm3": 0.0} | ({"area_mm2": 0.0} if value in plates else {}))
        for case, rows in measured.items()
        for value in sorted(found | measurer.cartilage | set(classes))
    ]


def _summarise(frame: pd.DataFrame, measurer: _Measurer) -> None:
    present = frame[frame["volume_mm3"] > 0]
    means = present.groupby(["label", "name"])[COLUMNS[2:5]].mean().reset_index().to_numpy().tolist()
    say_table(
        f"Means over {frame['case'].nunique()} cases, where the label is present:",
        ["name", "label", "volume (mm3)", "area (mm2)", "thickness (mm)"],
        ([name, label, *("-" if np.isnan(x) else f"{x:.2f}" for x in rest)] for label, name, *rest in means),
    )
    for label, rows in present.groupby("label"):
        if 0 < len(cases := rows["case"][rows["area_mm2"].isna()]) < len(rows):
            warn(f"Label {label} is not plate-shaped in {listed(cases)}. If it is cartilage, name it with --cartilage.")
        if measurer.bone and len(cases := rows["case"][rows["area_name"] == MID_SURFACE]):
            warn(f"Label {label} does not lie on the named bone in {listed(cases)}, so its area is the mid-surface's.")
