"""The corrected and the accepted predictions of a folder, as labelled cases for a project."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from mpunet_variants.cohort.cases import ACCEPTED, CORRECTED, Case, located
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.colours import class_colours
from mpunet_variants.formats.label_names import plain
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels
from mpunet_variants.formats.writing import labels_bytes, output_suffix
from mpunet_variants.inference.prediction_folder import PredictionFolder, Record, place_of, read_review
from mpunet_variants.settings.schema import Data, unnamed
from mpunet_variants.support.console import listed, notice, say
from mpunet_variants.support.files import digest_files, digest_text, write_bytes


@dataclass(frozen=True)
class Reviewed:
    folder: Path
    predicted: Data  # the model's classes
    data: Data  # the project's
    present: list[Case]  # and its cases

    def cases(self, candidates: list[Case], relabel: Mapping[str, int], staging: Path) -> list[Case]:
        """With copies of their labels, in the project's values, in `staging`. `candidates` may be their scans."""
        predictions, review = PredictionFolder(self.folder), read_review(self.folder)
        records, table = predictions.records(), self._values(relabel)
        kinds = dict.fromkeys(review.accepted, ACCEPTED)
        kinds |= {name: CORRECTED for name, record in records.items() if predictions.is_corrected(record)}
        kinds = {name: kinds[name] for name in records if name in kinds and name not in review.rejected}
        corrected, rejected = sum(kind == CORRECTED for kind in kinds.values()), len(review.rejected)
        counts = (
            f"{corrected} corrected, {len(kinds) - corrected} accepted; left out: {rejected} rejected, "
            f"{len(records.keys() - kinds.keys() - set(review.rejected))} without a verdict"
        )
        if not kinds:
            raise MpvError(
                f"{self.folder} has nothing to add ({counts}). Correct some label maps, or accept them in review.csv."
            )
        say(f"{self.folder}: {counts}.")
        if strangers := [name for name in review.accepted if name not in records]:
            notice(f"Left out, as mpv has no record of predicting them: {listed(strangers)}.")
        if taken := [case.name for case in self.present if case.began_as_prediction and case.name in review.rejected]:
            notice(f"Rejected here, but added before: {listed(taken)}. To drop them, delete their rows in cases.csv.")
        scans = {name: self._scan(name, records[name], candidates) for name in kinds}
        if lost := [name for name, scan in scans.items() if not scan]:
            raise MpvError(
                f"The scans that were predicted as {listed(lost)} in {self.folder} have moved or changed, or their "
                "place is not on record. Name their folder with --scans."
            )
        return [
            self._copied(replace(scan, labels_from=kinds[name]), records[name], table, staging)
            for name, scan in scans.items()
            if scan
        ]

    def _values(self, relabel: Mapping[str, int]) -> dict[int, int]:
        """The project's value for each predicted one: as stated, or by name. Only a model's own values say more."""
        ours, theirs = self.data.classes, self.predicted.classes
        by_name, stated = (
            {plain(name): value for value, name in ours.items()},
            {plain(k): v for k, v in relabel.items()},
        )
        same_values, table = ours.keys() == theirs.keys(), {}
        for value, name in theirs.items():
            own = by_name.get(plain(name), 0) if name != unnamed(value) else value * same_values
            table[value] = stated.get(str(value), stated.get(plain(name), own))
        problems = [
            f"--relabel names {old}, which is no class in {self.folder}."
            for old in stated
            if old not in {*map(str, theirs), *map(plain, theirs.values())}
        ]
        problems += [
            f"--relabel gives the value {new}, which is no class of the project."
            for new in stated.values()
            if new not in (0, *ours)
        ]
        if missing := [f"{value} {name}" for value, name in ours.items() if value not in table.values()]:
            problems.append(
                f"The project has the classes {listed(missing)}, which {self.folder} lacks, so they would be learnt as "
                f"background. Its classes are {listed((f'{v} {name}' for v, name in theirs.items()), 20)}. Say "
                "which is which, as in --relabel 2=1."
            )
        raise_all(problems)
        if dropped := [theirs[value] for value, new in table.items() if not new]:
            notice(f"These classes of {self.folder} are not the project's, and become background: {listed(dropped)}.")
        ignored = (self.predicted.ignore_label, self.data.ignore_label)
        return table | ({ignored[0] or ignored[1]: ignored[1]} if ignored[1] else {})

    def _scan(self, name: str, record: Record, candidates: list[Case]) -> Case | None:
        """The scan with the contents that were predicted. The likeliest are read first."""
        files = located(unquote(record.scan, errors="surrogateescape"), self.folder)
        recorded = [Case(name, files, ())] if files else []
        likely = [case for case in candidates if case.name == name or place_of(case.image) == record.input_path]
        for case in (*likely, *recorded):
            with suppress(MpvError, OSError):
                if record.input_contents in self._contents(case):
                    return Case(case.name, case.image, (), case.subject, subject_from=case.subject_from)
        return None

    def _contents(self, case: Case) -> Iterable[str]:
        contents = digest_files(case.open_image(self.data).files)
        return contents, digest_text(contents, self.data.orientation)

    def _copied(self, case: Case, record: Record, table: dict[int, int], staging: Path) -> Case:
        path, source = self.folder / record.names[0], case.open_image(self.data)
        stored = on_grid_of(open_labels(path, self.data.orientation), source)
        labels = load_labels(stored, self.predicted.classes, self.predicted.ignore_label)
        if strange := [value for value in labels.values[1:].tolist() if value not in table]:
            raise MpvError(f"{path} has the labels {listed(strange)}, which are no classes. Correct them.")
        classes = self.data.classes
        has_names = self.present and self.present[0].open_labels(self.data, classes).label_names  # all must, or none
        suffix = output_suffix(case.image[0], "slicer" if has_names else "nifti")
        copy = staging / f"{case.name}{suffix}"
        write_bytes(copy, labels_bytes(labels.renumbered(table), source, suffix, classes, class_colours(len(classes))))
        # The project's own relabelling is for its other files.
        unchanged = tuple((str(value), value) for value in table.values() if str(value) in self.data.relabel)
        return replace(case, labels=(copy,), relabel=unchanged)
