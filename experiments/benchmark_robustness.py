"""The Dice that a model loses to what scanners and headers do, and how many of those scans it flags.

    benchmark_robustness.py MODEL TEST_DIR [CHANGE...]

TEST_DIR holds images/ and labels/ of subjects that the model has not seen. The changes are made by SciPy, not by the
training's own augmentation.
"""

import sys
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

import mpunet_variants as mpv


def blur(image, spacing, rng):
    """Of 1.2 voxels, but not across thick slices."""
    return ndimage.gaussian_filter(image, np.where(spacing < 3 * spacing.min(), 1.2, 0))


def noise(image, spacing, rng):
    """Rician, 8% of the 99th percentile."""
    real, imaginary = rng.normal(0, 0.08 * np.percentile(image, 99), (2, *image.shape))
    return np.hypot(image + real, imaginary)


def bias(image, spacing, rng):
    field = ndimage.zoom(rng.standard_normal((3, 3, 3)), np.array(image.shape) / 3, order=2)
    return image * (1 + 0.3 * field / np.abs(field).max())


def gamma(image, spacing, rng):
    return (image.clip(0) / image.max()) ** 1.6 * image.max()


OF_INTENSITIES = {change.__name__: change for change in (blur, noise, bias, gamma)}
# The labels move with the image, whose axes are those nearest to RAS.
OF_GEOMETRY = {"none": lambda x: x, "turned": np.rot90, "mirrored": lambda x: x[::-1], "lps": lambda x: x[::-1, ::-1]}


def scored(segmenter, path, change, rng):
    scan, labels = (nib.as_closest_canonical(nib.load(path.parents[1] / p / path.name)) for p in ("images", "labels"))
    image, reference = scan.get_fdata(dtype=np.float32), np.asarray(labels.dataobj)
    if change in OF_INTENSITIES:
        image = OF_INTENSITIES[change](image, np.array(scan.header.get_zooms()), rng)
    else:
        image, reference = map(OF_GEOMETRY[change], (image, reference))
    prediction = segmenter.predict(nib.Nifti1Image(image.astype(np.float32), scan.affine))
    found = prediction.to_array()
    pairs = [(found == value, reference == value) for value in prediction.classes]
    dice = np.mean([2 * np.sum(a & b) / (a.sum() + b.sum()) for a, b in pairs if b.any()])
    return {
        "change": change,
        "dice": dice,
        "agreement": prediction.quality.agreement,
        "flagged": bool(prediction.flags),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", mpv.MpvWarning)
    model, data, *changes = sys.argv[1:]
    segmenter, rng, paths = mpv.Segmenter(model), np.random.default_rng(0), sorted(Path(data, "images").iterdir())
    changes = ["none", *(changes or [*OF_INTENSITIES, "turned", "lps"])]
    rows = pd.DataFrame([scored(segmenter, path, change, rng) for change in changes for path in paths])
    table = rows.groupby("change", sort=False).mean()
    print(table.assign(lost=table["dice"]["none"] - table["dice"]).round(4))
