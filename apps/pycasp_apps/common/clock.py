"""Turns that know how their recording was read: its clock, and which of its microphones."""

from collections.abc import Iterable, Sequence
from typing import Any

from pycasp import Turn
from pycasp.io import Clock


class TimedTurns(list[Turn]):
    clock: Clock | None
    """How the recording's times differ from a count of its samples."""
    microphones: Sequence[Any] = ()
    """Those that were heard, if not just the main track's mix."""


def with_clock(
    turns: list[Turn], clock: Clock | None, microphones: Sequence[Any] = ()
) -> list[Turn]:
    """For nearly all recordings there is nothing to know, and the list stays a plain one."""
    if not clock and not microphones:
        return turns
    timed = TimedTurns(turns)
    timed.clock, timed.microphones = clock, microphones
    return timed


def clock_of(turns: Iterable[Turn]) -> Clock | None:
    return turns.clock if isinstance(turns, TimedTurns) else None


def microphones_of(turns: Iterable[Turn]) -> Sequence[Any]:
    return turns.microphones if isinstance(turns, TimedTurns) else ()
