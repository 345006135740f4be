import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from itertools import permutations, product

import nibabel as nib
import numpy as np
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

import mpunet_variants as mpv
from mpunet_variants.formats.labels import load_labels
from mpunet_variants.formats.reading import load_image, open_scan
from mpunet_variants.volumes.grid import Grid

TINY = {"width": 8, "max_width": 16, "levels": 2, "stem": 1, "context": 1, "crop": 16, "learning_rate": 0.02}
TINY_FLAGS = [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
BALL, BAR = 5, 300
ORDERS = [np.column_stack([p, f]) for p in permutations(range(3)) for f in product([1, -1], repeat=3)]
COMMAND = [sys.executable, "-m", "mpunet_variants"]


def run(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def printed(call, *arguments, **options):
    mpv.set_verbose()
    try:
        with redirect_stdout(StringIO()) as text:
            call(*arguments, **options)
    finally:
        mpv.set_verbose(False)
    return text.getvalue()


def random_affine(rng, shape, *, turn=None, shear=0.0):
    """Oblique, anisotropic and flipped, centred near the origin."""
    rotation = Rotation.random(None, rng) if turn is None else Rotation.from_rotvec(rng.normal(0, turn, 3))
    axes = rotation.as_matrix() @ (np.eye(3) + shear * np.triu(rng.uniform(-1, 1, (3, 3)), 1))
    axes = axes * rng.uniform(0.9, 1.4, 3) * rng.choice([-1, 1], 3)
    return from_matvec(axes, -axes @ (np.array(shape) - 1) / 2 + rng.normal(0, 1, 3))


@st.composite
def grids(draw, least=3, most=14):
    shape = draw(st.tuples(*[st.integers(least, most)] * 3))
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    return Grid(
        shape,
        random_affine(rng, shape, turn=draw(st.sampled_from([0, 0.1, None])), shear=draw(st.sampled_from([0, 0.2]))),
    )


def world_of(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def blob_scan(seed, shape=(22, 24, 20), affine=None):
    """A bright ball and a dark bar in noisy tissue."""
    rng = np.random.default_rng(seed)
    affine = random_affine(rng, shape, turn=0.1) if affine is None else affine
    x, y, z = np.moveaxis(world_of(shape, affine) - rng.normal(0, 1, 3), -1, 0)
    ball, bar = np.sqrt(x**2 + (y - 4) ** 2 + z**2) < 5, (abs(x) < 6) & (abs(y + 6) < 2.5) & (abs(z) < 5)
    labels = np.select([ball, bar], [BALL, BAR]).astype(np.uint16)
    image = np.rint(np.select([ball, bar], [190, 30], 100) + rng.normal(0, 6, shape)).astype(np.int16)
    image[:, :, 0] -= 130  # air, or the bar would look just like what lies outside the scan
    return image, labels, affine


def thick_scan(seed):
    """Coronal slices 4.5 mm apart, slightly tilted."""
    axes = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.1, 3)).as_matrix() * [0.5, 4.5, 0.5]
    return blob_scan(seed, (44, 7, 44), from_matvec(axes, -axes @ [21.5, 3, 21.5]))


def save(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    return path


def write_blobs(folder, seeds, make=blob_scan):
    for seed in seeds:
        image, labels, affine = make(seed)
        save(folder / "images" / f"case_{seed}.nii.gz", image, affine)
        save(folder / "labels" / f"case_{seed}.nii.gz", labels, affine)
    return folder


def write_pool(folder, names, seed=20):
    for number, name in enumerate(names, seed):
        image, _, affine = blob_scan(number)
        save(folder / f"{name}.nii.gz", image, affine)
    return folder


def voxels_of(path):
    return np.asarray(nib.load(path).dataobj)


def rewrite(path, change):
    image = nib.load(path)
    save(path, change(np.asarray(image.dataobj)), image.affine)


def image_at(path, orientation=None):
    return load_image(open_scan(path, orientation))


def labels_at(path):
    labels = load_labels(open_scan(path))
    return labels.values[labels.indices]


def dice(a, b, value):
    return 2 * np.sum((a == value) & (b == value)) / (np.sum(a == value) + np.sum(b == value))


def rename(data, old, new):
    for part in ("images", "labels"):
        (data / part / f"{old}.nii.gz").rename(data / part / f"{new}.nii.gz")


def without_orientation(path):
    old = nib.load(path)
    image = nib.Nifti1Image(np.asarray(old.dataobj), None)
    image.header.set_zooms(old.header.get_zooms())
    nib.save(image, path)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
