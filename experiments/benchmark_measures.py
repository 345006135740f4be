"""Time `mpv.measure` on each label map, and compare its thickness with that of an independent method.

    benchmark_measures.py LABEL_DIR CARTILAGE:BONE...    # for instance 2:1 4:3 6:5

The other method shares no code with ours. It takes the normals of the bone's smoothed mesh, follows each through the
linearly interpolated cartilage, and averages the lengths by area over the triangles that have any.
"""

import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from skimage.measure import marching_cubes

import mpunet_variants as mpv
from mpunet_variants.support.console import console

STEP_MM, FARTHEST_MM, NEAR_MM = 0.1, 9, 2


def along_bone_normals(labels, spacing, cartilage, bone):
    """The covered area and the mean thickness."""
    [box] = ndimage.find_objects((labels == cartilage).astype(np.uint8))
    part = labels[tuple(slice(max(0, s.start - 20), s.stop + 20) for s in box)]
    plate = (part == cartilage).astype(np.float32)
    smooth = ndimage.gaussian_filter(ndimage.binary_fill_holes(part == bone).astype(np.float32), 1 / spacing)
    vertices, faces, *_ = marching_cubes(smooth, 0.5, spacing=spacing)
    corners = vertices[faces]
    vectors = np.cross(corners[:, 2] - corners[:, 0], corners[:, 1] - corners[:, 0]) / 2
    areas = np.linalg.norm(vectors, axis=1) + 1e-12
    starts, normals = corners.mean(axis=1), vectors / areas[:, None]

    def inside(distances):
        return (
            np.array([ndimage.map_coordinates(plate, ((starts + d * normals) / spacing).T, order=1) for d in distances])
            > 0.5
        )

    covered = inside(np.arange(0, NEAR_MM, 3 * STEP_MM)).any(axis=0)
    starts, normals, areas = starts[covered], normals[covered], areas[covered]
    lengths = STEP_MM * inside(np.arange(-1, FARTHEST_MM, STEP_MM)).sum(axis=0)
    return areas.sum(), np.average(lengths, weights=areas)


console.quiet = True
pairs = dict(map(int, pair.split(":")) for pair in sys.argv[2:])
seconds, ratios = [], []
with tempfile.TemporaryDirectory() as folder:
    for path in sorted(Path(sys.argv[1]).glob("*.nii.gz")):
        tables, times = [], []
        for options in ({}, {"cartilage": pairs, "bone": pairs.values()}):
            began = time.monotonic()
            tables.append(mpv.measure(path, Path(folder, "t.csv"), overwrite=True, **options).set_index("label"))
            times.append(time.monotonic() - began)
        seconds.append(times)
        image = nib.load(path)
        for cartilage, bone in pairs.items():
            area, thickness = along_bone_normals(
                np.asarray(image.dataobj), np.array(image.header.get_zooms()), cartilage, bone
            )
            ours = [table.thickness_mm[cartilage] / thickness for table in tables]
            ratios.append([*ours, tables[1].area_mm2[cartilage] / area])
        plates = tables[0].dropna(subset="area_mm2").index.tolist()
        print(path.name, np.round(times, 2), "plates:", plates, np.round(ratios[-len(pairs) :], 3).tolist(), flush=True)
print(
    "Seconds without and with flags: median",
    np.median(seconds, axis=0).round(2),
    "most",
    np.max(seconds, axis=0).round(2),
)
for name, column in zip(("thickness, no flags", "thickness, with bone", "cAB"), np.transpose(ratios), strict=True):
    print(f"{name}, ours over theirs: lowest, median, highest", np.percentile(column, [0, 50, 100]).round(3))
