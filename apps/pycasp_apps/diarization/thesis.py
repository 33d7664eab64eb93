"""The `thesis` method: agglomerative clustering of GMMs by the Bayesian information criterion.

This is the algorithm of Gonina's thesis (sections 3.1 and 7.2). It starts from more clusters than
there are speakers, and merges two at a time for as long as one model of both explains their
frames better than a model of each. The merged model has as many Gaussians as the two together,
so the criterion's penalty for parameters cancels, and there is no threshold to tune.
"""

import itertools
from typing import NamedTuple

import numpy as np

from pycasp import GMM, Turn, gmm, resident
from pycasp_apps.common.numerics import n_distinct
from pycasp_apps.speech.frames import Frames, Intervals, Labels, Mask, Source, runs
from pycasp_apps.speech.methods import MIN_FRAMES_PER_SPEAKER, Options, SpeechFeatures, diarize_by

CLUSTERS, COMPONENTS, PAIRS_AT_ONCE = 16, 5, 3  # From the thesis.

# A short recording starts with fewer clusters, so that each describes a voice and not a few words.
FRAMES_PER_CLUSTER = 500

# Chosen on other conversations than those that docs/benchmarks.md scores. Taking more EM
# steps fits a model so closely to its own frames that it never gives up the wrong ones.
VOTE_FRAMES = 200
MIN_TURN_FRAMES = 50  # A change is placed only to within about this.
EM_STEPS = 3
FIRST_RESEGMENTATIONS = 2
VARIANCE_FLOOR = 0.01  # Of the variance of all the frames, which is scaled to 1.


class Cluster(NamedTuple):
    model: GMM
    intervals: Intervals
    log_likelihood: float


class _Merge(NamedTuple):
    gain: float
    """The change in the criterion."""
    pair: tuple[int, int]
    merged: Cluster


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    return diarize_by(_label_frames, source, rate, options, MIN_TURN_FRAMES)


def _label_frames(recording: SpeechFeatures, options: Options) -> Labels:
    min_speakers, max_speakers = options.min_speakers, options.max_speakers
    frames, room = recording.frames, len(recording.frames) // MIN_FRAMES_PER_SPEAKER
    if min(room, max_speakers) <= 1:
        return np.zeros(len(frames), np.int64)
    options.report("merging", 0)
    fewest = 2 * min_speakers if min_speakers > 1 else 1
    usual = max(min(CLUSTERS, len(frames) // FRAMES_PER_CLUSTER), fewest)
    n_first = min(options.clusters or usual, room)
    labels = np.empty(len(frames), np.int64)
    clusters = find_clusters(frames, n_first, options.components, min_speakers, max_speakers)
    for k, cluster in enumerate(clusters):
        for start, stop in cluster.intervals:
            labels[start:stop] = k
    return labels


def find_clusters(
    frames: Frames, n_first: int, n_components: int | None, min_speakers: int, max_speakers: int
) -> list[Cluster]:
    """Cluster the frames. The models describe them after scaling by `standard_units`."""
    n_components = min(n_components or COMPONENTS, len(frames) // n_first)
    centre, unit = standard_units(frames)
    frames = (frames - centre) / unit
    with resident(frames):  # On a GPU, only intervals and models are sent after this.
        masks = _masks(np.arange(len(frames)) * n_first // len(frames))
        sizes = [n_distinct(frames[mask], n_components) for mask in masks]
        models = [GMM(size, frames.shape[1], variance_floor=VARIANCE_FLOOR) for size in sizes]
        clusters = _train(frames, models, [runs(mask) for mask in masks])
        for _ in range(FIRST_RESEGMENTATIONS):
            clusters = _resegment(frames, clusters, min_speakers)

        while len(clusters := _resegment(frames, clusters, min_speakers)) > min_speakers:
            merge = _best_merge(frames, clusters)
            if merge.gain <= 0 and len(clusters) <= max_speakers:
                break
            clusters = [merge.merged, *(c for k, c in enumerate(clusters) if k not in merge.pair)]
    return clusters


def standard_units(frames: Frames) -> tuple[Frames, Frames]:
    """Each column's mean and deviation."""
    return frames.mean(axis=0), np.maximum(frames.std(axis=0), 1e-6)


def _train(frames: Frames, models: list[GMM], intervals: list[Intervals]) -> list[Cluster]:
    log_likelihoods = gmm.train_many(models, frames, intervals, max_em_iters=EM_STEPS)
    return list(map(Cluster, models, intervals, log_likelihoods))


def _masks(labels: Labels) -> list[Mask]:
    return [labels == k for k in range(labels.max() + 1)]


def _resegment(frames: Frames, clusters: list[Cluster], min_speakers: int) -> list[Cluster]:
    """Give each frame to the model that most of its neighbours prefer, and train on the result.

    A cluster that wins no frames is dropped, unless that would leave fewer than `min_speakers`.
    """
    if len(clusters) == 1:
        return _train(frames, [clusters[0].model], [np.array([[0, len(frames)]])])
    preferred = gmm.score_many([cluster.model for cluster in clusters], frames).argmax(axis=0)
    # Each model's votes in a sliding window are a difference of its running total.
    half = VOTE_FRAMES // 2
    totals = np.pad(_masks(preferred), [(0, 0), (half + 1, half)]).cumsum(axis=1, dtype=np.int32)
    winners = (totals[:, 2 * half + 1 :] - totals[:, : len(frames)]).argmax(axis=0)

    shares = {clusters[k].model: runs(m) for k, m in enumerate(_masks(winners)) if m.any()}
    if len(shares) < min_speakers:
        return clusters
    return _train(frames, list(shares), list(shares.values()))


def _best_merge(frames: Frames, clusters: list[Cluster]) -> _Merge:
    """Try the pairs three at a time, closest first, and stop at the first three with a gain."""
    pairs = _pairs_by_divergence([cluster.model for cluster in clusters])
    tried: list[_Merge] = []
    for first in range(0, len(pairs), PAIRS_AT_ONCE):
        tried += _merges(frames, clusters, pairs[first : first + PAIRS_AT_ONCE])
        best = max(tried, key=lambda merge: merge.gain)
        if best.gain > 0:
            break
    return best


def _merges(frames: Frames, clusters: list[Cluster], pairs: list[tuple[int, int]]) -> list[_Merge]:
    parts = [(clusters[j], clusters[k]) for j, k in pairs]
    intervals = [np.vstack([a.intervals, b.intervals]) for a, b in parts]
    merged = _train(frames, [_union(a, b) for a, b in parts], intervals)
    return [
        _Merge(both.log_likelihood - a.log_likelihood - b.log_likelihood, pair, both)
        for pair, (a, b), both in zip(pairs, parts, merged, strict=True)
    ]


def _union(a: Cluster, b: Cluster) -> GMM:
    p, q = a.model.get_parameters(), b.model.get_parameters()
    n_a, n_b = np.diff(a.intervals).sum(), np.diff(b.intervals).sum()
    counts = np.append(p.weights * n_a, q.weights * n_b)
    params = counts / counts.sum(), np.vstack([p.means, q.means]), np.vstack([p.covars, q.covars])
    return GMM(len(counts), a.model.n_features, params, variance_floor=VARIANCE_FLOOR)


def _pairs_by_divergence(models: list[GMM]) -> list[tuple[int, int]]:
    """Every pair, closest first by symmetric Kullback-Leibler divergence.

    The unscented transform replaces each Gaussian by 2 D points with the same mean and variances.
    The expectation of ln p - ln q under p is then a short weighted sum.
    """
    parameters = [model.get_parameters() for model in models]
    weights, means, covars = map(np.concatenate, zip(*parameters, strict=True))
    D = means.shape[1]
    points = means.astype(np.float32).repeat(2 * D, axis=0)
    steps = np.sqrt(D * covars)[:, None] * [[1], [-1]]
    points.reshape(-1, 2, D * D)[..., :: D + 1] = means[:, None] + steps  # Each moves on one axis.
    by_gaussian = gmm.score_many(models, points).reshape(len(models), -1, 2 * D).mean(axis=2)

    # expected[q, p] is the expectation of ln q under p.
    starts = np.cumsum([0, *(model.n_components for model in models[:-1])])
    expected = np.add.reduceat(by_gaussian * weights, starts, axis=1)
    divergence = expected.diagonal() - expected
    pairs = itertools.combinations(range(len(models)), 2)
    return sorted(pairs, key=lambda pair: divergence[pair] + divergence.T[pair])
