"""The commands. Each parses its arguments and makes one call."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import mpunet_variants as mpv

STARTED = time.monotonic()

app = Typer(
    help="Multiplanar 3D segmentation: init-project, train, predict, measure. For knees, the model builtin:knee.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Project = Annotated[Path, Argument(help="The project's folder.")]
Model = Annotated[Path, Argument(help="builtin:knee, a model file, a trained project, or a run in its cv/ folder.")]
Subjects = Annotated[Path | None, Option(metavar="TABLE", help="CSV with the columns case and subject.")]
SubjectPattern = Annotated[
    str | None, Option(metavar="REGEX", help="Finds the subject in a case name: its first group, or the whole match.")
]
Independent = Annotated[
    bool, Option("--independent-cases", help="Each case is its own subject: no person was scanned twice.")
]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a value of config.yaml.")]
Minutes = Annotated[float | None, Option(help="Bound on a whole training, start-up and export included.")]
Steps = Annotated[int | None, Option(help="Train this many steps instead: repeatable on a CPU.")]
InitFrom = Annotated[Path | None, Option(metavar="MODEL", help="Fine-tune or adapt this model, such as builtin:knee.")]
Names = Annotated[list[str] | None, Option("--name", metavar="VALUE=NAME", help="What a label is; repeat it.")]
Where = Annotated[str | None, Option("--cluster", help="slurm, pbs, or a Dask scheduler's address.")]
Jobs = Annotated[int, Option(help="How many workers to ask SLURM or PBS for.")]
JobOptions = Annotated[
    list[str] | None,
    Option(
        "--job",
        metavar="KEY=VALUE",
        help="cores, memory, walltime, queue, account, interface, directive, keys or (PBS) resources.",
    ),
]
Orientation = Annotated[str | None, Option(help="Axis codes, such as RAS, of scans whose header has none.")]
Series = Annotated[str | None, Option(help="Of several DICOM series: its number, or a part of its description.")]
Echo = Annotated[int | None, Option(metavar="N", help="Use only this echo or channel, counted from 1.")]
Relabel = Annotated[
    list[str] | None, Option(metavar="OLD=NEW", help="Read a label value or name as another value; repeat it.")
]
Unlabelled = Annotated[
    list[Path] | None,
    Option("--unlabelled", "--unlabeled", metavar="DIR", help="Scans without labels to learn from; repeat it."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is in the folder.")]
Report = Annotated[Path, Option("--output", "-o", help="The folder for the tables and the report.")]
DATA_HELP = "A folder of images and their labels, or a table of their paths."


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    from mpunet_variants.settings.config_file import parse_overrides

    return parse_overrides(assignments or ())


def _relabel(assignments: list[str] | None) -> dict[str, int]:
    from mpunet_variants.settings.config_file import parse_relabelling

    return parse_relabelling(assignments or ())


def _names(assignments: list[str] | None) -> dict[int, str]:
    pairs = [[part.strip() for part in assignment.split("=", 1)] for assignment in assignments or ()]
    if wrong := [pair for pair in pairs if len(pair) < 2 or not pair[0].isdecimal() or not pair[1]]:
        raise mpv.MpvError(f"--name takes VALUE=NAME, such as --name 1=femur, not '{'='.join(wrong[0])}'.")
    return {int(value): name for value, name in pairs}


def _cluster(where: str | None, jobs: int, options: list[str] | None) -> Any:
    return mpv.Cluster(where, jobs, dict(option.partition("=")[::2] for option in options or ())) if where else None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"mpv {mpv.__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    mpv.set_verbose()


@app.command(epilog="Example: mpv demo")
def demo(folder: Annotated[Path, Argument(help="Where to put everything.")] = Path("mpv-demo")) -> None:
    """Train on knee phantoms for a minute, and predict an unseen one."""
    mpv.demo(folder)


@app.command(epilog="Example: mpv check knees/")
def check(
    data: Annotated[Path, Argument(help=DATA_HELP)],
    subjects: Subjects = None,
    subject_pattern: SubjectPattern = None,
    independent_cases: Independent = False,
    series: Series = None,
    echo: Echo = None,
    relabel: Relabel = None,
    overrides: Overrides = None,
    picture: Annotated[Path, Option("--output", "-o", help="A file or folder for the picture.")] = Path(
        "mpv-check.png"
    ),
) -> None:
    """List every problem of a data folder, and describe it."""
    mpv.check(
        data,
        subjects=subjects,
        subject_pattern=subject_pattern,
        independent_cases=independent_cases,
        series=series,
        echo=echo,
        relabel=_relabel(relabel),
        settings=_settings(overrides),
        picture=picture,
    )


@app.command(epilog="Example: mpv synthesise label_maps/ -o synthetic --name 1=femur")
def synthesise(
    labels: Annotated[list[Path], Argument(help="Label maps, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The data folder to make.")],
    names: Names = None,
    relabel: Relabel = None,
    orientation: Orientation = None,
    overwrite: Overwrite = False,
) -> None:
    """Paint synthetic scans from label maps, for `init-project --preset synthesis`."""
    mpv.synthesise(
        labels, output, names=_names(names), relabel=_relabel(relabel), orientation=orientation, overwrite=overwrite
    )


@app.command(epilog="Example: mpv init-project study --data knees/ --set classes.1=femoral")
def init_project(
    project: Project,
    data: Annotated[Path | None, Option(help=DATA_HELP)] = None,
    unlabelled: Unlabelled = None,
    model: Annotated[str, Option(help="The architecture, such as unet, unet2plus or unet3plus-ds.")] = "unet",
    preset: Annotated[
        str, Option(help="fast; paper for the published recipe; synthesis to learn from labels alone.")
    ] = "fast",
    views: Annotated[int | None, Option(help="How many views to train on; planned by default.")] = None,
    subjects: Subjects = None,
    subject_pattern: SubjectPattern = None,
    independent_cases: Independent = False,
    series: Series = None,
    echo: Echo = None,
    relabel: Relabel = None,
    seed: Annotated[int, Option(help="Seeds the split and the training.")] = 0,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Plan and split anew; test cases stay.")] = False,
) -> None:
    """Check the data, split it by subject, and plan the settings."""
    mpv.init_project(
        project,
        data,
        unlabelled=unlabelled or (),
        model=model,
        preset=preset,
        views=views,
        subjects=subjects,
        subject_pattern=subject_pattern,
        independent_cases=independent_cases,
        seed=seed,
        series=series,
        echo=echo,
        relabel=_relabel(relabel),
        settings=_settings(overrides),
        overwrite=overwrite,
    )


@app.command(epilog="Example: mpv train study --minutes 15")
def train(
    project: Project,
    minutes: Minutes = None,
    steps: Steps = None,
    restart: Annotated[bool, Option("--restart", help="Discard any checkpoint, and replace any model.")] = False,
    init_from: InitFrom = None,
) -> None:
    """Train the network and fit the fusion; continues where it stopped."""
    mpv.train(project, minutes=minutes, steps=steps, restart=restart, init_from=init_from, started=STARTED)


@app.command(epilog="Example: mpv predict builtin:knee scans/ -o predictions")
def predict(
    model: Model,
    inputs: Annotated[list[Path], Argument(help="Scans, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the predictions.")],
    views: Annotated[int | None, Option(help="Use only the first so many views.")] = None,
    dense: Annotated[bool, Option("--dense", help="Run the network everywhere, without the search.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write each class's probability.")] = False,
    uncertainty: Annotated[bool, Option("--uncertainty", help="Also write where the views disagree.")] = False,
    orientation: Orientation = None,
    series: Series = None,
    echo: Echo = None,
    format: Annotated[str, Option(help="Of the label maps: nifti, slicer (.seg.nrrd) or dicom-seg.")] = "nifti",
    overwrite: Overwrite = False,
    where: Where = None,
    jobs: Jobs = 4,
    job_options: JobOptions = None,
) -> None:
    """Segment scans or pictures, and rank them for review; skips those already done."""
    cluster = _cluster(where, jobs, job_options)
    mpv.predict(
        model,
        inputs,
        output,
        views=views,
        dense=dense,
        probabilities=probabilities,
        uncertainty=uncertainty,
        orientation=orientation,
        series=series,
        echo=echo,
        format=format,
        overwrite=overwrite,
        cluster=cluster,
    )


@app.command(epilog="Example: mpv add study predictions")
def add(
    project: Project,
    data: Annotated[
        list[Path] | None, Argument(help="Labelled scans; or predictions, of which the corrected and accepted count.")
    ] = None,
    unlabelled: Unlabelled = None,
    scans: Annotated[list[Path] | None, Option(metavar="DIR", help="Where the predicted scans are, if moved.")] = None,
    subjects: Subjects = None,
    subject_pattern: SubjectPattern = None,
    independent_cases: Independent = False,
    relabel: Relabel = None,
) -> None:
    """Take further cases into a project; its next training goes on from its present model."""
    mpv.add(
        project,
        data or (),
        unlabelled=unlabelled or (),
        scans=scans or (),
        subjects=subjects,
        subject_pattern=subject_pattern,
        independent_cases=independent_cases,
        relabel=_relabel(relabel),
    )


@app.command(epilog="Example: mpv evaluate predictions knees/labels -o scores")
def evaluate(
    predictions: Annotated[Path, Argument(help="A folder of label maps, from any tool.")],
    references: Annotated[Path, Argument(help="A folder of true labels, under the same names.")],
    output: Report,
    masks: Annotated[Path | None, Option(help="A folder of masks; only voxels inside them count.")] = None,
    subjects: Subjects = None,
    subject_pattern: SubjectPattern = None,
    independent_cases: Independent = False,
    ignore_label: Annotated[int | None, Option(help="The references' value for unlabelled voxels.")] = None,
    orientation: Orientation = None,
    relabel: Relabel = None,
    tolerance_mm: Annotated[float, Option(help="The tolerance of surface Dice.")] = 1.0,
    overwrite: Overwrite = False,
) -> None:
    """Score predictions: overlap, surface distances and volume error."""
    mpv.evaluate(
        predictions,
        references,
        output,
        masks=masks,
        subjects=subjects,
        subject_pattern=subject_pattern,
        independent_cases=independent_cases,
        ignore_label=ignore_label,
        orientation=orientation,
        relabel=_relabel(relabel),
        tolerance_mm=tolerance_mm,
        overwrite=overwrite,
    )


@app.command(epilog="Example: mpv cv study --model unet --model unet2plus --views 1 --views 3 --minutes 15")
def cv(
    project: Project,
    folds: Annotated[int, Option(help="How many folds, by subject.")] = 5,
    models: Annotated[list[str] | None, Option("--model", help="An architecture; repeat it for more.")] = None,
    views: Annotated[list[int] | None, Option(help="How many views to train on; repeat it to compare.")] = None,
    minutes: Minutes = None,
    steps: Steps = None,
    restart: Annotated[bool, Option("--restart", help="Discard earlier folds of these models and views.")] = False,
    init_from: InitFrom = None,
    where: Where = None,
    jobs: Jobs = 4,
    job_options: JobOptions = None,
) -> None:
    """Cross-validate architectures and view counts, and write the report; continues where it stopped."""
    mpv.cv(
        project,
        folds=folds,
        models=models or (),
        views=views or (),
        minutes=minutes,
        steps=steps,
        restart=restart,
        init_from=init_from,
        cluster=_cluster(where, jobs, job_options),
    )


@app.command(epilog="Example: mpv compare study nnunet_scores -o comparison")
def compare(
    runs: Annotated[list[Path], Argument(help="Cross-validated projects, or folders that evaluate wrote.")],
    output: Report,
    overwrite: Overwrite = False,
) -> None:
    """Make one report from several runs or cohorts."""
    mpv.compare(runs, output, overwrite=overwrite)


@app.command(epilog="Example: mpv measure predictions -o measures.csv --cartilage 2 --bone 1 --maps maps")
def measure(
    labels: Annotated[list[Path], Argument(help="Label maps, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", metavar="TABLE", help="The CSV file to write.")],
    cartilage: Annotated[
        list[int] | None, Option(metavar="VALUE", help="A cartilage label; repeat it. Default: all that are plates.")
    ] = None,
    bone: Annotated[list[int] | None, Option(metavar="VALUE", help="A bone label; repeat it.")] = None,
    names: Names = None,
    relabel: Relabel = None,
    orientation: Orientation = None,
    subjects: Annotated[
        Path | None, Option(metavar="TABLE", help="CSV with case, subject and visit: adds each subject's change.")
    ] = None,
    maps: Annotated[Path | None, Option(metavar="DIR", help="Write thickness maps, as pictures and meshes.")] = None,
    knee: Annotated[
        bool, Option("--knee", help="Also measure the knee's compartments and subregions, found by the labels' names.")
    ] = False,
    quantitative: Annotated[
        list[str] | None,
        Option("--map", metavar="NAME=DIR", help="With --knee: average these maps by region; echoes are fitted to T2."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace other work in these files.")] = False,
) -> None:
    """Measure every label's volume, and the area and thickness of cartilage."""
    folders = dict(assignment.partition("=")[::2] for assignment in quantitative or ())
    if not all(folders.values()) or len(folders) < len(quantitative or ()):
        raise mpv.MpvError(
            "--map takes NAME=DIR, such as --map T2=t2_maps, and each name once. For pictures: --maps DIR."
        )
    mpv.measure(
        labels,
        output,
        cartilage=cartilage or (),
        bone=bone or (),
        names=_names(names),
        relabel=_relabel(relabel),
        orientation=orientation,
        subjects=subjects,
        maps=maps,
        knee=knee,
        quantitative_maps={name: Path(folder).expanduser() for name, folder in folders.items()},
        overwrite=overwrite,
    )


@app.command(epilog="Example: mpv info study/model.mpv")
def info(model: Model) -> None:
    """Show what a model is, what it expects and how it scored."""
    mpv.info(model)
