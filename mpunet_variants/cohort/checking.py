"""From a dataset as it was found to a cohort that passed every check."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.dicom_cases import without_patient_names
from mpunet_variants.cohort.label_checks import undeclared_labels
from mpunet_variants.cohort.layouts import Dataset
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.cohort.subjects import with_subjects
from mpunet_variants.cohort.survey import label_names, survey
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.settings.config_file import full_key, validated
from mpunet_variants.settings.schema import Reading, unnamed
from mpunet_variants.support.files import PathLike


@dataclass(frozen=True)
class Cohort:
    """Cases that passed every check."""

    cases: list[Case]
    case_properties: dict[str, CaseProperties]
    reading: Reading
    class_names: dict[int, str]

    @property
    def digests(self) -> dict[str, str]:
        return {name: properties.digest for name, properties in self.case_properties.items()}

    def classes(self, cases: list[Case]) -> dict[int, str]:
        values = {value for case in cases for value in self.case_properties[case.name].values}
        values -= {self.reading.ignore_label}
        return {value: self.class_names.get(value, unnamed(value)) for value in sorted(values)}


@dataclass(frozen=True)
class SubjectOptions:
    """What the user said of who is who."""

    table: PathLike | None = None
    pattern: str | None = None
    independent: bool = False

    def __bool__(self) -> bool:
        return bool(self.table or self.pattern or self.independent)


def checked_cohort(dataset: Dataset, who: SubjectOptions, overrides: Mapping[str, Any], cache: Cache | None) -> Cohort:
    given = {full_key(key).removeprefix("data."): value for key, value in overrides.items()}
    values = {"ignore_label": dataset.ignore_label, "channels": dataset.channels} | given
    reading = validated(Reading, {name: values[name] for name in Reading.model_fields if name in values}, "--set")
    if reading.echo and "channels" not in given:
        reading = reading.model_copy(update={"channels": 1})
    table = Path(who.table) if who.table else dataset.subjects_table
    dataset.report(table)
    cases = dataset.cases
    try:
        cases = with_subjects(
            cases,
            table,
            None if who.table else who.pattern,
            independent=who.independent,
            others=list(dataset.unlabelled_names),
        )
    except MpvError as error:
        dataset.problems.append(str(error))
    cases = without_patient_names(cases)
    case_properties = survey(cases, reading, cache, dataset.problems)
    names = {int(key.removeprefix("classes.")): str(name) for key, name in given.items() if key.startswith("classes.")}
    named = label_names(case_properties)
    if dataset.declared_values and "classes" not in given:
        declared = {*dataset.declared_values, *names, *named, *reading.relabel.values(), reading.ignore_label}
        raise_all(undeclared_labels([(case, case_properties[case.name]) for case in cases], declared))
    # With the files' names for their labels kept here, the classes' own names are free to change.
    relabel = {name: value for value, name in named.items()} | reading.relabel
    reading = reading.model_copy(update={"channels": len(case_properties[cases[0].name].scaling), "relabel": relabel})
    return Cohort(cases, case_properties, reading, dataset.class_names | named | names)
