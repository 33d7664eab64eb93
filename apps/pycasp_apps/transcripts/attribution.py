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

Span = tuple[float, float]


class Timeline:
    """Who speaks when. Turns may overlap and come in any order, and there is at least one."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = sorted(Turn(*turn) for turn in turns)
        for start, end, _ in self._turns:
            if not -math.inf < start <= end < math.inf:
                raise ValueError(f"A turn needs start <= end, in seconds, not {start} and {end}.")
        self._starts = [turn.start for turn in self._turns]
        self._reach = list(itertools.accumulate((turn.end for turn in self._turns), max))

    def speaker(self, word: Span, sentence: Span) -> str:
        """Whoever speaks most during the word, or else nearest to it.

        Of those who talk at once, it is whoever speaks most during its sentence. If that is equal
        too, it is one whose turn is mostly that sentence, or else whoever began first.
        """
        near = self._near(word)
        seconds = _seconds_by_speaker(near, word)
        if not (most := max(seconds.values())):
            return str(max(near, key=lambda turn: _overlap(turn, word)).speaker)
        rivals = [
            turn for turn in near if seconds[turn.speaker] == most and _overlap(turn, word) > 0
        ]
        if len(rivals) == 1:
            return str(rivals[0].speaker)
        overall = _seconds_by_speaker(self._near(sentence), sentence)
        most = max(overall[turn.speaker] for turn in rivals)
        rivals = [turn for turn in rivals if overall[turn.speaker] >= most - SLACK_SECONDS]
        filled = (turn for turn in rivals if 2 * _overlap(turn, sentence) >= turn.end - turn.start)
        return str(next(filled, rivals[0]).speaker)

    def _near(self, span: Span) -> list[Turn]:
        """The turns during the span, with at least the one before it and the one after."""
        before = max(bisect_left(self._reach, span[0]) - 1, 0)
        first = bisect_left(self._reach, self._reach[before])
        return self._turns[first : bisect_left(self._starts, span[1]) + 1]


def _overlap(turn: Turn, span: Span) -> float:
    """Below 0, it is the gap between them."""
    return min(span[1], turn.end) - max(span[0], turn.start)


def _seconds_by_speaker(turns: Iterable[Turn], span: Span) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for turn in turns:
        seconds[turn.speaker] += max(_overlap(turn, span), 0)
    return seconds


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
    texts = [cue.text[word.offset : stop] for word, stop in zip(words, stops, strict=True)]
    ends = [n for n, text in enumerate(texts[:-1], 1) if ends_sentence(text)]
    parts = []
    for first, last in itertools.pairwise([0, *ends, len(words)]):
        sentence = words[first].start, words[last - 1].end
        for (offset, token, start, end), text in zip(
            words[first:last], texts[first:last], strict=True
        ):
            speaker = timeline.speaker((start, end), sentence)
            parts.append(Part(start, end, text, speaker, offset, token))
    return parts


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
