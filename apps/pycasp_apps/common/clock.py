"""Turns that know how their recording's times differ from a count of its samples."""

from collections.abc import Iterable

from pycasp import Turn
from pycasp.io.timing import Clock, watched_clock

__all__ = ["Clock", "clock_of", "watched_clock", "with_clock"]


class TimedTurns(list[Turn]):
    clock: Clock


def with_clock(turns: list[Turn], clock: Clock | None) -> list[Turn]:
    """For nearly all recordings the two agree, and the list stays a plain one."""
    if not clock:
        return turns
    timed = TimedTurns(turns)
    timed.clock = clock
    return timed


def clock_of(turns: Iterable[Turn]) -> Clock | None:
    return turns.clock if isinstance(turns, TimedTurns) else None
