"""Giving each word to a speaker, and cutting cues where the speaker changes."""

import itertools
import math
from collections.abc import Iterable, Sequence

from pycasp import Turn
from pycasp.io import Clock
from pycasp_apps.transcripts.clocks import as_transcribed, with_pauses
from pycasp_apps.transcripts.cues import Cue, Part, Word
from pycasp_apps.transcripts.timeline import SLACK_SECONDS, Timeline
from pycasp_apps.transcripts.words import continues, ends_sentence

MAX_WORDS_MOVED = 3


def attribute(cues: Sequence[Cue], turns: Iterable[Turn], clock: Clock | None) -> list[list[Part]]:
    """The parts of each cue. Without any turns, cues stay whole and keep the speakers they had."""
    if not (turns := list(turns)):
        return [[Part(cue.start, cue.end, cue.text, cue.speaker)] for cue in cues]
    timeline = as_transcribed(turns, clock, cues)
    by_cue = [_by_word(with_pauses(cue, timeline), timeline) for cue in cues]
    groups = _whole_words(by_cue)
    words = [_as_one(pieces, timeline) for pieces in groups]
    _move_changes_to_sentence_ends(words)
    remaining = (
        piece._replace(speaker=word.speaker)
        for word, pieces in zip(words, groups, strict=True)
        for piece in pieces
    )
    return [
        _joined(cue, itertools.islice(remaining, len(of_cue)))
        for cue, of_cue in zip(cues, by_cue, strict=True)
    ]


def _whole_words(by_cue: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """The pieces of each word. With --max-len, whisper.cpp ends cues in the middle of words.

    That shows only where most cues bring their own space, as Whisper's do.
    """
    texts = [first.text for first, *_ in by_cue if first.text]
    are_spaced = 3 * sum(text[0] == " " for text in texts) > len(texts)
    groups: list[list[Part]] = []
    for first, *others in by_cue:
        before = "".join(piece.text for piece in groups[-1]) if are_spaced and groups else ""
        if continues(before, first.text) and len(f"{before}{first.text}".split()) == 1:
            groups[-1].append(first)
        else:
            groups.append([first])
        groups += [[word] for word in others]
    return groups


def _as_one(pieces: Sequence[Part], timeline: Timeline) -> Part:
    """Punctuation is not spoken, so its time does not count."""
    if len(pieces) == 1:
        return pieces[0]
    spoken = [piece for piece in pieces if any(map(str.isalnum, piece.text))] or pieces
    span = spoken[0].start, max(piece.end for piece in spoken)
    return Part(*span, "".join(piece.text for piece in pieces), timeline.speaker(span, span))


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
            for edge in range(change - MAX_WORDS_MOVED, change + MAX_WORDS_MOVED + 1)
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
