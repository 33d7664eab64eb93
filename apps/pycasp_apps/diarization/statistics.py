"""Who talked how much, and over whom."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pycasp import Turn

# A shorter overlap is only a quick reply, or the diarizer's own error.
MIN_INTERRUPTION_SECONDS = 0.2


class Talk(NamedTuple):
    """One speaker's figures. Times are in seconds."""

    seconds: float
    turns: int
    longest: float
    overlap: float
    """Their time during which someone else speaks too."""
    interruptions: int
    """Their turns that begin while another speaks, and go on after that one stops."""
    interrupted: int
    """Their turns that end after such an interruption by another speaker."""

    def plus(self, other: "Talk") -> "Talk":
        total = Talk(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]
        return total._replace(longest=max(self.longest, other.longest))


def talk_by_speaker(turns: Iterable[Turn]) -> dict[str, Talk]:
    """Each speaker's figures, in the order in which they first speak."""
    turns = merged(turns)
    starts, ends = np.array([turn[:2] for turn in turns]).reshape(-1, 2).T
    interrupts, is_interrupted = np.zeros((2, len(turns)), bool)
    for k, (start, end, _) in enumerate(turns):
        during = slice(*starts.searchsorted([start, end - MIN_INTERRUPTION_SECONDS], "right"))
        outlasting = ends[during] > end
        interrupts[during] |= outlasting
        is_interrupted[k] = outlasting.any()

    alone = dict.fromkeys((turn.speaker for turn in turns), 0.0)
    for start, end, speaker in without_overlap(turns):
        alone[speaker] += end - start
    talks = {}
    for speaker in alone:
        own = np.array([turn.speaker == speaker for turn in turns])
        lengths = (ends - starts)[own]
        talks[speaker] = Talk(
            seconds=float(lengths.sum()),
            turns=len(lengths),
            longest=float(lengths.max()),
            overlap=max(float(lengths.sum()) - alone[speaker], 0.0),
            interruptions=int(interrupts[own].sum()),
            interrupted=int(is_interrupted[own].sum()),
        )
    return talks


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """Sort the turns, drop empty ones, and join any of one speaker's that overlap."""
    result: list[Turn] = []
    latest: dict[str, int] = {}
    for turn in sorted(turn for turn in turns if turn.start < turn.end):
        if (k := latest.get(turn.speaker)) is not None and turn.start < result[k].end:
            result[k] = result[k]._replace(end=max(turn.end, result[k].end))
        else:
            latest[turn.speaker] = len(result)
            result.append(turn)
    return result


def without_overlap(turns: Sequence[Turn]) -> list[Turn]:
    """The parts of merged turns in which nobody else speaks."""
    return [Turn(a, b, own[0].speaker) for a, b, own in _stretches(turns) if len(own) == 1]


def one_at_a_time(turns: Sequence[Turn]) -> list[Turn]:
    """Merged turns without overlap. Where several people speak, the last to begin has the time."""
    parts: list[Turn] = []
    for start, end, (*_, (_, _, speaker)) in _stretches(turns):
        goes_on = bool(parts) and parts[-1][1:] == (start, speaker)
        parts.append(Turn(parts.pop().start if goes_on else start, end, speaker))
    return parts


def _stretches(turns: Sequence[Turn]) -> Iterator[tuple[float, float, list[Turn]]]:
    """The start, end and turns of each stretch of speech in which no turn starts or ends."""
    events = sorted((t, t == turn.start, k) for k, turn in enumerate(turns) for t in turn[:2])
    speaking, since = set[int](), 0.0
    for time, _, k in events:
        if speaking and since < time:
            yield since, time, [turns[each] for each in sorted(speaking)]
        speaking, since = speaking ^ {k}, time
