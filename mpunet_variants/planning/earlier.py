"""What a project knew of its data, and keeps when it is planned again."""

from dataclasses import dataclass, field, replace
from typing import Any

from mpunet_variants.cohort.cases import TEST, Case, read_cases
from mpunet_variants.errors import MpvError
from mpunet_variants.planning.project import CASES, CONFIG, Project
from mpunet_variants.settings.config_file import read_settings
from mpunet_variants.settings.schema import Data, Reading, unnamed
from mpunet_variants.support.console import listed, say, warn


@dataclass(frozen=True)
class Earlier:
    cases: dict[str, Case] = field(default_factory=dict)  # by the present names of those that are still there
    data: Data | None = None

    @classmethod
    def read(cls, project: Project, present: list[Case]) -> "Earlier":
        """Empty for a new project, and for one that was made from other data."""
        if not (project.folder / CASES).exists():
            return cls()
        old = read_cases(project.folder / CASES)
        by_image = {case.image[0].resolve(): case for case in old}
        moved = {case.name: case for case in old if not case.image[0].exists()}
        tests = {case.name: case for case in old if case.role == TEST}  # a copy of the data is no way out
        matched = {c.name: by_image.get(c.image[0].resolve()) or moved.get(c.name) for c in present}
        known = tests | {name: case for name, case in matched.items() if case}
        if not any(matched.values()) or not (project.folder / CONFIG).exists():
            return cls(known)
        try:
            return cls(known, read_settings(project.folder / CONFIG).data)
        except MpvError as error:
            warn(f"The earlier class names are not kept: {error}")
            return cls(known)

    def reading(self) -> dict[str, Any]:
        """As overrides. The channels are counted again, unless they are so many that they had to be stated."""
        values = self.data.model_dump(include=set(Reading.model_fields), exclude_defaults=True) if self.data else {}
        return {f"data.{key}": value for key, value in values.items() if key != "channels" or value > 4}

    def class_names(self) -> dict[int, str]:
        return {value: name for value, name in self.data.classes.items() if name != unnamed(value)} if self.data else {}

    def applied(self, cases: list[Case], *, keep_subjects: bool) -> list[Case]:
        """A subject of a test case stays out of training, and cases that were one subject's still are."""
        cases = self._with_earlier_subjects(cases) if keep_subjects else cases
        tested = {case.subject for case in cases if case.name in self.cases and self.cases[case.name].role == TEST}
        if kept := [case.name for case in cases if case.subject in tested and case.role != TEST]:
            say(f"These stay test cases: {listed(kept)}. Edit {CASES} to change that.")
        return [replace(case, role=TEST) if case.subject in tested else case for case in cases]

    def _with_earlier_subjects(self, cases: list[Case]) -> list[Case]:
        joined: dict[str, str] = {}  # a present subject, to one that it is merged into

        def merged(subject: str) -> str:
            while subject in joined:
                subject = joined[subject]
            return subject

        first: dict[str, str] = {}
        for case in (case for case in cases if case.name in self.cases):
            kept = merged(first.setdefault(self.cases[case.name].subject.casefold(), case.subject))
            if merged(case.subject) != kept:
                joined[merged(case.subject)] = kept
        if not joined:
            return cases
        say(f"Cases that the earlier {CASES} gave one subject still have one.")
        source = f" and the earlier {CASES}"
        return [replace(c, subject=merged(c.subject), subject_from=c.subject_from + source) for c in cases]
