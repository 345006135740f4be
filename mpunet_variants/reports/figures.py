"""What all figures share. They use no pyplot state, so they need no display."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from mpunet_variants.support.files import atomic


def as_text(text: str) -> str:
    """Keep matplotlib from reading a user's name as a formula."""
    return text.replace("$", r"\$")


def save_figure(path: Path, figure: Figure) -> None:
    with atomic(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=path.suffix[1:], dpi=110)
