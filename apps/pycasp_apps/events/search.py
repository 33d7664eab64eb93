"""Search by example: describe each soundtrack, learn a vocabulary, and compare with a query.

As in Gonina's thesis (sections 3.1 and 7.4), a soundtrack is clustered as speakers are, with no
speech detection. Each cluster is summarised as a simplified supervector, and k-means makes those
into words. Beside that, each unbroken passage of a cluster gets a texture.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import KMeans
from pycasp_apps.diarization import thesis
from pycasp_apps.events.classifier import MIN_UNIT, Doubles
from pycasp_apps.events.features import (
    N_FEATURES,
    SILENT,
    WINDOW,
    WINDOW_SECONDS,
    audible,
    powers,
    salient_windows,
    seconds,
    stretches,
    textures,
)
from pycasp_apps.speech.frames import RATE, Frames, Source, at_16_khz
from pycasp_apps.speech.masks import Intervals

_LFCC: dict[str, Any] = {"n_coefficients": 20, "include_c0": True, "deltas": 2}  # The thesis's 60.
MAX_PIECE = 30_000  # Frames. Every five minutes get 16 clusters of their own.
FRAMES_PER_CLUSTER = 250  # At the start. Events are shorter than turns of speech.
MIN_PASSAGE, MAX_PASSAGE = 100, 700  # Frames.


# Words grow as the root of the clusters. These bounds keep the time to learn them linear.
MAX_WORDS, MAX_STEPS = 256, 30


NEARLY_BEST = 0.75  # A part of a video matches if it has this share of the best part's merit.


class Sounds(NamedTuple):
    """The clusters."""

    supervectors: Frames
    """(K, 120): the weighted sums of a GMM's means, and of its variances."""
    turns: Intervals
    """They cover the recording, in order."""
    owners: NDArray[np.int64]
    """Each turn's cluster."""


class Passages(NamedTuple):
    """The audible parts of the turns."""

    spans: Intervals
    textures: NDArray[np.float16]


class Soundtrack(NamedTuple):
    sounds: Sounds
    passages: Passages


def soundtrack(source: Source, rate: int | None = None) -> Soundtrack:
    sound = at_16_khz(source, rate)
    samples = sound if isinstance(sound, np.ndarray) else pycasp.load_audio(sound, RATE)
    power = powers(samples, RATE)
    if not (active := audible(power)).any():
        raise ValueError(SILENT)
    lfcc = partial(pycasp.lfcc, rate=RATE, window_seconds=WINDOW_SECONDS, **_LFCC)
    sounds: Sounds = pycasp.Pipeline(lfcc, cluster)(samples)
    spans = np.array(list(_passages(stretches(active), sounds.turns[1:, 0])))
    windows = [salient_windows(power, active, a, b, WINDOW) for a, b in spans.tolist()]
    counts = np.array([len(own) for own in windows])
    sums = np.add.reduceat(textures(power, np.concatenate(windows)), counts.cumsum() - counts)
    return Soundtrack(sounds, Passages(spans, (sums / counts[:, None]).astype(np.float16)))


def cluster(features: Frames) -> Sounds:
    supervectors, turns, offset = [], [], 0
    for frames in np.array_split(features, -(-len(features) // MAX_PIECE)):
        n_first = min(max(len(frames) // FRAMES_PER_CLUSTER, 1), thesis.CLUSTERS)
        centre, unit = thesis.standard_units(frames)
        for found in thesis.find_clusters(frames, n_first, None, 1, n_first):
            weights, means, variances = found.model.get_parameters()
            supervectors.append([*weights @ means * unit + centre, *weights @ variances * unit**2])
            turns.append(found.intervals + offset)
        offset += len(frames)
    owners, joined = np.arange(len(turns)).repeat([len(own) for own in turns]), np.vstack(turns)
    order = joined[:, 0].argsort()
    return Sounds(np.array(supervectors, np.float32), joined[order], owners[order])


def _passages(active: Intervals, changes: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """These stretches, cut where the cluster changes, into parts of a useful length."""
    for start, stop in active.tolist():
        cuts = [start]
        for change in changes[changes.searchsorted(start) : changes.searchsorted(stop)].tolist():
            if cuts[-1] + MIN_PASSAGE <= change <= stop - MIN_PASSAGE:
                cuts.append(change)
        for first, last in itertools.pairwise([*cuts, stop]):
            n_parts = -(-(last - first) // MAX_PASSAGE)
            yield from itertools.pairwise(np.linspace(first, last, n_parts + 1, dtype=int).tolist())


class Vocabulary(NamedTuple):
    sound_scale: Frames
    """(2, 120): each column's mean and deviation."""
    centres: Doubles
    """Of the words, in those units."""
    rarities: Doubles
    """Each word's inverse document frequency."""
    texture_scale: Frames

    @classmethod
    def learn(cls, videos: Iterable[Soundtrack], n_words: int | None) -> "Vocabulary":
        """In one pass over at least one video, of which only the supervectors are kept."""
        parts, moments = [], np.zeros((3, N_FEATURES))
        for sounds, passages in videos:
            parts.append(_points(sounds))
            textures = passages.textures.astype(float)
            moments += [(textures**power).sum(axis=0) for power in range(3)]
        means, squares = moments[1:] / moments[0]
        texture_scale = _scale(means, squares - means**2)

        points = np.vstack(parts)
        sound_scale = _scale(points.mean(axis=0, dtype=float), points.var(axis=0, dtype=float))
        points = (points - sound_scale[0]) / sound_scale[1]
        wanted = n_words or min(round(2 * math.sqrt(len(points))), MAX_WORDS)
        kmeans = KMeans(min(wanted, len(np.unique(points, axis=0))))
        kmeans.train(points, max_iters=MAX_STEPS)
        assert kmeans.centers is not None

        words = np.split(kmeans.predict(points), np.cumsum([len(part) for part in parts[:-1]]))
        users = np.bincount(np.concatenate(list(map(np.unique, words))), None, kmeans.n_clusters)
        rarities = np.log((len(parts) + 1) / users.clip(1))
        return cls(sound_scale, kmeans.centers, rarities, texture_scale)

    def words(self, sounds: Sounds) -> NDArray[np.int64]:
        """One for each turn."""
        points = (_points(sounds) - self.sound_scale[0]) / self.sound_scale[1]
        return KMeans(len(self.centres), centers=self.centres).predict(points)[sounds.owners]

    def tf_idf(self, sounds: Sounds, words: NDArray[np.int64]) -> Doubles:
        """A unit vector. A word's frequency is the time for which it is heard."""
        frames = np.bincount(words, np.diff(sounds.turns).ravel(), len(self.centres))
        weights = frames * self.rarities
        return np.asarray(weights / np.linalg.norm(weights))

    def directions(self, passages: Passages) -> Frames:
        """Each texture's, from the collection's mean. One that lies at the mean has length 0."""
        z = (passages.textures - self.texture_scale[0]) / self.texture_scale[1]
        return np.asarray(z / np.linalg.norm(z, axis=1, keepdims=True).clip(1e-6))


def _points(sounds: Sounds) -> Frames:
    """Variances span many decades, so k-means is given their logarithms."""
    means, variances = np.hsplit(sounds.supervectors, 2)
    return np.hstack([means, np.log(variances + 1e-4)])


def _scale(means: Doubles, variances: Doubles) -> Frames:
    return np.array([means, np.sqrt(variances.clip(MIN_UNIT**2))], np.float32)


Comparison = Callable[[Soundtrack], tuple[float, Intervals]]
"""From a video to its score, and the frames that match."""


class Match(NamedTuple):
    path: str
    score: float
    """From 0 to 1. Higher is closer."""
    times: list[tuple[float, float]]
    """The start and the end of each part of the video that matches, in order."""


def by_texture(query: Soundtrack, vocabulary: Vocabulary) -> Comparison:
    """Each of the query's passages finds its closest, and their cosines' root mean square is the
    score. That rewards one shared event above a faint likeness throughout."""
    wanted = vocabulary.directions(query.passages)

    def compare(video: Soundtrack) -> tuple[float, Intervals]:
        cosines = (wanted @ vocabulary.directions(video.passages).T).clip(0, 1)
        score = np.sqrt(np.square(cosines.max(axis=1)).mean())
        return float(score), _best(video.passages.spans, cosines.max(axis=0))

    return compare


def by_words(query: Soundtrack, vocabulary: Vocabulary) -> Comparison:
    """The thesis's way: the cosine between the TF-IDF weights of their words."""
    wanted = vocabulary.tf_idf(query.sounds, vocabulary.words(query.sounds))

    def compare(video: Soundtrack) -> tuple[float, Intervals]:
        words = vocabulary.words(video.sounds)
        shared = wanted * vocabulary.tf_idf(video.sounds, words)
        return float(shared.sum()), _best(video.sounds.turns, shared[words])

    return compare


METHODS = {"texture": by_texture, "thesis": by_words}


def times(spans: Intervals) -> list[tuple[float, float]]:
    """In seconds, with those that touch joined."""
    edges, counts = np.unique(spans, return_counts=True)
    return [(seconds(a), seconds(b)) for a, b in edges[counts == 1].reshape(-1, 2).tolist()]


def _best(spans: Intervals, merits: Doubles) -> Intervals:
    return np.asarray(spans[merits > NEARLY_BEST * merits.max()])
