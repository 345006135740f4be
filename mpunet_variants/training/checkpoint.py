"""The state of an unfinished training, and the one file that holds it."""

import json
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import Margins
from mpunet_variants.inference.model_file import Origin, Validation
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.files import atomic

CHECKPOINT_FORMAT = 2
Arrays = dict[str, list[np.ndarray]]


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


class State(BaseModel):
    format: int = CHECKPOINT_FORMAT
    settings: Settings
    data_digest: str
    minutes: float | None
    steps: int | None
    scale: int  # of widths and batch: above 1 if the run began on a GPU
    mixed_precision: bool
    origin: Origin | None
    seconds: float = 0
    stage: Literal["scout", "margins", "main", "validation", "last"] = "scout"
    scout: Progress | None = None
    margins: Margins | None = None
    main: Progress | None = None
    validation_seconds: float = 0
    validation: Validation | None = None
    fusions: list[Fusion] = []
    postprocessing: Postprocessing | None = None  # as learnt; after validation, the rules that lost nothing


def save_checkpoint(path: Path, state: State, arrays: Arrays) -> None:
    named = {f"{group}.{index}": array for group, items in arrays.items() for index, array in enumerate(items)}
    with atomic(path) as file:
        np.savez(file, allow_pickle=False, state=np.frombuffer(state.model_dump_json().encode(), np.uint8), **named)


def load_checkpoint(path: Path) -> tuple[State, Arrays]:
    arrays: Arrays = defaultdict(list)
    try:
        with np.load(path, allow_pickle=False) as stored:
            values = json.loads(stored["state"].tobytes())
            version = values["format"]
            if version <= CHECKPOINT_FORMAT:
                for name in (name for name in stored.files if name != "state"):
                    arrays[name.rpartition(".")[0]].append(stored[name])
                return State.model_validate(values | {"format": CHECKPOINT_FORMAT}), dict(arrays)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise MpvError(f"{path} is damaged. Start again with `mpv train --restart`.") from error
    raise MpvError(f"{path} has the newer format {version}. Upgrade mpunet-variants, or train with --restart.")
