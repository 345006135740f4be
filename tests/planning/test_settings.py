"""The plan, and the file that holds it."""

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import blob_scan, thick_scan, write_blobs
from mpunet_variants import MpvError
from mpunet_variants.planning.paper_presets import paper_sample_size
from mpunet_variants.settings.config_file import KEYS, parse_overrides, read_settings


def test_the_same_data_and_seed_give_the_same_project(blobs, tmp_path):
    plan = mpv.init_project(tmp_path / "a", blobs, seed=3)
    mpv.init_project(tmp_path / "b", blobs, seed=3)
    for name in ("config.yaml", "cases.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
    assert read_settings(tmp_path / "a/config.yaml") == plan
    with pytest.raises(MpvError, match="--overwrite"):
        mpv.init_project(tmp_path / "a", blobs)


def test_the_papers_sample_size():
    spacing = np.array([[0.365, 0.365, 0.7]])
    assert paper_sample_size(spacing, spacing * [384, 384, 160]) == (384, pytest.approx(140.16))
    assert paper_sample_size(spacing, spacing * 1000) == (512, 372)


def test_the_paper_preset(blobs, tmp_path):
    plan = mpv.init_project(tmp_path, blobs, preset="paper", model="UNet2Plus")
    assert (len(plan.planes.views), plan.crop, plan.planes.context, plan.network.width) == (6, 128, 0, 64)
    assert (plan.training.batch_size, plan.training.learning_rate, plan.training.patience) == (16, 5e-5, 15)


def test_thick_slices_get_their_acquisition_plane_first(tmp_path):
    write_blobs(tmp_path, range(3), thick_scan)
    planes = mpv.init_project(tmp_path / "p", tmp_path, views=3).planes
    assert (planes.views[0], planes.stored_slices, planes.pixel_mm, planes.step_mm) == ((0, 1, 0), True, 0.5, 4.5)


def test_mirroring_is_planned_off_where_a_class_keeps_to_one_side(blobs, tmp_path):
    def sided(seed):
        image, labels, affine = blob_scan(seed)
        return image, labels, affine[[1, 0, 2, 3]]

    assert mpv.init_project(tmp_path / "a", blobs).augmentation.mirror
    assert not mpv.init_project(tmp_path / "b", write_blobs(tmp_path, range(4), sided)).augmentation.mirror


def test_no_two_sections_share_a_name():
    assert len({key.rpartition(".")[2] for key in KEYS}) == len(KEYS)


def test_overrides_as_people_type_them(blobs, tmp_path):
    typed = ["Learning-Rate=3e-3", "training.batch_size = 4", "classes.5=a: b #1", "views=2", "optimizer=Adam"]
    mpv.init_project(tmp_path, blobs, settings=parse_overrides(typed))
    plan = read_settings(tmp_path / "config.yaml")
    assert (plan.training.learning_rate, plan.training.batch_size, plan.training.optimizer) == (0.003, 4, "adam")
    assert (plan.data.classes[5], len(plan.planes.views)) == ("a: b #1", 2)


@pytest.mark.parametrize(
    ("typed", "message"),
    [("bach_size=2", "Did you mean 'batch_size'"), ("batch_size=0", "batch_size is 0"), ("crop", "KEY=VALUE")],
)
def test_bad_overrides_are_refused_before_the_data_is_read(typed, message, tmp_path):
    with pytest.raises(MpvError, match=message):
        mpv.init_project(tmp_path, tmp_path / "absent", settings=parse_overrides([typed]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size:", "batchsize:", "Did you mean 'training.batch_size'"),
        ("format: 2", "format: 3", "newer format 3"),
        ("seed: 0", "seed: 0\nseed: 1", "duplicate"),
        ("seed: 0", "seed: 0\nSeed: 1", "twice"),
        ("seed: 0", "seed: [0", "not valid YAML at line"),
        ("zoom: 0.1", "zoom: 0,1", "zoom is '0,1'"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(old, new, message, trained, tmp_path):
    (tmp_path / "config.yaml").write_text((trained / "config.yaml").read_text().replace(old, new))
    with pytest.raises(MpvError, match=rf"config\.yaml.*{message}"):
        read_settings(tmp_path / "config.yaml")
