"""The model that a fine-tuning starts from."""

from typing import NamedTuple

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import (
    LOCALISER_WEIGHTS,
    ModelFile,
    Origin,
    is_builtin,
    model_paths,
    models_digest,
)
from mpunet_variants.networks.registry import architecture_names
from mpunet_variants.planning.project import CONFIG
from mpunet_variants.settings.schema import Network, Settings
from mpunet_variants.support.files import PathLike
from mpunet_variants.training.checkpoint import Weights


def starting_file(model: PathLike) -> ModelFile:
    return ModelFile.open(model_paths(model)[0] if is_builtin(model) else model)


class StartingModel(NamedTuple):
    origin: Origin
    weights: Weights
    localiser_weights: Weights
    file: ModelFile

    @classmethod
    def open(cls, model: PathLike, settings: Settings, *, is_own: bool = False) -> "StartingModel":
        file = starting_file(model)
        theirs, ours, localiser = file.manifest.settings.network.core, settings.network.core, file.manifest.localiser
        # A user's own architecture is imported, which a model file must never bring about.
        if theirs != ours and (ours != Network().core or theirs not in architecture_names()):
            raise MpvError(
                f"{file.path} is a {theirs}, but the project's architecture is {ours}. Set network.core in {CONFIG}."
            )
        origin = Origin(
            digest=models_digest([file]),
            settings=file.manifest.settings,
            localiser=localiser.settings if localiser else None,
            is_own=is_own,
        )
        wanted = localiser and settings.search.block_mm
        return cls(origin, file.weights(), file.weights(LOCALISER_WEIGHTS) if wanted else [], file)
