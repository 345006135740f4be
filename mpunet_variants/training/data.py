"""The cases of one training, in the form that its network sees them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.fingerprint import fingerprint_of
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.files import digest_text
from mpunet_variants.synthesis.synthesiser import Synthesiser
from mpunet_variants.training.batches import Batches
from mpunet_variants.volumes.pose import Pose
from mpunet_variants.volumes.preprocessing import prepared
from mpunet_variants.volumes.volume import Image


@dataclass(frozen=True)
class TrainingData:
    settings: Settings
    cache: Cache
    training: list[CaseProperties]
    validation: list[CaseProperties]
    priors: Mapping[str, CaseProperties] = field(default_factory=dict)  # the localiser's, by each case's key
    synthesiser: Synthesiser = field(default_factory=Synthesiser)
    mirrored: Collection[str] = ()  # the keys of the scans that are shown so
    decoys: float = 0  # the share of crops that show the wrong side, to teach a localiser the difference

    def preprocessed(self) -> "TrainingData":
        planes = self.settings.planes
        if not planes.preprocessing:
            return self
        name, change = digest_text(*planes.preprocessing)[:8], partial(prepared, planes=planes)
        training, validation = (
            [self.cache.derived(case, name, change) for case in cases] for cases in (self.training, self.validation)
        )
        return replace(self, training=training, validation=validation)

    def batches(self, cases: list[CaseProperties], strength: float = 1) -> Batches:
        return Batches(
            self.cache, cases, self.priors, self.settings, strength, self.synthesiser, self.mirrored, self.decoys
        )

    def image(self, case: CaseProperties) -> Image:
        return replace(self.cache.scan(case).image, pose=self.pose(case))

    def pose(self, case: CaseProperties) -> Pose:
        return Pose(mirrored=case.source_key in self.mirrored)

    def reference(self, case: CaseProperties) -> np.ndarray:
        """Its labels as class indices."""
        labels, data = self.cache.scan(case).labels, self.settings.data
        return np.asarray(labels.lookup(data.classes, data.ignore_label)[labels.indices])

    def priors_of(self, case: CaseProperties) -> Image | None:
        return self.cache.scan(self.priors[case.key]).image if self.priors else None

    def expected_indices(self) -> list[int]:
        """Of the classes that every case has."""
        return fingerprint_of(self.training + self.validation, list(self.settings.data.classes)).expected_indices

    def class_frequencies(self) -> np.ndarray:
        """In the training cases, the background first."""
        counts = [dict(zip(case.values, case.counts, strict=True)) for case in self.training]
        voxels = sum(case.grid.size for case in self.training)
        shares = [sum(case.get(value, 0) for case in counts) / voxels for value in self.settings.data.classes]
        return np.array([1 - sum(shares), *shares])
