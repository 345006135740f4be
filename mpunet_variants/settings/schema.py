"""The settings. Descriptions become the comments of `config.yaml`; defaults are the `fast` preset's."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

PROJECT_FORMAT = 2
MAX_CLASSES = 254  # besides the background: a class index is one byte, and 255 means ignored
MAX_VIEWS = 100
SIDE_WORDS = {"left", "right", "l", "r", "lt", "rt"}


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    return min(ends), max(ends)


Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
PresetName = Literal["fast", "paper", "synthesis"]
PRESETS = get_args(PresetName)
Range = tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]]
Interval = Annotated[tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]], AfterValidator(_rising)]


def unnamed(value: int) -> str:
    return f"class {value}"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Reading(Section):
    """The settings needed before any scan is read."""

    channels: int | None = Field(None, ge=1, le=64, description="Channels of every image.")
    ignore_label: int | None = Field(
        None, description="Label value of unlabelled voxels: left out of the loss and the scores, never predicted."
    )
    orientation: str | None = Field(
        None, description="Where the axes of scans with no orientation in their header point, such as RAS or PIL."
    )
    series: str | None = Field(
        None, description="Of several DICOM series, the one with this number, or with this text in its description."
    )
    echo: int | None = Field(None, ge=1, description="Keep only this echo or channel of each image, counted from 1.")
    relabel: dict[str, Annotated[int, Field(ge=0, lt=2**31)]] = Field(
        {}, description="New values for the files' label values or names, such as {7: 1, 8: 0}; two may merge."
    )

    @field_validator("orientation")
    @classmethod
    def _three_axes(cls, codes: str | None) -> str | None:
        if codes is None:
            return None
        codes = codes.strip().upper()
        if len(codes) != 3 or not all(set(pair) & set(codes) for pair in ("RL", "AP", "SI")):
            raise ValueError("give one letter from each of R/L, A/P and S/I, such as RAS")
        return codes

    @field_validator("ignore_label")
    @classmethod
    def _not_background(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("0 is the background; mark unlabelled voxels with another value")
        return value


class Data(Reading):
    channels: int = Field(1, ge=1, le=64, description="Channels of every image.")
    classes: dict[Annotated[int, Field(gt=0, lt=2**31)], str] = Field(
        max_length=MAX_CLASSES,
        description="Label values and their names. A value that is not listed counts as background.",
    )

    @field_validator("classes")
    @classmethod
    def _in_order(cls, classes: dict[int, str]) -> dict[int, str]:
        if len(set(classes.values())) < len(classes):
            raise ValueError("two classes have the same name")
        return dict(sorted(classes.items()))

    @model_validator(mode="after")
    def _ignored_is_no_class(self) -> Self:
        if self.ignore_label in self.classes:
            raise ValueError(f"{self.ignore_label} is the ignore label, so remove it from the classes")
        return self

    @property
    def names_a_side(self) -> bool:
        """
        >>> [Data(classes={1: name}).names_a_side for name in ("Kidney_L", "leftLung", "lateral tibial")]
        [True, True, False]
        """
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(self.classes.values()))
        return not SIDE_WORDS.isdisjoint(map(str.lower, words))

    @property
    def class_count(self) -> int:
        """Background included."""
        return len(self.classes) + 1


class Network(Section):
    core: str = Field("unet", description="A built-in architecture, or your own as module:function.")
    width: float = Field(16, ge=1, le=1024, description="Filters at the top level; each level down doubles them.")
    max_width: int = Field(64, ge=1, le=8192, description="No level gets more filters than this.")
    levels: int = Field(4, ge=2, le=7, description="Resolutions in the U.")
    stem: int = Field(1, ge=1, le=4, description="Stride of a first convolution; the head restores the resolution.")
    lean: bool = Field(True, description="One normalisation a block, no dropout, and cheaper enlarging: faster.")
    depths: tuple[Annotated[int, Field(ge=1, le=6)], ...] = Field(
        (), max_length=8, description="Chains: how often each U halves the resolution, such as [4, 3, 2]."
    )
    dense_blocks: int = Field(1, ge=1, le=8, description="Chains: dense blocks at the bottom of a BCDU-Net.")
    up_kernel: int = Field(2, ge=2, le=4, description="Chains: side of a BCDU-Net's transposed convolutions.")
    bidirectional: bool = Field(False, description="Chains: each ConvLSTM has a twin that runs the other way.")
    lateral: bool = Field(False, description="Chains: each level of a U is linked to the same level of the next.")
    sigmoid_head: bool = Field(False, description="With one class, BCDU-Net's head: two ReLUs, then one sigmoid.")

    @property
    def multiple(self) -> int:
        """The sides of the network's input are multiples of this."""
        return self.stem << max([self.levels - 1, *self.depths])

    def has_sigmoid_head(self, classes: int) -> bool:
        """`classes` includes the background."""
        return self.sigmoid_head and classes == 2 and self.stem == 1


class Planes(Section):
    views: list[tuple[float, float, float]] = Field(
        min_length=1, max_length=MAX_VIEWS, description="Plane normals (right, anterior, superior), in order of use."
    )
    pixel_mm: float = Field(gt=0, description="Distance between a plane's pixels.")
    step_mm: float = Field(gt=0, description="Distance between planes.")
    context: int = Field(3, ge=0, le=16, description="2.5D input: neighbouring planes on each side of a slice.")
    crop: int = Field(ge=8, le=2048, description="Side of a training slice, in pixels.")
    stored_slices: bool = Field(False, description="The first view is the scan's own slices: for thick slices.")
    try_turns: bool = Field(
        False, description="With stored_slices, a doubtful scan is tried in each quarter turn; the surest counts."
    )
    spins: tuple[Annotated[float, Field(ge=-180, le=180)], ...] = Field(
        (),
        max_length=8,
        description="With stored_slices, they are also predicted turned by these degrees, and averaged.",
    )
    views_by_scan: bool = Field(
        False, description="Each scan's views are its own axes, the coarsest first: for scans from any plane."
    )
    whole_slices: bool = Field(False, description="Prediction shows the network whole slices, for their context.")
    align_degrees: float = Field(
        20, ge=0, le=180, description="Views turn with a scan's grid where it is tilted by no more than this."
    )
    linear: bool = Field(True, description="Interpolate labels and predictions linearly, not by nearest point.")
    compress_above: float | None = Field(
        4, gt=0, description="Scaled intensities beyond this grow logarithmically, which tames outliers."
    )
    scale_by_signal: bool = Field(
        False, description="Scale a volume by its level of signal, not its quartiles: for any contrast of MRI."
    )
    window: Annotated[tuple[float, float], AfterValidator(_rising)] | None = Field(
        None, description="CT: scale every scan by this range of Hounsfield units, not by its own quartiles."
    )
    pictures: bool = Field(False, description="The scans are 2D: each is one plane, and has one view.")
    clahe: bool = Field(False, description="Pictures: grey, CLAHE and gamma, in place of the robust scaling.")
    detail_radius: int | None = Field(
        None, ge=1, le=100, description="Pictures: add each channel's contrast with the median within so many pixels."
    )
    passes: int = Field(1, ge=1, le=8, description="Pictures: test-time augmentation, by so many turns and flips.")
    patch_stride: int | None = Field(
        None, ge=1, description="Pictures: predict crops this far apart, and average them; null: all at once."
    )

    @property
    def preprocessing(self) -> tuple[object, ...]:
        """What tells one pre-processing from another; empty where there is only the robust scaling."""
        if self.pictures:
            return self.clahe, self.detail_radius
        return self.window or ("signal",) * self.scale_by_signal

    @model_validator(mode="after")
    def _suits_its_scans(self) -> Self:
        if self.pictures and (len(self.views) > 1 or self.context):
            raise ValueError("a picture has one view and no neighbouring planes")
        if not self.pictures and (self.clahe or self.detail_radius or self.passes > 1 or self.patch_stride):
            raise ValueError("clahe, detail_radius, passes and patch_stride are for pictures only")
        if self.pictures and (self.views_by_scan or self.whole_slices or self.scale_by_signal):
            raise ValueError("views_by_scan, whole_slices and scale_by_signal are for volumes only")
        if self.window and (self.pictures or self.scale_by_signal or self.window[0] == self.window[1]):
            raise ValueError("window takes two different values, and is for volumes without scale_by_signal")
        if self.views_by_scan and (self.stored_slices or len(self.views) > 3):
            raise ValueError("views_by_scan allows up to three views, and takes the place of stored_slices")
        if (self.patch_stride or 0) > self.crop:
            raise ValueError("patch_stride cannot be above crop")
        return self

    @field_validator("views")
    @classmethod
    def _have_directions(cls, views: list[tuple[float, float, float]]) -> list[tuple[float, float, float]]:
        if any(max(map(abs, view)) < 1e-6 for view in views):
            raise ValueError("a view cannot be [0, 0, 0]")
        return views


class Augmentation(Section):
    posed: float = Field(0.5, ge=0, le=1, description="Share of slices with a random affine transformation.")
    tilt_degrees: float = Field(10, ge=0, le=180, description="Standard deviation of a plane's tilt.")
    spin_degrees: float = Field(10, ge=0, le=180, description="Standard deviation of its turn about the normal.")
    zoom: float = Field(0.1, ge=0, le=1, description="Largest change of scale along each axis, as a logarithm.")
    mirror: bool = Field(False, description="Swap left and right; planned off where a class keeps to one side.")
    quarter_turns: bool = Field(False, description="Turn slices by multiples of 90 degrees, and flip them, at random.")
    intensity: float = Field(0.15, ge=0, le=2, description="Standard deviation of random gain and offset.")
    scanner: float = Field(0, ge=0, le=1, description="Share of slices given blur, noise, a bias field or a gamma.")
    wrong_priors: float = Field(
        0, ge=0, le=1, description="Share of slices in which the localiser's priors are displaced or blank."
    )
    elastic_probability: float = Field(1 / 3, ge=0, le=1, description="Share of slices that are deformed.")
    elastic_alpha: Range = Field((0, 100), description="Range of the deformation's strength.")
    elastic_sigma: tuple[Annotated[float, Field(ge=1)], Annotated[float, Field(ge=1)]] = Field(
        (8, 16), description="Range of its smoothness, in pixels."
    )
    elastic_weight: float = Field(1, ge=0, le=1, description="Weight of a deformed slice in the loss.")


class Training(Section):
    minutes: float | None = Field(10, gt=0, description="Budget where `mpv train` names none; null: until it stalls.")
    batch_size: int = Field(8, ge=1, le=4096, description="Slices in a step; lowered by 2 until they fit in memory.")
    gpu_scale: int = Field(2, ge=1, le=8, description="On a GPU, the widths and the batch are this many times larger.")
    wider_from_minutes: float | None = Field(
        None,
        gt=0,
        description="On a CPU, a budget of at least this makes a new network a third wider; null: none does.",
    )
    optimizer: Annotated[Literal["muon", "adam"], Lower] = Field("muon", description="muon or adam.")
    learning_rate: float = Field(5e-3, gt=0, description="The highest rate.")
    weight_decay: float = Field(0.03, ge=0, description="Decoupled weight decay.")
    dice_weight: float = Field(1, ge=0, description="Weight of the Dice loss, beside cross-entropy.")
    placement: Annotated[Literal["crops", "slices", "patches"], Lower] = Field(
        "crops",
        description="crops: around chosen voxels. slices: through the centre, redrawn to show foreground. "
        "patches: anywhere in a picture, drawn once.",
    )
    patch_rows: tuple[int, int] | None = Field(None, description="patches: the first and last row to draw from.")
    foreground: float = Field(0.8, ge=0, le=1, description="Share of a batch that is forced to show foreground.")
    schedule: Annotated[Literal["linear", "plateau"], Lower] = Field(
        "linear", description="linear: decay over the budget. plateau: decay and stop on stalls, keep the best weights."
    )
    epoch_slices: int = Field(2400, ge=1, description="Training slices in an epoch, a row of history.csv.")
    validation_slices: int = Field(48, ge=1, description="Validation slices scored after each epoch.")
    monitor: Annotated[Literal["dice", "loss"], Lower] = Field("dice", description="plateau: the validation score.")
    plateau_epochs: int = Field(2, ge=1, description="plateau: lower the rate after this many without improvement.")
    plateau_factor: float = Field(0.9, gt=0, le=1, description="plateau: by this factor.")
    patience: int = Field(15, ge=1, description="plateau: stop after this many epochs without improvement.")
    max_epochs: int = Field(500, ge=1, description="plateau: stop after this many epochs.")
    last_phase: float = Field(
        0.15, ge=0, le=0.8, description="Share of the budget, after the fusion is fitted, that adds validation scans."
    )

    remove_islands: bool = Field(
        False, description="Remove connected components unlike any in the training labels, if validation loses nothing."
    )

    drop_views: bool = Field(False, description="Predictions leave out the last views, if validation loses nothing.")
    quantise: bool = Field(False, description="A CPU predicts in 8 bits, if validation loses nothing.")

    @property
    def last_share(self) -> float:
        """A schedule that stops on stalls has no last phase."""
        return self.last_phase if self.schedule == "linear" else 0

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if self.minutes is None and self.schedule == "linear":
            raise ValueError("the linear schedule needs minutes")
        return self


class Search(Section):
    block_mm: float | None = Field(
        None, gt=0, description="Voxel size of the localiser, a cascade's low-resolution first stage; null: none."
    )
    budget: float = Field(0.15, gt=0, le=0.5, description="Share of the budget that trains the localiser.")
    sides: bool = Field(
        False, description="Without mirror, the localiser tells left from right, and all scans are shown as one side."
    )


class Synthesis(Section):
    share: float = Field(0, ge=0, le=1, description="Share of the crops painted from the labels, in a random contrast.")
    small_crops: float = Field(
        0, ge=0, lt=0.8, description="Share of the budget that starts on crops two thirds as wide: more steps."
    )
    sizes: Interval = Field((0.85, 1.25), description="Range of the anatomy's size, against the label maps'.")
    thick_mm: Interval = Field((2, 5.5), description="Range of the distance between thick slices.")


class Unlabelled(Section):
    pseudo_share: float = Field(
        0.5, ge=0, lt=1, description="Share of a batch from unlabelled scans, where those far outnumber the labelled."
    )
    pseudo_from: float = Field(0.25, ge=0, lt=1, description="Share of the schedule that uses only labelled scans.")
    pseudo_budget: float = Field(
        0.2, gt=0, le=0.5, description="Share of the budget, at most, in which the network labels unlabelled scans."
    )
    confidence: float = Field(0.8, ge=0, lt=1, description="A voxel's pseudo-label counts from this mean probability.")
    pasting: float = Field(0.5, ge=0, le=1, description="Share of slices into which a box of another is pasted.")


class Settings(Section):
    format: int = Field(PROJECT_FORMAT, description="Version of the project's files.")
    preset: Annotated[PresetName, Lower] = Field(
        "fast", description="The preset that these values came from; only `mpv init-project` changes it."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights and every random draw.")
    data: Data
    network: Network = Network()
    planes: Planes
    augmentation: Augmentation = Augmentation()
    training: Training = Training()
    search: Search = Search()
    synthesis: Synthesis = Synthesis()
    unlabelled: Unlabelled = Unlabelled()

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.training.placement == "patches" and not self.planes.pictures:
            raise ValueError("the placement 'patches' is for pictures only")
        if self.planes.pictures and self.search.block_mm:
            raise ValueError("pictures have no localiser, so block_mm must be null")
        if self.search.block_mm and (self.synthesis.share or self.planes.whole_slices):
            raise ValueError("synthesis and whole_slices work without a localiser, so block_mm must be null")
        if self.synthesis.share and not self.planes.scale_by_signal:
            raise ValueError("synthesis needs scale_by_signal, and volumes")
        return self

    @property
    def tells_sides(self) -> bool:
        is_ruled_out = self.augmentation.mirror or self.data.names_a_side
        return self.search.sides and bool(self.search.block_mm) and not is_ruled_out

    @property
    def plane_channels(self) -> int:
        return 1 if self.planes.clahe else self.data.channels * (2 if self.planes.detail_radius else 1)

    @property
    def input_channels(self) -> int:
        """Each plane's channels, then the localiser's prior probability of each class."""
        return self.image_channels + (len(self.data.classes) if self.search.block_mm else 0)

    @property
    def image_channels(self) -> int:
        return self.plane_channels * (2 * self.planes.context + 1)

    @property
    def crop(self) -> int:
        """The crop's side, rounded up to what the network takes."""
        return -(-self.planes.crop // self.network.multiple) * self.network.multiple
