"""The hmm method's sums and distances, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from pycasp import GMM, Turn
from pycasp_apps.speech import hmm
from pycasp_apps.speech.detector import Speech
from pycasp_apps.speech.hmm import LOCAL_FRAMES, REPLAY_REACH, minus_local_mean, replayed, whitened
from pycasp_apps.speech.methods import turns_of


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_held_out_score_is_the_likelihood_ratio_of_a_model_adapted_on_the_other_folds():
    frames, M = noise(5310, 3), 4
    frames[2000:] += 0.5
    background = GMM(M, 3, ([0.25] * M, noise(M, 3), 0.5 + noise(M, 3) ** 2))
    of_block = np.arange(len(frames)) // hmm.BLOCK_FRAMES
    labels = np.int64(np.arange(of_block[-1] + 1) >= 80)
    scores = hmm.Blocks(frames, background).held_out_scores(labels)

    posteriors = background.aposteriori(minus_local_mean(frames, slice(None))).astype(float)
    weights, means = (
        posteriors.mean(axis=0),
        posteriors.T @ frames / posteriors.sum(axis=0)[:, None],
    )
    folds = of_block // hmm.FOLD_RUN_BLOCKS % hmm.N_FOLDS

    def log_joint(weights, means):
        densities = norm.logpdf(frames[:, None], means, np.sqrt(background.covars)).sum(axis=2)
        return (posteriors * (np.log(weights) + densities)).sum(axis=1)

    for block, k in [(0, 0), (9, 1), (131, 0), (of_block[-1], 1)]:
        seen = (
            posteriors * ((labels[of_block] == k) & (folds != folds[of_block == block][0]))[:, None]
        )
        counts = seen.sum(axis=0)
        own_weights = counts + hmm.WEIGHT_RELEVANCE * M * weights
        own_means = (seen.T @ frames + hmm.MEAN_RELEVANCE * means) / (counts + hmm.MEAN_RELEVANCE)[
            :, None
        ]
        ratios = log_joint(own_weights / own_weights.sum(), own_means) - log_joint(weights, means)
        assert scores[block, k] == pytest.approx(ratios[of_block == block].sum(), abs=1e-3)


def test_the_separation_of_two_large_clusters_is_their_d_prime():
    labels = np.arange(40_000) // 20_000
    margins = 3 * noise(len(labels)) + np.where(labels == 0, 4, -2)
    scores = np.column_stack([margins, 0 * margins]) * hmm.BLOCK_FRAMES
    assert hmm.d_primes(scores, labels)[0, 1] == pytest.approx(6 / (3 / 2**0.5), rel=0.03)


def test_the_local_mean_is_of_the_nearest_whole_window():
    frames = noise(1000, 2)
    starts = (np.arange(1000) - LOCAL_FRAMES // 2).clip(0, 1000 - LOCAL_FRAMES)
    expected = frames - [frames[start : start + LOCAL_FRAMES].mean(axis=0) for start in starts]
    assert_allclose(minus_local_mean(frames, slice(None)), expected, atol=1e-5)
    assert_allclose(minus_local_mean(frames, slice(850, 2000)), expected[850:], atol=1e-5)


def test_whitening_scales_what_varies_within_a_voice_and_keeps_voices_apart():
    frames = noise(20_000, 2) @ np.float32([[3, 1], [0, 0.5]])
    frames[10_000:] += [0, 2]
    white = whitened(frames)
    assert_allclose(np.cov(white[:10_000].T), np.eye(2), atol=0.06)
    assert np.linalg.norm(white[:10_000].mean(axis=0) - white[10_000:].mean(axis=0)) > 3.8


def test_only_the_second_playing_is_a_replay():
    frames = noise(6000, 19)
    frames[4000:5000] = frames[777:1777] + 0.2 * frames[4000:5000]
    found = replayed(frames)
    assert found[4000:5000].all()
    assert not found[: 4000 - 2 * REPLAY_REACH].any()
    assert not found[5000 + 2 * REPLAY_REACH :].any()


def test_turns_change_in_the_middle_of_a_pause_and_bridge_only_one_speaker_s():
    turns, audible = (
        np.array([c in kept for c in "aaaa..bbbb  bbbb  aaaa   aaab"]) for kept in ("ab.", "ab")
    )
    labels = np.int64([c == "a" for c in "aaaabbbbbbbbaaaaaaab"])
    assert turns_of(Speech(turns, audible), labels, min_frames=2, max_pause=2) == [
        Turn(0.01, 0.06, "speaker_1"),
        Turn(0.06, 0.17, "speaker_2"),
        Turn(0.19, 0.23, "speaker_1"),
        Turn(0.26, 0.30, "speaker_1"),
    ]
