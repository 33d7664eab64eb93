"""An SVM on windows' textures, whose decisions are averaged over a sound and calibrated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from pycasp.svm import SVM, fit_sigmoid
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask

Doubles = NDArray[np.float64]
Codes = NDArray[np.int64]
"""Places in a list of labels."""

COST = 10.0  # With gamma at 1/D, the usual setting for standardised columns. Neither was tuned.
MIN_UNIT = 0.01  # Keeps a column that barely varies in training from ruling the distances.

_ROWS_AT_ONCE = 512


NONE = "none"

# Far from every example, an SVM's margin is only its bias. So a sound is none at this many times
# the distance of the farthest clip that was held out.
TOO_FAR = 3.0


class Example(NamedTuple):
    """A labelled clip's textures, and those of a noisy copy that teaches it to ignore noise."""

    rows: Frames
    noisy_rows: Frames


class Prediction(NamedTuple):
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

    def predict(self, window_scores: WindowScores) -> Prediction:
        mean = WindowScores(*(part.mean(axis=0, keepdims=True) for part in window_scores))
        (margins,), (distances,) = mean.margins(), mean.distances
        best = margins.argmax()
        return Prediction(int(self.codes[best]), float(margins[best]), float(distances[best]))


class Calibration(NamedTuple):
    """Learned from the predictions on clips that were held out."""

    sigmoid: Doubles
    """(slope, offset), from a margin to the probability that the label is right."""
    typicalities: Doubles
    """Of the right predictions, in order."""
    farthest: Doubles
    """The greatest distance, or 1, which is that of an average row from the mean."""

    @classmethod
    def fit(cls, predictions: Sequence[Prediction], is_right: Mask) -> "Calibration":
        """Platt's (1999) method, whose smoothed targets keep a few clips from giving certainty."""
        _, margins, distances = np.array(predictions).reshape(-1, 3).T
        typicalities = np.array([prediction.typicality for prediction in predictions])
        # One more case, a tie that is right half of the time, gives a slope even with no errors.
        weights = np.append(np.ones(len(margins)), [0.5, 0.5])
        sigmoid = fit_sigmoid([*margins, 0, 0], [*is_right, True, False], weights)
        return cls(np.array(sigmoid), np.sort(typicalities[is_right]), distances.max(initial=1))

    def score(self, margin: float) -> float:
        return float(expit(self.sigmoid @ [margin, 1]))

    def threshold(self, miss_rate: float) -> float:
        """A new clip falls below the k-th of n with probability k / (n + 1)."""
        if not (isinstance(miss_rate, int | float | np.floating) and 0 <= miss_rate < 1):
            raise ValueError(f"miss_rate must be from 0 to under 1, as in 0.05, not {miss_rate!r}.")
        known = np.append([0], self.typicalities)
        return float(np.interp(miss_rate * len(known), np.arange(len(known)), known))


class Model(NamedTuple):
    labels: tuple[str, ...]
    classifier: Classifier
    calibration: Calibration
    confusion: NDArray[np.int64]
    """Of the cross-validation: a row for each true label."""
    n_folds: int

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())

    def judge(self, window_scores: WindowScores, threshold: float) -> tuple[str, float]:
        """A label or `NONE`, and the score of the likeliest label."""
        prediction = self.classifier.predict(window_scores)
        is_too_far = prediction.distance > TOO_FAR * self.calibration.farthest
        is_known = (0 if is_too_far else prediction.typicality) >= threshold
        score = round(self.calibration.score(prediction.margin), 4)
        return self.labels[prediction.code] if is_known else NONE, score
