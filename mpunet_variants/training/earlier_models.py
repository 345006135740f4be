"""The models that a project had before cases were added to it."""

from itertools import count
from pathlib import Path

from mpunet_variants.cohort.cases import TEST, Case
from mpunet_variants.cohort.pool import for_training
from mpunet_variants.cohort.splitting import without_tests
from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import ModelFile, models_digest
from mpunet_variants.planning.project import MODEL_NAME
from mpunet_variants.support.console import listed
from mpunet_variants.support.files import write_bytes
from mpunet_variants.support.provenance import RECORDS, OutputFolder
from mpunet_variants.support.tables import read_table, table_bytes

EARLIER, LEARNT = "earlier", f"{RECORDS}/learnt.csv"


def kept_copy(project: Path) -> Path | None:
    """Of the project's present model. That there is one shows that the next training goes on from it."""
    copies = sorted((project / EARLIER).glob("model_*.mpv"))
    if not (copies and (project / MODEL_NAME).exists()):
        return None
    present = models_digest([ModelFile.open(project)])
    return next((path for path in copies if models_digest([ModelFile.open(path)]) == present), None)


def keep_model(project: Path, cases: list[Case], pool: list[Case]) -> Path:
    """`cases` and `pool` are those before the addition."""
    if not (project / LEARNT).exists():  # format 1 kept no record
        note_learnt(project, cases, pool, goes_on=False)
    names = (f"{EARLIER}/model_{number}.mpv" for number in count(1))
    free = next(name for name in names if not (project / name).exists())
    return kept_copy(project) or OutputFolder(project).write(free, (project / MODEL_NAME).read_bytes())


def note_learnt(project: Path, cases: list[Case], pool: list[Case], *, goes_on: bool) -> None:
    """Record whom a training is about to learn from. A model that it `goes_on` from must know no test subject."""
    known = read_table(project / LEARNT, ["case", "subject"]) if goes_on and (project / LEARNT).exists() else []
    names, subjects = ({row[column].casefold() for row in known} for column in ("case", "subject"))
    if seen := [
        c.name for c in cases if c.role == TEST and (c.name.casefold() in names or c.subject.casefold() in subjects)
    ]:
        raise MpvError(
            f"The present model has learnt from the subjects of these test cases: {listed(seen)}. Give them another "
            "role, or train from nothing with --restart."
        )
    rows = {(row["case"], row["subject"]) for row in known}
    rows |= {(case.name, case.subject) for case in without_tests(cases) + for_training(pool, cases)}
    write_bytes(project / LEARNT, table_bytes({"case": case, "subject": subject} for case, subject in sorted(rows)))
