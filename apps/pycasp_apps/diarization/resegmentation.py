"""Viterbi resegmentation: where one speaker gives way to another."""

from functools import partial

import numpy as np

from pycasp import GMM, HMM, Pipeline, gmm
from pycasp_apps.common.vectors import n_distinct
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.speech.frames import Frames

MIN_TURN_FRAMES = 40
CHANGE_COST = 40.0  # In log-likelihood. Frames are far from independent, so it is large.

FRAMES_PER_COMPONENT, MAX_COMPONENTS = 300, 32
EM_STEPS = 5
VARIANCE_FLOOR = 0.01


def turn_model(n_states: int, min_frames: int, change_cost: float) -> HMM:
    """One in which any change of state costs this much log-likelihood."""
    transitions = np.where(np.eye(n_states), 1, np.exp(-change_cost))
    return HMM(transitions / transitions.sum(axis=1, keepdims=True), min_duration=min_frames)


def voices(frames: Frames, labels: Labels, n_components: int | None) -> list[GMM]:
    """A model for each cluster, which grows with its speech."""
    models = []
    for k in range(labels.max() + 1):
        rows = np.flatnonzero(labels == k)
        size = n_components or min(len(rows) // FRAMES_PER_COMPONENT + 1, MAX_COMPONENTS)
        sample = frames[rows[:: max(len(rows) // (size * FRAMES_PER_COMPONENT), 1)]]
        models.append(GMM(n_distinct(sample, size), frames.shape[1], variance_floor=VARIANCE_FLOOR))
        models[-1].train(sample, max_em_iters=EM_STEPS)
    return models


def resegmented(frames: Frames, models: list[GMM], min_speakers: int) -> Labels:
    """Each frame's model, of which `min_speakers` or more are used."""
    if (K := len(models)) == 1:
        return np.zeros(len(frames), np.int64)
    score = Pipeline(partial(gmm.score_many, models), np.transpose)
    labels: Labels = Pipeline(score, turn_model(K, MIN_TURN_FRAMES, CHANGE_COST).decode)(frames)
    if np.count_nonzero(np.bincount(labels)) < min_speakers:  # More than can be heard.
        labels = Pipeline(score, turn_model(K, 1, CHANGE_COST / 10).decode)(frames)
    return labels
