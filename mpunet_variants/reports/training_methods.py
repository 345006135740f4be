"""A cross-validation's training and prediction, as a paragraph for a manuscript.

It is read from the fold models' manifests, which hold what was in effect. A number in which they differ becomes a
range, and a sentence that holds for only some says for which.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mpunet_variants.cohort.cases import TEST, TRAIN, VALIDATION, Case
from mpunet_variants.cohort.names import printable
from mpunet_variants.inference.model_file import Manifest, ModelFile, is_builtin, model_paths
from mpunet_variants.networks.registry import find_architecture, network_settings, paper_name
from mpunet_variants.reports.wording import counted, in_words
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.grouping import by_key

Sentence = tuple[Any, ...]  # its words and its numbers, in turn; empty where there is nothing to say
TIMES = " \N{MULTIPLICATION SIGN} "


def training_paragraph(splits: list[list[Case]], manifests: list[Manifest], planned: int, start: PathLike) -> str:
    """`planned` counts the trainings, finished or not. `start` is the model that they were fine-tuned from, if any."""
    started = _start(manifests[0], start)  # folds of different starts are refused
    topics: list[Callable[[Manifest], Sentence]] = [
        *(_intensities, _planes, _context, _localiser, _sides, lambda _: started, _synthesis, _pseudo_labels),
        *(_augmentation, _optimisation, _schedule, _first_phase, _last_phase),
        *(_turns, _prediction, _fusion, _islands, _arithmetic),
    ]
    sentences = [_design(splits, manifests, planned), _architectures(manifests)]
    return " ".join(sentences + [sentence for topic in topics for sentence in _of_all(topic, manifests)])


def _span(values: Sequence[float]) -> str:
    """
    >>> _span([0.36458, 0.36461]), _span([900, 1200])
    ('0.365', '900 to 1,200')
    """
    ends = (f"{end:,}" if isinstance(end, int) else f"{float(f'{end:.3g}'):,g}" for end in (min(values), max(values)))
    return " to ".join(dict.fromkeys(ends))


def _of_all(topic: Callable[[Manifest], Sentence], manifests: list[Manifest]) -> list[str]:
    """A sentence for each wording that some models have."""
    wordings = by_key(manifests, lambda manifest: tuple(p if isinstance(p, str) else None for p in topic(manifest)))
    sentences = []
    for alike in wordings.values():
        parts = zip(*map(topic, alike), strict=True)
        if text := "".join(part[0] if isinstance(part[0], str) else _span(part) for part in parts):
            scope = _scope(alike, manifests)
            sentences.append(f"{scope}, {text}." if scope else f"{text[0].upper()}{text[1:]}.")
    return sentences


def _scope(some: list[Manifest], manifests: list[Manifest]) -> str:
    """Which of the models these are, unless they are all."""
    if len(some) == len(manifests):
        return ""
    cores, views = ({key(manifest): None for manifest in some} for key in (_core, _views))
    if sum(_core(manifest) in cores for manifest in manifests) == len(some):
        return f"For {in_words(map(paper_name, cores))}"
    if sum(_views(manifest) in views for manifest in manifests) == len(some):
        return f"With {counted(' or '.join(views), 'view')}"
    return f"In {len(some)} of the {len(manifests)} models"


def _core(manifest: Manifest) -> str:
    return manifest.settings.network.core


def _views(manifest: Manifest) -> str:
    return str(len(manifest.settings.planes.views))


def _design(splits: list[list[Case]], manifests: list[Manifest], planned: int) -> str:
    def subjects(role: str) -> str:
        return _span([len({case.subject.casefold() for case in split if case.role == role}) for split in splits])

    settings, cases = manifests[0].settings, splits[0]
    versions = in_words(sorted({manifest.written_by for manifest in manifests}))
    text = (
        f"Models were trained with mpunet-variants {versions} (preset {settings.preset}, seed {settings.seed}) and "
        f"tested by {len(splits)}-fold cross-validation on {len(cases)} "
        f"{'images' if settings.planes.pictures else 'scans'} of {len({case.subject.casefold() for case in cases})} "
        f"subjects. Folds were split by subject, with {subjects(TRAIN)} for training, {subjects(VALIDATION)} for "
        f"validation and {subjects(TEST)} for testing; each fold was planned without its test subjects."
    )
    if marked := sum(case.began_as_prediction for case in cases):
        text += f" The labels of {marked} of these were a model's predictions, accepted or corrected by a reader."
    return text + (f" Only {len(manifests)} of the {planned} trainings finished." if len(manifests) < planned else "")


def _architectures(manifests: list[Manifest]) -> str:
    def is_altered(manifest: Manifest) -> bool:
        core = _core(manifest)
        return find_architecture(core).is_built_in and manifest.settings.network != network_settings(core, "paper")

    by_core = by_key(manifests, _core)
    sizes = [f"{paper_name(c)} ({_span([m.run.parameters for m in own])} parameters)" for c, own in by_core.items()]
    text = f"The {'architectures were' if len(sizes) > 1 else 'architecture was'} {in_words(sizes)}."
    if altered := [paper_name(core) for core, own in by_core.items() if any(map(is_altered, own))]:
        which = in_words(altered) if len(altered) < len(sizes) else "These" if len(sizes) > 1 else "It"
        text += f" {which} differed from the published configuration in size or layers."
    return text


def _intensities(manifest: Manifest) -> Sentence:
    planes = manifest.settings.planes
    if planes.clahe:
        return ("images were turned to grey, equalised by CLAHE and gamma-corrected",)
    words: Sentence = ("each channel was scaled by its median and interquartile range above the 1st percentile",)
    if planes.pictures:  # an overexposed channel's spread has a floor
        words = ("each channel was centred on its median and scaled by a robust measure of its spread",)
    if planes.scale_by_signal:
        words = ("each channel was scaled by its level of signal above the background",)
    if planes.window:
        words = ("intensities were scaled by a fixed window of ", planes.window[0], " to ", planes.window[1], " HU")
    if planes.compress_above:
        words += (", and scaled values beyond ±", planes.compress_above, " were compressed logarithmically")
    if planes.detail_radius:
        words += ("; its contrast with the median within ", planes.detail_radius, " pixels was a further input")
    return words


def _planes(manifest: Manifest) -> Sentence:
    planes = manifest.settings.planes
    if planes.pictures:
        return ()
    count = len(planes.views)
    words: Sentence = ("scans were sampled as planes in one view",)
    if count > 1:
        words = (f"one network learnt from planes in {count} views",)
    if planes.views_by_scan:
        words += (" (along each scan's own axes)",)
    if planes.stored_slices:
        words += (" (the acquired slices)" if count == 1 else " (the first being the acquired slices)",)
    words += (", with pixels of ", planes.pixel_mm, " mm")
    if planes.stored_slices or planes.views_by_scan:
        return words
    return (*words, " and ", planes.step_mm, " mm between planes")


def _context(manifest: Manifest) -> Sentence:
    context = manifest.settings.planes.context
    return (f"each plane was given with {counted(context, 'neighbour')} on either side (2.5D)",) if context else ()


def _localiser(manifest: Manifest) -> Sentence:
    if not manifest.localiser:
        return ()
    limits = " and chose the region to segment" if manifest.localiser.margins else ""
    block_mm = manifest.settings.search.block_mm
    return (
        "a first network, at a resolution of ",
        block_mm,
        f" mm, gave its class probabilities as further inputs{limits}",
    )


def _sides(manifest: Manifest) -> Sentence:
    used = manifest.localiser and manifest.localiser.sides
    return ("it also told each scan's side, and scans of the other side were mirrored",) if used else ()


def _start(manifest: Manifest, start: PathLike) -> Sentence:
    if not (origin := manifest.run.origin):
        return ("training started from random weights",)
    name = f"the ready model {str(start).lower()}"
    if not is_builtin(start):
        file = ModelFile.open(model_paths(start)[0]).path.resolve()
        name = f"the model {printable(f'{file.parent.name}/{file.name}')}"
    share = origin.settings.synthesis.share
    synthetic = f", which had been trained {'partly ' * (share < 1)}on synthetic images" if share else ""
    return (f"every training fine-tuned {name} (digest {origin.digest[:8]}){synthetic}",)


def _synthesis(manifest: Manifest) -> Sentence:
    share = manifest.settings.synthesis.share
    which: Sentence = ("all",) if share == 1 else (100 * share, "% of the")
    return (*which, " training images were synthesised from the label maps, in random contrasts") if share else ()


def _pseudo_labels(manifest: Manifest) -> Sentence:
    if not manifest.run.unlabelled:
        return ()
    used = manifest.settings.unlabelled
    return (
        *("training also used ", manifest.run.unlabelled, " unlabelled scans, none of a validation or test subject"),
        *(": in rounds, the network's fused prediction, where its probability was at least ", used.confidence),
        ", was the target for strongly augmented slices" + (", with CutMix" if used.pasting else ""),
    )


def _augmentation(manifest: Manifest) -> Sentence:
    settings, used = manifest.settings, manifest.settings.augmentation
    is_tilted = not (settings.planes.pictures or (settings.planes.stored_slices and len(settings.planes.views) == 1))
    is_real = settings.synthesis.share < 1  # synthetic crops have their own deformation and intensities
    kinds = {
        "rotation": used.posed and (used.spin_degrees or (used.tilt_degrees and is_tilted)),
        "scaling": used.posed and used.zoom,
        "mirroring": used.posed and used.mirror,
        "quarter turns and flips": used.quarter_turns,
        "intensity changes": is_real and used.intensity,
        "blur, low resolution and noise": is_real and used.scanner,
        "bias fields and gamma": is_real and used.scanner and not settings.planes.window,
        "elastic deformation": is_real and used.elastic_probability and max(used.elastic_alpha),
    }
    if names := [name for name, is_used in kinds.items() if is_used]:
        return (f"augmentation comprised random {in_words(names)}",)
    return ("there was no augmentation",) if is_real else ()


def _optimisation(manifest: Manifest) -> Sentence:
    training, crop = manifest.settings.training, manifest.settings.crop
    loss: Sentence = ("cross-entropy",)
    if training.dice_weight:
        loss += (" plus soft Dice loss",) + ((" (weight ", training.dice_weight, ")") * (training.dice_weight != 1))
    optimiser = "Muon (Adam for biases and heads)" if training.optimizer == "muon" else "Adam"
    decay = (", with a weight decay of ", training.weight_decay) if training.weight_decay else ()
    # The batch is lowered where memory is short, which the manifest does not record.
    batches = (" steps on batches of up to ", training.batch_size, f" {training.placement} of ")
    size = (f"{crop}{TIMES}{crop} pixels",)
    return *loss, f" was minimised by {optimiser} for ", manifest.run.steps, *batches, *size, *decay


def _schedule(manifest: Manifest) -> Sentence:
    training, run = manifest.settings.training, manifest.run
    device = "a GPU" if run.device.startswith("GPU") else "a CPU"
    took = ("; a training took ", round(run.seconds / 60, 2), f" minutes on {device}")
    if training.schedule == "linear":
        return "the learning rate, at most ", training.learning_rate, ", was warmed up and decayed linearly", *took
    score = "validation Dice" if training.monitor == "dice" else "validation loss"
    return (
        *("the learning rate started at ", training.learning_rate, " and was multiplied by ", training.plateau_factor),
        *(" after every ", training.plateau_epochs, " epochs (of ", training.epoch_slices, f" {training.placement})"),
        *(
            f" without a better {score}; training ended after ",
            training.patience,
            " such epochs, or ",
            training.max_epochs,
        ),
        " in all" + (", or when its budget was spent" if any(run.budget) else ""),
        *(", and the best weights were kept", *took),
    )


def _first_phase(manifest: Manifest) -> Sentence:
    share = manifest.settings.synthesis.small_crops * (1 - manifest.settings.training.last_share)
    return ("the first ", 100 * share, "% of the schedule used crops two thirds as wide") if share else ()


def _last_phase(manifest: Manifest) -> Sentence:
    share = manifest.settings.training.last_share
    return ("the last ", 100 * share, "% of the schedule also trained on the validation subjects") if share else ()


def _turns(manifest: Manifest) -> Sentence:
    words = "a scan of which the network was less sure than usual was tried in four quarter turns, and the surest kept"
    return (words,) if manifest.settings.planes.try_turns else ()


def _prediction(manifest: Manifest) -> Sentence:
    planes = manifest.settings.planes
    averaged = [f"patches {planes.patch_stride} pixels apart"] if planes.patch_stride else []
    averaged += [f"{planes.passes} turned or flipped copies of the image"] if planes.passes > 1 else []
    if planes.stored_slices and planes.spins:
        averaged.append(f"{len(planes.spins) + 1} in-plane rotations of the acquired slices")
    return (f"predictions were averaged over {' and '.join(averaged)}",) if averaged else ()


def _fusion(manifest: Manifest) -> Sentence:
    views = len(manifest.fusions)
    fusion = manifest.fusions[(manifest.validation.views_needed or views) - 1]
    used = len(fusion.used_views)
    fitted = "weights for each class that were fitted on the validation scans"
    if used == 1:
        which = "only the first view was predicted" if views > 1 else ""
        adjusted = f"the probabilities were adjusted by {fitted}" if fusion.fitted else ""
        text = ", and ".join(filter(None, (which, adjusted)))
    else:
        which = "the views' probabilities" if used == views else f"the probabilities of {used} of the views"
        text = f"{which} were fused linearly, with {fitted}" if fusion.fitted else f"{which} were averaged"
    if manifest.settings.planes.views_by_scan and views > 1:
        text += "; in scans with thick slices, a mean led by the acquired plane was taken instead"
    return (text,) if text else ()


def _islands(manifest: Manifest) -> Sentence:
    rules = manifest.postprocessing.rules if manifest.postprocessing else []
    if not (ruled := sum(rule is not None for rule in rules)):
        return ("no connected components were removed",)
    classes = ("",) if len(rules) == 1 else (" from ", ruled, f" of the {len(rules)} classes")
    return "connected components unlike any in the training labels were removed", *classes


def _arithmetic(manifest: Manifest) -> Sentence:
    return ("the network was quantised to 8 bits for prediction on a CPU",) if manifest.quantised else ()
