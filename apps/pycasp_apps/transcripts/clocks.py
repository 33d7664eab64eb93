"""Bringing a transcript's words and a diarization's turns onto one clock, if they have one."""

import itertools
import math
import statistics
import warnings
from collections.abc import Sequence

import numpy as np

from pycasp import PyCASPWarning, Turn
from pycasp.io import Clock
from pycasp_apps.transcripts.cues import Cue, timestamp
from pycasp_apps.transcripts.timeline import Span, Timeline

# How much better cues must fit the file's own times, for those to be taken instead of Whisper's.
MIN_ADVANTAGE = 1.02

# A cue this near to the first or the last turn is not outside the turns.
MARGIN_SECONDS = 5.0
# Less of the text than this can be what Whisper invents in silence or hears in music.
MAX_SHARE_OUTSIDE = 1 / 3
# Whisper's cues last up to 30 s, and anyone says several characters in a second.
MAX_CUE_SECONDS, MAX_SECONDS_PER_CHARACTER = 31.0, 1.0
# With fewer cues or changes of speaker, the right transcript may fit no better than another.
MIN_COMPARED = 6
# With Whisper's cues simulated on 37 recordings' turns, more shifts than this fitted better for
# 85% of wrong transcripts, and for at most 2% of right ones.
N_SHIFTS, MAX_BETTER_SHIFTS = 40, 4


def as_transcribed(turns: Sequence[Turn], clock: Clock | None, cues: Sequence[Cue]) -> Timeline:
    """The turns on the transcript's clock."""
    if clock and is_on_decoded_clock(turns, clock, cues):
        return _decoded(turns, clock)
    return Timeline(turns)


def is_on_decoded_clock(turns: Sequence[Turn], clock: Clock, cues: Sequence[Cue]) -> bool:
    """Whisper counts the decoded samples, with no late start and no gaps.

    Subtitles that were timed to the picture since then show it, by lying better within the turns as
    they are.
    """
    own_fit, decoded_fit = (
        sum(timeline.longest_share((cue.start, cue.end)) for cue in cues)
        for timeline in (Timeline(turns), _decoded(turns, clock))
    )
    return own_fit <= MIN_ADVANTAGE * decoded_fit


def _decoded(turns: Sequence[Turn], clock: Clock) -> Timeline:
    return Timeline(Turn(clock.decoded(a), clock.decoded(b), name) for a, b, name in turns)


def check_times(cues: Sequence[Cue], timeline: Timeline, seconds: float | None, name: str) -> None:
    """Refuse a transcript that lies outside the turns, unless they are of a part of its recording.

    `seconds` is the length of the recording, if that is known.
    """
    cues = [cue for cue in cues if cue.text.strip()]
    inside = _within(cues, timeline.span)
    if len(inside) == len(cues):
        return
    said = min(cue.start for cue in cues), max(cue.end for cue in cues)
    where = f"{name} runs {_from_to(said)}, but the turns run {_from_to(timeline.span)}."
    # An editor's timecode starts at a whole hour, and any countdown a little before it.
    hours = (said[0] + 60) // 3600 * 3600
    from_timecode = _within(cues, (timeline.span[0] + hours, timeline.span[1] + hours))
    gain = _share(from_timecode, cues) - _share(inside, cues)
    if _are_too_slow(cues):
        cause = "Its times seem to be in milliseconds. Divide them by 1000."
    elif _share(from_timecode, cues) > 0.9 and gain > 0.1:
        start = timestamp(hours, ".").partition(".")[0]
        cause = f"Its times seem to be a timecode that starts at {start}. Export it from 00:00:00."
    elif 1 - _share(inside, cues) <= MAX_SHARE_OUTSIDE:
        return
    elif not inside:
        cause = "It seems to be the transcript of another recording, or of another part of it."
    elif seconds is not None and 1 - _share(_within(cues, (0, seconds)), cues) > MAX_SHARE_OUTSIDE:
        cause = (
            f"The recording ends at {timestamp(seconds, '.')}, so it seems to be the transcript of "
            "another recording."
        )
    elif seconds is None and not _follow_turns(inside, timeline):
        cause = (
            "Where they overlap, its cues do not follow the turns, so it seems to be the "
            "transcript of another recording. If the turns are of only a part of the recording, "
            "name that with `pycasp convert --recording`, or with `recording=` in Python."
        )
    else:
        message = f"{where} The words outside the turns go to the first or the last speaker."
        warnings.warn(message, PyCASPWarning, stacklevel=3)
        return
    raise ValueError(f"{where} {cause}")


def _within(cues: Sequence[Cue], span: Span) -> list[Cue]:
    first, last = span[0] - MARGIN_SECONDS, span[1] + MARGIN_SECONDS
    return [cue for cue in cues if first <= (cue.start + cue.end) / 2 <= last]


def _share(some: Sequence[Cue], cues: Sequence[Cue]) -> float:
    """Of the text. What Whisper invents it tends to repeat, so each text counts once."""
    part, whole = (sum(map(len, {cue.text.strip() for cue in each})) for each in (some, cues))
    return part / whole


def _are_too_slow(cues: Sequence[Cue]) -> bool:
    """Whether they last far longer than it takes to say them."""
    lengths = [cue.end - cue.start for cue in cues]
    paces = [length / len(cue.text) for length, cue in zip(lengths, cues, strict=True)]
    return (
        statistics.median(lengths) > MAX_CUE_SECONDS
        and statistics.median(paces) > MAX_SECONDS_PER_CHARACTER
    )


def _follow_turns(cues: Sequence[Cue], timeline: Timeline) -> bool:
    """A permutation test: the cues fit the turns better as they are than shifted round in time.

    True also where there is too little to tell by.
    """
    first, last = timeline.span
    spans = [(cue.start, cue.end) for cue in cues if first <= cue.start and cue.end <= last]
    if min(len(spans), timeline.n_changes()) < MIN_COMPARED:
        return True
    twice = timeline.twice()
    own_fit, *fits = (
        math.fsum(twice.longest_share((start + shift, end + shift)) for start, end in spans)
        for shift in np.linspace(0, last - first, N_SHIFTS, endpoint=False).tolist()
    )
    return sum(fit > own_fit + 1e-6 for fit in fits) <= MAX_BETTER_SHIFTS


def _from_to(span: Span) -> str:
    return f"from {timestamp(span[0], '.')} to {timestamp(span[1], '.')}"


def with_pauses(cue: Cue, timeline: Timeline) -> Cue:
    """A cue whose words were timed on sound without its pauses, with those put back.

    The words are laid over the cue. What time they leave over goes to the pauses between turns.
    """
    if not cue.lacks_pauses or not cue.words:
        return cue
    first, last = cue.words[0].start, max(word.end for word in cue.words)
    pauses = timeline.pauses((cue.start, cue.end))
    spare, paused = cue.end - cue.start - (last - first), sum(b - a for a, b in pauses)
    kept = 1 - np.clip(spare / paused, 0, 0.999) if paused else 1

    edges = np.array([cue.start, *itertools.chain(*pauses), cue.end])
    lengths = np.diff(edges)
    lengths[1::2] *= kept
    marks = first + np.append([0], lengths.cumsum()) * (last - first) / max(lengths.sum(), 1e-9)
    starts, ends = np.interp([word[2:] for word in cue.words], marks, edges).T.tolist()
    words = [
        w._replace(start=round(a, 3), end=round(b, 3))
        for w, a, b in zip(cue.words, starts, ends, strict=True)
    ]
    return cue._replace(words=words)
