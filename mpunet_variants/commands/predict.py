"""Predict scans, here or on a cluster, and report on them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpunet_variants.commands.executors import Cluster, is_local, run_tasks
from mpunet_variants.errors import raise_all, unknown
from mpunet_variants.formats.writing import LABEL_FORMATS
from mpunet_variants.inference.batch import Batch, Request, Tally, file_name
from mpunet_variants.inference.batch_inputs import Scans, find_scans
from mpunet_variants.inference.model_file import Manifest, is_builtin
from mpunet_variants.inference.runtime import has_cuda
from mpunet_variants.planning.project import CONFIG, MODEL_NAME, Project
from mpunet_variants.reports.quality import PAGE, TABLE, write_overview
from mpunet_variants.reports.slice_sheets import slice_sheets
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import listed, notice, progress, say, warn
from mpunet_variants.support.files import PathLike, as_paths, check_writable
from mpunet_variants.support.machine import cores, nvidia_gpus
from mpunet_variants.training.earlier_models import kept_copy
from mpunet_variants.training.in_effect import edits_since

SCANS_PER_TASK = 25  # on a cluster: enough to pay for loading the model


def predict(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    views: int | None = None,
    dense: bool = False,
    probabilities: bool = False,
    uncertainty: bool = False,
    orientation: str | None = None,
    series: str | None = None,
    echo: int | None = None,
    format: str = "nifti",
    overwrite: bool = False,
    cluster: Cluster | None = None,
) -> dict[str, Path]:
    """Write a label map for each scan and a review page into `output`, and return the paths by case.

    `inputs` are scans or folders of them. `format` is `nifti`, `slicer` or `dicom-seg`; the other options are those of
    `Segmenter.predict`. One bad scan does not stop the others; an `MpvError` at the end lists the failures. ::

        paths = predict("study", "new_scans", "predictions")
    """
    folder, paths, label_format = Path(output), as_paths(inputs), format.lower()
    if label_format not in LABEL_FORMATS:
        raise unknown("format", format, LABEL_FORMATS)
    reading = validated(Reading, {"orientation": orientation, "series": series, "echo": echo}, "The options")
    request = Request(
        Path(model), folder, slice_sheets, reading, views, dense, probabilities, uncertainty, label_format, overwrite
    )
    batch, tally = Batch(request), Tally()
    scans = find_scans(paths, batch.segmenter.manifest, reading, folder, tally.failures)
    batch.check_outputs(scans, paths)
    _warn_of_edits(Path(model), batch.segmenter.manifest)
    if scans:
        check_writable(folder)
        with batch.folder.reserved(batch.recipes, scans, overwrite=overwrite):
            tally.add(_here(batch, scans) if is_local(cluster) else _spread(request, scans, cluster))
        _report(batch, tally)
    raise_all(tally.failures)
    return {case: folder / file_name(case, scan, label_format) for case, scan in scans.items()}


def _warn_of_edits(project: Path, manifest: Manifest) -> None:
    if (project / CONFIG).is_file() and (project / MODEL_NAME).is_file():
        if kept_copy(project):
            warn(f"The model in {project} has not learnt from the added scans. Run `mpv train {project}`.")
            return
        keys = edits_since(Project(project).settings(), manifest.settings, manifest.run)
        if edited := listed(sorted(keys - {"data.classes"})):  # of which `Segmenter` has warned
            warn(f"{project / CONFIG} has changed since training ({edited}). To apply that, train with --restart.")


def _here(batch: Batch, scans: Scans) -> Tally:
    on_gpu = batch.segmenter.predictor.runtime.on_gpu
    say(f"Device: {'GPU' if on_gpu else f'CPU, cores: {cores()}'}. Scans: {len(scans)}.")
    if nvidia_gpus() and not has_cuda():
        warn("This machine has a GPU, but prediction is not using it. Install the `gpu` extra.")
    return batch.run(scans)


def _spread(request: Request, scans: Scans, cluster: Cluster | None) -> Tally:
    # Workers have their own working folders.
    model = request.model if is_builtin(request.model) else request.model.absolute()
    request = replace(request, model=model, output=request.output.absolute())
    items = [(case, tuple(path.absolute() for path in paths)) for case, paths in scans.items()]
    size, tally = min(SCANS_PER_TASK, -(-len(items) // 16)), Tally()
    tasks = {start: partial(request.run, dict(items[start : start + size])) for start in range(0, len(items), size)}
    with progress("Predicting") as update:
        for done, (start, part) in enumerate(run_tasks(tasks, cluster), 1):
            if isinstance(part, Exception):
                part = Tally(failures=[f"{listed(case for case, _ in items[start : start + size])}: {part}"])
            tally.add(part)
            update(done / len(tasks), "")
    return tally


def _report(batch: Batch, tally: Tally) -> None:
    folder = batch.folder.path
    if tally.corrected:
        notice(f"Corrected by hand, and kept as they are: {listed(tally.corrected)}.")
    for note in tally.notes:
        warn(note)
    skipped = f"; {len(tally.skipped)} were already done and skipped" if tally.skipped else ""
    say(f"Wrote {len(tally.written)} predictions to {folder}{skipped}.")
    if tally.written or tally.skipped:
        listing, wanted = write_overview(folder, batch.data)
        flagged = sum(bool(quality.flags) for quality in listing.values())
        say(f"{folder / PAGE} and {TABLE} show the most doubtful first; {flagged} of {len(listing)} have flags.")
        if len(listing) > len(wanted) > 0:
            say(f"Corrections would teach a model most in: {listed(wanted, 5)} (label_next in {TABLE}).")
        if card := batch.segmenter.manifest.card:
            say(f"Check and correct them. They come from {card.origin}.")
        pictures = batch.segmenter.settings.planes.pictures
        say(f"Next: mpv evaluate {folder} LABELS -o DIR" if pictures else f"Next: mpv measure {folder} -o TABLE.csv")
