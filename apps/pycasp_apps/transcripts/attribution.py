"""Giving each word to a speaker, and cutting cues where the speaker changes."""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pycasp import Turn
from pycasp_apps.transcripts.cues import Cue, Part, Word
from pycasp_apps.transcripts.words import ends_sentence

# The edges of a word and of a turn are each commonly off by a quarter of a second, which is the
# collar that scoring allows. Within their sum, the end of a sentence is the better evidence.
SLACK_SECONDS = 0.5
MOST_WORDS_MOVED = 3


class Timeline:
    """Who speaks when. Turns may overlap and come in any order, and there is at least one."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = sorted(Turn(*turn) for turn in turns)
        for start, end, _ in self._turns:
            if not -math.inf < start <= end < math.inf:
                raise ValueError(f"A turn needs start <= end, in seconds, not {start} and {end}.")
        self._starts = [turn.start for turn in self._turns]
        self._reach = list(itertools.accumulate((turn.end for turn in self._turns), max))

    def speaker(self, start: float, end: float) -> str:
        """Whoever speaks most from `start` to `end`, or else nearest to it."""
        before = max(bisect_left(self._reach, start) - 1, 0)
        first = bisect_left(self._reach, self._reach[before])
        near = self._turns[first : bisect_left(self._starts, end) + 1]
        overlaps = [min(end, turn.end) - max(start, turn.start) for turn in near]  # < 0: a gap.
        seconds: dict[str, float] = defaultdict(float)
        for turn, overlap in zip(near, overlaps, strict=True):
            seconds[turn.speaker] += max(overlap, 0)
        if any(seconds.values()):
            return str(max(seconds, key=seconds.__getitem__))
        return str(near[overlaps.index(max(overlaps))].speaker)


def attribute(cues: Sequence[Cue], turns: Iterable[Turn]) -> list[list[Part]]:
    """The parts of each cue. Without any turns, cues stay whole and keep the speakers they had."""
    if not (turns := list(turns)):
        return [[Part(cue.start, cue.end, cue.text, cue.speaker)] for cue in cues]
    timeline = Timeline(turns)
    by_cue = [_by_word(cue, timeline) for cue in cues]
    words = [word for of_cue in by_cue for word in of_cue]
    _move_changes_to_sentence_ends(words)
    remaining = iter(words)
    return [
        _joined(cue, itertools.islice(remaining, len(of_cue)))
        for cue, of_cue in zip(cues, by_cue, strict=True)
    ]


def _by_word(cue: Cue, timeline: Timeline) -> list[Part]:
    words = cue.words or [Word(0, 0, cue.start, cue.end)]
    stops = [*(word.offset for word in words[1:]), None]
    return [
        Part(start, end, cue.text[offset:stop], timeline.speaker(start, end), offset, token)
        for (offset, token, start, end), stop in zip(words, stops, strict=True)
    ]


def _move_changes_to_sentence_ends(words: list[Part]) -> None:
    """Mend `A: Is it? I` `B: think so.`, but leave every speaker's run at least one word."""
    runs = [len(list(run)) for _, run in itertools.groupby(word.speaker for word in words)]
    edges = [0, *itertools.accumulate(runs)]
    for n in range(1, len(runs)):
        change = edges[n]
        if ends_sentence(words[change - 1].text):
            continue
        moves = [
            (_shift(words[min(edge, change) : max(edge, change)], is_back=edge < change), edge)
            for edge in range(change - MOST_WORDS_MOVED, change + MOST_WORDS_MOVED + 1)
            if edges[n - 1] < edge < edges[n + 1] and ends_sentence(words[edge - 1].text)
        ]
        seconds, edge = min(moves, default=(math.inf, change))
        if 0 <= seconds <= SLACK_SECONDS:
            speaker = words[change if edge < change else change - 1].speaker
            for i in range(min(edge, change), max(edge, change)):
                words[i] = words[i]._replace(speaker=speaker)
            edges[n] = edge


def _shift(moved: Sequence[Part], *, is_back: bool) -> float:
    """How far a change of speaker must move to pass the middle of each of these words."""
    if any(len(word.text.split()) > 1 for word in moved):  # A whole cue, whose words have no times.
        return math.inf
    farthest = moved[0] if is_back else moved[-1]
    return moved[-1].end - moved[0].start - (farthest.end - farthest.start) / 2


def _joined(cue: Cue, words: Iterable[Part]) -> list[Part]:
    """A part for each run of one speaker's words, in order of time and within the cue's."""
    parts: list[Part] = []
    for _, group in itertools.groupby(words, lambda word: word.speaker):
        run = list(group)
        start = min(max(run[0].start, parts[-1].end), cue.end) if parts else cue.start
        end = min(max(run[-1].end, start), cue.end)
        parts.append(run[0]._replace(start=start, end=end, text="".join(w.text for w in run)))
    parts[-1] = parts[-1]._replace(end=cue.end)
    return parts
