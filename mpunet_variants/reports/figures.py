"""What all figures share. They use no pyplot state, so they need no display."""

import io
import warnings

from matplotlib.figure import Figure


def as_text(text: str) -> str:
    """Keep matplotlib from reading a user's name as a formula."""
    return text.replace("$", r"\$")


def figure_bytes(figure: Figure, kind: str = "png") -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()
