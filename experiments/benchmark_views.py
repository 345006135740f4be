"""What further views, and a fitted fusion of them, add to one model's Dice.

    benchmark_views.py MODEL TEST_DIR

TEST_DIR holds images/ and labels/ of subjects that the model has not seen. Scans are taken as they are, with noise, and
as if acquired in slices four voxels thick. Each half of them is scored by a fusion fitted to the other half.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from benchmark_robustness import noise
from scipy import ndimage

import mpunet_variants as mpv
from mpunet_variants.inference.cascade import label_scan
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.training.fusion_fit import fit_fusion
from mpunet_variants.training.fusion_samples import FusionSamples, SampleCollector
from mpunet_variants.volumes.preprocessing import prepared

SAMPLE_BYTES, FIT_ROWS = 2**25, 50_000


def thick(image, spacing, rng):
    """Coronal slices, interpolated back to the labels' grid."""
    slices = ndimage.uniform_filter1d(image, 4, axis=1)[:, ::4]
    return ndimage.affine_transform(slices, [1, 1 / 4, 1], output_shape=image.shape, order=1, mode="nearest")


def samples_of(segmenter, path, change, rng):
    scan, labels = (nib.as_closest_canonical(nib.load(path.parents[1] / p / path.name)) for p in ("images", "labels"))
    grid, [member] = mpv.Grid(scan.shape, scan.affine), segmenter.members
    image = mpv.Image.from_array(change(scan.get_fdata(dtype=np.float32), grid.spacing, rng), grid)
    image = replace(prepared(image, member.settings.planes), pose=member.side(image, segmenter.settings.data)[0])
    priors = member.priors(image)
    reference = mpv.LabelMap.from_array(np.asarray(labels.dataobj), grid)
    reference = reference.lookup(segmenter.settings.data.classes)[reference.indices]
    predictor = member.predictor
    new = partial(
        SampleCollector, predictor, partial(predictor.view_probabilities, image, priors), reference, SAMPLE_BYTES
    )
    start, search = member.start_region(image, priors), partial(predictor.search, image, priors)
    return label_scan(grid, start, [], new, search)[0].samples()


def scores(scans):
    _, views, classes = scans[0].probabilities.shape

    def dice(some, fusion):
        return [np.nanmean(scan.dice(fusion)) for scan in some]

    row = {f"mean of {k}": np.mean(dice(scans, Fusion.average(k, classes))) for k in (1, 3, 6, 9) if k <= views}
    halves = scans[: len(scans) // 2], scans[len(scans) // 2 :]
    fits = [fit_fusion(FusionSamples.joined(half).thinned(FIT_ROWS), views) for half in halves]
    return row | {"fitted": np.mean(dice(halves[0], fits[1]) + dice(halves[1], fits[0]))}


if __name__ == "__main__":
    model, data = sys.argv[1:]
    segmenter, rng, paths = mpv.Segmenter(model), np.random.default_rng(0), sorted(Path(data, "images").iterdir())
    changes = {"as they are": lambda image, *_: image, "noise": noise, "thick": thick}
    rows = {name: scores([samples_of(segmenter, p, change, rng) for p in paths]) for name, change in changes.items()}
    print(pd.DataFrame(rows).T.round(4))
