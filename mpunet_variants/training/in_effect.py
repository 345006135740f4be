"""The settings that a training really uses, and how a project's have changed since."""

from mpunet_variants.inference.model_file import Origin
from mpunet_variants.settings.config_file import changed, differences
from mpunet_variants.settings.schema import Settings

FINE_TUNING_RATE = 0.3  # of the planned one: a few scans at the full rate undo what many taught


def in_effect(settings: Settings, scale: int, origin: Origin | None) -> Settings:
    """A GPU scales the network and the batch; a model to fine-tune brings its own network."""
    network, batch = settings.network, settings.training.batch_size
    scaled = changed(
        settings, width=network.width * scale, max_width=network.max_width * scale, batch_size=batch * scale
    )
    if not origin:
        return scaled
    gentler = changed(scaled, learning_rate=FINE_TUNING_RATE * settings.training.learning_rate)
    return gentler.model_copy(update={"network": origin.settings.network})


def edits_since(settings: Settings, used: Settings, scale: int, origin: Origin | None) -> set[str]:
    """The keys in which `settings` would train another model than `used` did."""
    keys = set(differences(in_effect(settings, scale, origin), used)) - {"training.minutes", "preset", "format"}
    only_names_differ = settings.data.classes.keys() == used.data.classes.keys()
    return keys - {"data.classes"} if only_names_differ else keys
