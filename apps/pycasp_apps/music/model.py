"""The space in which songs are compared (Gonina, 2013, section 3.1.3).

A song is the means of a background model, MAP-adapted to its frames, followed by any summary. The
library's mean song is subtracted, and two songs are scored by the cosine between what is left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycasp import GMM
from pycasp.gmm import n_distinct
from pycasp_apps.common.numerics import kl_scales, mean_shifts, unit
from pycasp_apps.music.features import Features, Floats, evenly

N_COMPONENTS = 64
RELEVANCE = 8.0

_TRAINING_FRAMES, _MIN_FRAMES_PER_COMPONENT = 100_000, 8
# Each part of a vector gets this much variance, or 1, however many numbers it has.
_WEIGHTS = {"supervector": 2, "covariance": 2, "spectrum": 2}
_IN_ONE_UNIT = ("supervector", "covariance")  # The other parts' columns are standardised too.
_MIN_DEVIATION = 0.02  # Any less is an accident of a very small library.
_MAX_DIRECTIONS = 128
_RIDGE = 0.1  # As a share of the mean variance along the five strongest directions.
_BETWEEN_SONGS = 0.35  # The weight of how songs differ, beside how their halves do.

_OWN_ARRAYS = "deviations", "centre", "scales", "directions", "gains"


class Adapted(NamedTuple):
    """A song's statistics under a model. Those of several songs can be pooled."""

    counts: Floats
    """(components,): how many of its frames each accounts for."""
    vector: Floats
    """Centred, but not yet of unit length."""


@dataclass(frozen=True)
class Model:
    background: GMM
    """It models frames that have been divided by `deviations`."""
    deviations: Floats
    centre: Floats
    scales: Floats
    directions: Floats
    """(K, length): orthonormal nuisance directions, which say little about style."""
    gains: Floats
    """(K,): the factor by which a vector is shrunk along each of those directions."""

    @classmethod
    def learn(cls, songs: Sequence[Features], summary: dict[str, int]) -> "Model":
        """`summary` names the parts of the songs' summaries, and gives their lengths."""
        frames = np.concatenate([evenly(s.frames, _TRAINING_FRAMES // len(songs)) for s in songs])
        deviations = frames.std(axis=0).clip(min=_MIN_DEVIATION)
        room = len(frames) // _MIN_FRAMES_PER_COMPONENT + 1
        n_components = n_distinct(frames, min(N_COMPONENTS, room))
        background = GMM(n_components, frames.shape[1], variance_floor=1e-2)
        background.train(frames / deviations, max_em_iters=20)

        rows = np.array([_adapt(background, deviations, song).vector for song in songs])
        n_means = n_components * frames.shape[1]
        scales = _scales(rows, {"supervector": n_means, **summary})
        centre = rows.mean(axis=0)
        drifts = np.pad([song.drift for song in songs], [(0, 0), (n_means, 0)])
        # Without a summary, this is the thesis's plain supervector.
        changes = np.vstack([drifts, _BETWEEN_SONGS * (rows - centre)]) if summary else rows[:0]
        return cls(background, deviations, centre, scales, *_damping(changes * scales))

    def adapt(self, song: Features) -> Adapted:
        counts, row = _adapt(self.background, self.deviations, song)
        return Adapted(counts, self._normalised(row))

    def pool(self, songs: Sequence[Adapted]) -> Floats:
        """The vector of the background adapted to all these songs' frames at once."""
        if len(songs) == 1:
            return songs[0].vector
        counts, vectors = (np.array(column) for column in zip(*songs, strict=True))
        rows = self._stretched(vectors, np.reciprocal(self.gains)) / self.scales + self.centre
        shares = (counts + RELEVANCE) / (counts.sum(axis=0) + RELEVANCE)
        shares = shares.repeat(self.background.n_features, axis=1)
        n_means = shares.shape[1]
        means = (rows[:, :n_means] * shares).sum(axis=0)
        return self._normalised(np.append(means, rows[:, n_means:].mean(axis=0)))

    def arrays(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OWN_ARRAYS}
        return self.background.get_parameters()._asdict() | own

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Model":
        weights, means, covars = (arrays[name] for name in ("weights", "means", "covars"))
        background = GMM(len(means), means.shape[1], (weights, means, covars))
        return cls(background, **{name: arrays[name] for name in _OWN_ARRAYS})

    def _normalised(self, row: Floats) -> Floats:
        return self._stretched((row - self.centre) * self.scales, self.gains)

    def _stretched(self, rows: Floats, gains: Floats) -> Floats:
        return np.asarray(rows + (rows @ self.directions.T * (gains - 1)) @ self.directions)


def _adapt(background: GMM, deviations: Floats, song: Features) -> Adapted:
    """The song's counts, and its supervector and summary before they are centred and scaled."""
    stats = background.statistics(song.frames / deviations)
    counts = stats.counts[:, None]
    sums = stats.first + counts * (stats.origin - background.get_parameters().means)
    supervector = mean_shifts(sums, counts, RELEVANCE).ravel() * kl_scales(background)
    row = np.concatenate([supervector, song.summary], dtype=np.float32)
    return Adapted(stats.counts.astype(np.float32), row)


def _scales(rows: Floats, parts: dict[str, int]) -> Floats:
    scales = []
    columns = np.split(rows.var(axis=0), np.cumsum(list(parts.values()))[:-1])
    for name, variances in zip(parts, columns, strict=True):
        if name in _IN_ONE_UNIT:
            totals = np.full(len(variances), max(variances.sum(), _MIN_DEVIATION**2))
        else:
            totals = variances.clip(min=_MIN_DEVIATION**2) * len(variances)
        scales.append(np.sqrt(_WEIGHTS.get(name, 1) / totals))
    return np.concatenate(scales, dtype=np.float32)


def _damping(changes: Floats) -> tuple[Floats, Floats]:
    """The strongest directions of these rows, and gains that even them out.

    It is within-class covariance normalisation (Hatch et al., 2006), with each song as a class:
    what changes between the halves of one song, such as its key, is not what makes its style.
    """
    if not changes.any():
        return changes[:0], np.empty(0, np.float32)
    wide = changes.astype(np.float64)
    variances, mixtures = (part[..., ::-1] for part in np.linalg.eigh(wide @ wide.T))
    count = min((variances > 1e-6 * variances[0]).sum(), _MAX_DIRECTIONS)
    gains = 1 / np.sqrt(1 + variances[:count] / (_RIDGE * variances[:5].mean()))
    return unit(mixtures[:, :count].T @ wide), gains.astype(np.float32)
