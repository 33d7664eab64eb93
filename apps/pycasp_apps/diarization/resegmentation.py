"""Viterbi resegmentation: where one speaker gives way to another."""

import numpy as np

from pycasp import GMM, HMM, gmm
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.speech.frames import Frames

SHORTEST_TURN_FRAMES = 40
CHANGE_COST = 40.0  # In log-likelihood. Frames are far from independent, so it is large.

FRAMES_PER_COMPONENT, MAX_COMPONENTS = 300, 32
EM_STEPS = 5
VARIANCE_FLOOR = 0.01


def likeliest_turns(scores: Frames, shortest: int, change_cost: float) -> Labels:
    """The best label for each row of scores, (N, K), when a change costs this much likelihood."""
    transitions = np.where(np.eye(scores.shape[1]), 1, np.exp(-change_cost))
    hmm = HMM(transitions / transitions.sum(axis=1, keepdims=True), min_duration=shortest)
    return hmm.decode(scores)


def voices(frames: Frames, labels: Labels, n_components: int | None) -> list[GMM]:
    """A model for each cluster, which grows with its speech."""
    models = []
    for k in range(labels.max() + 1):
        rows = np.flatnonzero(labels == k)
        size = n_components or min(len(rows) // FRAMES_PER_COMPONENT + 1, MAX_COMPONENTS)
        sample = frames[rows[:: max(len(rows) // (size * FRAMES_PER_COMPONENT), 1)]]
        models.append(GMM(min(size, len(sample)), frames.shape[1], variance_floor=VARIANCE_FLOOR))
        models[-1].train(sample, max_em_iters=EM_STEPS)
    return models


def resegmented(frames: Frames, models: list[GMM], least: int) -> Labels:
    """Each frame's model, of which `least` or more are used."""
    if len(models) == 1:
        return np.zeros(len(frames), np.int64)
    scores = gmm.score_many(models, frames).T
    labels = likeliest_turns(scores, SHORTEST_TURN_FRAMES, CHANGE_COST)
    if np.count_nonzero(np.bincount(labels)) < least:  # More were asked for than can be heard.
        return likeliest_turns(scores, 1, CHANGE_COST / 10)
    return labels
