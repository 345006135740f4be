"""A cohort in which every case has one mask, but not all of the same structure."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mpunet_variants.cohort.names import bare_name
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.label_names import classes_for, plain, structure_names
from mpunet_variants.formats.labels import load_labels, open_labels
from mpunet_variants.formats.reading import split_name
from mpunet_variants.support.console import listed
from mpunet_variants.support.grouping import by_key


def lone_mask_classes(labels: Mapping[str, Sequence[Path]]) -> dict[int, str]:
    """The classes that the cases' files are named after. Empty where they are ordinary label maps."""
    names = {}
    for case, (path, *further) in labels.items():
        stem = split_name(path.name)[0]
        [names[path]] = structure_names([stem], [case], case)
        is_named_for_case = path.parent.name == case or names[path] != stem
        if further or not is_named_for_case or plain(names[path]) in plain(case) or not bare_name(names[path]):
            return {}
    kinds = by_key(names, lambda path: re.sub(r"\b(left|right|l|r)\b|[\d ]", "", plain(bare_name(names[path]))))
    if len(kinds) < 2 or not all(_is_mask(paths[0]) for paths in kinds.values()):
        return {}
    classes = classes_for(names.values())
    if not all(paths[0].parent.name == case for case, paths in labels.items()):  # an ending may as well name a rater
        raise MpvError(
            f"The masks' names end differently: {listed(paths[0] for paths in kinds.values())}. If they show different "
            f"structures, add {' '.join(f'--relabel {name}={value}' for value, name in classes.items())}; if they "
            f"show one, add {' '.join(f'--relabel {name}=1' for name in classes.values())}."
        )
    return classes


def _is_mask(path: Path) -> bool:
    try:
        source = open_labels(path)
        return not source.label_names and len(load_labels(source).values) <= 2
    except MpvError:  # reported when its case is read
        return False
