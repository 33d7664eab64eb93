"""How unlike its label's training clips a sound is.

A perceptron only learns what tells its labels from each other and from the negatives. So it takes
waves for rain, if it has never heard waves. The nearest neighbours of a sound do notice that it is
new (Sun, Ming, Zhu and Li, 2022). They are found in the space that search uses, where talk, rooms
and codecs count for little.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.common.numerics import unit
from pycasp_apps.events.augmentation import Negatives, projected
from pycasp_apps.events.features import Rows
from pycasp_apps.speech.frames import Frames, Mask

Codes = NDArray[np.int64]
"""Places in a list of labels, or of folds."""

_NEIGHBOURS = 10  # A clip has up to 17 exemplars, so one like clip is enough.
_USUAL_LIKENESS, _PRIOR_EXEMPLARS = 0.5, 5  # For a label with few clips, or all in one fold.


class Exemplars(NamedTuple):
    """The mean direction of each training clip, and of each of its degraded copies."""

    centre: Frames
    projection: Frames
    """These two are the negatives', which take long to compute for a user's network."""
    points: NDArray[np.float16]
    codes: Codes
    usual: Frames
    """For each label, how like its exemplars a new clip of that label tends to be."""

    @classmethod
    def empty(cls) -> "Exemplars":
        """No sound is new to a model that has none."""
        nothing = np.empty(0, np.float32)
        return cls(nothing, nothing, nothing.astype(np.float16), nothing.astype(np.int64), nothing)

    @classmethod
    def of(
        cls, sounds: Sequence[Rows], codes: Codes, folds: Codes, negatives: Negatives
    ) -> "Exemplars":
        space = negatives.centre, negatives.projection
        points = unit(np.array([projected(rows, *space).mean(axis=0) for rows in sounds]))
        totals = np.full(codes.max() + 1, _USUAL_LIKENESS * _PRIOR_EXEMPLARS, np.float32)
        counts = np.full_like(totals, _PRIOR_EXEMPLARS)
        for code, fold in np.unique([codes, folds], axis=1).T:
            own, others = (
                points[(codes == code) & fits] for fits in (folds == fold, folds != fold)
            )
            if len(others):
                totals[code] += _likeness(own, others).sum()
                counts[code] += len(own)
        return cls(*space, points.astype(np.float16), codes, np.divide(totals, counts, dtype="f4"))

    def only(self, kept: Mask) -> "Exemplars":
        return self._replace(points=self.points[kept], codes=self.codes[kept])

    def novelty(self, rows: Rows, decibels: Frames, code: int) -> float:
        """0 for a usual sound of the label, and up to about 0.5 for one of another kind.

        It is never negative, since plain noise is more like every clip of rain than rain is. The
        louder a window's foreground is, the more the window counts.
        """
        if not (own := self.codes == code).any():
            return 0.0
        weights = 10 ** ((decibels[None] - decibels.max()) / 20)
        point = unit(weights @ projected(rows, self.centre, self.projection))
        (likeness,) = _likeness(point, self.points[own].astype(np.float32))
        return max(float(self.usual[code] - likeness), 0)


def _likeness(points: Frames, others: Frames) -> Frames:
    """Each point's mean cosine with its nearest among the others."""
    return np.asarray(np.sort(points @ others.T, axis=1)[:, -_NEIGHBOURS:].mean(axis=1))
