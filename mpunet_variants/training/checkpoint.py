"""The state of an unfinished training, and the one file that holds it."""

import json
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import Margins, Sides
from mpunet_variants.inference.model_file import Manifest, Origin, Validation
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.files import atomic
from mpunet_variants.training.fusion_samples import FusionSamples

CHECKPOINT_FORMAT = 2
Weights = list[np.ndarray]
Stage = Annotated[
    Literal["localiser", "margins", "main", "validation", "last"],
    BeforeValidator(lambda name: "localiser" if name == "scout" else name),  # as format 1 called it
]


class Progress(BaseModel):
    """Where one network's training stands."""

    batch_size: int
    foreground: float
    step: int = 0
    fraction: float = 0  # of the schedule
    step_seconds: float = 0  # spent in steps
    waiting_seconds: float = 0  # spent waiting for batches
    epoch_losses: list[float] = []
    history: list[dict[str, float | None]] = []
    averaged: int = 0  # sets of weights in the running mean
    rate_factor: float = 1
    best_score: float | None = None
    stalled_epochs: int = 0


class PseudoLabelled(BaseModel):
    index: int  # in the pool
    agreement: float | None  # None for a scan that cannot be used
    mirrored: bool = False


class Round(BaseModel):
    """A stretch of training in which one state of the network has labelled some of the unlabelled scans."""

    first: int = 0  # how many scans earlier rounds went through
    start: float = 0  # of the schedule
    end: float | None = None  # not known until its scans are labelled
    scans: list[PseudoLabelled] = []
    cost: float = 0  # of labelling them, as a share of the budget
    used: list[int] = []  # the scans that earlier rounds and this one trained on


class State(BaseModel):
    """All of a checkpoint that is not an array."""

    format: int = CHECKPOINT_FORMAT
    settings: Settings
    data_digest: str
    minutes: float | None
    steps: int | None
    scale: int  # of widths and batch: above 1 if the run began on a GPU
    wider: bool = False  # whether its first budget made the network so
    mixed_precision: bool
    origin: Origin | None
    seconds: float = 0
    stage: Stage = "localiser"
    localiser: Progress | None = Field(None, validation_alias=AliasChoices("localiser", "scout"))
    margins: Margins | None = None
    sides: Sides | None = None
    main: Progress | None = None
    round: Round | None = None
    adapted: Manifest | None = None  # without labels: the start's, which stands for all that labels would teach
    validation_seconds: float = 0
    agreements: list[list[float]] = []  # of each validation scan so far
    validation: Validation | None = None
    fusions: list[Fusion] = []
    postprocessing: Postprocessing | None = None  # as learnt; after validation, the rules that lost nothing


class Exported(NamedTuple):
    """A trained network, as the model file holds it."""

    graph: bytes
    weights: bytes


@dataclass
class Checkpoint:
    state: State
    start_weights: Weights = field(default_factory=list)  # of a model to fine-tune, until they are taken over
    start_localiser_weights: Weights = field(default_factory=list)
    variables: Weights = field(default_factory=list)  # of the network in training, and of its optimiser
    kept_weights: Weights = field(default_factory=list)  # its best, or their running mean
    localiser: Exported | None = None
    teacher: bytes = b""  # the graph that labels the round's scans
    samples: list[FusionSamples] = field(default_factory=list)  # of each validation scan so far
    island_gains: list[np.ndarray] = field(default_factory=list)  # likewise

    def save(self, path: Path) -> None:
        groups = {name: getattr(self, attribute) for attribute, name in _PLAIN_GROUPS.items()}
        groups["scout"] = [np.frombuffer(part, np.uint8) for part in self.localiser or ()]
        groups["teacher"] = [np.frombuffer(self.teacher, np.uint8)] if self.teacher else []
        groups["votes"] = [array for samples in self.samples for array in samples]
        arrays = {f"{name}.{index}": array for name, group in groups.items() for index, array in enumerate(group)}
        state = np.frombuffer(self.state.model_dump_json().encode(), np.uint8)
        with atomic(path) as file:
            np.savez(file, allow_pickle=False, state=state, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        groups: dict[str, Weights] = defaultdict(list)
        try:
            with np.load(path, allow_pickle=False) as stored:
                values = json.loads(stored["state"].tobytes())
                if (version := values["format"]) <= CHECKPOINT_FORMAT:
                    for name in stored.files:
                        groups[name.rpartition(".")[0]].append(stored[name])
                    return cls._of(State.model_validate(values | {"format": CHECKPOINT_FORMAT}), groups)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise MpvError(f"{path} is damaged. Start again with `mpv train --restart`.") from error
        raise MpvError(f"{path} has the newer format {version}. Upgrade mpunet-variants, or train with --restart.")

    @classmethod
    def _of(cls, state: State, groups: dict[str, Weights]) -> "Checkpoint":
        votes, parts = groups["votes"], len(FusionSamples._fields)
        return cls(
            state,
            localiser=Exported(*(part.tobytes() for part in groups["scout"])) if groups["scout"] else None,
            teacher=b"".join(part.tobytes() for part in groups["teacher"]),
            samples=[FusionSamples(*votes[start : start + parts]) for start in range(0, len(votes), parts)],
            **{attribute: groups[name] for attribute, name in _PLAIN_GROUPS.items()},
        )


# What the file calls each list of arrays.
_PLAIN_GROUPS = {
    "start_weights": "weights.npz",
    "start_localiser_weights": "scout_weights.npz",
    "variables": "trainer",
    "kept_weights": "kept",
    "island_gains": "island_gains",
}
