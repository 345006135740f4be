"""What all figures share. They use no pyplot state, so they need no display."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from mpunet_variants.support.files import atomic


def class_colours(count: int) -> np.ndarray:
    """(count, 3) colours in 0-1 that stand out on grey."""
    paired = np.array([colormaps["tab20"](index)[:3] for index in range(20) if index not in (14, 15)])
    return np.resize(np.vstack([paired[::2], paired[1::2]]), (count, 3))


def as_text(text: str) -> str:
    """Keep matplotlib from reading a user's name as a formula."""
    return text.replace("$", r"\$")


def save_figure(path: Path, figure: Figure) -> None:
    with atomic(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=path.suffix[1:], dpi=110)
