"""The hmm method's sums and distances, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycasp import GMM, Turn
from pycasp_apps.speech import hmm
from pycasp_apps.speech.detector import Speech
from pycasp_apps.speech.hmm import LOCAL_FRAMES, REPLAY_REACH, minus_local_mean, replayed, whitened
from pycasp_apps.speech.methods import turns_of


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_block_is_scored_by_a_model_that_was_adapted_to_other_blocks():
    """With one Gaussian the alignment is trivial, so `GMM.adapt` and `score` give the answer."""
    frames = noise(2000, 19) * 2 + 1
    frames[:200] += 0.5
    ubm = GMM(1, 19, ([1], [frames.mean(axis=0)], np.full((1, 19), 3)))
    labels = np.int64(np.arange(80) < 8)  # Cluster 1 is the first two seconds.
    scores = hmm.Blocks(frames, ubm).held_out_scores(labels)[:, 1]

    adapted = ubm.adapt(frames[:200], relevance=8)
    ratios = (adapted.score(frames) - ubm.score(frames)).reshape(80, -1).sum(axis=1)
    assert_allclose(scores[8:], ratios[8:], atol=1e-3)
    assert_allclose(scores[:8], 0, atol=1e-3)  # Without these, the cluster has nothing to adapt to.


def test_voices_that_differ_only_in_how_often_they_make_each_sound_are_told_apart():
    is_first = np.arange(8000) // 1000 % 2 == 0
    is_high = np.random.default_rng(1).random(8000) < np.where(is_first, 0.8, 0.2)
    frames = noise(8000, 19) + np.float32(np.where(is_high, 5, -5))[:, None]
    ubm = GMM(2, 19, ([0.5, 0.5], np.full((2, 19), [[5], [-5]]), np.ones((2, 19))))
    scores = hmm.Blocks(frames, ubm).held_out_scores(labels := np.int64(is_first[::25]))
    margins = (scores[:, 1] - scores[:, 0]) * np.where(labels, 1, -1)
    divergence = 0.6 * np.log(0.8 / 0.2)  # For one frame, between the two true mixtures.
    assert margins.mean() == pytest.approx(25 * divergence, rel=0.05)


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
