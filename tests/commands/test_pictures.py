import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image as Pillow
from scipy import stats

import mpunet_variants as mpv
from helpers import image_at, run
from mpunet_variants import MpvError
from mpunet_variants.formats.labels import load_labels
from mpunet_variants.formats.reading import open_scan
from mpunet_variants.planes import stacks
from mpunet_variants.volumes.preprocessing import equalised, prepared, with_detail
from retinas import put, vessels, write_retinas

pytestmark = pytest.mark.xdist_group("pictures")
SMALL = {"width": 8, "max_width": 16, "levels": 2, "crop": 24, "learning_rate": 0.02}


def pixels_of(path):
    return np.asarray(Pillow.open(path))


@pytest.fixture(scope="module")
def retina(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retina")
    write_retinas(folder / "new", [8])
    mpv.init_project(folder / "p", write_retinas(folder / "data", range(3)), settings=SMALL)
    mpv.train(folder / "p", steps=200)
    mpv.predict(folder / "p", folder / "new/images", folder / "out", probabilities=True, uncertainty=True)
    return folder


def test_eyes_are_grouped_and_white_is_one_class(retina):
    cases = pd.read_csv(retina / "p/cases.csv")
    assert cases.groupby("subject")["role"].agg(["nunique", "count"]).to_numpy().tolist() == [[1, 2]] * 3
    assert list(mpv.info(retina / "p").settings.data.classes) == [255]


def test_a_prediction_is_a_one_channel_png_the_right_way_up(retina):
    guess, truth = pixels_of(retina / "out/Image_08L.png"), vessels(16)[1]
    assert (guess.shape, set(np.unique(guess))) == (truth.shape, {0, 255})
    assert 2 * np.sum(truth & (guess > 0)) / (truth.sum() + np.sum(guess > 0)) > 0.9
    np.testing.assert_array_equal(pixels_of(retina / "out/probabilities/Image_08L.png") > 2**15, guess > 0)
    assert pixels_of(retina / "out/uncertainty/Image_08L.png").shape == truth.shape


@pytest.mark.parametrize("masked", [True, False])
def test_pooled_scores_equal_those_of_plain_counting(masked, retina, tmp_path):
    references = retina / "new/labels"
    if not masked:
        references = Path(shutil.copytree(references, tmp_path / "truth"))
    scores = mpv.evaluate(retina / "out", references, tmp_path / "s")
    assert scores["case"].tolist() == ["Image_08L", "Image_08R"]
    parts = []
    for seed, side in ((16, "L"), (17, "R")):
        _, truth, inside = vessels(seed)
        maps = (truth, *(pixels_of(retina / f"out/{part}Image_08{side}.png") for part in ("", "probabilities/")))
        parts.append([each[inside | (not masked)] for each in maps])
    truth, guess, levels = map(np.concatenate, zip(*parts, strict=True))
    guess = guess > 0
    expected = {
        "accuracy": np.mean(truth == guess),
        "sensitivity": guess[truth].mean(),
        "specificity": 1 - guess[~truth].mean(),
        "f1": 2 * np.sum(truth & guess) / (truth.sum() + guess.sum()),
        "auc": stats.mannwhitneyu(levels[truth], levels[~truth]).statistic / truth.sum() / (~truth).sum(),
        "pixels": len(truth),
    }
    assert pd.read_csv(tmp_path / "s/pooled.csv").iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert pd.read_csv(tmp_path / "s/roc.csv").iloc[-1][["false_positive_rate", "sensitivity"]].tolist() == [1, 1]
    assert (tmp_path / "s/figures/roc.pdf").exists()


def test_a_class_that_a_picture_lacks_still_has_its_pixels_pooled(tmp_path):
    for name, (truth, guess) in {"a": ([1, 1, 0, 0], [1, 0, 0, 0]), "b": ([2, 2, 1, 0], [2, 2, 2, 0])}.items():
        put(tmp_path / f"t/{name}.png", np.uint8([truth] * 2))
        put(tmp_path / f"g/{name}.png", np.uint8([guess] * 2))
    mpv.evaluate(tmp_path / "g", tmp_path / "t", tmp_path / "s")
    pooled = pd.read_csv(tmp_path / "s/pooled.csv")
    assert pooled[["label", "accuracy", "pixels"]].to_numpy().tolist() == [[1, 0.75, 16], [2, 0.875, 16]]
    assert pooled["auc"].isna().all()


def test_a_large_picture_is_tiled_without_seams(retina, tmp_path, monkeypatch):
    image, segmenter = image_at(put(tmp_path / "a.png", vessels(1, (301, 333))[0])), mpv.Segmenter(retina / "p")
    whole = segmenter.predict(image, probabilities=True).probability(1)
    shapes, network = [], segmenter.predictor.runtime.run
    monkeypatch.setattr(
        segmenter.predictor.runtime, "run", lambda pixels: shapes.append(pixels.shape) or network(pixels)
    )
    monkeypatch.setattr(stacks, "TILE", 32)
    segmenter.predictor.most_rows = 30_000
    np.testing.assert_allclose(segmenter.predict(image, probabilities=True).probability(1), whole, atol=2.01 / 65535)
    assert max(max(shape[2:]) for shape in shapes) < 150


def with_palette(labels, colours):
    picture = Pillow.fromarray(labels.astype(np.uint8))
    picture.putpalette(colours)
    return picture


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("bits.png", lambda labels: labels),
        ("bits.tif", lambda labels: labels),
        ("white.GIF", lambda labels: labels * np.uint8(255)),
        ("white.jpg", lambda labels: labels * np.uint8(255)),
        ("rgb.png", lambda labels: np.dstack([labels * np.uint8(255)] * 3)),
        ("red.png", lambda labels: with_palette(labels, [0, 0, 0, 128, 0, 0])),
        ("white_first.png", lambda labels: with_palette(~labels, [255] * 3 + [0] * 3)),
    ],
)
def test_labels_are_read_however_they_were_saved(name, make, tmp_path):
    truth, source = vessels(0)[1], open_scan(put(tmp_path / name, make(vessels(0)[1])))
    np.testing.assert_array_equal(load_labels(source).to_array(source.grid)[..., 0].T > 0, truth)


def test_colours_are_read_alike_from_every_lossless_format(tmp_path):
    colours = vessels(0)[0]
    expected = image_at(put(tmp_path / "a.png", colours)).voxels
    for name, pixels in {
        "b.TIFF": colours,
        "c.bmp": colours,
        "d.png": np.dstack([colours, colours[..., 0] | 255]),
    }.items():
        np.testing.assert_array_equal(image_at(put(tmp_path / name, pixels)).voxels, expected)
    grey = image_at(put(tmp_path / "e.png", colours[..., 1]))
    np.testing.assert_array_equal(image_at(put(tmp_path / "f.gif", colours[..., 1])).voxels, grey.voxels)


def test_mistakes_with_pictures_are_named(retina, trained, blobs, tmp_path):
    data = write_retinas(tmp_path / "data", range(2))
    put(data / "labels/Image_00L_1stHO.png", vessels(0)[0])
    put(data / "labels/Image_00R_1stHO.png", vessels(0, (20, 30))[1])
    put(data / "labels/Image_01L_2ndHO.png", vessels(0)[1])
    (data / "images/Image_01R.jpg").write_bytes((data / "images/Image_01R.jpg").read_bytes()[:900])
    error = run("check", data).stderr
    for part in ("is in colour", "30 x 20 pixels", "all belong to Image_01L", "Image_01R.jpg is truncated"):
        assert part in error
    with pytest.raises(MpvError, match="is a 2D picture, but the model was trained on volumes"):
        mpv.predict(trained, put(tmp_path / "a.png", vessels(0)[0][..., 1]), tmp_path / "out")


def test_pictures_are_cross_validated(retina, tmp_path):
    mpv.init_project(tmp_path, write_retinas(tmp_path / "data", range(4)), settings=SMALL)
    assert mpv.cv(tmp_path, folds=2, steps=80)["dice"].min() > 0.7


def test_the_papers_preprocessing_is_applied_upright(tmp_path):
    import cv2

    colours = vessels(0)[0]
    grey = colours @ [0.299, 0.587, 0.114]
    stretched = ((grey - grey.min()) / np.ptp(grey) * 255).astype(np.uint8)
    expected = np.floor(255 * (cv2.createCLAHE(2.0, (8, 8)).apply(stretched) / 255) ** (1 / 1.2))
    source = open_scan(put(tmp_path / "a.png", colours))
    found = equalised(image_at(tmp_path / "a.png"))
    np.testing.assert_array_equal(source.grid.from_canonical(found.voxels[..., 0])[..., 0].T, expected)


def test_the_drive_protocol_runs_on_files_laid_out_as_drive_is(tmp_path):
    for part, numbers in {"training": (21, 22, 23), "test": (1, 2)}.items():
        for n in numbers:
            colours, labels, inside = vessels(n)
            put(tmp_path / f"DRIVE/{part}/images/{n:02}_{part}.tif", colours)
            put(tmp_path / f"DRIVE/{part}/1st_manual/{n:02}_manual1.gif", labels * np.uint8(255))
            put(tmp_path / f"DRIVE/{part}/mask/{n:02}_{part}_mask.gif", inside * np.uint8(255))
    small = {
        "width": 8,
        "crop": 16,
        "epoch_slices": 400,
        "validation_slices": 16,
        "max_epochs": 3,
        "learning_rate": 3e-3,
    }
    script = Path(__file__).parents[2] / "experiments/retina.py"
    options = ["--preset", "paper", "--models", "laddernet", "--set", "batch_size=8", "--set", "depths=[1,1]"]
    options += [word for key, value in small.items() for word in ("--set", f"{key}={value}")] + ["--set", "levels=2"]
    subprocess.run([sys.executable, script, "drive", tmp_path / "DRIVE", tmp_path / "w", *options], check=True)
    [row] = pd.read_csv(tmp_path / "w/against_paper.csv").to_dict("records")
    assert (row["pixels"], row["published_f1"]) == (2 * vessels(0)[2].sum(), 0.8202)
    assert row["auc"] > 0.95
    planes = mpv.info(tmp_path / "w/projects/laddernet").settings.planes
    assert (planes.clahe, planes.patch_stride) == (True, 5)


def test_an_overexposed_channel_does_not_drown_the_others(retina):
    colours = vessels(16)[0]
    glaring = np.dstack([np.minimum(colours[..., 0] * 1.5, 255).astype(np.uint8), colours[..., 1:]])
    planes = mpv.info(retina / "p").settings.planes
    image = prepared(image_at(put(retina / "glaring.png", glaring)), planes)
    assert np.abs((image.voxels - image.scaling[:, 1]) / image.scaling[:, 2])[..., 0].max() <= 2


def test_the_detail_channels_ignore_the_lighting(tmp_path):
    colours, labels, inside = vessels(3, (160, 160))
    dimmed = (colours * np.linspace(0.6, 1, 160)[:, None]).astype(np.uint8)
    contrasts = []
    for picture in (colours, dimmed):
        green = np.rot90(with_detail(image_at(put(tmp_path / "a.png", picture)), 8).voxels[0, ..., 4])
        contrasts.append([np.median(green[:, half][(labels & inside)[:, half]]) for half in np.s_[:80, 80:]])
    assert np.max(contrasts) < -0.4
    assert np.ptp(contrasts) < 0.02
