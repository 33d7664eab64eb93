"""Keeping decoded sound at its file's times, although timestamps may jump, drift or be wrong."""

import contextlib
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import limits

Samples = NDArray[np.float32]
Block = tuple[Samples, int]
"""Samples and their rate, which can change within a file."""

_WINDOW_SECONDS = 2
_MAX_WINDOW_VALUES = 1 << 22

# About one video frame. Containers round their timestamps by less, and lips still look in step.
_TOLERANCE_SECONDS = 0.04
# An offset counts only if it lasts this long. One wrong timestamp moves a few frames.
_LOOKAHEAD_SECONDS = 2.0
# Up to this, an offset is drift. Past it, it is a gap or a clock that was reset.
_MAX_DRIFT_SECONDS = 0.2
_MAX_SHARE_CUT = 0.005  # Real clocks drift less, so timestamps that cut more are not believed.


def window_length(rate: int, n_channels: int) -> int:
    """The number of samples in a full block. Channels are mixed one such window at a time."""
    return max(min(_WINDOW_SECONDS * rate, _MAX_WINDOW_VALUES // n_channels), 1)


class Frame(NamedTuple):
    """A decoded frame, with what its container says about any jump in time before it."""

    samples: Samples
    """(samples, channels)."""
    rate: int
    time: float | None
    """Its timestamp, in seconds from the start of the file."""
    max_gap: float
    """The longest that the sound can have paused before it. A longer jump is a clock's reset."""
    loss: float
    """The longest gap before it that unreadable bytes could explain."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / max(self.rate, 1)


class MediaClock:
    """Converts between a file's own times and the seconds of sound that were decoded from it.

    The two differ if the sound starts late, has gaps or drifts. PyCASP gives the file's times, and
    Whisper counts decoded sound. A clock is false if the two are the same throughout.
    """

    def __init__(self) -> None:
        self._starts, self._shifts = [0.0], [0.0]

    def __bool__(self) -> bool:
        return len(self._starts) > 1

    def _shift(self, time: float, seconds: float) -> None:
        """Record that `seconds` of sound were inserted at `time`, or removed if negative."""
        self._starts.append(time)
        self._shifts.append(self._shifts[-1] + seconds)

    def to_decoded(self, time: float) -> float:
        """The seconds of decoded sound that come before this time in the file."""
        if (n := bisect_right(self._starts, time) - 1) < 1:
            return time
        return max(time - self._shifts[n], self._starts[n] - self._shifts[n - 1])

    def to_file_time(self, decoded: float) -> float:
        """The time in the file at which this many seconds of sound have been decoded."""
        n = bisect_right(
            range(1, len(self._starts)),
            decoded,
            key=lambda k: self._starts[k] - self._shifts[k - 1],
        )
        return decoded + self._shifts[n]


_watching: ContextVar[MediaClock | None] = ContextVar("clock", default=None)


@contextlib.contextmanager
def watch_media_clock() -> Iterator[MediaClock]:
    """A block that gives the `MediaClock` of the one recording that is decoded inside it.

    Any of PyCASP's functions may do the decoding. The clock is complete when the whole recording
    has been read.
    """
    token = _watching.set(clock := MediaClock())
    try:
        yield clock
    finally:
        _watching.reset(token)


def synchronised(frames: Iterable[Frame], name: str, faults: dict[str, None]) -> Iterator[Block]:
    """The frames as blocks at their true times.

    Silence fills a late start and any gaps. Drift is corrected where the sound is quietest.
    """
    clock = MediaClock() if (watched := _watching.get()) is None else watched
    source, ahead = iter(frames), deque[Frame]()
    zero = seconds = filled = cut = 0.0
    while ahead or _read_ahead(source, ahead):
        frame = ahead[0]
        offset = 0.0 if frame.time is None else frame.time - zero - seconds
        if abs(offset) > _TOLERANCE_SECONDS:
            offset = _lasting_offset(offset, source, ahead, zero + seconds)
        is_slight = abs(offset) < _MAX_DRIFT_SECONDS and seconds > 0

        if abs(offset) <= _TOLERANCE_SECONDS:
            ahead.popleft()
        elif is_slight and offset > frame.loss:
            frame = _stretched(_take_contiguous(ahead), offset, seconds, clock)
        elif is_slight and 0 < -offset < _MAX_DRIFT_SECONDS + _MAX_SHARE_CUT * seconds - cut:
            frame, cut = _stretched(_take_contiguous(ahead), offset, seconds, clock), cut - offset
        elif 0 < offset <= frame.max_gap:
            if (filled := filled + offset) > limits.MAX_HOURS_OF_GAPS * 3600:
                raise OSError(
                    f"The gaps in {name}'s timestamps pass the limit of "
                    f"{limits.MAX_HOURS_OF_GAPS} hours. Convert it to WAV, which closes them."
                )
            if offset <= frame.loss and seconds:
                faults["some of it is missing"] = None
            yield from _silence(offset, frame)
            clock._shift(seconds, offset)
            seconds += offset
            ahead.popleft()
        else:
            zero += offset
            ahead.popleft()
        yield frame.samples, frame.rate
        seconds += frame.seconds


def _read_ahead(source: Iterator[Frame], ahead: deque[Frame]) -> bool:
    """Add the next frame to `ahead`, and return whether there was one."""
    if (frame := next(source, None)) is not None:
        ahead.append(frame)
    return frame is not None


def _lasting_offset(
    offset: float, source: Iterator[Frame], ahead: deque[Frame], due: float
) -> float:
    """The part of the first frame's offset that the frames after it have too."""
    seconds = 0.0
    for n in itertools.count():
        if seconds >= _LOOKAHEAD_SECONDS or not (n < len(ahead) or _read_ahead(source, ahead)):
            break
        if (time := ahead[n].time) is not None:
            later = time - due - seconds
            if later * offset < 0 or abs(later) <= _TOLERANCE_SECONDS:
                return 0.0
            offset = min(offset, later, key=abs)
        seconds += ahead[n].seconds
    # The offset of a file's last frame alone does not count.
    return offset if n > 1 or seconds >= _LOOKAHEAD_SECONDS else 0.0


def _take_contiguous(ahead: deque[Frame]) -> Frame:
    """Remove and join the first frame and those that follow with no gap or change of format."""
    run = [ahead.popleft()]
    while ahead and _follows(run[-1], ahead[0]):
        run.append(ahead.popleft())
    return run[0]._replace(samples=np.concatenate([frame.samples for frame in run]))


def _follows(first: Frame, second: Frame) -> bool:
    if (first.rate, first.samples.shape[1]) != (second.rate, second.samples.shape[1]):
        return False
    if first.time is None or second.time is None:
        return True
    return abs(second.time - first.time - first.seconds) <= _TOLERANCE_SECONDS


def _stretched(frame: Frame, seconds: float, start: float, clock: MediaClock) -> Frame:
    """The frame with its quietest `seconds` played twice or, if that is negative, left out."""
    samples = frame.samples
    if not (length := min(round(abs(seconds) * frame.rate), len(samples) // 2)):
        return frame
    energies = np.nan_to_num(np.square(samples, dtype=float).sum(axis=1), posinf=0).cumsum()
    first = int((energies[length:] - energies[:-length]).argmin())
    head, tail = (first + length, first) if seconds > 0 else (first, first + length)
    clock._shift(start + head / frame.rate, (head - tail) / frame.rate)
    return frame._replace(samples=np.concatenate([samples[:head], samples[tail:]]))


def _silence(seconds: float, like: Frame) -> Iterator[Block]:
    n_channels = like.samples.shape[1]
    n_samples, length = round(seconds * like.rate), window_length(like.rate, n_channels)
    for start in range(0, n_samples, length):
        yield np.zeros((min(length, n_samples - start), n_channels), np.float32), like.rate
