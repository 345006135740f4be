"""Predict scans, here or on a cluster, and report on them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpunet_variants.commands.executors import Cluster, is_local, run_tasks
from mpunet_variants.errors import raise_all
from mpunet_variants.inference.batch import Batch, Request, Scans, Tally, file_name
from mpunet_variants.inference.prediction_folder import write_overview
from mpunet_variants.planning.project import with_present_names
from mpunet_variants.reports.quality import PAGE, TABLE
from mpunet_variants.support.console import listed, progress, say, warn
from mpunet_variants.support.files import PathLike, as_paths, check_writable
from mpunet_variants.support.machine import cores, nvidia_gpus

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
    """Write `<case>.nii.gz` or `.png` and a quality report into `output`, and return the paths by case.

    `format` may also be `slicer`, for `.seg.nrrd`, or `dicom-seg`.
    One bad scan does not stop the others; an `MpvError` at the end lists the failures.
    """
    folder, paths = Path(output), as_paths(inputs)
    request = Request(
        Path(model),
        folder,
        views,
        dense,
        probabilities,
        uncertainty,
        orientation,
        overwrite,
        series,
        echo,
        format.lower(),
    )
    batch = Batch(request)
    data = with_present_names(request.model, batch.segmenter.settings.data)
    batch.request = request = replace(request, classes=data.classes)
    scans, tally = batch.find(paths), batch.tally
    if scans:
        check_writable(folder)
        with batch.outputs.reserved(batch.recipes, scans, overwrite=overwrite):
            if is_local(cluster):
                on_gpu = batch.segmenter.runtime.on_gpu
                say(f"Device: {'GPU' if on_gpu else f'CPU, cores: {cores()}'}. Scans: {len(scans)}.")
                if nvidia_gpus() and not on_gpu:
                    warn("This machine has a GPU, but prediction is not using it. Install the `gpu` extra.")
                batch.run(scans)
            else:
                _spread(request, scans, cluster, tally)
        if tally.corrected:
            say(f"Corrected by hand, and kept as they are: {listed(tally.corrected)}.")
        for note in tally.notes:
            warn(note)
        skipped = f"; {tally.skipped} were already done and skipped" if tally.skipped else ""
        say(f"Wrote {tally.written} predictions to {folder}{skipped}.")
        if tally.written or tally.skipped:
            listing = write_overview(folder, data)
            flagged = sum(bool(quality.flags) for quality in listing.values())
            say(f"{folder / PAGE} and {TABLE} show the most doubtful first; {flagged} of {len(listing)} have flags.")
            pictures = batch.segmenter.settings.planes.pictures
            say(
                f"Next: mpv evaluate {folder} LABELS -o DIR" if pictures else f"Next: mpv measure {folder} -o TABLE.csv"
            )
    raise_all(tally.failures)
    return {case: folder / file_name(case, paths, request.label_format) for case, paths in scans.items()}


def _spread(request: Request, scans: Scans, cluster: Cluster | None, tally: Tally) -> None:
    # Workers have their own working folders.
    request = replace(request, model=request.model.absolute(), output=request.output.absolute())
    items = [(case, tuple(path.absolute() for path in paths)) for case, paths in scans.items()]
    size = min(SCANS_PER_TASK, -(-len(items) // 16))
    tasks = {start: partial(request.run, dict(items[start : start + size])) for start in range(0, len(items), size)}
    with progress("Predicting") as update:
        for done, (start, part) in enumerate(run_tasks(tasks, cluster), 1):
            if isinstance(part, Exception):
                part = Tally(failures=[f"{listed(case for case, _ in items[start : start + size])}: {part}"])
            tally.written, tally.skipped = tally.written + part.written, tally.skipped + part.skipped
            tally.failures += part.failures
            tally.notes += part.notes
            tally.corrected += part.corrected
            update(done / len(tasks), "")
