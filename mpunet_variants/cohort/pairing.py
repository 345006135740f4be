"""Match two sets of files by name: the one mechanism behind every layout."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.cohort.names import bare_name
from mpunet_variants.formats.reading import split_name
from mpunet_variants.support.grouping import by_key

BY_STRUCTURE = "one mask for each structure, under the image's name"


@dataclass(frozen=True)
class Match:
    partners: tuple[str, ...]
    reason: str


def matches(names: Collection[str], files: Mapping[str, Path], problems: list[str]) -> dict[str, Match]:
    """For each name that has any, its partners among `files`, by the first rule that gives some.

    >>> files = dict.fromkeys(["21_manual1", "a_2", "B", "k_femur", "k_tibia"], Path())
    >>> {name: match.partners for name, match in matches(["21_training", "a_1", "b", "k"], files, []).items()}
    {'b': ('B',), '21_training': ('21_manual1',), 'k': ('k_femur', 'k_tibia')}
    """
    ending = _shared_ending(files)
    rules: list[tuple[str, Callable[[str], str], Callable[[str], str]]] = [
        ("the same name", str, str),
        ("the same name", str.casefold, str.casefold),
        ("the same name, but for words such as image and seg", bare_name, bare_name),
        ("the same name, but for nnU-Net's _0000", _without_channel, _without_channel),
        (f"the same name, but for {ending}", bare_name, lambda name: bare_name(name.casefold().removesuffix(ending))),
    ]
    found: dict[str, Match] = {}
    free = dict.fromkeys(files)
    for reason, own_key, their_key in rules:
        offers = by_key(free, their_key)
        for key, [name, *rivals] in by_key([name for name in names if name not in found], own_key).items():
            if key in offers and not rivals:
                found[name] = Match((offers[key][0],), reason)
                for offer in offers[key]:
                    del free[offer]
                if len(offers[key]) > 1:
                    listing = " and ".join(str(files[offer]) for offer in offers[key])
                    problems.append(f"{listing} all belong to {name}. Keep one of them in that folder.")
    owners = by_key(names, lambda name: re.sub(r"_(ct|mri?)$", "", bare_name(name))) | by_key(names, bare_name)
    # A folder for each structure holds files under the images' names. Beside plain labels, it holds older ones.
    in_folder = {} if found else {offer: bare_name(split_name(files[offer].name)[0]) for offer in free}
    owner_of = {offer: owner_among(offer, owners) or in_folder.get(offer, "") for offer in free}
    for key, offered in by_key(free, owner_of.__getitem__).items():
        if key and len(owners.get(key, ())) == 1 and owners[key][0] not in found:
            found[owners[key][0]] = Match(tuple(offered), BY_STRUCTURE)
    labels = by_key([offer for offer in free if not owner_among(offer, owners)], bare_name)
    unpaired = [name for name in names if name not in found]
    for key, [name, *rivals] in by_key(unpaired, lambda name: owner_among(name, labels)).items():
        if key and not rivals and len(labels[key]) == 1:
            found[name] = Match((labels[key][0],), "the start of the image's name")
    return found


def partners(names: Collection[str], files: Mapping[str, Path], problems: list[str]) -> dict[str, str]:
    """For each name that has exactly one partner among `files`, that partner's name."""
    found = matches(names, files, problems)
    return {name: match.partners[0] for name, match in found.items() if len(match.partners) == 1}


def _without_channel(name: str) -> str:
    return bare_name(name.removesuffix("_0000"))


def _shared_ending(names: Collection[str]) -> str:
    backwards = os.path.commonprefix([name.casefold()[::-1] for name in names])  # noqa: RUF071
    shared = re.search(r"[_\-. ]\D.*", backwards[::-1])
    return shared[0] if shared and len(names) > 1 else ""


def owner_among(name: str, owners: Collection[str]) -> str:
    """The longest of `owners`, which are bare names, that `name` continues with a word."""
    name = bare_name(name)
    cuts = [cut.start() for cut in re.finditer(r"_(?=[^\W\d])", name)]
    return next((name[:cut] for cut in reversed(cuts) if name[:cut] in owners), "")
