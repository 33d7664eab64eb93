"""What is heard in a recording, and when.

Each label is followed through the windows on its own, so events may overlap. A run of windows in
which it is possible is a candidate. Its evidence is the mean log-odds of its better half, plus the
logarithm of its length. The model's calibration makes that a probability.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from pycasp_apps.events.classifier import NONE, Calibration, Classifier, Doubles, Model
from pycasp_apps.events.description import SILENCE, Description, foreground_shares
from pycasp_apps.events.features import WINDOW, in_windows, seconds
from pycasp_apps.events.perceptron import Rows
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import bridged, runs

POSSIBLE = -2.0  # Log-odds.
MAX_PAUSE = 2  # Windows. A dog that barks every three seconds is one event.
_LONG = 8  # Windows. Going on for longer is no more evidence, since music and noise do that too.

# What is far under the sounds around it is their room, or the recorder's noise.
FAINT_DB, ODDS_PER_DB = 20.0, 0.3
_AROUND, _FARTHER_DB = 15, 12.0  # Windows, and how much less the rest of the recording counts.
_UNHEARD = 30.0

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
    """Windows."""
    cover: float
    """The share of its power that is speech or music."""

    def calibrated(self, calibration: Calibration) -> "Candidate":
        return self._replace(evidence=self.evidence + self.cover * calibration.for_cover.item())


def candidates(
    classifier: Classifier, rows: Rows, losses: Frames | float = 0
) -> Iterator[Candidate]:
    """Where no label is possible, the likeliest is still one. `losses` are from the log-odds."""
    odds, shares = classifier.odds(rows) - np.reshape(losses, (-1, 1)), foreground_shares(rows)
    for code in np.flatnonzero(odds.max(axis=0) >= (least := min(POSSIBLE, odds.max()))).tolist():
        for first, stop in bridged(runs(odds[:, code] >= least), MAX_PAUSE).tolist():
            better_half = first + np.argsort(-odds[first:stop, code])[: (stop - first + 1) // 2]
            evidence = odds[better_half, code].mean() + np.log(min(stop - first, _LONG))
            yield Candidate(
                float(evidence), code, first, stop, 1 - float(shares[better_half].mean())
            )


def faintness(heard: Description) -> Frames:
    """The log-odds that each window loses."""
    loudest = in_windows(heard.levels.astype(np.float32), heard.starts).max(axis=1)
    around = maximum_filter1d(loudest, _AROUND).clip(loudest.max() - _FARTHER_DB)
    loss = ODDS_PER_DB * (around - loudest - FAINT_DB).clip(0)
    return np.where(loudest < SILENCE, np.float32(_UNHEARD), loss)


def timeline(model: Model, heard: Description, threshold: float) -> list[Event]:
    """Those whose evidence reaches the threshold, in order of time."""
    found = (each for each in _candidates(model, heard) if each.evidence >= threshold)
    events = sorted(
        Event(*edges(heard, first, stop), model.labels[code], model.calibration.score(evidence))
        for evidence, code, first, stop, _ in found
    )
    # Windows cannot tell so brief an overlap from one event giving way to the next.
    for k in range(len(events) - 1):
        (start, end, *_), (next_start, next_end, *_) = events[k : k + 2]
        if max(start, end - seconds(WINDOW)) < next_start < end < next_end:
            middle = round((end + next_start) / 2, 2)
            events[k : k + 2] = events[k]._replace(end=middle), events[k + 1]._replace(start=middle)
    return events


def whole(model: Model, heard: Description, threshold: float) -> list[Event]:
    """One for each label that occurs anywhere, the likeliest first, or else one that is `NONE`."""
    found, best = sorted(_candidates(model, heard), reverse=True), dict[str, float]()
    for evidence, code, *_ in found:
        if evidence >= threshold:
            best.setdefault(model.labels[code], model.calibration.score(evidence))
    best = best or {NONE: model.calibration.score(found[0].evidence) if found else 0.0}
    return [Event(0.0, seconds(len(heard.levels)), *each) for each in best.items()]


def _candidates(model: Model, heard: Description) -> list[Candidate]:
    if not len(heard.rows) or heard.levels.max() < SILENCE:
        return []
    found = candidates(model.classifier, heard.rows, faintness(heard))
    return [each.calibrated(model.calibration) for each in found if model.labels[each.code] != NONE]


def edges(heard: Description, first: int, stop: int) -> tuple[float, float]:
    """A window is long, and takes the label of any sound in it. So the foreground places them."""
    starts, n_frames = heard.starts, len(heard.foreground)
    begin, end = max(int(starts[first]), 0), min(int(starts[stop - 1]) + WINDOW, n_frames)
    levels = heard.foreground[begin:end].astype(float)
    quiet = levels.max() - _RANGE_DB
    levels = levels.clip(quiet)
    # Beyond the recording, and only there, it is silent.
    onset = _first_change(levels[: WINDOW + _SIDE], quiet if begin == 0 else None)
    offset = _first_change(levels[::-1][: WINDOW + _SIDE], quiet if end == n_frames else None)
    if begin + onset >= end - offset:
        onset = offset = 0
    return seconds(begin + onset), seconds(end - offset)


def _first_change(levels: Doubles, before: float | None) -> int:
    """Where the level first changes by nearly as much as it does anywhere. `before` is its past."""
    past = np.full(_SIDE + 1, levels[:_SIDE].min() if before is None else before)
    totals = np.append(past, levels).cumsum()
    means = (totals[_SIDE:] - totals[:-_SIDE]) / _SIDE
    changes = abs(means[_SIDE:] - means[:-_SIDE]) + 3 * (means[_SIDE:] > means[:-_SIDE])
    near = int((changes >= 0.6 * changes.max()).argmax())
    return near + int(changes[near : near + _SIDE].argmax())
