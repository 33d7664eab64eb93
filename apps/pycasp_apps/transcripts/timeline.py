"""Who speaks during a word."""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from pycasp import Turn

# The edges of a word and of a turn are each commonly off by a quarter of a second, which is the
# collar that scoring allows. Within their sum, the end of a sentence is the better evidence.
SLACK_SECONDS = 0.5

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
        self.span = self._starts[0], self._reach[-1]
        """From the start of the first turn to the end of the last."""

    def n_changes(self) -> int:
        """How often the speaker changes."""
        return sum(a.speaker != b.speaker for a, b in itertools.pairwise(self._turns))

    def twice(self) -> "Timeline":
        """These turns, and then the same again."""
        length = self.span[1] - self.span[0]
        again = (Turn(start + length, end + length, name) for start, end, name in self._turns)
        return Timeline([*self._turns, *again])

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

    def longest_share(self, span: Span) -> float:
        """The most seconds of it that any one speaker has."""
        return max(_seconds_by_speaker(self._near(span), span).values())

    def pauses(self, span: Span) -> list[Span]:
        """Where in it nobody speaks."""
        (reached, end), pauses = span, []
        for turn in self._near(span):
            if reached < min(turn.start, end):
                pauses.append((reached, min(turn.start, end)))
            reached = max(reached, turn.end)
        return pauses + [(reached, end)] * (reached < end)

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
