"""Score one prediction in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mpunet_variants.errors import raise_all
from mpunet_variants.evaluation.batch import score_batch
from mpunet_variants.evaluation.pairs import named_classes, reading_of
from mpunet_variants.evaluation.scorer import Opened, Scorer
from mpunet_variants.evaluation.scores import TOLERANCE_MM
from mpunet_variants.formats.label_names import relabelled_classes
from mpunet_variants.formats.label_objects import case_name, is_path, open_any_labels
from mpunet_variants.inference.prediction_folder import read_classes
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import warn


def score(
    prediction: Any,
    reference: Any,
    *,
    mask: Any = None,
    ignore_label: int | None = None,
    orientation: str | None = None,
    relabel: Mapping[int | str, int] | None = None,
    tolerance_mm: float = TOLERANCE_MM,
) -> pd.DataFrame:
    """Return a row for each class, with the columns of `scores.csv`; distances are in mm. Nothing is written.

    Each label map is a path, a nibabel or SimpleITK image, a `LabelMap` or a `Prediction`, in any axis order, on
    the same voxels. Those outside `mask`, or where the reference has `ignore_label`, are left out.

    >>> import nibabel as nib, numpy as np
    >>> reference = np.zeros((8, 8, 8), np.uint8)
    >>> reference[2:6, 2:6, 2:6] = 1
    >>> images = [nib.Nifti1Image(x, np.diag([2, 2, 2, 1])) for x in (np.roll(reference, 1, axis=0), reference)]
    >>> score(*images)[["label", "dice", "hd95_mm"]].to_dict("records")
    [{'label': 1, 'dice': 0.75, 'hd95_mm': 2.0}]
    """
    model = read_classes(Path(prediction).parent) if is_path(prediction) else None
    of_model = getattr(model or prediction, "classes", {})
    reading = reading_of(model, ignore_label, orientation, relabel)
    stated, as_stored = relabelled_classes(reading.relabel), Reading(orientation=reading.orientation)
    sources = [
        open_any_labels(reference, "reference", reading, of_model or stated),
        open_any_labels(prediction, "prediction", as_stored, {}),
    ]
    inside = None if mask is None else open_any_labels(mask, "mask", as_stored, {})
    scorer = Scorer(of_model or named_classes(sources, stated), reading, tolerance_mm, model_classes=tuple(of_model))
    case = case_name(prediction) or case_name(reference) or "case_1"
    problems: list[str] = []
    batch = score_batch(scorer, {case: Opened.on_one_grid(sources[0], sources[1], inside)}, {}, problems)
    raise_all(problems)
    for caveat in batch.caveats:
        warn(caveat)
    return batch.results("", {case: case}).scores
