import numpy as np
import pytest

from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.training.fusion_fit import choose_fusions, fit_fusion, views_needed
from mpunet_variants.training.fusion_samples import FusionSamples


def votes(seed, rows=60_000, spoil=lambda logits, reference: None, skill=(3, 3, 3)):
    rng = np.random.default_rng(seed)
    reference = rng.choice(3, rows, p=[0.94, 0.03, 0.03]).astype(np.uint8)
    logits = rng.normal(size=(rows, 3, 3)) + np.eye(3)[reference][:, None] * np.array(skill)[:, None] + [2, 0, 0]
    spoil(logits, reference)
    powers = np.exp(logits)
    return FusionSamples((powers / powers.sum(-1, keepdims=True)).astype(np.float16), reference, np.ones(rows))


def blind_to_class_2(logits, reference):
    logits[:, 0, 2] = np.random.default_rng(1).normal(0, 5, len(reference))


def test_fusion_beats_averaging_where_one_view_is_poor_for_one_class():
    fusions, scores = choose_fusions([votes(0, spoil=blind_to_class_2)])
    fusion, unseen = fusions[-1], votes(1, spoil=blind_to_class_2)
    assert unseen.dice(fusion)[1] > unseen.dice(Fusion.average(3, 3))[1] + 0.05
    assert fusion.weights[0][2] < fusion.weights[1][2] / 2
    assert scores.views[0][1] < scores.average[1] < scores.fusion[1]
    assert [len(f.weights) for f in fusions] == [1, 2, 3]


def test_a_sample_is_weighted_back_to_the_true_frequencies():
    whole = votes(0, skill=(2, 2, 2))
    sample = whole.thinned(6000)
    assert np.mean(sample.reference == 0) < 0.5
    np.testing.assert_allclose(np.bincount(sample.reference, sample.weights), np.bincount(whole.reference), rtol=0.06)

    def foreground(fusion):
        return np.mean(fusion.scores(whole.probabilities[:, v].astype("f") for v in range(3)).argmax(1) > 0)

    assert foreground(fit_fusion(sample, 3)) == pytest.approx(foreground(fit_fusion(whole, 3)), rel=0.1)


def test_averaging_is_kept_where_the_fit_is_no_better():
    fusions, scores = choose_fusions([votes(0, 5000, skill=(20, 20, 20))])
    assert fusions[-1] == Fusion.average(3, 3)
    assert scores.fusion == scores.average == [1, 1]


def test_a_class_that_validation_lacks_is_not_fitted_away():
    scan = votes(0, spoil=blind_to_class_2)
    assert choose_fusions([FusionSamples(*(part[scan.reference != 2] for part in scan))])[0][-1] == Fusion.average(3, 3)


def test_views_across_thick_slices_are_dropped_unless_they_help():
    fusions, scores = choose_fusions([votes(0, skill=(6, 0, 0))], least_gain=0.005, thick_slices=True)
    assert [fusion.used_views for fusion in fusions] == [[0]] * 3
    assert np.mean(scores.fusion) >= np.mean(scores.views[0]) > np.mean(scores.average)


def test_a_fit_that_only_moves_thresholds_is_not_kept_for_a_network_that_trains_on():
    def timid(logits, reference):
        logits[..., 0] += 3

    scans = [votes(0, spoil=timid)]
    assert choose_fusions(scans)[0][0].fitted
    assert not choose_fusions(scans, least_gain=0.005)[0][0].fitted
    assert choose_fusions([votes(0, spoil=blind_to_class_2)], least_gain=0.005)[0][-1].fitted


def test_the_formula():
    p = np.random.default_rng(0).random((2, 5, 3), np.float32)
    fusion = Fusion(weights=[[1, 2, 3], [4, 5, 6]], bias=[0.1, 0.2, 0.3], fitted=True)
    np.testing.assert_allclose(fusion.scores(p.copy()), np.einsum("vc,vnc->nc", fusion.weights, p) + fusion.bias, 1e-6)


@pytest.mark.parametrize(("last_view", "needed"), [("repeats the others", 3), ("knows better", 4)])
def test_only_views_that_add_nothing_are_dropped(last_view, needed):
    scan = votes(0)
    sure = np.eye(3, dtype=np.float16)[scan.reference]
    fourth = sure if last_view == "knows better" else scan.probabilities.mean(axis=1)
    scans = [scan._replace(probabilities=np.concatenate([scan.probabilities, fourth[:, None]], axis=1))] * 3
    assert views_needed(scans, [Fusion.average(count, 3) for count in range(1, 5)]) == needed
