"""Match the files of two folders by name."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

# Endings that say what a file is, not whose it is: Image_01L_1stHO, 21_manual1, 21_training_mask.
_KIND = r"\d(?:st|nd|rd|th)ho|manual\d*|training|test|mask|fov|labels?|seg|segmentation|gt|pred|prediction|image|img"
_KINDS = re.compile(rf"(?:[_\-. ]+(?:{_KIND}))+$")


def partners(names: Collection[str], files: Mapping[str, Path], problems: list[str]) -> dict[str, str]:
    """For each name that has one, the name of its partner among `files`.

    Letter case may differ, and so may an ending that names the kind of file, or that all the files share.

    >>> partners(["21_training", "a_1", "b"], dict.fromkeys(["21_manual1", "a_2", "B"], Path()), [])
    {'b': 'B', '21_training': '21_manual1'}
    """
    backwards = os.path.commonprefix([name.casefold()[::-1] for name in files])  # noqa: RUF071
    shared = re.search(r"[_\-. ]\D.*|$", backwards[::-1])
    ending = shared[0] if shared and len(files) > 1 else ""

    def bare(name: str) -> str:
        return _KINDS.sub("", name.casefold())

    found = {name: name for name in names if name in files}
    for own_key, their_key in [
        (str.casefold, str.casefold),
        (bare, bare),
        (str.casefold, lambda name: name.casefold().removesuffix(ending)),
    ]:
        seekers, offers, taken = defaultdict(list), defaultdict(list), set(found.values())
        for name in (name for name in names if name not in found):
            seekers[own_key(name)].append(name)
        for name in (name for name in files if name not in taken):
            offers[their_key(name)].append(name)
        for key, [name, *rivals] in seekers.items():
            if key in offers and not rivals:
                found[name] = offers[key][0]
                if len(offers[key]) > 1:
                    listing = " and ".join(str(files[offer]) for offer in offers[key])
                    problems.append(f"{listing} all belong to {name}. Keep one of them in that folder.")
    return found
