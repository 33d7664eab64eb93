"""Search by example: how like a query each video is, and where."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import KMeans
from pycasp_apps.common.numerics import n_distinct, unit
from pycasp_apps.diarization import thesis
from pycasp_apps.events import classifier
from pycasp_apps.events.augmentation import negatives
from pycasp_apps.events.classifier import Doubles
from pycasp_apps.events.features import (
    FOREGROUND,
    SHARES,
    WHOLE,
    WINDOW_SECONDS,
    Description,
    Features,
    seconds,
)
from pycasp_apps.speech.frames import RATE, Frames, Intervals, Samples, bridged, runs

# JOINED from words.py:
# The thesis's way to compare soundtracks (Gonina, 2013, sections 3.1 and 7.4).
#
# A soundtrack is clustered as speakers are, with no speech detection. Each cluster is summarised as
# a simplified supervector, and k-means makes those into words. A video is its TF-IDF weighted
# words.

_LFCC: dict[str, Any] = {"n_coefficients": 20, "include_c0": True, "deltas": 2}  # The thesis's 60.
MAX_PIECE = 30_000  # Frames. Every five minutes get clusters of their own.
# At the start there are as many clusters as the root of the frames over this: 6 for a minute.
# Sixteen took three times as long, and searched no better.
FRAMES_PER_SQUARE = 150
MAX_FRAMES = 10_000  # A longer piece is thinned. Its frames overlap by more than half anyway.
MIN_UNIT = 0.01  # Keeps a column that barely varies from ruling the distances.

# Words grow as the root of the clusters. These bounds keep the time to learn them linear.
MAX_WORDS, MAX_STEPS = 256, 30


class Sounds(NamedTuple):
    """The clusters."""

    supervectors: Frames
    """(K, 120): the weighted sums of a GMM's means, and of its variances."""
    turns: Intervals
    """They cover the recording, in order."""
    owners: NDArray[np.int64]
    """Each turn's cluster."""


def sounds_in(samples: Samples) -> Sounds:
    lfcc = partial(pycasp.lfcc, rate=RATE, window_seconds=WINDOW_SECONDS, **_LFCC)
    sounds: Sounds = pycasp.Pipeline(lfcc, cluster)(samples)
    return sounds


def cluster(features: Frames) -> Sounds:
    supervectors, turns, offset = [], [], 0
    for piece in np.array_split(features, -(-len(features) // MAX_PIECE)):
        n_first = max(math.isqrt(len(piece) // FRAMES_PER_SQUARE), 1)
        frames = piece[:: (stride := -(-len(piece) // MAX_FRAMES))]
        centre, unit = thesis.standard_units(frames)
        for found in thesis.find_clusters(frames, n_first, None, 1, n_first):
            weights, means, variances = found.model.get_parameters()
            supervectors.append([*weights @ means * unit + centre, *weights @ variances * unit**2])
            turns.append((found.intervals * stride).clip(max=len(piece)) + offset)
        offset += len(piece)
    owners, joined = np.arange(len(turns)).repeat([len(own) for own in turns]), np.vstack(turns)
    order = joined[:, 0].argsort()
    return Sounds(np.array(supervectors, np.float32), joined[order], owners[order])


class Vocabulary(NamedTuple):
    sound_scale: Frames
    """(2, 120): each column's mean and deviation."""
    centres: Doubles
    """Of the words, in those units."""
    rarities: Doubles
    """Each word's inverse document frequency."""

    @classmethod
    def learn(cls, videos: Iterable[Sounds], n_words: int | None) -> "Vocabulary":
        """From at least one video."""
        parts = list(map(_points, videos))
        points = np.vstack(parts)
        sound_scale = _scale(points.mean(axis=0, dtype=float), points.var(axis=0, dtype=float))
        points = (points - sound_scale[0]) / sound_scale[1]
        wanted = n_words or min(round(2 * math.sqrt(len(points))), MAX_WORDS)
        kmeans = KMeans(n_distinct(points, wanted))
        kmeans.train(points, max_iters=MAX_STEPS)
        assert kmeans.centers is not None

        words = np.split(kmeans.predict(points), np.cumsum([len(part) for part in parts[:-1]]))
        users = np.bincount(np.concatenate(list(map(np.unique, words))), None, kmeans.n_clusters)
        rarities = np.log((len(parts) + 1) / users.clip(1))
        return cls(sound_scale, kmeans.centers, rarities)

    def words(self, sounds: Sounds) -> NDArray[np.int64]:
        """One for each turn."""
        points = (_points(sounds) - self.sound_scale[0]) / self.sound_scale[1]
        return KMeans(len(self.centres), centers=self.centres).predict(points)[sounds.owners]

    def tf_idf(self, sounds: Sounds, words: NDArray[np.int64]) -> Doubles:
        """A unit vector. A word's frequency is the time for which it is heard."""
        frames = np.bincount(words, np.diff(sounds.turns).ravel(), len(self.centres))
        weights = frames * self.rarities
        return np.asarray(weights / np.linalg.norm(weights))


def _points(sounds: Sounds) -> Frames:
    """Variances span many decades, so k-means is given their logarithms."""
    means, variances = np.hsplit(sounds.supervectors, 2)
    return np.hstack([means, np.log(variances + 1e-4)])


def _scale(means: Doubles, variances: Doubles) -> Frames:
    return np.array([means, np.sqrt(variances.clip(MIN_UNIT**2))], np.float32)


# JOINED from search.py:
# Search by example: how like a query each video is, and where.

NEARLY_BEST = 0.75  # A part of a video matches if it has this share of the best part's merit.
SALIENT_DB = 17  # A query's windows that are further under its loudest are pauses.
MAX_PASSAGE = 12  # Windows.
SAME_SOUND = 0.4  # The least cosine between a passage and its next window.
BY_CHANCE = 0.995  # A match is good if it beats this share of the pieces that are no event.
SHARED_WORDS = 0.5  # Or, in the thesis's way, if the cosine is this.

Times = list[tuple[float, float]]


class Passages(NamedTuple):
    """What formats 1 and 2 of the index kept in place of a description."""

    spans: Intervals
    textures: NDArray[np.float16]


class Soundtrack(NamedTuple):
    sounds: Sounds
    heard: Description | Passages


class _Match(NamedTuple):
    path: str
    score: float
    """From 0 to 1. Higher is closer."""
    times: Times
    """The start and the end of each part of the video that matches, in order."""


class Match(_Match):
    """It unpacks into three, and `is_good` says whether the likeness is more than chance."""

    is_good: bool = True


class Comparison(NamedTuple):
    of: Callable[[Soundtrack], tuple[float, Callable[[], Times]]]
    """A video's score, and a function that gives the times. Few videos need those."""
    good: float
    """The least score that is."""


def by_texture(queries: Sequence[Soundtrack], features: Features, _: Vocabulary) -> Comparison:
    """Each passage of each query finds its closest window, and the score is their cosines' root
    mean square. That rewards one shared event above a faint likeness throughout."""
    against = negatives(features.network)

    def placed(rows: NDArray[np.float16]) -> Frames:
        centred, projection = rows - against.centre, against.projection
        return unit(centred @ projection if projection.ndim == 2 else centred * projection)

    each = [np.array(list(_passages(placed, query.heard))) for query in queries]
    wanted = unit(np.vstack(each))
    weights = np.concatenate([np.full(len(own), 1 / len(own) / len(each)) for own in each])

    def score(cosines: Frames) -> float:
        return float(np.sqrt(np.square(cosines.max(axis=0)) @ weights))

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        if isinstance(heard := video.heard, Passages):  # They are taken to be all foreground.
            rows = np.tile(against.centre.astype(np.float16), (len(heard.textures), 1))
            rows[:, WHOLE], rows[:, FOREGROUND], rows[:, SHARES] = heard.textures, heard.textures, 0
            cosines = (placed(rows) @ wanted.T).clip(0, 1)
            return score(cosines), lambda: _joined(heard.spans, cosines.max(axis=1))
        directions = _steadied(placed(heard.rows), heard.peaks)
        cosines = (directions @ wanted.T).clip(0, 1) * np.exp(-classifier.faintness(heard) / 4)[
            :, None
        ]
        return score(cosines), lambda: _moments(heard, cosines)

    pieces = _steadied(placed(against.pieces), np.zeros(against.pieces.shape[:2], np.float32))
    chance = np.quantile((pieces @ wanted.T).max(axis=1), BY_CHANCE, axis=0)
    return Comparison(compare, score(chance[None].clip(0)))


def _passages(
    placed: Callable[[NDArray[np.float16]], Frames], heard: Description | Passages
) -> Iterator[Frames]:
    """The mean direction of each few seconds of one sound, where the query's foreground is loud."""
    assert isinstance(heard, Description)
    is_salient, directions = heard.peaks >= heard.peaks.max() - SALIENT_DB, placed(heard.rows)
    steady = _steadied(directions, heard.peaks)
    passage: list[int] = []
    for k in np.flatnonzero(is_salient).tolist():
        is_other = passage and unit(directions[passage].mean(axis=0)) @ steady[k] < SAME_SOUND
        if is_other or len(passage) == MAX_PASSAGE:
            yield directions[passage].mean(axis=0)
            passage = []
        passage.append(k)
    yield directions[passage].mean(axis=0)


def _steadied(directions: Frames, decibels: Frames) -> Frames:
    """Each window's with its neighbours', as far as their foreground is as loud."""
    totals = directions.copy()
    for lag in (1, 2):
        share = np.exp(-abs(decibels[..., lag:, None] - decibels[..., :-lag, None]) / 10)
        totals[..., lag:, :] += share * directions[..., :-lag, :]
        totals[..., :-lag, :] += share * directions[..., lag:, :]
    return unit(totals)


def _moments(heard: Description, cosines: Frames) -> Times:
    best = cosines.max(axis=0)
    fits = (cosines >= NEARLY_BEST * best)[:, best >= NEARLY_BEST * best.max()].any(axis=1)
    return [
        classifier.edges(heard, *run) for run in bridged(runs(fits), classifier.MAX_PAUSE).tolist()
    ]


def by_words(queries: Sequence[Soundtrack], _: Features, vocabulary: Vocabulary) -> Comparison:
    """The thesis's way: the cosine between the TF-IDF weights of their words."""
    wanted = sum(vocabulary.tf_idf(sounds, vocabulary.words(sounds)) for sounds, _ in queries)
    wanted /= np.linalg.norm(wanted)

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        words = vocabulary.words(video.sounds)
        shared = wanted * vocabulary.tf_idf(video.sounds, words)
        return float(shared.sum()), lambda: _joined(video.sounds.turns, shared[words])

    return Comparison(compare, SHARED_WORDS)


METHODS = {"texture": by_texture, "thesis": by_words}


def _joined(spans: Intervals, merits: Doubles | Frames) -> Times:
    """The best of them in seconds, with those that touch joined."""
    edges, counts = np.unique(spans[merits > NEARLY_BEST * merits.max()], return_counts=True)
    return [(seconds(a), seconds(b)) for a, b in edges[counts == 1].reshape(-1, 2).tolist()]
