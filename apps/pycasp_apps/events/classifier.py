"""From a window's features to each label's log-odds, and from a run of those to a probability."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from pycasp_apps.events.description import DETAILS, FOREGROUND, SHARES, Features, foreground_shares
from pycasp_apps.events.perceptron import Perceptron, Rows
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask

Doubles = NDArray[np.float64]

NONE = "none"
LIKELY = 0.35
"""The least score of an event that is reported, unless a miss rate is given. F1 is best at a line
of half its own value (Lipton, Elkan and Naryanaswamy, 2014), and under talk that is 0.7 to 0.8."""

_SHARES_EMPHASIS = 3.0  # Two columns among hundreds would be lost in the noise.
_DETAILS_EMPHASIS = 1.5
_TRUST_IN_PLAIN, _SURE = 0.7, 0.3

USUAL_SIGMOID = np.array([1.0, -2.0])
_PRIOR = 5.0  # How hard a calibration is pulled towards that. It matters where clips are few.


class Classifier(NamedTuple):
    """Two perceptrons. One that has to see through talk and music tells clear sounds apart less
    well, so the other has a say as far as the window is all foreground."""

    mixed: Perceptron
    """It has learned from every copy of the clips, and from sound that is no event."""
    plain: Perceptron
    """It has learned only from those that are under nothing."""

    @classmethod
    def train(cls, rows: Rows, targets: Frames, is_plain: Mask, features: Features) -> "Classifier":
        mixed, plain = np.ones((2, rows.shape[1]), np.float32)
        mixed[SHARES] = _SHARES_EMPHASIS
        if features.network is None:
            plain[FOREGROUND] = 0
            mixed[DETAILS] = plain[DETAILS] = _DETAILS_EMPHASIS
        return cls(
            Perceptron.train(rows, targets, mixed),
            Perceptron.train(rows[is_plain], targets[is_plain], plain),
        )

    def odds(self, rows: Rows) -> Frames:
        """(windows, labels). Only `mixed` knows whether there is an event at all."""
        mixed, share = self.mixed.odds(rows), foreground_shares(rows)[:, None]
        both = mixed + _TRUST_IN_PLAIN * share * (self.plain.odds(rows) - mixed)
        excess = both.max(axis=1, keepdims=True) - mixed.max(axis=1, keepdims=True)
        # `plain` has never heard two events at once, so it may not overrule a sure second one.
        both -= excess.clip(0)
        return np.where(mixed > _SURE, both.clip(_SURE), both)


class Calibration(NamedTuple):
    """Learned from what was found in clips that were held out, and in sound that is no event."""

    sigmoid: Doubles
    """(slope, offset), from an event's evidence to the probability that it is there."""
    for_cover: Doubles
    """The evidence that is added under speech or music. It is mostly less than nothing."""
    evidences: Doubles
    """Of the clips that were given the right label, in order."""

    @classmethod
    def fit(cls, cases: Doubles) -> "Calibration":
        """By logistic regression. A case is a row: evidence, cover, whether it is right, weight."""
        from scipy.optimize import minimize  # Slow to import, and only training needs it.

        evidences, covers, truths, weights = cases.T
        x, usual = np.column_stack([evidences, np.ones(len(cases)), covers]), [*USUAL_SIGMOID, 0]

        def loss(own: Doubles) -> tuple[float, Doubles]:
            odds, pull = x @ own, _PRIOR * (own - usual)
            value = weights @ (np.logaddexp(0, odds) - truths * odds) + pull @ (own - usual) / 2
            return value, weights * (expit(odds) - truths) @ x + pull

        best = minimize(loss, usual, jac=True, bounds=[(0.1, None), *[(None, None)] * 2]).x
        return cls(best[:2], best[2:] / best[0], np.empty(0))

    def score(self, evidence: float) -> float:
        return round(float(expit(self.sigmoid @ [evidence, 1])), 4)

    def threshold(self, miss_rate: float | None) -> float:
        """The least evidence. A new clip falls below the k-th of n with probability k / (n + 1)."""
        if miss_rate is None:
            return float((logit(LIKELY) - self.sigmoid[1]) / self.sigmoid[0])
        if not (isinstance(miss_rate, int | float | np.floating) and 0 <= miss_rate < 1):
            raise ValueError(f"miss_rate must be from 0 to under 1, as in 0.05, not {miss_rate!r}.")
        known = np.append(self.evidences.min(initial=0) - 10, self.evidences)
        return float(np.interp(miss_rate * len(known), np.arange(len(known)), known))


class Model(NamedTuple):
    labels: tuple[str, ...]
    features: Features
    classifier: Classifier
    calibration: Calibration
    confusion: NDArray[np.int64]
    """Of the cross-validation: a row for each true label."""
    n_folds: int

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())
