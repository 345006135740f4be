from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from helpers import grids, random_affine, world_of
from mpunet_variants.planes.elastic import draw_displacement
from mpunet_variants.planes.mapping import map_back
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.sampling import sample_classes, sample_image
from mpunet_variants.planes.separable import aligned_axes
from mpunet_variants.planes.stacks import Stack
from mpunet_variants.planes.views import fast_views, paper_views, plane_to_voxel, view_axes, view_steps
from mpunet_variants.settings.schema import Planes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED, Image

seeds = st.integers(0, 10_000)


def oblique_planes(grid, rng, shape):
    middle = (np.array(grid.shape) - 1) / 2 + rng.normal(0, 0.3, 3)
    matrix = plane_to_voxel(grid, view_axes(rng.normal(size=3)) * 0.7, middle, np.array(shape) / 2)
    return matrix, np.einsum("ij,j...->i...", matrix, np.array([*np.indices(shape), np.ones(shape)]))


def inside(coordinates, shape):
    return np.all([(c > -0.501) & (c < n - 0.499) for c, n in zip(coordinates, shape, strict=True)], axis=0)


@given(grids(), seeds, st.sampled_from([np.int16, np.float32]))
def test_sampler_agrees_with_scipy(grid, seed, dtype):
    rng = np.random.default_rng(seed)
    image = Image.from_array(rng.normal(100, 30, (*grid.shape, 2)).astype(dtype), grid)
    matrix, coordinates = oblique_planes(image.grid, rng, (3, 20, 17))
    actual = sample_image(image, matrix, (3, 20, 17))
    for channel, (background, centre, spread) in enumerate(image.scaling):
        values = ndimage.map_coordinates(image.voxels[..., channel], coordinates, float, order=1, mode="nearest")
        expected = (np.where(inside(coordinates, image.grid.shape), values, background) - centre) / spread
        np.testing.assert_allclose(actual[:, channel], expected, atol=1e-4)


@given(grids(), seeds, st.permutations(range(3)))
def test_planes_along_the_axes_agree_with_scipy(grid, seed, axes):
    rng, shape = np.random.default_rng(seed), (9, 50, 47)
    image = Image.from_array(rng.normal(100, 30, (*grid.shape, 2)).astype(np.int16), grid)
    steps = np.eye(3)[axes] * rng.uniform(0.2, 1.5, 3) * rng.choice([-1, 1], 3)
    matrix = np.column_stack([steps, np.array(image.grid.shape) / 2 - steps @ shape / 2])
    assert aligned_axes(matrix, shape) == axes
    coordinates = np.einsum("ij,j...->i...", matrix, np.array([*np.indices(shape), np.ones(shape)]))
    actual = sample_image(image, matrix, shape)
    for channel, (background, centre, spread) in enumerate(image.scaling):
        values = ndimage.map_coordinates(image.voxels[..., channel], coordinates, float, order=1, mode="nearest")
        expected = (np.where(inside(coordinates, image.grid.shape), values, background) - centre) / spread
        np.testing.assert_allclose(actual[:, channel], expected, atol=1e-4)


@given(grids(), seeds, st.booleans())
def test_class_shares_agree_with_scipy_and_ignored_voxels_weigh_nothing(grid, seed, linear):
    rng = np.random.default_rng(seed)
    indices, lookup = rng.integers(4, size=grid.shape, dtype=np.uint8), np.array([0, 2, IGNORED, 1], np.uint8)
    matrix, coordinates = oblique_planes(grid, rng, (1, 20, 17))
    actual = sample_classes(indices, lookup, matrix, (20, 17, 3), linear=linear)
    for c in range(3):
        share = ndimage.map_coordinates((lookup[indices] == c) * 1.0, coordinates, order=int(linear), mode="nearest")
        np.testing.assert_allclose(
            actual[..., c], np.where(inside(coordinates, grid.shape), share, c == 0)[0], atol=1e-5
        )


def test_displaced_sampling_agrees_with_elasticdeform():
    elasticdeform = pytest.importorskip("elasticdeform", exc_type=ImportError)
    rng = np.random.default_rng(0)
    grid = Grid((70, 70, 70), random_affine(rng, (70, 70, 70)))
    image = Image.from_array(ndimage.gaussian_filter(rng.normal(size=grid.shape), 5), grid)
    matrix, _ = oblique_planes(image.grid, rng, (1, 48, 48))
    control, pixels = rng.normal(0, 2, (2, 4, 4)), np.indices((48, 48)).astype(float)
    # Deforming the coordinates themselves reveals the field that elasticdeform makes of its control points.
    sources = np.array([elasticdeform.deform_grid(axis, control, order=1, mode="nearest") for axis in pixels])
    expected = elasticdeform.deform_grid(
        sample_image(image, matrix, (1, 48, 48))[0, 0], control, order=1, mode="nearest"
    )
    actual = sample_image(image, matrix, (1, 48, 48), (sources - pixels).astype(np.float32))[0, 0]
    assert np.abs(sources - pixels).max() > 3
    np.testing.assert_allclose(actual, expected, atol=0.02)  # its second interpolation blurs a little


def test_displacements_are_distributed_as_smoothed_pixel_noise():
    rng = np.random.default_rng(0)
    ours = np.concatenate([draw_displacement((64, 48), 200, 10, rng) for _ in range(500)])
    papers = 200 * ndimage.gaussian_filter(rng.uniform(-1, 1, (1000, 64, 48)), (0, 10, 10), mode="constant")
    for statistic in (lambda f: f[:, 32, 24], lambda f: f[:, 0, 0], lambda f: f[:, 32, 24] - f[:, 38, 24]):
        assert statistic(ours).std() == pytest.approx(statistic(papers).std(), rel=0.1)


def test_outliers_are_compressed_but_keep_their_order():
    image = Image(
        np.float32([-400, 2, 4, 40, 1e30]).reshape(1, 1, 5, 1), Grid((1, 1, 5), np.eye(4)), np.float32([[0, 0, 1]])
    )
    values = sample_image(image, np.eye(4)[:3], (1, 1, 5), compress_above=4).ravel()
    np.testing.assert_allclose(values, [-4 * (1 + np.log(100)), 2, 4, 4 * (1 + np.log(10)), 274.77], rtol=1e-4)


def least_angle(views):
    return min(np.degrees(np.arccos(abs(a @ b))) for a, b in combinations(views, 2))


def test_paper_views():
    assert paper_views(1, 3).tolist() == [[1, 0, 0]]
    assert least_angle(paper_views(3, 3)) == pytest.approx(90)
    assert least_angle(paper_views(6, 3)) == pytest.approx(63.43, abs=0.01)
    assert np.array_equal(paper_views(6, 3), paper_views(6, 3))
    assert not np.allclose(paper_views(6, 3), paper_views(6, 4))


@pytest.mark.parametrize("count", [2, 5, 9, 20, 100])
def test_any_number_of_distinct_views(count):
    for views in (paper_views(count, 0), fast_views(count)):
        assert views.shape == (count, 3)
        assert least_angle(views) > 60 / count**0.5


def test_thick_slices_are_cut_exactly_where_they_are_stored():
    affine = random_affine(np.random.default_rng(0), (9, 9, 5), turn=0.2, shear=0.1) @ np.diag([1, 1, 4.5, 1])
    grid = Grid((9, 9, 5), affine).canonical
    planes = Planes(views=[(0, 0, 1)], pixel_mm=1, step_mm=4, crop=8, stored_slices=True)
    stack = Stack(Region.whole(grid), view_steps(grid, planes, 0))
    assert stack.shape[0] == 5
    np.testing.assert_allclose(stack.plane_to_voxel[2], [1, 0, 0, 0], atol=1e-9)


def mapped_coordinates(region, steps, linear=True):
    """Map planes that hold their own world coordinates, and 1, back to the region."""
    stack, rows = Stack(region, steps), np.zeros((region.rows, 4), np.float32)
    for box in stack.boxes(multiple=8, margin=3, least=8, reach=48):
        shape = tuple(box.stop - box.start)
        assert shape[1] % 8 == shape[2] % 8 == 0
        world = world_of(shape, region.grid.voxel_to_world @ np.vstack([stack.box_to_voxel(box), [0, 0, 0, 1]]))
        map_back(stack, box, np.concatenate([world, np.ones((*shape, 1))], -1).astype(np.float32), rows, linear=linear)
    canvas = region.canvas(np.float32, 4)
    region.put(canvas, rows)
    return region.cropped(canvas)


@given(grids(1, 40), seeds, st.sampled_from([1, 0.02]), st.booleans())
def test_every_view_covers_every_voxel_of_a_region_once(grid, seed, share, linear):
    rng = np.random.default_rng(seed)
    block = (2, 3, 1)
    region = Region.from_mask(grid, block, rng.random(grid.coarsened(block).shape) < share)
    chosen = region.canvas(bool)
    region.put(chosen, np.ones(region.rows, bool))
    chosen = region.cropped(chosen)
    mapped = mapped_coordinates(region, view_axes(rng.normal(size=3)) * [1.5, 0.8, 0.8], linear)[chosen]
    np.testing.assert_allclose(mapped[:, 3], 1, atol=1e-5)
    np.testing.assert_allclose(
        mapped[:, :3], world_of(grid.shape, grid.voxel_to_world)[chosen], atol=0.003 if linear else 0.95
    )


def test_a_plane_too_large_for_one_pass_is_tiled_without_gaps():
    grid = Grid((1, 1300, 700), np.eye(4))
    boxes = list(Stack(Region.whole(grid), np.eye(3)).boxes(8, 3, 8, 48))
    assert max((box.stop - box.start).max() for box in boxes) < 700
    np.testing.assert_allclose(mapped_coordinates(Region.whole(grid), np.eye(3))[..., 3], 1)


@given(grids(1, 30), st.integers(1, 3000))
def test_pieces_partition_a_region(grid, most_rows):
    region = Region.whole(grid)
    pieces = list(region.pieces(most_rows))
    assert max(piece.rows for piece in pieces) <= max(most_rows, 64)
    assert sorted(block for piece in pieces for block in piece.blocks.tolist()) == region.blocks.tolist()
