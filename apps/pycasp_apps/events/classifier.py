"""An SVM on windows' textures, whose decisions are averaged over a sound."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import SVM
from pycasp_apps.events.examples import Example
from pycasp_apps.speech.frames import Frames

Doubles = NDArray[np.float64]
Codes = NDArray[np.int64]
"""Places in a list of labels."""

COST = 10.0  # With gamma at 1/D, the usual setting for standardised columns. Neither was tuned.
MIN_UNIT = 0.01  # Keeps a column that barely varies in training from ruling the distances.

_ROWS_AT_ONCE = 512


class Verdict(NamedTuple):
    code: int
    margin: float
    """By how much that class beats its closest rival."""
    distance: float
    """From that class's own examples."""

    @property
    def typicality(self) -> float:
        """It is low for a strange sound."""
        return max(self.margin, 0) / self.distance


class WindowScores(NamedTuple):
    """A row for each window. The columns are those of `Classifier.codes`, or of their pairs."""

    decisions: Doubles
    distances: Doubles
    """The mean square by which a feature differs from that of the nearest support vector."""

    def margins(self) -> Doubles:
        """Each class's worst decision against another."""
        n, k = self.distances.shape
        table, (first, second) = np.full((n, k, k), np.inf), np.triu_indices(k, 1)
        table[:, first, second], table[:, second, first] = self.decisions, -self.decisions
        return np.asarray(table.min(axis=2))

    def of(self, windows: NDArray[np.int64]) -> "WindowScores":
        return WindowScores(self.decisions[windows], self.distances[windows])


class Classifier(NamedTuple):
    centre: Frames
    unit: Frames
    svm: SVM
    support_codes: Codes

    @classmethod
    def train(cls, examples: Sequence[Example], codes: Codes) -> "Classifier":
        rows = np.vstack([part for example in examples for part in example])
        y = codes.repeat([sum(map(len, example)) for example in examples])
        centre, unit, svm = rows.mean(axis=0), rows.std(axis=0).clip(MIN_UNIT), SVM()
        svm.train((rows - centre) / unit, y, cost=COST, class_weight="balanced")
        return cls(centre, unit, svm, y[svm.support])

    @property
    def codes(self) -> Codes:
        return self.svm.classes

    def score_windows(self, rows: Frames) -> WindowScores:
        z, vectors = (rows - self.centre) / self.unit, self.svm.get_support_vectors()
        decisions = self.svm.decision_function(z)
        if decisions.ndim == 1:  # With two classes it is positive for the second.
            decisions = -decisions[:, None]
        firsts, norms = self.support_codes.searchsorted(self.codes), np.square(vectors).sum(axis=1)
        nearest = [
            np.minimum.reduceat(norms - 2 * part @ vectors.T, firsts, axis=1)
            for part in np.array_split(z, len(z) // _ROWS_AT_ONCE + 1)
        ]
        squares = np.vstack(nearest) + np.square(z).sum(axis=1, keepdims=True)
        return WindowScores(decisions, (squares / z.shape[1]).clip(1e-3))

    def verdict(self, window_scores: WindowScores) -> Verdict:
        mean = WindowScores(*(part.mean(axis=0, keepdims=True) for part in window_scores))
        (margins,), (distances,) = mean.margins(), mean.distances
        best = margins.argmax()
        return Verdict(int(self.codes[best]), float(margins[best]), float(distances[best]))
