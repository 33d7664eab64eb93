"""Search by example: how like a query each video is, and where. There are two methods.

The default compares the textures of windows. The thesis's method (Gonina, 2013, sections 3.1 and
7.4) clusters a soundtrack as speakers are clustered, but with no speech detection. Each cluster is
summarised as a simplified supervector, k-means turns those into words, and a video is its words
weighted by TF-IDF.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import Agglomerative, KMeans, Pipeline, lfcc
from pycasp.gmm import n_distinct
from pycasp_apps.common.numerics import unit
from pycasp_apps.diarization import thesis
from pycasp_apps.events.augmentation import negatives_for, projected
from pycasp_apps.events.classifier import MAX_PAUSE, Doubles, edges, level_penalties
from pycasp_apps.events.features import WINDOW_SECONDS, Description, Features, Rows, seconds
from pycasp_apps.events.migrations import Passages
from pycasp_apps.speech.frames import RATE, Frames, Intervals, Samples, bridged, runs

# The thesis's clusters and words.

_LFCC: dict[str, Any] = {"n_coefficients": 20, "include_c0": True, "deltas": 2}  # The thesis's 60.
_MAX_PIECE = 30_000  # Frames. Every five minutes get clusters of their own.
# The first number of clusters is the square root of the frames over this, which is 6 for a minute.
_FRAMES_PER_SQUARE = 150
_MAX_FRAMES = 10_000  # A longer piece is thinned. Its frames overlap by more than half anyway.
_MIN_UNIT = 0.01  # Keeps a column that barely varies from dominating the distances.

# The number of words grows as the square root of the clusters. These bounds keep the time linear.
_MAX_WORDS, _MAX_STEPS = 256, 30


class Clusters(NamedTuple):
    """The clusters of one soundtrack."""

    supervectors: Frames
    """(K, 120): the weighted sums of a GMM's means, and of its variances."""
    turns: Intervals
    """They cover the recording, in order."""
    owners: NDArray[np.int64]
    """Each turn's cluster."""


def find_clusters(samples: Samples) -> Clusters:
    extract = partial(lfcc, rate=RATE, window_seconds=WINDOW_SECONDS, **_LFCC)
    clusters: Clusters = Pipeline(extract, _cluster)(samples)
    return clusters


def _cluster(features: Frames) -> Clusters:
    supervectors, turns, offset = [], [], 0
    for piece in np.array_split(features, -(-len(features) // _MAX_PIECE)):
        n_first = max(math.isqrt(len(piece) // _FRAMES_PER_SQUARE), 1)
        frames = piece[:: (stride := -(-len(piece) // _MAX_FRAMES))]
        centre, unit = thesis.standard_units(frames)
        clustering = Agglomerative(n_first, variance_floor=thesis.VARIANCE_FLOOR)
        clustering.train((frames - centre) / unit)
        for found in clustering.clusters:
            weights, means, variances = found.model.get_parameters()
            supervectors.append([*weights @ means * unit + centre, *weights @ variances * unit**2])
            turns.append((found.intervals * stride).clip(max=len(piece)) + offset)
        offset += len(piece)
    owners, joined = np.arange(len(turns)).repeat([len(own) for own in turns]), np.vstack(turns)
    order = joined[:, 0].argsort()
    return Clusters(np.array(supervectors, np.float32), joined[order], owners[order])


class Vocabulary(NamedTuple):
    sound_scale: Frames
    """(2, 120): each column's mean and deviation."""
    centres: Doubles
    """The words' centres, in those standard units."""
    idf: Doubles
    """Each word's inverse document frequency."""

    @classmethod
    def learn(cls, videos: Iterable[Clusters], n_words: int | None) -> "Vocabulary":
        """There must be at least one video. If `n_words` is None, it depends on their clusters."""
        parts = list(map(_points, videos))
        points = np.vstack(parts)
        deviations = np.sqrt(points.var(axis=0, dtype=float).clip(_MIN_UNIT**2))
        sound_scale = np.array([points.mean(axis=0, dtype=float), deviations], np.float32)
        points = (points - sound_scale[0]) / sound_scale[1]
        wanted = n_words or min(round(2 * math.sqrt(len(points))), _MAX_WORDS)
        kmeans = KMeans(n_distinct(points, wanted))
        kmeans.train(points, max_iters=_MAX_STEPS)
        assert kmeans.centers is not None

        words = np.split(kmeans.predict(points), np.cumsum([len(part) for part in parts[:-1]]))
        n_videos = np.bincount(np.concatenate(list(map(np.unique, words))), None, kmeans.n_clusters)
        idf = np.log((len(parts) + 1) / n_videos.clip(1))
        return cls(sound_scale, kmeans.centers, idf)

    def words(self, clusters: Clusters) -> NDArray[np.int64]:
        """The word of each turn."""
        points = (_points(clusters) - self.sound_scale[0]) / self.sound_scale[1]
        return KMeans(len(self.centres), centers=self.centres).predict(points)[clusters.owners]

    def tf_idf(self, clusters: Clusters, words: NDArray[np.int64]) -> Doubles:
        """A unit vector. A word's frequency is the time for which it is heard."""
        frames = np.bincount(words, np.diff(clusters.turns).ravel(), len(self.centres))
        weights = frames * self.idf
        return np.asarray(weights / np.linalg.norm(weights))


def _points(clusters: Clusters) -> Frames:
    """Variances span many decades, so k-means is given their logarithms."""
    means, variances = np.hsplit(clusters.supervectors, 2)
    return np.hstack([means, np.log(variances + 1e-4)])


# Comparing videos with queries.

_NEARLY_BEST = 0.75  # A part of a video matches if it has this share of the best part's score.
_SALIENT_DB = 17  # A query's windows that are further under its loudest are pauses.
_MAX_PASSAGE = 12  # Windows.
_SAME_SOUND = 0.4  # The least cosine between a passage and its next window.
_BY_CHANCE = 0.995  # A match is good if it beats this share of the negatives.
_SHARED_WORDS = 0.5  # With the thesis's method, a match is good from this cosine.

Times = list[tuple[float, float]]


class Soundtrack(NamedTuple):
    clusters: Clusters
    description: Description | Passages


class _Match(NamedTuple):
    path: str
    score: float
    """From 0 to 1. Higher is closer."""
    times: Times
    """The start and the end of each part of the video that matches, in order."""


class Match(_Match):
    """It unpacks as (path, score, times). `is_good` says whether it is closer than chance."""

    is_good: bool = True


class Comparison(NamedTuple):
    score: Callable[[Soundtrack], tuple[float, Callable[[], Times]]]
    """It gives a video's score, and a function that finds the times, which few videos need."""
    threshold: float
    """The least score of a good match."""


def _by_texture(queries: Sequence[Soundtrack], features: Features, _: Vocabulary) -> Comparison:
    """Each passage of each query finds its closest window, and the score is their cosines' root
    mean square. That rewards one shared event above a faint likeness throughout."""
    negatives = negatives_for(features.network)
    project = partial(projected, centre=negatives.centre, projection=negatives.projection)
    each = [np.array(list(_passages(project, query.description))) for query in queries]
    wanted = unit(np.vstack(each))
    weights = np.concatenate([np.full(len(own), 1 / len(own) / len(each)) for own in each])

    def score(cosines: Frames) -> float:
        return float(np.sqrt(np.square(cosines.max(axis=0)) @ weights))

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        if isinstance(description := video.description, Passages):
            cosines = (project(description.rows(negatives)) @ wanted.T).clip(0, 1)
            return score(cosines), lambda: _joined(description.spans, cosines.max(axis=1))
        smoothed = _smoothed(project(description.rows), description.peaks)
        audibility = np.exp(-level_penalties(description) / 4)
        cosines = (smoothed @ wanted.T).clip(0, 1) * audibility[:, None]
        return score(cosines), lambda: _moments(description, cosines)

    pieces = _smoothed(project(negatives.pieces), np.zeros(negatives.pieces.shape[:2], np.float32))
    chance = np.quantile((pieces @ wanted.T).max(axis=1), _BY_CHANCE, axis=0)
    return Comparison(compare, score(chance[None].clip(0)))


def _passages(
    project: Callable[[Rows], Frames], description: Description | Passages
) -> Iterator[Frames]:
    """The mean direction of each few seconds of one sound, where the query's foreground is loud."""
    assert isinstance(description, Description)
    directions, peaks = project(description.rows), description.peaks
    smoothed = _smoothed(directions, peaks)
    passage: list[int] = []
    for k in np.flatnonzero(peaks >= peaks.max() - _SALIENT_DB).tolist():
        is_other = passage and unit(directions[passage].mean(axis=0)) @ smoothed[k] < _SAME_SOUND
        if is_other or len(passage) == _MAX_PASSAGE:
            yield directions[passage].mean(axis=0)
            passage = []
        passage.append(k)
    yield directions[passage].mean(axis=0)


def _smoothed(directions: Frames, decibels: Frames) -> Frames:
    """Average each window's direction with those of its neighbours that are about as loud."""
    totals = directions.copy()
    for lag in (1, 2):
        share = np.exp(-abs(decibels[..., lag:, None] - decibels[..., :-lag, None]) / 10)
        totals[..., lag:, :] += share * directions[..., :-lag, :]
        totals[..., :-lag, :] += share * directions[..., lag:, :]
    return unit(totals)


def _moments(description: Description, cosines: Frames) -> Times:
    best = cosines.max(axis=0)
    fits = (cosines >= _NEARLY_BEST * best)[:, best >= _NEARLY_BEST * best.max()].any(axis=1)
    return [edges(description, *run) for run in bridged(runs(fits), MAX_PAUSE).tolist()]


def _by_words(queries: Sequence[Soundtrack], _: Features, vocabulary: Vocabulary) -> Comparison:
    """The thesis's method: the cosine between the TF-IDF weights of their words."""
    wanted = sum(vocabulary.tf_idf(clusters, vocabulary.words(clusters)) for clusters, _ in queries)
    wanted /= np.linalg.norm(wanted)

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        words = vocabulary.words(video.clusters)
        shared = wanted * vocabulary.tf_idf(video.clusters, words)
        return float(shared.sum()), lambda: _joined(video.clusters.turns, shared[words])

    return Comparison(compare, _SHARED_WORDS)


METHODS = {"texture": _by_texture, "thesis": _by_words}


def _joined(spans: Intervals, scores: Doubles | Frames) -> Times:
    """The spans that score best, in seconds. Spans that touch are joined."""
    ends, counts = np.unique(spans[scores > _NEARLY_BEST * scores.max()], return_counts=True)
    return [(seconds(a), seconds(b)) for a, b in ends[counts == 1].reshape(-1, 2).tolist()]
