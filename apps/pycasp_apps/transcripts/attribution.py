"""Giving each word of a transcript to a speaker, and cutting cues where the speaker changes.

The turns are first put on the transcript's clock. A transcript that does not fit the turns at all
is refused, with the likely cause.
"""

import itertools
import math
import statistics
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from pycasp import PyCASPWarning, Turn
from pycasp.io import MediaClock
from pycasp_apps.transcripts.cues import Cue, Part, Word, continues_word, ends_sentence, timestamp

# The edges of a word and of a turn are each commonly off by a quarter of a second, which is the
# collar that scoring allows. Within their sum, the end of a sentence is the better evidence.
_SLACK_SECONDS = 0.5
_MAX_WORDS_MOVED = 3

_Span = tuple[float, float]


class Timeline:
    """Who speaks when. Turns may overlap and come in any order, and there is at least one."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self.turns = sorted(Turn(*turn) for turn in turns)
        for start, end, _ in self.turns:
            if not -math.inf < start <= end < math.inf:
                raise ValueError(f"A turn needs start <= end, in seconds, not {start} and {end}.")
        self._starts = [turn.start for turn in self.turns]
        self._reach = list(itertools.accumulate((turn.end for turn in self.turns), max))
        self.span = self._starts[0], self._reach[-1]
        """From the start of the first turn to the end of the last."""

    def speaker(self, word: _Span, sentence: _Span, usual: str | None = None) -> str:
        """The speaker who talks most during the word or, if nobody does, nearest to it.

        Among people who talk at once, it is whoever talks most during the word's sentence. If that
        is a tie too, it is one whose turn is mostly that sentence, or else whoever began first.
        The `usual` speaker comes before all of those, if they talk during the sentence.
        """
        if usual and _seconds_by_speaker(self._near(sentence), sentence)[usual]:
            return usual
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
        rivals = [turn for turn in rivals if overall[turn.speaker] >= most - _SLACK_SECONDS]
        filled = (turn for turn in rivals if 2 * _overlap(turn, sentence) >= turn.end - turn.start)
        return str(next(filled, rivals[0]).speaker)

    def longest_share(self, span: _Span) -> float:
        """The most seconds for which any one speaker talks during the span."""
        return max(_seconds_by_speaker(self._near(span), span).values())

    def pauses(self, span: _Span) -> list[_Span]:
        """The parts of the span in which nobody speaks."""
        (reached, end), pauses = span, []
        for turn in self._near(span):
            if reached < min(turn.start, end):
                pauses.append((reached, min(turn.start, end)))
            reached = max(reached, turn.end)
        return pauses + [(reached, end)] * (reached < end)

    def _near(self, span: _Span) -> list[Turn]:
        """The turns during the span, with at least the one before it and the one after."""
        before = max(bisect_left(self._reach, span[0]) - 1, 0)
        first = bisect_left(self._reach, self._reach[before])
        return self.turns[first : bisect_left(self._starts, span[1]) + 1]


def _overlap(turn: Turn, span: _Span) -> float:
    """The seconds that a turn and a span share. A negative result is the gap between them."""
    return min(span[1], turn.end) - max(span[0], turn.start)


def _seconds_by_speaker(turns: Iterable[Turn], span: _Span) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for turn in turns:
        seconds[turn.speaker] += max(_overlap(turn, span), 0)
    return seconds


def attribute_words(cues: Sequence[Cue], timeline: Timeline | None) -> list[list[Part]]:
    """The words of each cue. Without any turns, they keep the speakers that their cues had."""
    if timeline is None:
        return [_by_word(cue, lambda *_, name=cue.speaker: name) for cue in cues]
    restored = (_with_pauses_restored(cue, timeline) for cue in cues)
    choosers = (partial(timeline.speaker, usual=x) for x in _usual_speakers(cues, timeline))
    by_cue = list(map(_by_word, restored, choosers))
    groups = _whole_words(by_cue)
    words = [_as_one_word(pieces, timeline) for pieces in groups]
    _move_changes_to_sentence_ends(words)
    remaining = (
        piece._replace(speaker=word.speaker)
        for word, pieces in zip(words, groups, strict=True)
        for piece in pieces
    )
    return [list(itertools.islice(remaining, len(of_cue))) for of_cue in by_cue]


def speaker_runs(cues: Sequence[Cue], words: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """The parts of each cue, from its words."""
    return list(map(_speaker_runs, cues, words))


def _usual_speakers(cues: Sequence[Cue], timeline: Timeline) -> list[str | None]:
    """For each cue that overlaps another speaker's, the present name of its own speaker.

    Such cues come from separate microphones, so they know better than the times do who said what.
    """
    overlapping, reach = set[int](), dict[str | None, int]()
    for n, cue in enumerate(cues):
        for k in (k for name, k in reach.items() if name != cue.speaker and name and cue.speaker):
            overlapping |= {k, n} if cues[k].end > cue.start + _SLACK_SECONDS / 2 else set()
        reach[cue.speaker] = n
    votes = defaultdict[str | None, Counter[str]](Counter)
    for cue in cues if overlapping else ():
        votes[cue.speaker][timeline.speaker((cue.start, cue.end), (cue.start, cue.end))] += 1
    names = {turn.speaker for turn in timeline.turns}
    present = {old: old if old in names else own.most_common(1)[0][0] for old, own in votes.items()}
    return [present[cue.speaker] if n in overlapping else None for n, cue in enumerate(cues)]


def _whole_words(by_cue: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """Group the pieces of each word. With --max-len, whisper.cpp ends cues inside words.

    Such a break can be seen only if most cues begin with a space of their own, as Whisper's do.
    """
    texts = [first.text for first, *_ in by_cue if first.text]
    are_spaced = 3 * sum(text[0] == " " for text in texts) > len(texts)
    groups: list[list[Part]] = []
    for first, *others in by_cue:
        before = "".join(piece.text for piece in groups[-1]) if are_spaced and groups else ""
        if continues_word(before, first.text) and len(f"{before}{first.text}".split()) == 1:
            groups[-1].append(first)
        else:
            groups.append([first])
        groups += [[word] for word in others]
    return groups


def _as_one_word(pieces: Sequence[Part], timeline: Timeline) -> Part:
    """Join a word's pieces. Punctuation is not spoken, so its time does not count."""
    if len(pieces) == 1:
        return pieces[0]
    spoken = [piece for piece in pieces if any(map(str.isalnum, piece.text))] or pieces
    span = spoken[0].start, max(piece.end for piece in spoken)
    return Part(*span, "".join(piece.text for piece in pieces), timeline.speaker(span, span))


def _by_word(cue: Cue, choose: Callable[[_Span, _Span], str | None]) -> list[Part]:
    words = cue.words or [Word(0, 0, cue.start, cue.end)]
    stops = [*(word.offset for word in words[1:]), None]
    texts = [cue.text[word.offset : stop] for word, stop in zip(words, stops, strict=True)]
    ends = [n for n, text in enumerate(texts[:-1], 1) if ends_sentence(text)]
    parts = []
    for first, last in itertools.pairwise([0, *ends, len(words)]):
        sentence = words[first].start, words[last - 1].end
        for n, (offset, token, start, end) in enumerate(words[first:last], first):
            speaker = choose((start, end), sentence)
            parts.append(Part(start, end, texts[n], speaker, offset, token))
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
            (_seconds_to_move(words, change, edge), edge)
            for edge in range(change - _MAX_WORDS_MOVED, change + _MAX_WORDS_MOVED + 1)
            if edges[n - 1] < edge < edges[n + 1] and ends_sentence(words[edge - 1].text)
        ]
        seconds, edge = min(moves, default=(math.inf, change))
        if 0 <= seconds <= _SLACK_SECONDS:
            speaker = words[change if edge < change else change - 1].speaker
            for i in range(min(edge, change), max(edge, change)):
                words[i] = words[i]._replace(speaker=speaker)
            edges[n] = edge


def _seconds_to_move(words: Sequence[Part], change: int, edge: int) -> float:
    """How far a change of speaker must move to pass the middle of each word up to `edge`."""
    moved = words[min(edge, change) : max(edge, change)]
    if any(len(word.text.split()) > 1 for word in moved):  # A whole cue, whose words have no times.
        return math.inf
    farthest = moved[0] if edge < change else moved[-1]
    return moved[-1].end - moved[0].start - (farthest.end - farthest.start) / 2


def _speaker_runs(cue: Cue, words: Iterable[Part]) -> list[Part]:
    """A part for each run of one speaker's words, in order of time and within the cue's."""
    parts: list[Part] = []
    for _, group in itertools.groupby(words, lambda word: word.speaker):
        run = list(group)
        start = min(max(run[0].start, parts[-1].end), cue.end) if parts else cue.start
        end = min(max(run[-1].end, start), cue.end)
        parts.append(run[0]._replace(start=start, end=end, text="".join(w.text for w in run)))
    parts[-1] = parts[-1]._replace(end=cue.end)
    return parts


# Putting words and turns on one clock

# How much better cues must fit the file's own times, for those to be taken instead of Whisper's.
_MIN_ADVANTAGE = 1.02


def on_transcript_clock(
    turns: Sequence[Turn], clock: MediaClock | None, cues: Sequence[Cue]
) -> tuple[Timeline | None, bool]:
    """Any turns on the transcript's clock, and whether that clock counts only decoded sound.

    Whisper's does, so it leaves out a late start and any gaps. But subtitles may since have been
    retimed to the picture. Then they fit the unchanged turns better.
    """
    if not (turns and clock):
        return Timeline(turns) if turns else None, bool(clock)
    own = Timeline(turns)
    decoded = Timeline(Turn(clock.to_decoded(a), clock.to_decoded(b), name) for a, b, name in turns)
    own_fit, decoded_fit = (
        sum(each.longest_share((cue.start, cue.end)) for cue in cues) for each in (own, decoded)
    )
    return (decoded, True) if own_fit <= _MIN_ADVANTAGE * decoded_fit else (own, False)


def _with_pauses_restored(cue: Cue, timeline: Timeline) -> Cue:
    """Retime the words of a cue that were timed on sound from which the pauses had been cut.

    The words are stretched over the cue, and the spare time goes to the pauses between turns.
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


# Refusing a transcript that does not fit the turns

# A cue this near to the first or the last turn is not outside the turns.
_MARGIN_SECONDS = 5.0
# Up to this share of the text may be what Whisper invents in silence or hears in music.
_MAX_SHARE_OUTSIDE = 1 / 3
# Whisper's cues last up to 30 s, and anyone says several characters in a second.
_MAX_CUE_SECONDS, _MAX_SECONDS_PER_CHARACTER = 31.0, 1.0
# With fewer cues or changes of speaker, the right transcript may fit no better than another.
_MIN_COMPARED = 6
# With Whisper's cues simulated on the turns of 37 recordings, more than 4 of the 40 shifts fitted
# better for 85% of wrong transcripts, and for at most 2% of right ones.
_N_SHIFTS, _MAX_BETTER_SHIFTS = 40, 4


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
    elif 1 - _share(inside, cues) <= _MAX_SHARE_OUTSIDE:
        return
    elif not inside:
        cause = "It seems to be the transcript of another recording, or of another part of it."
    elif seconds is not None and 1 - _share(_within(cues, (0, seconds)), cues) > _MAX_SHARE_OUTSIDE:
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


def _within(cues: Sequence[Cue], span: _Span) -> list[Cue]:
    first, last = span[0] - _MARGIN_SECONDS, span[1] + _MARGIN_SECONDS
    return [cue for cue in cues if first <= (cue.start + cue.end) / 2 <= last]


def _share(some: Sequence[Cue], cues: Sequence[Cue]) -> float:
    """The share of the text that is in `some`, without repeats, which Whisper may invent."""
    part, whole = (sum(map(len, {cue.text.strip() for cue in each})) for each in (some, cues))
    return part / whole


def _are_too_slow(cues: Sequence[Cue]) -> bool:
    """Whether the cues last far longer than it takes to say them."""
    length = statistics.median(cue.end - cue.start for cue in cues)
    pace = statistics.median((cue.end - cue.start) / len(cue.text) for cue in cues)
    return length > _MAX_CUE_SECONDS and pace > _MAX_SECONDS_PER_CHARACTER


def _follow_turns(cues: Sequence[Cue], timeline: Timeline) -> bool:
    """A permutation test of whether the cues fit the turns better than when rotated in time.

    It is also true if there are too few cues or turns to tell.
    """
    first, last = timeline.span
    spans = [(cue.start, cue.end) for cue in cues if first <= cue.start and cue.end <= last]
    n_changes = sum(a.speaker != b.speaker for a, b in itertools.pairwise(timeline.turns))
    if min(len(spans), n_changes) < _MIN_COMPARED:
        return True
    length = last - first
    again = (Turn(start + length, end + length, name) for start, end, name in timeline.turns)
    twice = Timeline([*timeline.turns, *again])
    own_fit, *fits = (
        math.fsum(twice.longest_share((start + shift, end + shift)) for start, end in spans)
        for shift in np.linspace(0, length, _N_SHIFTS, endpoint=False).tolist()
    )
    return sum(fit > own_fit + 1e-6 for fit in fits) <= _MAX_BETTER_SHIFTS


def _from_to(span: _Span) -> str:
    return f"from {timestamp(span[0], '.')} to {timestamp(span[1], '.')}"
