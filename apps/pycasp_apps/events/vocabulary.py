"""What is learned from a whole collection: its words for sounds, and the scale of its textures."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import KMeans
from pycasp_apps.events.classifier import MIN_UNIT, Doubles
from pycasp_apps.events.soundtrack import Passages, Sounds, Soundtrack
from pycasp_apps.events.texture import N_FEATURES
from pycasp_apps.speech.frames import Frames

# Words grow as the root of the clusters. These bounds keep the time to learn them linear.
MAX_WORDS, MAX_STEPS = 256, 30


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
