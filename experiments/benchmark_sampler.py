"""Time one deformed, oblique 384 x 384 slice with labels: mpv against SciPy followed by elasticdeform.

    benchmark_sampler.py IMAGE LABELS

Needs the `oracle` extra.
"""

import sys
import timeit
from pathlib import Path

import elasticdeform
import numpy as np
from scipy import ndimage

from mpunet_variants.formats.labels import load_labels
from mpunet_variants.formats.reading import load_image, open_scan
from mpunet_variants.planes.elastic import draw_displacement
from mpunet_variants.planes.sampling import sample_classes, sample_image
from mpunet_variants.planes.views import plane_to_voxel, view_axes

SIDE, SLICES = 384, 40

image, labels = load_image(open_scan(Path(sys.argv[1]))), load_labels(open_scan(Path(sys.argv[2])))
rng, grid = np.random.default_rng(0), image.grid
lookup = labels.lookup(labels.values[1:])
middle, at = np.array(grid.shape) / 2, np.array([0, SIDE / 2, SIDE / 2])
matrices = [plane_to_voxel(grid, view_axes(n) * grid.spacing.min(), middle, at) for n in rng.normal(size=(SLICES, 3))]
pixels = np.array([np.zeros((SIDE, SIDE)), *np.indices((SIDE, SIDE)), np.ones((SIDE, SIDE))])


def ours():
    for matrix in matrices:
        displacement = draw_displacement((SIDE, SIDE), 300, 25, rng)
        sample_image(image, matrix, (1, SIDE, SIDE), displacement)
        sample_classes(labels.indices, lookup, matrix, (SIDE, SIDE, len(labels.values)), displacement, linear=False)


def peers():
    for matrix in matrices:
        coordinates = np.tensordot(matrix, pixels, 1)
        plane = ndimage.map_coordinates(image.voxels[..., 0], coordinates, np.float32, order=1)
        classes = ndimage.map_coordinates(labels.indices, coordinates, order=0)
        elasticdeform.deform_random_grid([plane, classes], sigma=2, points=8, order=[1, 0])


mine, theirs = (1000 * min(timeit.repeat(work, number=1, repeat=3)) / SLICES for work in (ours, peers))
print(f"mpv {mine:.1f} ms a slice; SciPy and elasticdeform {theirs:.1f} ms; {theirs / mine:.1f} times as fast")
