import tracemalloc

import numpy as np
import pytest

from mpunet_variants.volumes import volume
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

FLIPPED = np.array([[0, -2.0, 0, 0], [0, 0, 1, 0], [0.5, 0, 0, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize("dtype", ["u1", "i1", ">i2", "i8", "f4"])
@pytest.mark.parametrize("values", [[0], [0, 1, 2], [0, 3, 100], [5, 1]])
def test_labels_survive_being_indexed_in_slabs(monkeypatch, dtype, values):
    monkeypatch.setattr(volume, "SLAB_VOXELS", 7)
    voxels = np.random.default_rng(0).choice(values, (5, 6, 4)).astype(dtype)
    given = voxels.copy()
    labels = LabelMap.from_array(given, Grid(voxels.shape, FLIPPED))
    assert labels.values.tolist() == sorted({0, *values})
    np.testing.assert_array_equal(labels.to_array(), voxels)
    np.testing.assert_array_equal(given, voxels)


def test_indexing_bytes_needs_little_more_than_one_copy(monkeypatch):
    monkeypatch.setattr(volume, "SLAB_VOXELS", 2**12)
    voxels = np.full((128, 128, 128), 9, np.uint8)
    tracemalloc.start()
    LabelMap.from_array(voxels, Grid(voxels.shape, FLIPPED))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * voxels.size
