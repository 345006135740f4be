"""The settings that a training really uses, and how a project's have changed since."""

from mpunet_variants.inference.model_file import Origin, TrainingRun
from mpunet_variants.settings.config_file import changed, differences
from mpunet_variants.settings.schema import Settings
from mpunet_variants.training.checkpoint import State

WIDER = 4 / 3
FINE_TUNING_RATE = 0.3  # of the planned one: a few scans at the full rate undo what many taught
FINE_TUNING_CROP, FINE_TUNING_BATCH = 5 / 6, 4  # for a network of whole slices, whose steps are slow


def in_effect(settings: Settings, scale: int, origin: Origin | None, *, wider: bool = False) -> Settings:
    """A GPU scales the network and the batch, and a long budget widens it. A model to fine-tune brings its own."""
    network, batch, factor = settings.network, settings.training.batch_size, scale * (WIDER if wider else 1)
    widths = {"width": float(network.width * factor), "max_width": round(network.max_width * factor)}
    scaled = changed(settings, **widths, batch_size=batch * scale)
    if not origin:
        return scaled
    gentler = changed(scaled, learning_rate=FINE_TUNING_RATE * settings.training.learning_rate)
    theirs = origin.settings.planes
    if theirs.whole_slices and not settings.planes.pictures:
        # It knows structures by their size and their surroundings, so it must go on seeing both.
        smallest, largest = origin.settings.synthesis.sizes if origin.settings.synthesis.share else (1, 1)
        gentler = changed(
            gentler,
            **theirs.model_dump(include={"context", "whole_slices", "scale_by_signal", "window"}),
            pixel_mm=round(
                min(max(settings.planes.pixel_mm, theirs.pixel_mm / largest), theirs.pixel_mm / smallest), 4
            ),
            crop=round(FINE_TUNING_CROP * origin.settings.crop) if origin.settings.synthesis.share else theirs.crop,
            block_mm=None,
            mirror=settings.augmentation.mirror or settings.tells_sides,  # whole slices show their side
            batch_size=min(batch, FINE_TUNING_BATCH) * scale,
        )
    elif settings.planes.window:  # its weights suit its own scaling
        gentler = changed(gentler, window=theirs.window)
    return gentler.model_copy(update={"network": origin.settings.network})


def edits_since(settings: Settings, used: Settings, run: State | TrainingRun) -> set[str]:
    """The keys in which `settings` would train another model than `used` did."""
    keys = set(differences(in_effect(settings, run.scale, run.origin, wider=run.wider), used))
    keys -= {"training.minutes", "preset", "format"}
    only_names_differ = settings.data.classes.keys() == used.data.classes.keys()
    return keys - {"data.classes"} if only_names_differ else keys
