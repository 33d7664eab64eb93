"""The event model, and how it turns a recording's description into events.

Two perceptrons give each label's log-odds in each window. Each label is followed through the
windows on its own, so events may overlap. A run of windows with high enough log-odds is a
candidate. Its evidence is the mean log-odds of its better half, plus the logarithm of its length,
less a penalty for being unlike the label's clips. The model's calibration turns that evidence
into a probability.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d
from scipy.special import expit, logit

from pycasp_apps.common.numerics import Perceptron
from pycasp_apps.events.features import (
    FINE,
    FOREGROUND,
    SHARES,
    SILENCE,
    WINDOW,
    Description,
    Features,
    Rows,
    foreground_shares,
    in_windows,
    seconds,
)
from pycasp_apps.events.novelty import Exemplars
from pycasp_apps.speech.frames import Frames, Mask, bridged, runs

Doubles = NDArray[np.float64]

_WIDTH, _BATCH = 256, 256
_EPOCHS, _MIN_STEPS, _MAX_STEPS = 14, 150, 4000
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP = 4e-3, 1.5, 30
_NOISE = 0.8  # Added to the inputs, in their deviations, so that no few features are relied on.
_NO, _YES = np.float32(0.002), np.float32(0.98)  # Smoothed targets.


def train_perceptron(rows: Rows, targets: Frames, emphasis: Frames) -> Perceptron:
    """Train by AdamW. Each label has a sigmoid, so a window may have any number of labels.

    A target is 1, 0, or NaN if it is unknown. Each column is scaled to a deviation of its
    `emphasis`, and is ignored if that is 0.
    """
    z = rows[:, (used := np.flatnonzero(emphasis))].astype(np.float32)
    centre, unit = z.mean(axis=0), z.std(axis=0)
    unit += 0.01 * unit.mean() + 1e-12  # A column that barely varies must not dominate.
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
    batches = rng.choice(n_rows, (n_steps, _BATCH), p=chances / chances.sum())
    for step, chosen in enumerate(batches):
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
    return Perceptron(first, weights[1] - centre @ first[used], *weights[2:])


NONE = "none"
_MIN_SCORE = 0.35
"""The least score that is reported, unless a miss rate is given. The best threshold for F1 is half
of the best F1 (Lipton, Elkan and Naryanaswamy, 2014), which under talk is 0.7 to 0.8."""

_SHARES_EMPHASIS = 3.0  # Two columns among hundreds would be lost in the noise.
_FINE_EMPHASIS = 1.5
_PLAIN_WEIGHT, _CONFIDENT_LOGIT = 0.7, 0.3

_DEFAULT_SIGMOID = np.array([1.0, -2.0])
_PRIOR = 5.0  # The pull towards the default sigmoid, which matters when clips are few.

# Sounds of unknown kinds seldom have this much evidence for one of a few labels. It was found by
# leaving half of ESC-10's kinds out in turn. A user's own labels cannot tell it: five that are
# unlike each other say nothing of a sixth that resembles one. More labels lower all evidence.
_BEYOND_UNKNOWN_KINDS, _FEW_LABELS, _LESS_BY_LOG_LABELS = 2.7, 5, 1.5
_KNOWN_MISSED, _WAIVED_BY_COVER = 0.15, 0.5


class Classifier(NamedTuple):
    """Two perceptrons. Training on mixtures makes one robust, but less exact on clear sounds. So
    the other's weight grows with the foreground's share of the window."""

    mixed: Perceptron
    """It is trained on every copy of the clips, and on the negatives."""
    plain: Perceptron
    """It is trained only on those that have no speech, music or second event mixed in."""
    exemplars: Exemplars

    @classmethod
    def train(
        cls, rows: Rows, targets: Frames, is_plain: Mask, features: Features, exemplars: Exemplars
    ) -> "Classifier":
        mixed, plain = np.ones((2, rows.shape[1]), np.float32)
        mixed[SHARES] = _SHARES_EMPHASIS
        if features.network is None:
            plain[FOREGROUND] = 0
            mixed[FINE] = plain[FINE] = _FINE_EMPHASIS
        return cls(
            train_perceptron(rows, targets, mixed),
            train_perceptron(rows[is_plain], targets[is_plain], plain),
            exemplars,
        )

    def logits(self, rows: Rows) -> Frames:
        """(windows, labels). Only `mixed` knows whether there is an event at all."""
        mixed, share = self.mixed.logits(rows), foreground_shares(rows)[:, None]
        both = mixed + _PLAIN_WEIGHT * share * (self.plain.logits(rows) - mixed)
        excess = both.max(axis=1, keepdims=True) - mixed.max(axis=1, keepdims=True)
        # `plain` is not trained on overlapping events, so it may not overrule a sure second one.
        both -= excess.clip(0)
        return np.where(mixed > _CONFIDENT_LOGIT, both.clip(_CONFIDENT_LOGIT), both)


class Calibration(NamedTuple):
    """It is fitted to the candidates in held-out clips and in the negatives."""

    sigmoid: Doubles
    """(slope, offset), from an event's evidence to the probability that it is there."""
    for_cover: Doubles
    """The evidence added for each unit of a candidate's `cover`. It may be negative."""
    evidences: Doubles
    """The sorted evidence of the held-out clips that were given the right label."""

    @classmethod
    def fit(cls, cases: Doubles) -> "Calibration":
        """Logistic regression. Each row is evidence, cover, whether it is right, and a weight."""
        from scipy.optimize import minimize  # Slow to import, and only training needs it.

        evidences, covers, truths, weights = cases.T
        x = np.column_stack([evidences, np.ones(len(cases)), covers])
        default = [*_DEFAULT_SIGMOID, 0]

        def loss(own: Doubles) -> tuple[float, Doubles]:
            logits, pull = x @ own, _PRIOR * (own - default)
            cost = weights @ (np.logaddexp(0, logits) - truths * logits)
            return cost + pull @ (own - default) / 2, weights * (expit(logits) - truths) @ x + pull

        best = minimize(loss, default, jac=True, bounds=[(0.1, None), *[(None, None)] * 2]).x
        return cls(best[:2], best[2:] / best[0], np.empty(0))

    def wary(self, n_labels: int) -> "Calibration":
        """Ask for the evidence that sounds of unknown kinds seldom have, as far as the held-out
        clips can spare it. Talk and music hide any event's evidence, so under them it asks less."""
        less = _LESS_BY_LOG_LABELS * np.log(max(n_labels / _FEW_LABELS, 1))
        wanted = min(_BEYOND_UNKNOWN_KINDS - less, self.threshold(_KNOWN_MISSED))
        more, (slope, offset) = max(wanted - self.threshold(None), 0), self.sigmoid
        sigmoid = np.array([slope, offset - slope * more])
        return self._replace(sigmoid=sigmoid, for_cover=self.for_cover + _WAIVED_BY_COVER * more)

    def score(self, evidence: float) -> float:
        return round(float(expit(self.sigmoid @ [evidence, 1])), 4)

    def threshold(self, miss_rate: float | None) -> float:
        """The least evidence. A new clip falls below the k-th of n with probability k / (n + 1)."""
        if miss_rate is None:
            return float((logit(_MIN_SCORE) - self.sigmoid[1]) / self.sigmoid[0])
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
    """The cross-validation's counts, with a row for each true label."""
    n_folds: int

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())


# From each window's log-odds to events.

_CANDIDATE_LOGIT = -2.0
MAX_PAUSE = 2  # Windows. A dog that barks every three seconds is one event.
_MAX_COUNTED = 8  # Windows. Going on for longer is no evidence, since music and noise do that too.
_NOVELTY_COST = 20.0  # In log-odds.

# A window far quieter than those around it holds their echo or the recorder's noise. So it loses
# log-odds for each decibel beyond this margin.
_FAINT_DB, _PENALTY_PER_DB = 20.0, 0.3
_AROUND, _FARTHER_DB = 15, 12.0  # Windows, and how much less the rest of the recording counts.
_SILENCE_PENALTY = 30.0

_SIDE, _RANGE_DB = 25, 30  # Frames on each side of an edge that are compared to place it.


class Event(NamedTuple):
    start: float
    end: float
    label: str
    score: float
    """The probability that the label's sound is there. For "none", that of the likeliest label."""


class Candidate(NamedTuple):
    evidence: float
    code: int
    first: int
    stop: int
    """The candidate's windows are `first` to `stop`."""
    cover: float
    """The share of its power that is speech or music."""

    def calibrated(self, calibration: Calibration) -> "Candidate":
        return self._replace(evidence=self.evidence + self.cover * calibration.for_cover.item())


def candidates(classifier: Classifier, sound: Description | Rows) -> Iterator[Candidate]:
    """There is always at least one. A negative has only rows, so no window of it is penalised."""
    if isinstance(sound, Description):
        rows, penalties, peaks = sound.rows, level_penalties(sound), sound.peaks
    else:
        rows, (penalties, peaks) = sound, np.zeros((2, len(sound)), np.float32)
    logits = classifier.logits(rows) - penalties[:, None]
    shares, least = foreground_shares(rows), min(_CANDIDATE_LOGIT, logits.max())
    for code in np.flatnonzero(logits.max(axis=0) >= least).tolist():
        for first, stop in bridged(runs(logits[:, code] >= least), MAX_PAUSE).tolist():
            better_half = first + np.argsort(-logits[first:stop, code])[: (stop - first + 1) // 2]
            evidence = logits[better_half, code].mean() + np.log(min(stop - first, _MAX_COUNTED))
            novelty = classifier.exemplars.novelty(rows[first:stop], peaks[first:stop], code)
            evidence -= _NOVELTY_COST * novelty
            cover = 1 - float(shares[better_half].mean())
            yield Candidate(float(evidence), code, first, stop, cover)


def level_penalties(description: Description) -> Frames:
    """The log-odds that each window loses for being faint or silent."""
    loudest = in_windows(description.levels.astype(np.float32), description.starts).max(axis=1)
    around = maximum_filter1d(loudest, _AROUND).clip(loudest.max() - _FARTHER_DB)
    loss = _PENALTY_PER_DB * (around - loudest - _FAINT_DB).clip(0)
    return np.where(loudest < SILENCE, np.float32(_SILENCE_PENALTY), loss)


def timeline(model: Model, description: Description, threshold: float) -> list[Event]:
    """The events whose evidence reaches the threshold, in order of time."""
    events = sorted(
        Event(*edges(description, first, stop), model.labels[code], model.calibration.score(own))
        for own, code, first, stop, _ in _candidates(model, description)
        if own >= threshold
    )
    # Windows cannot tell so brief an overlap from one event giving way to the next.
    for k in range(len(events) - 1):
        (start, end, *_), (next_start, next_end, *_) = events[k : k + 2]
        if max(start, end - seconds(WINDOW)) < next_start < end < next_end:
            middle = round((end + next_start) / 2, 2)
            events[k : k + 2] = events[k]._replace(end=middle), events[k + 1]._replace(start=middle)
    return events


def clip_events(model: Model, description: Description, threshold: float) -> list[Event]:
    """An event for each label that occurs anywhere, the likeliest first, or else just `NONE`."""
    found, best = sorted(_candidates(model, description), reverse=True), dict[str, float]()
    for evidence, code, *_ in found:
        if evidence >= threshold:
            best.setdefault(model.labels[code], model.calibration.score(evidence))
    best = best or {NONE: model.calibration.score(found[0].evidence) if found else 0.0}
    return [Event(0.0, seconds(len(description.levels)), *each) for each in best.items()]


def _candidates(model: Model, description: Description) -> list[Candidate]:
    if not len(description.rows) or description.levels.max() < SILENCE:
        return []
    found = candidates(model.classifier, description)
    return [each.calibrated(model.calibration) for each in found if model.labels[each.code] != NONE]


def edges(description: Description, first: int, stop: int) -> tuple[float, float]:
    """The onset and offset of a run of windows, placed finely by the foreground's level."""
    starts, n_frames = description.starts, len(description.foreground)
    begin, end = max(int(starts[first]), 0), min(int(starts[stop - 1]) + WINDOW, n_frames)
    levels = description.foreground[begin:end].astype(float)
    quiet = levels.max() - _RANGE_DB
    levels = levels.clip(quiet)
    # Beyond the recording, and only there, it is silent.
    onset = _first_change(levels[: WINDOW + _SIDE], quiet if begin == 0 else None)
    offset = _first_change(levels[::-1][: WINDOW + _SIDE], quiet if end == n_frames else None)
    if begin + onset >= end - offset:
        onset = offset = 0
    return seconds(begin + onset), seconds(end - offset)


def _first_change(levels: Doubles, before: float | None) -> int:
    """The first change of level that is nearly the largest. `before` is the earlier level."""
    past = np.full(_SIDE + 1, levels[:_SIDE].min() if before is None else before)
    totals = np.append(past, levels).cumsum()
    means = (totals[_SIDE:] - totals[:-_SIDE]) / _SIDE
    changes = abs(means[_SIDE:] - means[:-_SIDE]) + 3 * (means[_SIDE:] > means[:-_SIDE])
    near = int((changes >= 0.6 * changes.max()).argmax())
    return near + int(changes[near : near + _SIDE].argmax())
