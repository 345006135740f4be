"""Learn from unlabelled scans in rounds: the network labels the next of them, and trains on those for a while.

Only a round's scans are unpacked. All that they need is in the checkpoint, so they can be labelled again, alike.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.properties import CaseProperties, describe_case
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.reading import errors_about, load_image
from mpunet_variants.planes.views import check_extent
from mpunet_variants.settings.config_file import changed
from mpunet_variants.support.console import warn
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.training.batches import Batches
from mpunet_variants.training.budget import prediction_steps
from mpunet_variants.training.checkpoint import PseudoLabelled, Round
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.mixing import MixedBatches, strongly_augmented
from mpunet_variants.training.teacher import Teacher, teacher_views
from mpunet_variants.volumes.padding import unpadded
from mpunet_variants.volumes.preprocessing import prepared
from mpunet_variants.volumes.volume import IGNORED

MOST_ROUNDS = 20
LEAST_SCANS, MOST_SCANS, MOST_VOXELS = 12, 200, 6e8  # in a round; that many voxels take 2 to 3 GB of disk
AVERAGED_SHARE = 0.4  # of a round: its mean weights are a better teacher than its last
FAR_BELOW = 2  # times the median's shortfall from 1
LEAST_AGREEMENT = 0.4  # below this, a scan shows other anatomy, or the network cannot read it
POOL, PRIORS = "pseudo_labelled", "priors"


class NothingToLearnError(MpvError):
    """There are neither labels nor pseudo-labels."""


@dataclass(frozen=True)
class Pool:
    """The unlabelled scans that a training may use."""

    cases: list[Case]
    folder: Path  # for a round's scans
    barred: Collection[str]  # the digests of scans that have labels, whatever their role

    def clear(self) -> None:
        Cache(self.folder).keep_only(set(), with_derived=False)
        with suppress(OSError):  # it is not there, or holds something of the user's
            self.folder.rmdir()


class Rounds:
    def __init__(self, pool: Pool, data: TrainingData, expected: list[int], checkpointer: Checkpointer) -> None:
        self._pool, self._data, self._expected, self._checkpointer = pool, data, expected, checkpointer
        self._state, self._settings = checkpointer.checkpoint.state, data.settings
        self._order = np.random.default_rng(data.settings.seed).permutation(len(pool.cases)).tolist()
        self._start = data.settings.unlabelled.pseudo_from if data.training else 0
        self._reported: set[int] = set()
        self.pseudo: TrainingData | None = None  # the round's, once they are unpacked

    def is_over(self, fraction: float) -> bool:
        """Whether a new teacher is due."""
        current = self._state.round
        return fraction >= self._start if current is None else current.end is not None and fraction >= current.end

    def averages(self, fraction: float) -> bool:
        current = self._state.round
        start, end = (current.start, current.end or 1) if current else (0, self._start)
        return end < 1 and fraction > end - AVERAGED_SHARE * (end - start)

    def begin(self, teacher: bytes, fraction: float) -> None:
        last = self._state.round or Round()
        self._state.round = Round(first=last.first + len(last.scans), start=fraction, used=last.used)
        checkpoint, self.pseudo = self._checkpointer.checkpoint, None
        # With no labels to hold it, a network that learnt from itself would thin its classes round by round.
        if self._data.training or not checkpoint.teacher:
            checkpoint.teacher = teacher
        self._pool.clear()

    def mixed(self, labelled: Batches, tell: Callable[[str], object]) -> Batches | MixedBatches:
        """The round's batches. Labelling its scans takes a while, and `tell` hears how it goes."""
        if self._state.round is None:
            return labelled
        pseudo, training = self.unpacked(tell), self._data.training
        if not pseudo.training:
            if not training:
                raise NothingToLearnError(
                    "The model finds its classes in none of the unlabelled scans that it tried, so it has nothing to "
                    "learn from. Look at what `mpv predict` gives for a few, or start from another model."
                )
            return labelled
        share = self._settings.unlabelled.pseudo_share * len(self._order) / (len(self._order) + len(training))
        batches = pseudo.batches(pseudo.training, labelled.strength)
        return MixedBatches(labelled if training else None, batches, share, self._settings)

    def unpacked(self, tell: Callable[[str], object] = lambda _: None) -> TrainingData:
        current = self._state.round
        assert current
        if self.pseudo:
            return self.pseudo
        cache, teacher = Cache(self._pool.folder), Teacher(self._checkpointer.checkpoint, self._expected)
        if current.end is None:
            self._label_more(current, cache, teacher, tell)
        scans, priors, mirrored = [], dict[str, CaseProperties](), set()
        for scan in trusted(current.scans):
            if not all(self._entries(cache, scan.index)):  # deleted since
                self._label(cache, teacher, scan.index)
            own, *its_priors = self._entries(cache, scan.index)
            if own:
                scans.append(own)
                priors.update((own.key, each) for each in its_priors if each)
                mirrored |= {own.key} if scan.mirrored else set()
        settings = changed(self._settings, placement="crops", share=0)
        settings = strongly_augmented(settings) if self._data.training else settings
        self.pseudo = TrainingData(settings, cache, scans, [], priors, mirrored=mirrored)
        return self.pseudo

    def _label_more(self, current: Round, cache: Cache, teacher: Teacher, tell: Callable[[str], object]) -> None:
        """Until the round has had its share of the budget, which then sets its length."""
        state, budget, order = self._state, self._settings.unlabelled.pseudo_budget, self._order
        places = range(current.first + len(current.scans), current.first + min(len(order), MOST_SCANS))
        left, previous = 1 - current.start, time.monotonic()
        indices = [order[place % len(order)] for place in places]
        for scan in threaded(lambda index: self._label(cache, teacher, index), indices, min(2, cores())):
            current.scans.append(scan)
            own, now = self._entries(cache, scan.index)[0], time.monotonic()
            if state.minutes:
                current.cost += (now - previous) / (60 * state.minutes)
            elif own and state.steps:
                current.cost += prediction_steps(own.grid, state, teacher_views(self._settings)) / state.steps
            previous = now
            count, is_fed = len(current.scans), bool(self._data.training or trusted(current.scans))
            enough = count >= LEAST_SCANS and current.cost >= budget / MOST_ROUNDS
            is_full = current.cost >= 2 * budget * left or count * (own.grid.size if own else 0) > MOST_VOXELS
            if (enough or is_full) and (is_fed or count >= 2 * LEAST_SCANS):
                break
            tell(f"labelling unlabelled scans: {len(current.scans)}")
            self._checkpointer.tick()
        length = max(1 / MOST_ROUNDS, current.cost / budget)
        has_news = self._data.training or len(current.scans) < len(order)
        current.end = current.start + length if has_news and left > 1.7 * length else 1
        current.used = sorted({*current.used, *(scan.index for scan in trusted(current.scans))})

    def _key(self, index: int) -> str:
        assert self._state.round
        return digest_text(self._state.data_digest, self._state.round.first, index)

    def _entries(self, cache: Cache, index: int) -> list[CaseProperties | None]:
        """The scan's, and that of its priors if there is a localiser."""
        keys = [self._key(index), f"{self._key(index)}-{PRIORS}"]
        return [cache.properties(key) for key in keys[: 2 if self._settings.search.block_mm else 1]]

    def _label(self, cache: Cache, teacher: Teacher, index: int) -> PseudoLabelled:
        case, planes = self._pool.cases[index], self._settings.planes
        try:
            source = case.open_image(self._settings.data)
            with errors_about(source.path):
                check_extent(source.grid, planes)
            if source.channels != self._settings.data.channels or source.grid.is_picture != planes.pictures:
                raise MpvError(f"{source.path} has other channels or dimensions than the project's scans.")
            image = unpadded(load_image(source))
        except MpvError as error:
            return self._left_out(index, str(error))
        seen = prepared(image, planes)
        said = teacher.label(seen)
        properties, scan = describe_case(self._key(index), image, said.labels, oriented=source.oriented)
        if properties.digest in self._pool.barred:
            return self._left_out(index, f"{source.path} is a copy of a labelled scan.")
        labels = replace(said.labels, indices=np.where(said.doubtful, np.uint8(IGNORED), said.labels.indices))
        properties = properties.model_copy(update={"scaling": seen.scaling.tolist()})
        cache.put(properties, replace(scan, image=seen, labels=labels))
        if said.priors:
            empty = replace(labels, indices=np.zeros(said.priors.grid.shape, np.uint8), values=labels.values[:1])
            cache.put(*describe_case(f"{properties.key}-{PRIORS}", said.priors, empty, oriented=source.oriented))
        classes = list(self._settings.data.classes)
        # Only labels can tell that every scan of this cohort shows a class.
        needed = {classes[index - 1] for index in self._expected if self._data.training}
        is_whole = properties.values and needed <= set(properties.values)
        return PseudoLabelled(index=index, agreement=said.agreement if is_whole else None, mirrored=said.mirrored)

    def _left_out(self, index: int, reason: str) -> PseudoLabelled:
        if index not in self._reported:
            warn(f"An unlabelled scan is left out. {reason}")
        self._reported.add(index)
        return PseudoLabelled(index=index, agreement=None)


def trusted(scans: list[PseudoLabelled]) -> list[PseudoLabelled]:
    """Not those that lack a class, nor those whose views agree far less than most scans' do."""
    agreements = [scan.agreement for scan in scans if scan.agreement is not None]
    usual = float(np.median(agreements or [0]))
    least = max(LEAST_AGREEMENT, usual - float(np.clip(FAR_BELOW * (1 - usual), 0.05, 0.25)))
    return [scan for scan in scans if scan.agreement is not None and scan.agreement >= least]
