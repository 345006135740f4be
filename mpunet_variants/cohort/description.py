"""`dataset.json`, as the Decathlon and nnU-Net write it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.errors import MpvError
from mpunet_variants.support.files import read_text


@dataclass
class Description:
    class_names: dict[int, str] = field(default_factory=dict)
    declared_values: set[int] = field(default_factory=set)  # empty where no labels are listed
    ignore_label: int | None = None
    channels: int | None = None
    listed_cases: list[Case] = field(default_factory=list)  # nnU-Net's `dataset` key


def read_description(path: Path) -> Description:
    """The Decathlon lists labels as value: name, and nnU-Net as name: value."""
    text, found = read_text(path), Description()
    try:
        entries = {key.lower(): value for key, value in json.loads(text).items()}
        for key, item in entries.get("labels", {}).items():
            if isinstance(item, list) and len(item) != 1:  # a union of labels, which nnU-Net calls a region
                found.declared_values |= set(map(int, item))
                continue
            item = item[0] if isinstance(item, list) else item
            value, name = (int(key), str(item)) if key.isdecimal() and isinstance(item, str) else (int(item), key)
            found.declared_values.add(value)
            if name.lower() == "ignore":
                found.ignore_label = value
            elif value:
                found.class_names[value] = name
        found.channels = len(entries.get("channel_names") or entries.get("modality") or ()) or None
        listed = entries.get("dataset")
        found.listed_cases = [
            Case(name, tuple(path.parent / file for file in files["images"]), (path.parent / files["label"],))
            for name, files in (listed.items() if isinstance(listed, dict) else ())
        ]
        if slashed := [case.name for case in found.listed_cases if "/" in case.name or "\\" in case.name]:
            raise ValueError(f"the case name '{slashed[0]}' cannot name a file")
    except (ValueError, TypeError, AttributeError, KeyError, OverflowError) as error:
        raise MpvError(f"{path} is not a valid description of a data set ({error}). Correct or remove it.") from None
    return found
