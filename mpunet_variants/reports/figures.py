"""What all figures share. They use no pyplot state, so they need no display."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from mpunet_variants.support.files import write_bytes


def as_text(text: str) -> str:
    """Keep matplotlib from reading a user's name as a formula."""
    return text.replace("$", r"\$")


def figure_bytes(figure: Figure, kind: str = "png") -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()


def save_figure(path: Path, figure: Figure) -> None:
    write_bytes(path, figure_bytes(figure, path.suffix[1:]))
