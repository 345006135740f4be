"""Describe a model."""

from mpunet_variants.inference.model_file import Manifest, ModelFile, mean_dice, model_paths
from mpunet_variants.support.console import say, say_table
from mpunet_variants.support.files import PathLike
from mpunet_variants.training.budget import LATE_VALIDATION

WIDEST_TABLE = 5  # classes; with more, they become the rows


def info(model: PathLike) -> Manifest:
    """Print what a model is, what it expects and how it scored; return its manifest."""
    paths = model_paths(model)
    if len(paths) > 1:
        say(f"{model} is an ensemble of {len(paths)} folds. The first:")
    file = ModelFile.open(paths[0])
    file.verify()
    manifest = file.manifest
    settings, run, scans = manifest.settings, manifest.run, manifest.fingerprint
    planes = settings.planes

    def span(ends: tuple[list[float], list[float]]) -> str:
        return " to ".join(dict.fromkeys(" x ".join(f"{value:.3g}" for value in end) for end in ends)) + " mm"

    normals = " ".join(f"({x:.2f}, {y:.2f}, {z:.2f})" for x, y, z in planes.views)
    kind = "scans, painted from their labels in any contrast" if settings.synthesis.share == 1 else "scans"
    counted = (
        f"{run.labelled} labelled and {run.unlabelled} unlabelled scans" if run.unlabelled else f"{scans.scans} {kind}"
    )
    facts = {
        "Model": f"{file.path} (format {manifest.format}, written by version {manifest.written_by})",
        "Network": f"{settings.network.core}, {settings.preset} preset, {run.parameters:,} parameters",
        "Channels": settings.data.channels,
        "Classes": ", ".join(f"{value} {name}" for value, name in settings.data.classes.items()),
        "Views": f"{len(planes.views)}: "
        + ("each scan's own axes, the coarsest first" if planes.views_by_scan else normals),
        "Planes": f"{planes.pixel_mm:.3g} mm pixels, {planes.step_mm:.3g} mm apart, {planes.context} neighbours a side",
        "Localiser": "a low-resolution stage finds the region of interest"
        if manifest.localiser and manifest.localiser.margins
        else "none; whole scans are predicted",
        "Prediction": f"{manifest.validation.views_needed or len(planes.views)} of the views; "
        + f"{8 if manifest.quantised else 32}-bit arithmetic on a CPU",
        "Islands": _islands_in_words(manifest),
        "Trained on": f"{counted}; spacing {span(scans.spacing_mm)}; field of view {span(scans.extent_mm)}",
        "Training": f"{run.steps} steps in {run.seconds / 60:.1f} minutes on {run.device}"
        + (", starting from another model's weights" if run.origin else ""),
    }
    for name, fact in (facts | (manifest.card.facts if manifest.card else {})).items():
        say(f"{name + ':':12}{fact}")
    say_validation(manifest)
    say(f"Next: mpv predict {model} SCANS -o PREDICTIONS")
    return manifest


def _islands_in_words(manifest: Manifest) -> str:
    if not manifest.postprocessing:
        return "none are removed"
    lines = ["a class's largest component always stays; others are removed from"]
    for name, rule in zip(manifest.settings.data.classes.values(), manifest.postprocessing.rules, strict=True):
        if rule:
            gap = f"over {rule.fragment_mm:.0f} mm" if rule.fragment_mm else "over two voxels"
            limits = [f"under {_mm3(rule.part_mm3)} and {gap} from the rest"]
            limits += [f"under {_mm3(rule.fragment_mm3)}"] if rule.fragment_mm3 else []
            limits += [f"over {rule.anatomy_mm:.2g} mm from other classes"] if rule.anatomy_mm else []
            limits += [] if rule.embedded else ["small and inside another class"]
            lines.append(f"{name}: if {', or '.join(limits)}")
    return f"\n{'':12}".join(lines)


def _mm3(volume: float) -> str:
    return f"{volume:,.0f} mm³" if volume >= 10 else f"{volume:.2g} mm³"


def say_validation(manifest: Manifest) -> None:
    scores, names = manifest.validation, list(manifest.settings.data.classes.values())
    if not scores.scans:
        say("There were no labels, so nothing was validated. Review its predictions beside those of its start.")
        return
    rivals = {f"view {view}": dice for view, dice in enumerate(scores.views, 1)}
    rivals |= {"average": scores.average, "fusion": scores.fusion}
    if manifest.settings.planes.pictures:
        rivals = {"Dice": scores.average}
    table = [["", *names, "mean"]] + [
        [rival, *("-" if value is None else value for value in dice), mean_dice(dice)] for rival, dice in rivals.items()
    ]
    header, *rows = table if len(names) <= WIDEST_TABLE else zip(*table, strict=True)
    before = ", before the last phase trained on them" if manifest.settings.training.last_phase else ""
    if manifest.settings.training.last_share > LATE_VALIDATION:
        before = (
            f", after only {1 - manifest.settings.training.last_share:.0%} of the training, which then took them in"
        )
    if manifest.run.origin and manifest.run.origin.is_own:
        before += "; too high if the model that it went on from had learnt them"
    where = "scans, inside their masks only" if scores.masked else "whole scans"
    where += " (synthetic ones say nothing of real scans)" if manifest.settings.synthesis.share == 1 else ""
    say_table(f"Validation Dice on {scores.scans} {where}{before}:", list(map(str, header)), rows)
    if scores.views_needed not in (None, len(scores.views)):
        say(f"The first {scores.views_needed} views did as well as all, so prediction uses those unless given --views.")
    if not manifest.fusions[-1].fitted and not (
        manifest.settings.planes.pictures or manifest.settings.planes.views_by_scan
    ):
        say("No fitted fusion was clearly better on three scans or more, so the model keeps averaging's weights.")
