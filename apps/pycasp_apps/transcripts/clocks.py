"""Bringing a transcript's words and a diarization's turns onto one clock."""

import itertools
from collections.abc import Sequence

import numpy as np

from pycasp import Turn
from pycasp_apps.common.clock import Clock
from pycasp_apps.transcripts.cues import Cue
from pycasp_apps.transcripts.timeline import Timeline

# How much better cues must fit the file's own times, for those to be taken instead of Whisper's.
MIN_ADVANTAGE = 1.02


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
