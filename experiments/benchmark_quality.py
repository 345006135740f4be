"""How well the views' agreement ranks the true Dice, on scans of which some are degraded.

    benchmark_quality.py MODEL TEST_DIR WORK_DIR

TEST_DIR holds images/ and labels/ of subjects that the model has not seen. Two scans in five stay as they are. The
others get noise, lose one end, or get a wrong contrast, each by a random amount.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

import mpunet_variants as mpv
from mpunet_variants.support.console import console

KINDS = ["clean", "noise", "clean", "cropped", "contrast"]


def degraded(kind, image, labels, rng):
    if kind == "noise":
        image = image + rng.normal(0, rng.uniform(0.2, 1.5) * image.std(), image.shape)
    if kind == "cropped":
        axis = rng.integers(3)
        kept = (slice(None),) * axis + (slice(int(rng.uniform(0.5, 0.8) * image.shape[axis])),)
        image, labels = image[kept], labels[kept]
    if kind == "contrast":  # what is brighter than some percentile is folded back, towards an inverted image
        image = np.abs(image - np.percentile(image, rng.uniform(20, 100)))
    return image.astype(np.float32), labels


model, data, work = map(Path, sys.argv[1:])
console.quiet, rng, kinds = True, np.random.default_rng(0), {}
for number, path in enumerate(sorted((data / "images").glob("*.nii.gz"))):
    scan, truth = nib.load(path), np.asarray(nib.load(data / "labels" / path.name).dataobj)
    kinds[path.name.removesuffix(".nii.gz")] = kind = KINDS[number % len(KINDS)]
    for part, voxels in zip(("images", "labels"), degraded(kind, scan.get_fdata(), truth, rng), strict=True):
        (work / part).mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(voxels, scan.affine), work / part / path.name)
mpv.predict(model, work / "images", work / "predictions", overwrite=True)
scores = mpv.evaluate(work / "predictions", work / "labels", work / "scores")
table = pd.read_csv(work / "predictions/qc.csv", index_col="case").assign(kind=pd.Series(kinds))
table = table.assign(dice=scores.groupby("case")["dice"].mean(), flagged=table["flags"].notna())
print(table.groupby("kind")[["dice", "agreement", "flagged"]].mean().round(3))
for title, rows in {"all": table, "clean": table[table["kind"] == "clean"]}.items():
    rho = rows[["dice", "agreement", "entropy"]].corr("spearman")["dice"]
    print(f"{title}, {len(rows)} scans: Spearman's rho {rho['agreement']:.3f}; for entropy {rho['entropy']:.3f}")
