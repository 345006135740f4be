"""The errors and warnings that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class MpvError(ValueError):
    """A problem that the user can fix. The message names the file and the remedy."""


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
