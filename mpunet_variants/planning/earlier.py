"""What a project knew of its data, and keeps when it is planned again."""

import filecmp
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import TEST, Case, read_cases
from mpunet_variants.cohort.checking import Cohort, SubjectOptions
from mpunet_variants.cohort.newcomers import with_subjects_among
from mpunet_variants.cohort.pool import copies_of
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvError
from mpunet_variants.planning.project import CASES, CONFIG, Project
from mpunet_variants.settings.config_file import read_settings
from mpunet_variants.settings.schema import Data, Reading, unnamed
from mpunet_variants.support.console import listed, say, warn


@dataclass(frozen=True)
class Earlier:
    cases: list[Case] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # by case, also of those whose rows were deleted
    data: Data | None = None

    @classmethod
    def read(cls, project: Project, present: list[Case]) -> "Earlier":
        """Empty for a new project. One that was made from other data has no `data`."""
        if not (project.folder / CASES).exists():
            return cls()
        plan = project.plan()
        earlier = cls(read_cases(project.folder / CASES), plan.cases if plan else {})
        try:
            if not earlier._by_place(present) and not all(case.labels_from for case in earlier.cases):
                raise MpvError(f"{CASES} lists none of these files.")
            return replace(earlier, data=read_settings(project.folder / CONFIG).data)
        except MpvError as error:
            warn(f"The earlier class names and settings for reading are not kept: {error}")
            return earlier

    def reading(self) -> dict[str, Any]:
        """As overrides. The channels are counted again, unless they are so many that they had to be stated."""
        values = self.data.model_dump(include=set(Reading.model_fields), exclude_defaults=True) if self.data else {}
        return {f"data.{key}": value for key, value in values.items() if key != "channels" or value > 4}

    def class_names(self) -> dict[int, str]:
        """None from a project without labels, whose classes were a model's."""
        classes = self.data.classes if self.data and self.cases else {}
        return {value: name for value, name in classes.items() if name != unnamed(value)}

    def name_new_classes(self, classes: Collection[int]) -> None:
        if self.data and self.cases and (new := [value for value in classes if value not in self.data.classes]):
            warn(f"The earlier {CONFIG} lacked the classes {listed(new)}. Remove them from the new one if unwanted.")

    def with_added(self, cohort: Cohort, cache: Cache) -> Cohort:
        """With the cases that `mpv add` took in, unless the data now has them. They must be of the same data."""
        added = [case for case in self.cases if case.labels_from] if self.data else []
        copies, names = copies_of(added, cohort.cases), {case.name for case in cohort.cases}
        added = [replace(case, role="") for case in added if case.name not in copies and case.name not in names]
        if not added:
            return cohort
        say(f"These cases were added to the project, and stay: {listed(case.name for case in added)}.")
        added = with_subjects_among(added, cohort.cases, SubjectOptions(), [])
        properties = survey(cohort.cases + added, cohort.reading, cache)
        return replace(cohort, cases=cohort.cases + added, case_properties=properties)

    def applied(self, cohort: Cohort, *, keep_subjects: bool) -> list[Case]:
        """A subject of a test case stays out of training, one subject's cases still are, and deleted rows stay so."""
        tests = {case.name: case for case in self.cases if case.role == TEST}  # other contents are no way out
        known = self._matched(cohort)
        unlisted = {self.digests[name] for name in self.digests.keys() - {case.name for case in self.cases}}
        deleted = {name for name, digest in cohort.digests.items() if name not in known and digest in unlisted}
        if deleted:
            say(f"These stay left out: {listed(sorted(deleted))}. Add their rows to {CASES} to change that.")
        cases = [case for case in cohort.cases if case.name not in deleted]
        if lost := tests.keys() - {case.name for case in (*known.values(), *cases)}:
            warn(
                f"Test cases that are no longer found: {listed(sorted(lost))}. If renamed, set their roles in {CASES}."
            )
        cases = self._with_earlier_subjects(cases, tests | known) if keep_subjects else cases
        names = tests.keys() | {name for name, case in known.items() if case.role == TEST}
        tested = {case.subject for case in cases if case.name in names}
        if kept := [case.name for case in cases if case.subject in tested and case.role != TEST]:
            say(f"These stay test cases: {listed(kept)}. Edit {CASES} to change that.")
        return [replace(case, role=TEST) if case.subject in tested else case for case in cases]

    def _by_place(self, present: list[Case]) -> dict[str, Case]:
        """By the present names, the earlier cases at the same path, or of the same name and moved or copied."""
        by_image, by_name = {c.image[0].resolve(): c for c in self.cases}, {c.name: c for c in self.cases}
        found = {}
        for case in present:
            old, image = by_image.get(case.image[0].resolve()) or by_name.get(case.name), case.image[0]
            if old and (not (old.image[0].is_file() and image.is_file()) or filecmp.cmp(old.image[0], image)):
                found[case.name] = old
        return found

    def _matched(self, cohort: Cohort) -> dict[str, Case]:
        """The same, after following the voxels of files that were renamed."""
        found, digests = self._by_place(cohort.cases), cohort.digests
        unchanged = {name: old for name, old in found.items() if self.digests.get(old.name) == digests[name]}
        taken = set(unchanged.values())
        free = {self.digests.get(old.name): old for old in self.cases if old not in taken}
        return found | {name: free[digest] for name, digest in digests.items() if digest in free} | unchanged

    def _with_earlier_subjects(self, cases: list[Case], known: dict[str, Case]) -> list[Case]:
        joined: dict[str, str] = {}  # a present subject, to one that it is merged into

        def merged(subject: str) -> str:
            while subject in joined:
                subject = joined[subject]
            return subject

        first: dict[str, str] = {}
        for case in (case for case in cases if case.name in known):
            kept = merged(first.setdefault(known[case.name].subject.casefold(), case.subject))
            if merged(case.subject) != kept:
                joined[merged(case.subject)] = kept
        if not joined:
            return cases
        say(f"Cases that the earlier {CASES} gave one subject still have one.")
        source = f" and the earlier {CASES}"
        return [replace(c, subject=merged(c.subject), subject_from=c.subject_from + source) for c in cases]
