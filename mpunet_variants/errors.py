"""The errors and warnings that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class MpvError(ValueError):
    """A problem that the user can fix. The message names the file and the remedy."""


class ScanError(MpvError):
    """A problem with one scan, raised where its name is not known. `errors_about` puts the name in."""

    def __init__(self, predicate: str) -> None:
        super().__init__(f"The scan {predicate}")
        self.predicate = predicate

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.predicate,)


class MpvWarning(UserWarning):
    """Something was handled, but the user should know how."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> MpvError:
    """Return the error for a misspelt name, with the nearest valid one."""
    nearest = get_close_matches(name.lower(), list(valid), n=1, cutoff=0)
    return MpvError(f"Unknown {kind} '{name}'. Did you mean '{nearest[0]}'?")


def raise_all(problems: list[str]) -> None:
    """Report every problem at once, so that one round of fixes is enough."""
    if len(problems) == 1:
        raise MpvError(problems[0])
    if problems:
        raise MpvError(f"{len(problems)} problems:\n" + "\n".join(f"- {problem}" for problem in problems))
