"""A picture of who spoke when. This module needs the extra `plot`."""

import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import BinaryIO

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MultipleLocator

from pycasp import PyCASPWarning, Turn

# A long recording is folded like lines of text, since at 30 minutes a second is about one pixel.
PANEL_SECONDS, MAX_PANELS = 1800, 8
TICK_SECONDS, MAX_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800), 12
WIDTH_INCHES, ROW_INCHES, DPI = 12, 0.3, 150
LABEL_CHARACTERS = 36

# Matplotlib's own font lacks these scripts, so use any of the systems' usual ones that is there.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "WenQuanYi Zen Hei"),
    *("Droid Sans Fallback", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)


def save_timeline(turns: Sequence[Turn], file: BinaryIO, *, title: str) -> None:
    save_figure(lambda: timeline(turns, title), file)


def save_figure(draw: Callable[[], Figure], file: BinaryIO) -> None:
    """Write a PNG file, which looks the same whatever the user's matplotlibrc."""
    installed = {font.name for font in fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]
    style = {"font.family": fonts, "font.size": 9, "text.parse_math": False}
    with (
        warnings.catch_warnings(record=True) as caught,
        matplotlib.style.context(["default", style]),
    ):
        warnings.simplefilter("always")
        draw().savefig(file, format="png", dpi=DPI)
    if any("Glyph" in str(warning.message) for warning in caught):  # One for each character.
        warnings.warn(
            "Some characters in the picture are drawn as boxes, since no font has them. "
            "Install the Noto fonts, and clear matplotlib's font cache.",
            PyCASPWarning,
            stacklevel=2,
        )


def timeline(
    turns: Sequence[Turn], title: str, *, duration: float = 1.0, if_empty: str = "No speech"
) -> Figure:
    """A row for each speaker, in the order in which they first speak, with their total time."""
    bars: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for start, end, speaker in sorted(turns):
        bars[speaker].append((start, end - start))
    duration = max([duration, *(turn.end for turn in turns)])
    folded = PANEL_SECONDS * math.ceil(duration / PANEL_SECONDS / MAX_PANELS)
    span = folded if duration > 1.5 * folded else duration
    n_panels = math.ceil(duration / span)

    labels = [
        f"{wrapped(name, LABEL_CHARACTERS)}  ({_clock(sum(length for _, length in own))})"
        for name, own in bars.items()
    ]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    panel_inches = max(len(labels), 1) * max(ROW_INCHES, 0.17 * lines) + 0.4
    figure = Figure((WIDTH_INCHES, n_panels * panel_inches + 0.5), layout="constrained")
    figure.suptitle(wrapped(title, 4 * LABEL_CHARACTERS))
    for n, axes in enumerate(figure.subplots(n_panels, squeeze=False)[:, 0]):
        for row, own in enumerate(bars.values()):
            # Not snapped to pixels, and with an edge, so that the shortest turn still shows.
            axes.broken_barh(own, (row - 0.36, 0.72), color=f"C{row}", linewidth=0.2, snap=False)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
        _time_axis(axes, n * span, span, hours=duration >= 3600)
        if not turns:
            axes.text(0.5, 0.5, if_empty, ha="center", va="center", transform=axes.transAxes)
            axes.set_axis_off()
    return figure


def _time_axis(axes: Axes, start: float, span: float, *, hours: bool) -> None:
    enough = (step for step in TICK_SECONDS if span / step <= MAX_TICKS)
    axes.xaxis.set_major_locator(MultipleLocator(next(enough, 3600)))
    axes.xaxis.set_major_formatter(lambda seconds, _: _clock(seconds, hours=hours))
    axes.set_xlim(start, start + span)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="0.9")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _clock(seconds: float, *, hours: bool = False) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if hours or minutes >= 60:
        return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    return f"{minutes}:{rest:02}"


def wrapped(text: str, width: int) -> str:
    """Wrap text for drawing. A file's name may hold line ends and undecodable bytes."""
    drawable = text.encode(errors="replace").decode()
    return textwrap.fill("".join(" " if c < " " else c for c in drawable), width)
