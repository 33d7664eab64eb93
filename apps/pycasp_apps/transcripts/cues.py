"""What every format is read into, and what is written back into it."""

from collections.abc import Sequence
from typing import NamedTuple


class Token(NamedTuple):
    """A word or a piece of one, as the recognizer lists it. It may lack a time."""

    text: str
    span: tuple[float, float] | None


class Word(NamedTuple):
    """A place where a cue can be cut, and the time of what follows up to the next."""

    offset: int
    """In the cue's text."""
    token: int
    """The index of its first token."""
    start: float
    end: float


class Cue(NamedTuple):
    """A subtitle or a segment. Its text is plain, without markup or a speaker's label."""

    start: float
    end: float
    text: str
    words: Sequence[Word] = ()
    speaker: str | None = None
    lacks_pauses: bool = False
    """Whether its words were timed on another clock, which stands still when nobody speaks."""


class Part(NamedTuple):
    """The stretch of a cue that one speaker says. A cue's parts cover all its text and tokens."""

    start: float
    end: float
    text: str
    speaker: str | None
    offset: int = 0
    token: int = 0


def timestamp(seconds: float, decimal_mark: str, *, hours: bool = True) -> str:
    """`01:02:03.456`, or without the hours if they are 0 and not asked for."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    clock = f"{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
    return f"{minutes // 60:02}:{clock}" if hours or minutes >= 60 else clock
