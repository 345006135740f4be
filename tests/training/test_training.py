import csv
from unittest.mock import Mock

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import TINY, printed
from mpunet_variants import MpvError
from mpunet_variants.cohort import cache as caching
from mpunet_variants.cohort.survey import survey
from mpunet_variants.commands.demo import demo
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.planning.project import Project
from mpunet_variants.settings.config_file import changed
from mpunet_variants.training import budget, loop, validation
from mpunet_variants.training.batches import Batches
from mpunet_variants.training.checkpoint import Progress
from mpunet_variants.training.trainer import Trainer


def batches_of(project, **overrides):
    settings, cases = Project(project).read()
    cache = Project(project).cache
    return Batches(cache, list(survey(cases, settings.data, cache).values()), {}, changed(settings, **overrides))


def history_of(project):
    return list(csv.DictReader((project / "history.csv").read_text().splitlines()))


def test_the_demo_learns_its_phantoms(tmp_path):
    assert demo(tmp_path, steps=400) > 0.85
    assert (tmp_path / "overlay.png").exists()
    (tmp_path / ".mpv-demo").unlink()
    with pytest.raises(MpvError, match="other files"):
        demo(tmp_path)


def test_training_leaves_a_history_and_no_checkpoint(trained):
    assert history_of(trained)[-1]["step"] == "400"
    assert (trained / "history.png").exists()
    assert not (trained / "checkpoint.npz").exists()


def test_a_batch_depends_only_on_its_seed_even_with_a_cache_too_small(trained, monkeypatch):
    first = batches_of(trained).draw((0, 7), 8, 0.8)
    monkeypatch.setattr(caching, "HELD_BYTES", 100_000)
    monkeypatch.setattr(caching, "MAPPED_FROM_BYTES", 0)
    batches = batches_of(trained)
    assert not np.array_equal(batches.draw((0, 8), 8, 0.8)[0], first[0])
    np.testing.assert_equal(batches.draw((0, 7), 8, 0.8), first)
    assert len(batches._cache._held) == 1


def test_pixels_and_labels_stay_aligned_under_augmentation(trained):
    pixels, shares = batches_of(trained, elastic_probability=1, intensity=0).draw((0, 0), 64, 1)
    middle = pixels[..., 1]
    assert middle[shares[..., 1] > 0.99].min() > 4
    assert middle[shares[..., 2] > 0.99].max() < -3


def test_a_third_of_the_slices_are_deformed_and_weighted(trained):
    _, shares = batches_of(trained, elastic_weight=0.33).draw((0, 0), 600, 0.5)
    assert np.mean(np.isclose(shares.sum(-1)[:, 0, 0], 0.33)) == pytest.approx(1 / 3, abs=0.05)


def test_the_papers_forcing_fills_a_batch_with_foreground_and_every_class(trained):
    batches = batches_of(trained, placement="slices", crop=48, linear=False)
    for step in range(10):
        shown = batches.draw((0, step), 4, 0.75)[1].any(axis=(1, 2))[:, 1:]
        assert shown.any(axis=1).sum() >= 3
        assert shown.any(axis=0).all()


def test_the_paper_recipe_decays_stops_early_and_keeps_the_best_weights(blobs, tmp_path, monkeypatch):
    small = {
        "width": 2,
        "levels": 2,
        "crop": 16,
        "pixel_mm": 1.5,
        "step_mm": 1.5,
        "epoch_slices": 32,
        "validation_slices": 16,
    }
    mpv.init_project(tmp_path, blobs, preset="paper", views=1, settings=small | {"patience": 5})
    hits, weights = iter([1, 8, 3, 3, 3, 3, 3]), []

    def scripted(trainer, batch):
        weights.append(trainer.network.get_weights())
        return np.diag([9, n := next(hits), n]) + 1, 0.0

    monkeypatch.setattr(Trainer, "scores", scripted)
    model = mpv.train(tmp_path)
    rates = [float(row["learning_rate"]) / 5e-5 for row in history_of(tmp_path)]
    assert rates == pytest.approx([1, 1, 1, 1, 0.9, 0.9, 0.81])
    np.testing.assert_equal(ModelFile.open(model).weights(), weights[1])


def test_the_batch_is_lowered_beforehand_to_fit_the_free_memory(trained):
    trainer = Trainer(changed(Project(trained).read()[0], crop=256))
    sizes = [trainer.batch_that_fits(16, megabytes * 2**20) for megabytes in (4000, 300, 150)]
    assert sizes[0] == 16 > sizes[1] > sizes[2]
    assert sizes[1] % 2 == 0
    with pytest.raises(MpvError, match="Not even one slice"):
        trainer.batch_that_fits(16, 2**20)


def test_the_batch_is_lowered_by_two_after_running_out_of_memory(blobs, tmp_path, monkeypatch):
    from mpunet_variants.training.sharded import ShardedNetwork

    step = ShardedNetwork._step

    def small_device(network, pixels, shares):
        if pixels.shape[0] > 4:
            raise RuntimeError("RESOURCE_EXHAUSTED: OOM when allocating tensor")
        return step(network, pixels, shares)

    monkeypatch.setattr(ShardedNetwork, "_step", small_device)
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY)
    text = printed(mpv.train, tmp_path, steps=3)
    assert "batches of 6" in text
    assert "batches of 4" in text
    assert "batches of 2" not in text


def test_the_gpus_recipe_runs_wider_and_in_mixed_precision(blobs, tmp_path, monkeypatch):
    from mpunet_variants.networks import backend

    monkeypatch.setattr(backend, "ON_GPU", True)
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY)
    manifest = ModelFile.open(mpv.train(tmp_path, steps=40)).manifest
    assert (manifest.settings.network.width, manifest.settings.training.batch_size) == (16, 24)
    assert min(manifest.validation.fusion) > 0.7


def test_training_goes_on_with_the_cpu_where_the_gpu_fails(blobs, tmp_path, monkeypatch):
    from mpunet_variants.networks import backend

    assert backend._gpu_failure() is None
    with monkeypatch.context() as patch:
        patch.setattr(backend.keras.ops, "conv", Mock(side_effect=RuntimeError("No DNN in\nstream executor")))
        monkeypatch.setattr(backend, "GPU_FAILURE", backend._gpu_failure())
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY)
    with pytest.warns(mpv.MpvWarning, match="goes on with the CPU: No DNN in stream executor"):
        assert ModelFile.open(mpv.train(tmp_path, steps=3)).manifest.run.device.startswith("CPU")


def test_test_cases_are_never_sampled_and_validation_cases_only_after_the_fusion(data, tmp_path, monkeypatch):
    mpv.init_project(tmp_path, data, views=1, settings=TINY)
    table = tmp_path / "cases.csv"
    table.write_text(table.read_text().replace(",train,", ",test,", 1))
    events, run, fit = [], loop.Loop.run, validation.choose_fusions
    monkeypatch.setattr(
        loop.Loop, "run", lambda s, t, b, *a, **o: events.append(len(b._scans)) or run(s, t, b, *a, **o)
    )
    monkeypatch.setattr(validation, "choose_fusions", lambda v, **o: events.append(f"fit on {len(v)}") or fit(v, **o))
    mpv.train(tmp_path, steps=10)
    assert events == [3, "fit on 1", 4]


def test_a_schedule_stretches_to_its_deadline(monkeypatch):
    clock, state = [0.0], Progress(batch_size=1, foreground=1)
    monkeypatch.setattr(budget.time, "monotonic", lambda: clock[0])
    limit = budget.Budget(deadline=lambda: 100)
    while state.fraction < 1:
        seconds = 1 if clock[0] < 50 else 0.25  # the machine speeds up
        clock[0] += seconds
        state.fraction = limit.advanced(state, seconds)
        assert state.fraction == pytest.approx(clock[0] / 100, abs=0.01)
    assert clock[0] == 100
