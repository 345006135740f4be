"""Probability and uncertainty maps, and the ranking of predictions without references."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mpunet_variants as mpv
from helpers import BALL, BAR, ORDERS, blob_scan, dice, printed, rewrite, save, voxels_of
from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.inference.quality import Quality
from mpunet_variants.reports.quality import _rank


def test_opinions_equal_plain_statistics():
    views = np.random.default_rng(0).dirichlet([1, 1, 1], (4, 50)).astype(np.float32)
    agreement = ViewAgreement(50, 3)
    for view in views:
        agreement.add(view)
    pairs = [(a, b) for n, a in enumerate(views) for b in views[:n]]
    dice = sum(2 * (a * b).sum(0) for a, b in pairs) / sum((a * a + b * b).sum(0) for a, b in pairs)
    np.testing.assert_allclose(np.divide(*agreement.dice_terms()), dice, rtol=1e-5)
    np.testing.assert_allclose(agreement.variance(), views.var(axis=0, ddof=1).sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(agreement.entropy(), stats.entropy(views.mean(axis=0), axis=1, base=3), atol=1e-5)


def test_a_single_views_agreement_is_the_dice_between_two_draws_from_it():
    rng, agreement = np.random.default_rng(0), ViewAgreement(100_000, 3)
    view = agreement.add(rng.dirichlet([2, 0.3, 0.3], 100_000).astype(np.float32))
    a, b = ((rng.random((100_000, 1)) > view.cumsum(axis=1)).sum(axis=1) for _ in range(2))
    np.testing.assert_allclose(np.divide(*agreement.dice_terms()), [dice(a, b, c) for c in range(3)], atol=0.01)


@pytest.mark.parametrize("views", [1, None])
def test_maps_lie_on_the_inputs_grid_and_match_the_labels(views, trained, unseen, tmp_path):
    scan = nib.load(unseen / "images/case_50.nii.gz").as_reoriented(ORDERS[29])
    nib.save(scan, tmp_path / "a.nii")
    mpv.predict(trained, tmp_path / "a.nii", tmp_path / "o", views=views, probabilities=True, uncertainty=True)
    labels, chances, doubt = (
        nib.load(tmp_path / f"o/{part}a.nii.gz") for part in ("", "probabilities/", "uncertainty/")
    )
    for each in (chances, doubt):
        np.testing.assert_array_equal(each.affine, labels.affine)
    chances, doubt = chances.get_fdata(), doubt.get_fdata()
    np.testing.assert_allclose(chances.sum(axis=-1), 1, atol=1e-3)
    np.testing.assert_array_equal(np.array([0, BALL, BAR])[chances.argmax(axis=-1)], labels.dataobj)
    assert 0 <= doubt.min() < doubt.max() <= 1
    assert doubt[chances.max(axis=-1) < 0.8].mean() > 10 * np.median(doubt)


def test_a_volumes_probabilities_give_pooled_scores(trained, unseen, tmp_path):
    mpv.predict(trained, unseen / "images", tmp_path / "o", probabilities=True)
    mpv.evaluate(tmp_path / "o", unseen / "labels", tmp_path / "s")
    pooled = pd.read_csv(tmp_path / "s/pooled.csv")
    assert (pooled["label"].tolist(), pooled["auc"].min() > 0.99) == ([BALL, BAR], True)


def test_maps_are_added_on_request_and_never_left_stale(trained, data, tmp_path):
    scan, out = data / "images/case_0.nii.gz", tmp_path / "o"
    mpv.predict(trained, scan, out, probabilities=True)
    assert "Wrote 1 " in printed(mpv.predict, trained, scan, out, uncertainty=True)
    assert "Wrote 0 " in printed(mpv.predict, trained, scan, out, probabilities=True, uncertainty=True)
    shutil.copy(data / "images/case_1.nii.gz", scan)
    mpv.predict(trained, scan, out)
    assert [path.parent for path in out.rglob("*.nii.gz")] == [out]


@pytest.fixture
def batch(unseen, tmp_path):
    folder = shutil.copytree(unseen / "images", tmp_path / "in")
    image, labels, affine = blob_scan(60)
    save(folder / "=noisy<b>#.nii", image + np.random.default_rng(0).normal(0, 60, image.shape), affine)
    save(folder / "no_ball.nii", np.where(labels == BALL, image - 90, image), affine)
    return folder


@pytest.mark.parametrize("views", [1, None])
def test_doubtful_scans_come_first_and_are_flagged(views, trained, batch, tmp_path):
    mpv.predict(trained, batch, tmp_path / "o", views=views)
    table = pd.read_csv(tmp_path / "o/qc.csv", index_col="case")
    assert set(table.index[:2]) == {"'=noisy<b>#", "no_ball"}
    assert table["agreement"].is_monotonic_increasing
    assert "empty: ball" in table["flags"]["no_ball"]
    assert "unlike training: intensities" in table["flags"]["'=noisy<b>#"]
    assert table["flags"][2:].isna().all()
    path = tmp_path / "o/case_50.nii.gz"
    volume = np.sum(voxels_of(path) == BALL) * np.prod(nib.load(path).header.get_zooms())
    assert table["volume_mm3_ball"]["case_50"] == pytest.approx(volume, rel=1e-4)
    page = (tmp_path / "o/qc.html").read_text()
    assert ("=noisy" in page, "noisy<b>" in page) == (True, False)
    assert (tmp_path / "o/qc/=noisy<b>#.jpg").exists()


def test_the_table_covers_the_folder_and_an_edited_one_is_kept(trained, data, tmp_path):
    out = tmp_path / "o"
    mpv.predict(trained, data / "images/case_0.nii.gz", out)
    mpv.predict(trained, data / "images/case_1.nii.gz", out)
    (out / "qc.csv").write_text(notes := (out / "qc.csv").read_text() + "my notes")
    rewrite(data / "images/case_0.nii.gz", lambda image: image + 1)
    mpv.predict(trained, data / "images", out)
    assert len(pd.read_csv(out / "qc.csv")) == 5
    assert [path.read_text() for path in out.glob("*yours*")] == [notes]
    assert notes.count("case_") == 2


def test_viewers_get_the_class_names(trained, unseen, tmp_path):
    mpv.predict(trained, unseen / "images/case_50.nii.gz", tmp_path)
    snap, slicer = ((tmp_path / name).read_text().splitlines() for name in ("labels_itksnap.txt", "labels_slicer.ctbl"))
    assert snap[2:] == ['5 47 143 224 1 1 1 "ball"', '300 255 138 31 1 1 1 "class 300"']
    assert slicer[2:] == ["5 ball 47 143 224 255", "300 class_300 255 138 31 255"]


def test_a_scan_in_which_no_view_found_anything_ranks_first():
    common = {"entropy": 0, "flags": [], "unit": "volume_mm3"}
    empty, poor = (
        Quality(agreement=None, volumes={"a": 0}, **common),
        Quality(agreement=0.2, volumes={"a": 9}, **common),
    )
    assert sorted([poor, empty], key=_rank) == [empty, poor]
