"""Viterbi resegmentation: where one speaker gives way to another."""

import functools
from collections.abc import Callable
from functools import partial
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from pycasp import GMM, HMM, Pipeline, gmm
from pycasp_apps.common.numerics import in_threads, moving_sums, n_distinct
from pycasp_apps.speech.frames import Frames

# JOINED from background.py:
# The background GMM, a model of speech sounds in anyone's voice, and the frames that it takes.

LOCAL_FRAMES = 200  # Long enough to average the sounds out, and mostly within one turn.
OWN_COMPONENTS = 16  # More would each learn one voice.

_MAX_FRAMES_SAMPLED = 50_000


def background_for(frames: Frames, *, is_mfcc: bool) -> GMM:
    """The model that is shipped if it suits these whitened frames, or else one trained on them."""
    if is_mfcc and frames.shape[1] == _shipped().n_features:
        return _shipped()
    sample = _local_sample(frames)
    model = GMM(n_distinct(sample, OWN_COMPONENTS), frames.shape[1], variance_floor=0.01)
    model.train(sample)
    return model


def whitened(frames: Frames) -> Frames:
    """The frames, in units in which they vary by 1 in every direction about their local mean.

    That is how one voice varies, so what sets voices apart is not shrunk with it.
    """
    frames = frames - frames.mean(axis=0, dtype=float).astype(np.float32)
    sample = _local_sample(frames).astype(float)
    covariance = sample.T @ sample / len(sample)
    # Columns may repeat, or be constant.
    covariance += np.diag(1e-3 * covariance.diagonal() + 1e-20)
    return np.asarray(frames @ np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32))


def less_local_mean(frames: Frames, rows: slice) -> Frames:
    """These rows, each less the mean of the frames around it."""
    start, stop, _ = rows.indices(len(frames))
    width = min(LOCAL_FRAMES, len(frames))
    firsts = (np.arange(start, stop) - width // 2).clip(0, len(frames) - width)
    around = frames[firsts[0] : firsts[-1] + width]
    return np.asarray(frames[rows] - moving_sums(around, width)[firsts - firsts[0]] / width)


def _local_sample(frames: Frames) -> Frames:
    """Stretches from all over the recording, less their local means."""
    length = 5 * LOCAL_FRAMES
    starts = range(0, len(frames), length * (len(frames) // _MAX_FRAMES_SAMPLED + 1))
    return np.concatenate([less_local_mean(frames, slice(s, s + length)) for s in starts])


@functools.cache
def _shipped() -> GMM:
    """`training/train_background.py` makes it."""
    with resources.as_file(resources.files("pycasp_apps.diarization") / "background.npz") as path:
        return GMM.load(path)


# JOINED from blocks.py:
# Speech as quarter-second blocks of sums, from which MAP-adapted models are made and scored.
#
# A background GMM says which sound each frame is. It looks at the frame less the mean of those
# around it, so that its answer depends little on the voice or the microphone. The sums are of the
# frames as they are, and so they keep both. With the frames' Gaussians fixed in this way, adapting
# a model to some blocks and scoring another with it are sums and products, and never visit a frame
# again.

Labels = NDArray[np.int64]
"""A cluster's number, from 0, for each block or frame."""

BLOCK_FRAMES = 25

# What a background mean counts for, in frames, and likewise each of its weights.
MEAN_RELEVANCE, WEIGHT_RELEVANCE = 8.0, 4.0

# Blocks are dealt into folds two seconds at a time, since neighbours share their sounds.
N_FOLDS, DEALT_AT_ONCE = 10, 8

_BLOCKS_AT_ONCE = 200  # Few enough to stay in the cache.
_MIN_THREADED_BLOCKS = 2000


class Blocks:
    """Each block is a row of (D + 1, M) sums, one column for each Gaussian.

    The first D are of its posterior times the frame, in deviations from the recording's own mean
    for that Gaussian. The last is of the posterior alone. The rows are kept fold by fold.
    """

    def __init__(self, frames: Frames, background: GMM) -> None:
        n, M, D = -(-len(frames) // BLOCK_FRAMES), background.n_components, frames.shape[1]
        folds = np.arange(n) // DEALT_AT_ONCE % N_FOLDS
        self._blocks = folds.argsort(kind="stable")  # The block in each row,
        self._rows = self._blocks.argsort()  # and the row of each block.
        self._cuts = np.bincount(folds, minlength=N_FOLDS).cumsum()[:-1]
        self._sums = sums = np.empty((n, D + 1, M), np.float32)

        for first in range(0, n, _BLOCKS_AT_ONCE):
            part = slice(first * BLOCK_FRAMES, (first + _BLOCKS_AT_ONCE) * BLOCK_FRAMES)
            posteriors = np.asarray(background.aposteriori(less_local_mean(frames, part)))
            terms = np.pad(frames[part], [(0, 0), (0, 1)], constant_values=1)
            rows = self._rows[first : first + _BLOCKS_AT_ONCE]
            sums[rows] = _by_block(terms).transpose(0, 2, 1) @ _by_block(posteriors)

        totals = sums.sum(axis=0, dtype=float)
        counts = totals[D] + 1e-3
        self._weights = (counts / counts.sum()).astype(np.float32)
        means = (totals[:D] / counts).astype(np.float32)
        deviations = np.sqrt(background.get_parameters().covars.T).astype(np.float32)
        for part_sums in np.array_split(sums, n // _BLOCKS_AT_ONCE + 1):
            part_sums[:, :D] = (part_sums[:, :D] - part_sums[:, D:] * means) / deviations

    def __len__(self) -> int:
        return len(self._sums)

    def held_out_scores(self, labels: Labels) -> Frames:
        """(n, K): the log-likelihood ratio of each block, under each cluster's model.

        A block is scored by models that were adapted without its fold. A model that had seen it
        would hold on to it, right or wrong.
        """
        K, M = labels.max() + 1, len(self._weights)
        folds = np.split(self._sums.reshape(len(self), -1), self._cuts)
        members = np.split(np.eye(K, dtype=np.float32)[labels[self._blocks]], self._cuts)
        own = np.array(self._for_each_fold(lambda k: members[k].T @ folds[k]))
        others = (own.sum(axis=0) - own).reshape(N_FOLDS, K, -1, M)

        counts = others[:, :, -1:].clip(0)
        shifts = others[:, :, :-1] / (counts + MEAN_RELEVANCE)
        weights = counts + self._weights * (WEIGHT_RELEVANCE * M)
        weights /= weights.sum(axis=3, keepdims=True)
        constants = np.log(weights / self._weights) - (shifts**2).sum(axis=2, keepdims=True) / 2
        models = np.concatenate([shifts, constants], axis=2).reshape(N_FOLDS, K, -1)
        scores = self._for_each_fold(lambda k: folds[k] @ models[k].T)
        return np.asarray(np.concatenate(scores)[self._rows])

    def mean_shifts(self, labels: Labels) -> Frames:
        """A row for each cluster: how far adapting to it moves the means, as a supervector."""
        members = np.eye(labels.max() + 1, dtype=np.float32)[labels[self._blocks]]
        sums = np.tensordot(members.T, self._sums, axes=1)
        shifts = sums[:, :-1] / (sums[:, -1:] + MEAN_RELEVANCE) * np.sqrt(self._weights)
        return np.asarray(shifts.reshape(len(sums), -1))

    def supervectors(self, starts: NDArray[np.int64], length: int) -> Frames:
        """A row for the `length` blocks from each start, less the mean of all the rows."""
        sums = self._sums[self._rows[starts]]
        for k in range(1, length):
            sums += self._sums[self._rows[starts + k]]
        rows = (sums[:, :-1] / np.sqrt(sums[:, -1:] + 1)).reshape(len(starts), -1)
        return np.asarray(rows - rows.mean(axis=0))

    def _for_each_fold(self, product: Callable[[int], Frames]) -> list[Frames]:
        if len(self) < _MIN_THREADED_BLOCKS:
            return list(map(product, range(N_FOLDS)))
        return in_threads(product, range(N_FOLDS))


def _by_block(rows: Frames) -> Frames:
    """(blocks, frames, columns), with zeros to fill the last block."""
    missing = -len(rows) % BLOCK_FRAMES
    filled = np.pad(rows, [(0, missing), (0, 0)]) if missing else rows
    return filled.reshape(-1, BLOCK_FRAMES, rows.shape[1])


# JOINED from resegmentation.py:
# Viterbi resegmentation: where one speaker gives way to another.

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
