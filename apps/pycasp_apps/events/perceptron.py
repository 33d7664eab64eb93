"""A perceptron with one hidden layer, and a yes or no for each label.

So a window may have two labels, or none. An SVM for each label was as accurate on ESC-10, and took
several times as long to train.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from pycasp_apps.speech.frames import Frames

Rows = NDArray[np.float16]

_WIDTH, _BATCH = 256, 256
_EPOCHS, _MIN_STEPS, _MAX_STEPS = 14, 150, 4000
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP = 4e-3, 1.5, 30
_NOISE = 0.8  # Added to the inputs, in their deviations, so that no few features are relied on.
_NO, _YES = np.float32(0.002), np.float32(0.98)  # What they are trained towards.


class Perceptron(NamedTuple):
    hidden: Frames
    hidden_bias: Frames
    last: Frames
    last_bias: Frames

    @classmethod
    def train(cls, rows: Rows, targets: Frames, emphasis: Frames) -> "Perceptron":
        """By AdamW. A target is 1, 0, or NaN where that is not known. `emphasis` is each column's
        deviation beside the noise, and a column with none is not read."""
        z = rows[:, (used := np.flatnonzero(emphasis))].astype(np.float32)
        centre, unit = z.mean(axis=0), z.std(axis=0)
        unit += 0.01 * unit.mean() + 1e-12  # Or one that barely varies would rule the rest.
        unit /= emphasis[used]
        z -= centre
        z /= unit
        is_known, wanted = ~np.isnan(targets), np.where(targets == 1, _YES, _NO)

        rng, (n_rows, n_features), n_labels = np.random.default_rng(0), z.shape, targets.shape[1]
        weights = [
            rng.standard_normal((n_features, _WIDTH), np.float32) * n_features**-0.5,
            np.zeros(_WIDTH, np.float32),
            np.zeros((_WIDTH, n_labels), np.float32),
            np.full(n_labels, -2, np.float32),
        ]
        moments = [np.zeros((2, *each.shape), np.float32) for each in weights]
        noise = rng.standard_normal((16 * _BATCH, n_features), np.float32) * _NOISE
        # A label with few rows is still seen often.
        chances = 1 + (targets == 1) @ (0.03 * n_rows / (targets == 1).sum(axis=0).clip(1))
        n_steps = min(max(_EPOCHS * n_rows // _BATCH, _MIN_STEPS), _MAX_STEPS)
        for step, chosen in enumerate(
            rng.choice(n_rows, (n_steps, _BATCH), p=chances / chances.sum())
        ):
            x = z[chosen] + noise[rng.integers(15 * _BATCH) :][:_BATCH]
            hidden = np.maximum(x @ weights[0] + weights[1], 0)
            errors = (expit(hidden @ weights[2] + weights[3]) - wanted[chosen]) * is_known[chosen]
            back = errors @ weights[2].T * (hidden > 0)
            gradients = x.T @ back, back.sum(axis=0), hidden.T @ errors, errors.sum(axis=0)
            rate = _LEARNING_RATE * min((step + 1) / _WARM_UP, 1 - step / n_steps)
            for own, (mean, square), gradient in zip(weights, moments, gradients, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient * gradient - square)
                own *= 1 - rate * _WEIGHT_DECAY * (own.ndim > 1)
                own -= rate * mean / (np.sqrt(square) + 1e-4)
        first = np.zeros((len(emphasis), _WIDTH), np.float32)
        first[used] = weights[0] / unit[:, None]
        return cls(first, weights[1] - centre @ first[used], *weights[2:])

    def odds(self, rows: Rows) -> Frames:
        """(windows, labels)."""
        hidden = rows.astype(np.float32) @ self.hidden + self.hidden_bias
        return np.asarray(np.maximum(hidden, 0) @ self.last + self.last_bias)
