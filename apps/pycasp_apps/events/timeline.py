"""What is heard in a recording: one label for the whole, or the events and their times.

Events are found in three steps. Pauses cut the recording into stretches. Viterbi decoding of the
windows' margins cuts a stretch where its label changes. Then each part is judged as a clip is.
"""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pycasp import Pipeline, PyCASPWarning
from pycasp_apps.diarization.resegmentation import turn_model
from pycasp_apps.events.classifier import NONE, Model, WindowScores
from pycasp_apps.events.features import (
    SILENT,
    WINDOW,
    audible,
    salient,
    salient_windows,
    seconds,
    stretches,
    textures,
    windows_over,
)
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask

MIN_EVENT = 10  # Frames. Anything shorter, alone between pauses, is a click.
MIN_VISIT = 3  # Windows.
CHANGE_COST = 4.0  # A clear window has a margin of about 1, and four windows overlap.

_SIDE = 25  # Frames on each side of a change of sound that are compared to place it.


class Event(NamedTuple):
    start: float
    end: float
    label: str
    score: float
    """The probability that the likeliest trained label is right, if any of them is."""


def whole(model: Model, power: Frames, threshold: float) -> Event:
    """A sound whose typicality is under `threshold` is `NONE`."""
    active = audible(power)
    if not active.any():
        warnings.warn(SILENT, PyCASPWarning, stacklevel=3)
        return Event(0.0, seconds(len(power)), NONE, 0.0)
    classify = Pipeline(
        partial(textures, power),
        model.classifier.score_windows,
        partial(model.judge, threshold=threshold),
    )
    return Event(0.0, seconds(len(power)), *classify(salient_windows(power, active, 0, len(power))))


def timeline(model: Model, power: Frames, threshold: float) -> list[Event]:
    active = audible(power)
    if not active.any():
        warnings.warn(SILENT, PyCASPWarning, stacklevel=3)
    return [
        event
        for start, stop in stretches(active).tolist()
        if stop - start >= MIN_EVENT
        for event in _events(model, power, active, start, stop, threshold)
        if event.label != NONE
    ]


def _events(
    model: Model, power: Frames, active: Mask, start: int, stop: int, threshold: float
) -> Iterator[Event]:
    """Those of one stretch."""
    starts = windows_over(start, stop)
    window_scores = model.classifier.score_windows(textures(power, starts))

    def judge(first: int, last: int) -> tuple[str, float]:
        own = first + np.flatnonzero(salient(power, active, starts[first:last]))
        return model.judge(window_scores.of(own), threshold)

    changes = _changes(window_scores, threshold) if stop - start > WINDOW else []
    # Neighbours that are given the same label are one event.
    labels = [judge(*part)[0] for part in itertools.pairwise([0, *changes, len(starts)])]
    changes = [k for k, (a, b) in zip(changes, itertools.pairwise(labels), strict=True) if a != b]

    edges = [start]
    for k in changes:
        middle = int(starts[k - 1] + starts[k] + WINDOW) // 2
        first, last = max(middle - WINDOW // 2, edges[-1] + _SIDE), middle + WINDOW // 2
        edges.append(_sharpest_change(power, first, min(last, stop - _SIDE)))
    parts = itertools.pairwise([0, *changes, len(starts)])
    for part, (begin, end) in zip(parts, itertools.pairwise([*edges, stop]), strict=True):
        if len(frames := begin + np.flatnonzero(active[begin:end])):
            yield Event(seconds(int(frames[0])), seconds(int(frames[-1]) + 1), *judge(*part))


def _changes(window_scores: WindowScores, threshold: float) -> list[int]:
    """The windows at which the label changes. Strange sound is one more state."""
    margins = window_scores.margins()
    distances = np.take_along_axis(window_scores.distances, margins.argmax(axis=1)[:, None], axis=1)
    scores = np.hstack([margins, threshold * distances]).astype(np.float32)
    states = turn_model(scores.shape[1], MIN_VISIT, CHANGE_COST).decode(scores)
    return (np.flatnonzero(np.diff(states)) + 1).tolist()


def _sharpest_change(power: Frames, first: int, last: int) -> int:
    """The frame, from `first` to `last`, before and after which the spectra differ most.

    A window takes the label of the louder sound in it, so windows alone place a change badly.
    """
    totals = np.log(power[first - _SIDE : last + _SIDE]).cumsum(axis=0, dtype=float)
    totals = np.pad(totals, [(1, 0), (0, 0)])
    sums = totals[_SIDE:] - totals[:-_SIDE]
    return first + int(np.square(sums[_SIDE:] - sums[:-_SIDE]).sum(axis=1).argmax())
