"""Decoded sound on its file's own clock, by timestamps that may jump, drift or be plain wrong."""

import contextlib
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from pycasp import limits
from pycasp.io.channels import Block, Samples, window_length

# About one picture. Containers round their timestamps by less, and nobody sees it in lips.
_TOLERANCE_SECONDS = 0.04
# An offset counts only if it lasts this long. One wrong timestamp moves a few frames.
_LOOKAHEAD_SECONDS = 2.0
# Up to this, an offset is drift. Past it, it is a gap or a clock that was reset.
_MAX_DRIFT_SECONDS = 0.2
_MAX_SHARE_CUT = 0.005  # Clocks differ by less. Timestamps that ask for more are not believed.


class Frame(NamedTuple):
    samples: Samples
    """(samples, channels)."""
    rate: int
    time: float | None
    """From the start of the file."""
    max_gap: float
    """The longest that the sound can have paused before it. A longer jump is a new clock."""
    loss: float
    """The longest gap before it that is explained by bytes which could not be used."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / max(self.rate, 1)


class MediaClock:
    """How a file's times differ from a count of its decoded samples, by which Whisper goes."""

    def __init__(self) -> None:
        self._starts, self._shifts = [0.0], [0.0]

    def __bool__(self) -> bool:
        return len(self._starts) > 1

    def shift(self, time: float, seconds: float) -> None:
        """Note that so much was put in at this time or, if it is negative, taken out."""
        self._starts.append(time)
        self._shifts.append(self._shifts[-1] + seconds)

    def decoded(self, time: float) -> float:
        """The seconds of decoded sound before a time."""
        if (n := bisect_right(self._starts, time) - 1) < 1:
            return time
        return max(time - self._shifts[n], self._starts[n] - self._shifts[n - 1])

    def in_file(self, decoded: float) -> float:
        """The time at which so many seconds of decoded sound have passed."""
        n = bisect_right(
            range(1, len(self._starts)),
            decoded,
            key=lambda k: self._starts[k] - self._shifts[k - 1],
        )
        return decoded + self._shifts[n]


_watching: ContextVar[MediaClock | None] = ContextVar("clock", default=None)


@contextlib.contextmanager
def watch_media_clock() -> Iterator[MediaClock]:
    """The clock of the one recording that is read in this block, by whichever component."""
    token = _watching.set(clock := MediaClock())
    try:
        yield clock
    finally:
        _watching.reset(token)


def synchronised(frames: Iterable[Frame], name: str, faults: dict[str, None]) -> Iterator[Block]:
    """Silence fills a late start and gaps. Drift is taken up where the sound is quietest."""
    clock = MediaClock() if (watched := _watching.get()) is None else watched
    source, ahead = iter(frames), deque[Frame]()
    zero = seconds = filled = cut = 0.0
    while ahead or _pull(source, ahead):
        frame = ahead[0]
        offset = 0.0 if frame.time is None else frame.time - zero - seconds
        if abs(offset) > _TOLERANCE_SECONDS:
            offset = _lasting(offset, source, ahead, zero + seconds)
        is_slight = abs(offset) < _MAX_DRIFT_SECONDS and seconds > 0

        if abs(offset) <= _TOLERANCE_SECONDS:
            ahead.popleft()
        elif is_slight and offset > frame.loss:
            frame = _stretched(_joined(ahead), offset, seconds, clock)
        elif is_slight and 0 < -offset < _MAX_DRIFT_SECONDS + _MAX_SHARE_CUT * seconds - cut:
            frame, cut = _stretched(_joined(ahead), offset, seconds, clock), cut - offset
        elif 0 < offset <= frame.max_gap:
            if (filled := filled + offset) > limits.MAX_HOURS_OF_GAPS * 3600:
                raise OSError(
                    f"The gaps in {name}'s timestamps pass the limit of "
                    f"{limits.MAX_HOURS_OF_GAPS} hours. Convert it to WAV, which closes them."
                )
            if offset <= frame.loss and seconds:
                faults["some of it is missing"] = None
            yield from _silence(offset, frame)
            clock.shift(seconds, offset)
            seconds += offset
            ahead.popleft()
        else:
            zero += offset
            ahead.popleft()
        yield frame.samples, frame.rate
        seconds += frame.seconds


def _pull(source: Iterator[Frame], ahead: deque[Frame]) -> bool:
    """Whether there was another frame."""
    if (frame := next(source, None)) is not None:
        ahead.append(frame)
    return frame is not None


def _lasting(offset: float, source: Iterator[Frame], ahead: deque[Frame], due: float) -> float:
    """As much of the first frame's offset as all those after it have too."""
    seconds = 0.0
    for n in itertools.count():
        if seconds >= _LOOKAHEAD_SECONDS or not (n < len(ahead) or _pull(source, ahead)):
            break
        if (time := ahead[n].time) is not None:
            later = time - due - seconds
            if later * offset < 0 or abs(later) <= _TOLERANCE_SECONDS:
                return 0.0
            offset = min(offset, later, key=abs)
        seconds += ahead[n].seconds
    return offset if n > 1 or seconds >= _LOOKAHEAD_SECONDS else 0.0  # Not of one last frame.


def _joined(ahead: deque[Frame]) -> Frame:
    """Takes the first frame, and those that follow it with no gap and no change of format."""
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
    """With its quietest stretch of this length played twice or, if that is negative, left out."""
    samples = frame.samples
    if not (length := min(round(abs(seconds) * frame.rate), len(samples) // 2)):
        return frame
    energies = np.nan_to_num(np.square(samples, dtype=float).sum(axis=1), posinf=0).cumsum()
    first = int((energies[length:] - energies[:-length]).argmin())
    head, tail = (first + length, first) if seconds > 0 else (first, first + length)
    clock.shift(start + head / frame.rate, (head - tail) / frame.rate)
    return frame._replace(samples=np.concatenate([samples[:head], samples[tail:]]))


def _silence(seconds: float, like: Frame) -> Iterator[Block]:
    n_channels = like.samples.shape[1]
    n_samples, length = round(seconds * like.rate), window_length(like.rate, n_channels)
    for start in range(0, n_samples, length):
        yield np.zeros((min(length, n_samples - start), n_channels), np.float32), like.rate
