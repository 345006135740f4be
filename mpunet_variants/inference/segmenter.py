"""Segment one scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import iadd
from pathlib import Path
from typing import Any

import numpy as np

from mpunet_variants.errors import MpvError, ScanError, raise_all
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.formats.objects import source_of
from mpunet_variants.formats.reading import errors_about, load_image, one_echo
from mpunet_variants.formats.source import Source
from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.inference.cascade import label_scan
from mpunet_variants.inference.fused import FusedViews
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import coarse_image, localiser_priors, start_region
from mpunet_variants.inference.model_file import LOCALISER, NETWORK, QUANTISED, ModelFile, damage_reported, model_paths
from mpunet_variants.inference.posing import CLEARLY_SURER, judged_side, side_evidence, surest_turn
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.inference.prediction import Prediction
from mpunet_variants.inference.predictors import Predictor, predictor_for
from mpunet_variants.inference.quality import UNSURE_OF_SIDE
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.views import check_extent, has_thick_slices
from mpunet_variants.planning.project import present_classes
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Data, Reading
from mpunet_variants.support.files import PathLike
from mpunet_variants.volumes.pose import UPRIGHT, Pose
from mpunet_variants.volumes.preprocessing import prepared
from mpunet_variants.volumes.volume import Image, LabelMap

SEARCHED = "lacked a class where the localiser pointed, so all of it was searched, which takes longer."
MIRRORED = "is of the other side than the training scans, so its classes follow its anatomy, not left and right."


class Member:
    """One model file's networks."""

    def __init__(self, path: Path) -> None:
        self.file = ModelFile.open(path)
        self.file.verify()
        self.manifest, localiser = self.file.manifest, self.file.manifest.localiser
        self.settings, self.margins = self.manifest.settings, localiser.margins if localiser else None
        self._expected = self.manifest.fingerprint.expected_indices
        with damage_reported(self.file.path):
            quantised = self.file.read(QUANTISED) if self.manifest.quantised else None
            self.predictor = predictor_for(self.file.read(NETWORK), self.settings, quantised)
            self._localiser = Predictor(self.file.read(LOCALISER), localiser.settings) if localiser else None

    def fusion(self, views: int | None) -> Fusion:
        count = len(self.manifest.fusions)
        if views is not None and not 1 <= views <= count:
            raise MpvError(f"{self.file.path} has {count} views, so --views must be from 1 to {count}, not {views}.")
        return self.manifest.fusions[(views or self.manifest.validation.views_needed or count) - 1]

    def side(self, image: Image, data: Data) -> tuple[Pose, bool]:
        """The pose in which a scan is of the side that the networks learnt, and whether that is sure."""
        sides = self.manifest.localiser.sides if self.manifest.localiser else None
        if not sides or (data.names_a_side and not sides.both):  # classes may have been named since the training
            return UPRIGHT, True
        mirrored, is_sure = judged_side(side_evidence(*self._first_stage(image), self._expected), sides)
        return Pose(mirrored), is_sure

    def turned(self, image: Image, pose: Pose) -> Pose:
        return surest_turn(*self._first_stage(image), pose, self._expected) if self.settings.planes.try_turns else pose

    def _first_stage(self, image: Image) -> tuple[Predictor, Image]:
        """The network that needs no priors, and what it sees of a scan."""
        image, block_mm = prepared(image, self.settings.planes), self.settings.search.block_mm
        return (
            (self._localiser, coarse_image(image, block_mm))
            if self._localiser and block_mm
            else (self.predictor, image)
        )

    def priors(self, image: Image) -> Image | None:
        block_mm = self.settings.search.block_mm
        return (
            localiser_priors(self._localiser, coarse_image(image, block_mm)) if self._localiser and block_mm else None
        )

    def start_region(self, image: Image, priors: Image | None) -> Region | None:
        return start_region(image.grid, self.settings, self.margins, priors) or self.predictor.start_region(image)

    def probabilities(
        self, image: Image, priors: Image | None, views: int | None, piece: Region, agreement: ViewAgreement
    ) -> np.ndarray:
        fusion, planes = self.fusion(views), self.settings.planes
        if planes.views_by_scan and has_thick_slices(image.grid, planes):
            fusion = fusion.led_by_first()
        seen = (self.predictor.view_probabilities(image, priors, piece, view) for view in fusion.used_views)
        return fusion.probabilities(fusion.scores(map(agreement.add, seen)))


class Segmenter:
    """A model, ready to predict: a model file, a trained project, or a cross-validation, whose folds are averaged.

    ::

        prediction = Segmenter("study").predict("knee.nii.gz")
        prediction.save("knee_labels.nii.gz")
    """

    def __init__(self, model: PathLike) -> None:
        self.members = [Member(path) for path in model_paths(model)]
        signatures = {(tuple(member.settings.data.classes), member.settings.data.channels) for member in self.members}
        if len(signatures) > 1:
            raise MpvError(f"The models in {model} differ in their classes or channels. Run `mpv cv` again.")
        first = self.members[0]
        self.manifest = first.manifest.with_classes(present_classes(first.file.path, first.settings.data.classes))
        self.settings, self.predictor = self.manifest.settings, first.predictor
        self._postprocessing = Postprocessing.of_ensemble([member.manifest.postprocessing for member in self.members])

    def segment(self, scan: Any, *, views: int | None = None, dense: bool = False) -> LabelMap:
        """Like `predict`, for the labels alone."""
        return self.predict(scan, views=views, dense=dense).labels

    def predict(
        self,
        scan: Any,
        *,
        views: int | None = None,
        dense: bool = False,
        probabilities: bool = False,
        uncertainty: bool = False,
        orientation: str | None = None,
        series: str | None = None,
        echo: int | None = None,
    ) -> Prediction:
        """Segment a path, a nibabel or SimpleITK image, or an `Image`.

        `views` uses the first so many, and `dense` runs the network beyond where the localiser points. Asking for
        `probabilities` or `uncertainty` here spares a second pass later. The other options are those of `read_image`.
        """
        options = validated(Reading, {"orientation": orientation, "series": series, "echo": echo}, "The options")
        source = self.open(scan, options)
        image = scan if isinstance(scan, Image) and scan.channels == source.channels else load_image(source)
        prediction = self.predict_loaded(source, image, views=views, dense=dense, maps=probabilities or uncertainty)
        warn_of_notes([prediction.source])
        return prediction

    def open(self, scan: Any, options: Reading) -> Source:
        """Read a scan's header, and refuse one that the model cannot take."""
        data, planes = self.settings.data, self.settings.planes
        source = source_of(scan, options.model_copy(update={"orientation": options.orientation or data.orientation}))
        if data.echo and source.channels > 1:  # the one that the model was trained on
            source = one_echo(source, data.echo)
        raise_all(header_problems([source]))
        with errors_about(source.path):
            if source.channels != data.channels:
                raise ScanError(
                    f"has {source.channels} channels, echoes or time points, but the model expects {data.channels}. "
                    "Give the channels that it was trained on, or pick one with --echo."
                )
            if source.grid.is_picture != planes.pictures:
                kinds = ("a volume", "2D pictures") if planes.pictures else ("a 2D picture", "volumes")
                raise ScanError("is {}, but the model was trained on {}. Use a model of its kind.".format(*kinds))
            check_extent(source.grid, planes)
            self.manifest.fingerprint.check(source.grid, oriented=None if isinstance(scan, Image) else source.oriented)
        return source

    def predict_loaded(self, source: Source, image: Image, *, views: int | None, dense: bool, maps: bool) -> Prediction:
        """Of a scan that `open` has accepted. Ways in which it is unlike the training scans join its notes."""
        image = self.manifest.fingerprint.as_trained(image)
        notes = self.manifest.fingerprint.grid_notes(image.grid)
        poses, sure = zip(*(member.side(image, self.settings.data) for member in self.members), strict=True)

        def predicted(poses: Sequence[Pose]) -> tuple[Prediction, int]:
            fuse = partial(self._fused_views, image, poses, views, dense=dense)
            fused, searched = fuse(keep_maps=maps)
            own = notes + [SEARCHED] * bool(searched and self.manifest.localiser) + self._pose_notes(poses)
            noted = replace(source, notes=(*source.notes, *(f"{source.path} {note}" for note in own)))
            with_maps = lambda: fuse(keep_maps=True)[0]  # noqa: E731
            return Prediction(noted, image, fused, self.manifest, self._postprocessing, with_maps), fused.views

        prediction, used = predicted(poses)
        if (prediction.quality.agreement or 0) < self.manifest.validation.usual_agreement(used) - CLEARLY_SURER:
            turned = tuple(member.turned(image, pose) for member, pose in zip(self.members, poses, strict=True))
            prediction = prediction if turned == poses else predicted(turned)[0]
        if not all(sure):
            prediction.flags.append(UNSURE_OF_SIDE)
        return prediction

    def _pose_notes(self, poses: Sequence[Pose]) -> list[str]:
        sides = self.manifest.localiser.sides if self.manifest.localiser else None
        return [MIRRORED] if poses[0].mirrored and sides and not sides.both else []

    def _fused_views(
        self, image: Image, poses: Sequence[Pose], views: int | None, *, dense: bool, keep_maps: bool
    ) -> tuple[FusedViews, bool]:
        # Each fold has its own plan, but most share their pre-processing.
        recipes = {member.settings.planes.preprocessing: member.settings.planes for member in self.members}
        images = {recipe: prepared(image, planes) for recipe, planes in recipes.items()}
        seen = [
            replace(images[m.settings.planes.preprocessing], pose=p) for m, p in zip(self.members, poses, strict=True)
        ]
        inputs = [(member, own, member.priors(own)) for member, own in zip(self.members, seen, strict=True)]

        def fuse(piece: Region, agreement: ViewAgreement) -> np.ndarray:
            each = (member.probabilities(own, priors, views, piece, agreement) for member, own, priors in inputs)
            total: np.ndarray = reduce(iadd, each)
            total /= len(self.members)
            return total

        def search(region: Region) -> Iterator[tuple[Region, np.ndarray]]:
            for member, own, priors in inputs:
                yield from member.predictor.search(own, priors, region)

        starts = [None if dense else member.start_region(own, priors) for member, own, priors in inputs]
        start = Region.union([region for region in starts if region]) if all(starts) else None
        classes, most_rows = self.predictor.classes, self.predictor.most_rows
        new = partial(FusedViews, fuse=fuse, classes=classes, most_rows=most_rows, keep_maps=keep_maps)
        return label_scan(image.grid, start, self.manifest.fingerprint.expected_indices, new, search)
