"""Open a label map that may be a file or in memory, and name its case."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpunet_variants.formats.labels import open_labels, relabelled
from mpunet_variants.formats.objects import source_of
from mpunet_variants.formats.reading import split_name
from mpunet_variants.formats.source import Source
from mpunet_variants.settings.schema import Reading


def is_path(labels: Any) -> bool:
    return isinstance(labels, str | os.PathLike)


def open_any_labels(labels: Any, case: str, reading: Reading, classes: Mapping[int, str]) -> Source:
    """Like `open_labels`, also for whatever `source_of` takes. Messages call a map in memory by its `case`."""
    labels = (Path(labels),) if is_path(labels) else labels
    if isinstance(labels, tuple) and all(isinstance(path, Path) for path in labels):
        return open_labels(labels, reading.orientation, case=case, classes=classes, relabel=reading.relabel)
    source = replace(
        source_of(labels, Reading(orientation=reading.orientation)), folder=Path(f"The label map '{case}'")
    )
    return relabelled(source, reading.relabel, classes) if reading.relabel else source


def case_name(labels: Any) -> str:
    """That of the file which the labels, or a prediction's scan, were read from. Empty if there is none."""
    if hasattr(labels, "get_filename"):  # nibabel's
        labels = labels.get_filename()
    elif hasattr(labels, "source") and labels.source.files:
        labels = labels.source.path
    return split_name(Path(labels).name)[0] if is_path(labels) else ""
