"""A picture of a recording's events, under its loudness. This module needs the extra `plot`."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pycasp import Turn
from pycasp_apps.diarization import plot
from pycasp_apps.events.classifier import Doubles, Event
from pycasp_apps.events.features import seconds
from pycasp_apps.speech.frames import HOP_SECONDS

RANGE_DECIBELS = 50
STRIP_ROWS, GAP_ROWS = 2.0, 0.3  # The loudness, and the space under it.
BASE = -0.5 - GAP_ROWS  # The row on which the loudness stands.
POINTS = 1500  # Of loudness in a panel: about one a pixel.
SCORE_WIDTH = 0.035  # Of a panel. An event that is narrower has its score beside it, if it fits.


def save_timeline(events: Sequence[Event], levels: Doubles, file: BinaryIO, *, title: str) -> None:
    plot.save_figure(lambda: timeline(events, levels, title), file)


def timeline(events: Sequence[Event], levels: Doubles, title: str) -> Figure:
    """A row for each label, with scores on its bars. `levels` is in decibels, for each frame."""
    turns = [Turn(start, end, label) for start, end, label, _ in events]
    figure = plot.timeline(turns, title, duration=seconds(len(levels)), if_empty="")
    rows = {label: row for row, label in enumerate(dict.fromkeys(e.label for e in events))}
    heights = (1 + (levels - max(levels.max(), -RANGE_DECIBELS)) / RANGE_DECIBELS).clip(0)
    names = [plot.wrapped(label, plot.LABEL_CHARACTERS) for label in rows] or ["no events"]
    for axes in figure.axes:
        figure.set_figheight(figure.get_figheight() + (STRIP_ROWS + GAP_ROWS) * plot.ROW_INCHES)
        axes.set_axis_on()
        axes.set_yticks([BASE - STRIP_ROWS / 2, *range(len(names))], ["loudness", *names])
        axes.get_yticklabels()[0].set_color("0.45")
        axes.set_ylim(top=BASE - STRIP_ROWS)
        _loudness(axes, heights, events, rows)
        _scores(axes, events, rows)
    return figure


def _loudness(axes: Axes, heights: Doubles, events: Sequence[Event], rows: dict[str, int]) -> None:
    """Draw the loudness in grey, and during each event in the colour of the event's row."""
    first, stop = (min(round(time / HOP_SECONDS), len(heights)) for time in axes.get_xlim())
    frames = np.arange(first, stop, (stop - first) // POINTS + 1)
    times = frames * HOP_SECONDS
    tops = BASE - STRIP_ROWS * np.maximum.reduceat(heights[:stop], frames)
    axes.fill_between(times, BASE, tops, color="0.85", linewidth=0)
    for label, row in rows.items():
        inside = np.zeros(len(times), bool)
        for event in (event for event in events if event.label == label):
            inside[slice(*times.searchsorted([event.start, event.end]))] = True
        axes.fill_between(times, BASE, tops, where=inside.tolist(), color=f"C{row}", linewidth=0)


def _scores(axes: Axes, events: Sequence[Event], rows: dict[str, int]) -> None:
    left, right = axes.get_xlim()
    width = SCORE_WIDTH * (right - left)
    next_starts = dict.fromkeys(rows, right)
    for event in reversed([event for event in events if event.end > left and event.start < right]):
        start, end = max(event.start, left), min(event.end, right)
        is_inside = end - start >= width
        if is_inside or next_starts[event.label] - end >= width:
            middle, colour = ((start + end) / 2, "white") if is_inside else (end + width / 2, "0.3")
            text = f"{min(event.score, 0.99):.0%}"
            axes.text(middle, rows[event.label], text, color=colour, ha="center", va="center")
        next_starts[event.label] = start
