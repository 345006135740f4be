"""Scores against surface-distance, and statistics against SciPy."""

import numpy as np
import pandas as pd
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn.metrics import roc_auc_score
from surface_distance import lookup_tables

from helpers import grids
from mpunet_variants.evaluation.pooled import Counts
from mpunet_variants.evaluation.scores import score_case, with_undefined
from mpunet_variants.evaluation.statistics import class_summary, holm, model_tests
from mpunet_variants.evaluation.surfaces import element_areas
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the oracle's


def scores_of(truth, guess, grid=None, **options):
    grid = grid or Grid(truth.shape, np.eye(4))
    return score_case(LabelMap.from_array(truth, grid), LabelMap.from_array(guess, grid), grid, **options)


@given(grids(6, 20), st.integers(0, 999), st.booleans())
def test_scores_agree_with_surface_distance(grid, seed, flat):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = grid.directions * grid.spacing  # the oracle knows no shear
    grid = Grid((*grid.shape[:2], 1) if flat else grid.shape, affine)
    field = ndimage.gaussian_filter(rng.normal(size=grid.shape), 1.5)
    truth, guess = (
        np.array([0, 7, 300])[np.digitize(f, np.quantile(f, [0.6, 0.85]))]
        for f in (field, field + rng.normal(0, field.std() / 2, grid.shape))
    )
    rows = scores_of(truth, guess, grid, tolerance_mm=1.5)
    assert [row["label"] for row in rows] == [7, 300]
    for row in rows:
        a, b = np.squeeze(truth == row["label"]), np.squeeze(guess == row["label"])
        oracle = surface_distance.compute_surface_distances(a, b, grid.spacing[: a.ndim])
        areas = [oracle[f"surfel_areas_{side}"].sum() for side in ("gt", "pred")]
        expected = {
            "dice": surface_distance.compute_dice_coefficient(a, b),
            "precision": a[b].mean(),
            "recall": b[a].mean(),
            "hd95_mm": surface_distance.compute_robust_hausdorff(oracle, 95),
            "assd_mm": np.average(surface_distance.compute_average_surface_distance(oracle), weights=areas),
            "surface_dice": surface_distance.compute_surface_dice_at_tolerance(oracle, 1.5),
            "volume_error_mm3": (b.sum() - a.sum()) * grid.spacing.prod(),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)


@given(st.lists(st.floats(0.1, 5), min_size=3, max_size=3))
def test_every_surface_element_has_the_area_that_surface_distance_gives_it(spacing):
    areas = lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    lengths = lookup_tables.create_table_neighbour_code_to_contour_length(spacing[:2])
    np.testing.assert_allclose(element_areas(np.array(spacing)), areas, rtol=1e-12)
    np.testing.assert_allclose(element_areas(np.array(spacing[:2])), lengths, rtol=1e-12)


def test_the_pooled_auc_is_that_of_all_pixels_together():
    rng = np.random.default_rng(0)
    reference = rng.random((2, 500)) < 0.3
    probability = 1000 * (rng.integers(0, 40, reference.shape) + 15 * reference)  # with many ties
    first, second = (Counts.of(r, p > 30_000, p) for r, p in zip(reference, probability, strict=True))
    assert (first + second).scores()["auc"] == pytest.approx(roc_auc_score(reference.ravel(), probability.ravel()))


def cube(value=1, at=2):
    labels = np.zeros((10, 10, 10), np.uint8)
    labels[at : at + 4, 2:6, 2:6] = value
    return labels


def test_a_miss_counts_and_an_absent_class_does_not():
    rows = [
        {"model": "m", "views": "", "name": "", "case": case, "subject": case} | row
        for case, guess in {"right": cube(), "missed": cube(2)}.items()
        for row in with_undefined(scores_of(cube(), guess), [1, 2])
    ]
    assert (rows[2]["dice"], rows[2]["hd95_mm"], rows[3]["assd_mm"]) == (0, np.inf, np.inf)
    summary = class_summary(pd.DataFrame(rows))
    assert summary[["dice", "cases", "missed", "undefined"]].to_numpy().tolist() == [[0.5, 2, 1, 0], [0, 1, 1, 1]]


def test_ignored_and_masked_voxels_count_for_nothing():
    truth = cube()
    truth[6:] = 9
    guess = cube() | cube(at=5)
    assert [(row["label"], row["dice"], row["hd95_mm"]) for row in scores_of(truth, guess, ignore=9)] == [(1, 1, 0)]
    assert scores_of(cube(), guess, inside=truth != 9)[0]["dice"] == 1


def test_a_distance_of_exactly_the_tolerance_is_within_it():
    grid = Grid((10, 10, 10), np.diag([1.0000001, 1, 1, 1]))
    assert scores_of(cube(), cube(at=3), grid)[0]["surface_dice"] == 1


def test_paired_tests_take_the_subject_as_the_unit():
    dice = np.random.default_rng(0).uniform(0.7, 0.9, (3, 12, 2, 2))  # model, subject, visit, class
    dice[1] += 0.04
    dice[:, 0, 0, 1] = np.nan
    rows = [
        {"model": "abc"[m], "views": "3", "subject": f"s{s}", "case": f"s{s}_{v}", "label": c, "dice": dice[m, s, v, c]}
        for m, s, v, c in np.ndindex(dice.shape)
    ]
    tests, (a, b, _) = model_tests(pd.DataFrame(rows)), np.nanmean(dice, axis=3).mean(axis=2)
    assert tests[["model_a", "model_b"]].to_numpy().tolist() == [["a", "b"], ["a", "c"], ["b", "c"]]
    t_test = stats.ttest_rel(a, b)
    expected = [t_test.pvalue, stats.wilcoxon(a, b).pvalue, 12, np.mean(a - b), *t_test.confidence_interval()]
    columns = ["p_t_test", "p_wilcoxon", "subjects", "mean_difference", "ci95_low", "ci95_high"]
    assert tests.loc[0, columns].tolist() == pytest.approx(expected)
    assert tests["p_t_test_holm"].min() == pytest.approx(3 * tests["p_t_test"].min())


def test_holm_is_capped_and_skips_what_is_undefined():
    np.testing.assert_allclose(holm([0.6, np.nan, 0.01, 0.7]), [1, np.nan, 0.03, 1])
