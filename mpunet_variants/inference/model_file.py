"""`model.mpv`: a zip of a JSON manifest, ONNX graphs and plain arrays. Loading runs no code from it."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import AliasChoices, Field, model_validator

from mpunet_variants import __version__
from mpunet_variants.cohort.fingerprint import DatasetFingerprint
from mpunet_variants.errors import MpvError, unknown
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import Localiser
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.planning.project import CHECKPOINT, MODEL_NAME
from mpunet_variants.settings.schema import Section, Settings
from mpunet_variants.support.files import PathLike

MODEL_FORMAT = 2
BUILTIN, BUILTIN_FOLDER = "builtin:", Path(__file__).parents[1] / "models"
MANIFEST, NETWORK, WEIGHTS = "manifest.json", "network.onnx", "weights.npz"
ADAPTED = ", adapted without labels"
QUANTISED = "network_8bit.onnx"
LOCALISER, LOCALISER_WEIGHTS = "scout.onnx", "scout_weights.npz"
MAX_MODEL_BYTES = 2 * 2**30  # unpacked; the papers' largest network needs 0.9 GiB
MAX_MANIFEST_BYTES = 64 * 2**20
FAR_BELOW = 0.05, 0.25  # an agreement is flagged twice its usual shortfall below the usual, within these bounds


class Validation(Section):
    """Dice per foreground class on whole validation scans; None where a class was absent."""

    scans: int
    views: list[list[float | None]]
    average: list[float | None]
    fusion: list[float | None]
    views_needed: int | None = Field(None, ge=1)  # where further ones added nothing; prediction then uses so many
    masked: bool = False  # whether masks limited the scoring to a part of each scan
    agreement: tuple[float, ...] = ()  # the scans' median, for the first 1, 2, ... views

    def without_scores(self) -> "Validation":
        return self.model_copy(update={"scans": 0, "views": [], "average": [], "fusion": []})

    def usual_agreement(self, views: int) -> float:
        """0 where it is not known."""
        return self.agreement[min(views, len(self.agreement)) - 1] if self.agreement else 0


def mean_dice(per_class: list[float | None]) -> float:
    return float(np.mean([dice for dice in per_class if dice is not None] or [0]))


class Origin(Section):
    """The model whose weights a training started from."""

    digest: str
    settings: Settings
    localiser: Settings | None = Field(validation_alias=AliasChoices("localiser", "scout"))
    is_own: bool = False  # the project's model before cases were added, so it may know the validation scans


class TrainingRun(Section):
    budget: tuple[float | None, int | None]  # the minutes or the steps asked for
    steps: int
    seconds: float
    waiting_seconds: float  # for batches
    parameters: int
    device: str
    scale: int  # by which a GPU multiplied the planned widths and batch
    wider: bool = False  # than planned, for a long budget
    data_digest: str
    origin: Origin | None
    labelled: int | None = None  # scans; where not given, those of the fingerprint
    unlabelled: int = 0  # that it learnt from


class Card(Section):
    """What the makers of a ready model say of it."""

    origin: str  # in a few words, for every table of its results
    facts: dict[str, str]

    def adapted(self) -> "Card":
        """It has still seen no real label, but the makers' scores are no longer its own."""
        return Card(
            origin=f"{self.origin.removesuffix(ADAPTED)}{ADAPTED}",
            facts={"Adapted": f"without labels, from {self.origin}"},
        )


class Manifest(Section):
    """All that a model file says of itself."""

    format: int = MODEL_FORMAT
    written_by: str = __version__
    settings: Settings
    fusions: list[Fusion]  # for the first 1, 2, ... views
    # The second names are those of format 1.
    localiser: Localiser | None = Field(validation_alias=AliasChoices("localiser", "scout"))
    fingerprint: DatasetFingerprint = Field(validation_alias=AliasChoices("fingerprint", "seen"))
    validation: Validation
    run: TrainingRun = Field(validation_alias=AliasChoices("run", "effort"))
    postprocessing: Postprocessing | None = None
    least_agreement: float = 0  # a ready model's own bound, below which a prediction is flagged
    card: Card | None = None
    quantised: bool = False  # whether there is an 8-bit network too
    first_digest: str | None = None  # the file's SHA-256 before its classes were renamed

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        classes, views = self.settings.data.class_count, len(self.settings.planes.views)
        if [(len(f.weights), len(f.bias)) for f in self.fusions] != [(k + 1, classes) for k in range(views)]:
            raise ValueError("the fusions do not match the views and classes")
        if (self.validation.views_needed or 0) > views:
            raise ValueError("more views are needed than there are")
        if self.postprocessing and len(self.postprocessing.rules) != classes - 1:
            raise ValueError("the rules for islands do not match the classes")
        return self

    def flagged_agreement(self, views: int) -> float:
        """The agreement below which a prediction from so many views is flagged."""
        usual = self.validation.usual_agreement(views)
        return self.least_agreement or usual - float(np.clip(2 * (1 - usual), *FAR_BELOW))

    def with_classes(self, classes: dict[int, str]) -> "Manifest":
        data = self.settings.data.model_copy(update={"classes": classes})
        return self.model_copy(update={"settings": self.settings.model_copy(update={"data": data})})


def packed(weights: list[np.ndarray]) -> bytes:
    arrays = io.BytesIO()
    np.savez(arrays, *weights)
    return arrays.getvalue()


def model_bytes(manifest: Manifest, networks: dict[str, bytes]) -> bytes:
    members, file = {MANIFEST: manifest.model_dump_json(indent=1).encode(), **networks}, io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def is_builtin(model: PathLike) -> bool:
    return str(model).lower().startswith(BUILTIN)


def model_paths(model: PathLike) -> list[Path]:
    """A ready model's file, a model file or a project's; or those of the folds, in a cross-validation's folder."""
    path = Path(model)
    if is_builtin(model):
        ready = {BUILTIN + file.stem: file for file in BUILTIN_FOLDER.glob("*.mpv")}
        if str(model).lower() not in ready:
            raise unknown("ready model", str(model), ready)
        return [ready[str(model).lower()]]
    if (path / CHECKPOINT).exists():
        earlier = f", or name {path / MODEL_NAME} to use the earlier model" if (path / MODEL_NAME).exists() else ""
        raise MpvError(f"The training in {path} is unfinished. Finish it with `mpv train {path}`{earlier}.")
    if not path.is_dir() or (path / MODEL_NAME).exists():
        return [path]
    runs = {fold.parent for pattern in ("fold_*", "*/fold_*", "cv/*/fold_*") for fold in path.glob(pattern)}
    if len(runs) > 1:
        raise MpvError(f"{path} holds several cross-validations. Name one of {', '.join(sorted(map(str, runs)))}.")
    return sorted(fold for run in runs for fold in run.glob("fold_*")) or [path]


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except MpvError:
        raise
    except PermissionError as error:
        raise MpvError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # zipfile, pydantic, NumPy and ONNX Runtime each have their own
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise MpvError(f"{path} is damaged or not a model file ({reason}). Copy it again, or train again.") from error


@dataclass(frozen=True)
class ModelFile:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, model: PathLike) -> "ModelFile":
        """Open a model file, or a project's."""
        path = Path(model) / MODEL_NAME if Path(model).is_dir() else Path(model)
        if not path.is_file():
            raise MpvError(f"{path} does not exist. Give a model file, or a project on which `mpv train` has finished.")
        with damage_reported(path):
            _check_size(path, path.stat().st_size, MAX_MODEL_BYTES)
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()), MAX_MODEL_BYTES)
                _check_size(path, archive.getinfo(MANIFEST).file_size, MAX_MANIFEST_BYTES)
                values = json.loads(_member(archive, MANIFEST))
            if values["format"] > MODEL_FORMAT:
                raise MpvError(f"{path} has the newer format {values['format']}. Upgrade mpunet-variants to open it.")
            return cls(path, Manifest.model_validate(values))

    def read(self, member: str) -> bytes:
        with damage_reported(self.path), zipfile.ZipFile(self.path) as archive:
            return _member(archive, member)

    def renamed(self, classes: dict[int, str]) -> bytes:
        """The file with other names for its classes. It stays the same model to `models_digest`."""
        changes = {"first_digest": self._digest(), "format": MODEL_FORMAT}
        with damage_reported(self.path), zipfile.ZipFile(self.path) as archive:
            networks = {name: _member(archive, name) for name in archive.namelist() if name != MANIFEST}
        return model_bytes(self.manifest.with_classes(classes).model_copy(update=changes), networks)

    def _digest(self) -> str:
        with self.path.open("rb") as file:
            return self.manifest.first_digest or hashlib.file_digest(file, "sha256").hexdigest()

    def verify(self) -> None:
        """Check every member against its checksum."""
        with damage_reported(self.path), zipfile.ZipFile(self.path) as archive:
            for member in (NETWORK, WEIGHTS, *([LOCALISER, LOCALISER_WEIGHTS] if self.manifest.localiser else [])):
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass

    def weights(self, member: str = WEIGHTS) -> list[np.ndarray]:
        with damage_reported(self.path), np.load(io.BytesIO(self.read(member)), allow_pickle=False) as arrays:
            _check_size(self.path, sum(member.file_size for member in arrays.zip.infolist()), MAX_MODEL_BYTES)
            return list(arrays.values())


def models_digest(files: Iterable[ModelFile]) -> str:
    """What tells these models from others, wherever they lie and whatever their classes are called."""
    return hashlib.sha256(b"".join(bytes.fromhex(file._digest()) for file in files)).hexdigest()[:32]


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:
        return file.read(archive.getinfo(name).file_size + 1)  # a false size cannot make this unpack more


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise MpvError(f"{path} holds {size:,} bytes, above the limit of {limit:,}. It is damaged, or not a model.")
