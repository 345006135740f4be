"""Labels that carry names are matched by name, since each file numbers them in its own way."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile

from mpunet_variants.errors import ScanError
from mpunet_variants.support.console import listed

SEPARATORS = "-_. "


def plain(name: str) -> str:
    """The form in which names are compared."""
    return " ".join(_words(name.casefold()))


def _words(name: str) -> list[str]:
    return re.findall(f"[^{SEPARATORS}]+", name)


def structure_names(stems: Sequence[str], folders: Sequence[str], case: str) -> list[str]:
    """What each of a case's masks shows: its file's name without the case's, or else its folder's name.

    >>> structure_names(["k0_left_femur", "k0_left_tibia"], ["labels", "labels"], "k0")
    ['left_femur', 'left_tibia']
    >>> structure_names(["k0", "k0"], ["femur", "tibia"], "k0")
    ['femur', 'tibia']
    """
    if len(stems) > 1 and len(set(stems)) == 1:
        return list(folders)
    # The image's name may go on after the part that the masks share with it, as in k0_T1w.
    words = _words(case)
    candidates = [words[:length] for length in range(len(words), 0, -1)]
    if len(stems) > 1:  # without the case's name, a shared start that ends in a number stands for it
        columns = zip(*(_words(stem)[:-1] for stem in stems), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        numbered = [length for length, word in enumerate(shared, 1) if re.search(r"\d", word)]
        candidates += [shared[: numbered[-1]]] if numbered and set(folders) != {case} else []
    for candidate in candidates:
        part = f"[{SEPARATORS}]+".join(map(re.escape, candidate))
        pattern = re.compile(f"(^|[{SEPARATORS}]+){part}(?=$|[{SEPARATORS}])", re.IGNORECASE)
        if all(pattern.search(stem) for stem in stems):
            rests = [pattern.sub("", stem, count=1).strip(SEPARATORS) for stem in stems]
            return [rest or folder for rest, folder in zip(rests, folders, strict=True)]
    return list(stems)


def classes_for(names: Iterable[str], classes: Mapping[int, str] | None = None) -> dict[int, str]:
    """Give each name a value: the one it has in `classes`, or else a free one, in alphabetical order."""
    classes = dict(classes or {})
    spelling = {plain(name): name for name in sorted(names, reverse=True)}
    known = {plain(name) for name in classes.values()}
    new = [spelling[name] for name in sorted(spelling.keys() - known)]
    absent = [name for name in classes.values() if plain(name) not in spelling]
    if new and absent:
        raise ScanError(
            f"has labels named {listed(new)}, which are no classes, and none named {listed(absent)}. Labels with "
            "names are matched by name: call them the same in the files and in the settings' classes."
        )
    return classes | dict(zip(count(max(classes, default=0) + 1), new, strict=False))


def shared_classes(files: Sequence[Mapping[int, str]], classes: Mapping[int, str]) -> dict[int, str]:
    """One value for each name in these files' labels. The files' own values stay, where they all agree."""
    own = {(value, plain(name)): name for names in files for value, name in names.items()}
    agree = len({value for value, _ in own}) == len({name for _, name in own}) == len(own)
    if agree and not classes:
        return {value: name for (value, _), name in sorted(own.items())}
    return classes_for(own.values(), classes)


def relabelled_classes(relabel: Mapping[str, int]) -> dict[int, str]:
    """The classes that `relabel` gives names to. Each is called by the first."""
    return {new: old for old, new in reversed(list(relabel.items())) if new and not old.lstrip("-").isdecimal()}


def renumbering(names: Mapping[int, str], classes: Mapping[int, str]) -> dict[int, int]:
    """The table from a file's values to those that its names have in `classes`."""
    value_of = {plain(name): value for value, name in classes_for(names.values(), classes).items()}
    return {value: value_of[plain(name)] for value, name in names.items()}
