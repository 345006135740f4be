"""Made-up retina photographs."""

import numpy as np
from PIL import Image as Pillow


def vessels(seed, shape=(61, 75)):
    """Dark lines on a reddish disc: colours, labels and the field of view."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    inside = np.hypot(rows / shape[0] - 0.5, columns / shape[1] - 0.5) < 0.48
    lines = [(rows * np.cos(a) + columns * np.sin(a) + rng.uniform(0, 40)) % 40 < 3 for a in rng.uniform(0, 3, 2)]
    labels = np.any(lines, axis=0) & inside
    colours = np.where(labels[..., None], [150, 50, 40], [190, 110, 50]) + rng.normal(0, 14, (*shape, 3))
    return (colours * inside[..., None]).clip(0, 255).astype(np.uint8), labels, inside


def put(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Pillow.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)
    return path


def write_retinas(folder, children):
    for child in children:
        for side in "LR":
            colours, labels, inside = vessels(2 * child + (side == "R"))
            put(folder / f"images/Image_{child:02}{side}.jpg", colours, quality=95)
            # Two ways to spell white.
            put(folder / f"labels/Image_{child:02}{side}_1stHO.png", labels if child % 2 else labels * np.uint8(255))
            put(folder / f"masks/Image_{child:02}{side}_mask.gif", inside * np.uint8(255))
    return folder
