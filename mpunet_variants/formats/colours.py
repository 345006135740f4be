"""The classes' colours, and the tables that give viewers the same colours and names."""

import colorsys
import re

import numpy as np

FIRST = ["#2f8fe0", "#ff8a1f", "#35b84a", "#e8383b", "#a678de", "#f2d13a", "#ee7fc8", "#22c9d6", "#a9714f", "#b7e06a"]
GOLDEN_TURN = 0.381966  # further hues land as far as they can from those before


def class_colours(count: int) -> np.ndarray:
    """(count, 3) colours in 0-1 that stand out on grey."""
    first = [[byte / 255 for byte in bytes.fromhex(code[1:])] for code in FIRST]
    further = [colorsys.hsv_to_rgb(n * GOLDEN_TURN % 1, (0.35, 0.9)[n % 2], 1 - n % 3 / 6) for n in range(count)]
    return np.array([*first, *further])[:count]


def colour_tables(classes: dict[int, str]) -> dict[str, bytes]:
    """ITK-SNAP's label descriptions and 3D Slicer's colour table, by file name."""
    snap, slicer = ['0 0 0 0 0 0 0 "Clear Label"'], ["0 background 0 0 0 0"]
    for (value, name), colour in zip(classes.items(), class_colours(len(classes)), strict=True):
        rgb = " ".join(str(round(255 * part)) for part in colour)
        words = re.sub(r'["\s]+', " ", name).split() or [str(value)]
        snap.append(f'{value} {rgb} 1 1 1 "{" ".join(words)}"')
        slicer.append(f"{value} {'_'.join(words)} {rgb} 255")
    return {
        "labels_itksnap.txt": "\n".join(["# ITK-SnAP Label Description File", *snap, ""]).encode(),
        "labels_slicer.ctbl": "\n".join(["# Color table file", *slicer, ""]).encode(),
    }
