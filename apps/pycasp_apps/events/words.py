"""The thesis's way to compare soundtracks (Gonina, 2013, sections 3.1 and 7.4).

A soundtrack is clustered as speakers are, with no speech detection. Each cluster is summarised as
a simplified supervector, and k-means makes those into words. A video is its TF-IDF weighted words.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import KMeans
from pycasp_apps.common.vectors import n_distinct
from pycasp_apps.diarization import thesis
from pycasp_apps.events.classifier import Doubles
from pycasp_apps.events.features import WINDOW_SECONDS
from pycasp_apps.speech.frames import RATE, Frames, Samples
from pycasp_apps.speech.masks import Intervals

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
