"""SRT and VTT: cues and the times of their words, and the same file again with speakers."""

import html
import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pycasp_apps.transcripts.blocks import SubtitleBlock, parse
from pycasp_apps.transcripts.cues import Cue, Part, Token, timestamp
from pycasp_apps.transcripts.markup import LABEL, VOICE, Markup, labelled
from pycasp_apps.transcripts.words import find_words

# YouTube scrolls its captions during a cue of 10 ms, which shows only what was there before.
_SCROLL_SECONDS = 0.015
# Without such cues, fewer repeated lines than this may be a refrain.
_MIN_SCROLLS = 3


class Subtitle(NamedTuple):
    block: SubtitleBlock
    markup: Markup
    speaker: str | None

    @property
    def lines(self) -> list[str]:
        return list(filter(None, map(str.strip, self.markup.plain.split("\n"))))

    @property
    def is_brief(self) -> bool:
        return self.block.end - self.block.start < _SCROLL_SECONDS


class Subtitles:
    """A cue is one subtitle or, from --highlight_words, a run that underlines each word in turn."""

    def __init__(self, text: str, format: str, name: str) -> None:
        self.format = format
        blocks, self._last_notes = parse(text, format, name)
        subtitles = list(_without_labels(blocks, format))
        if _are_rolling(subtitles):
            subtitles, notes = _unrolled(subtitles, format)
            self._last_notes[:0] = notes
        self._runs = list(_runs(subtitles))
        self.cues = [_cue(run) for run in self._runs]

    def write(self, parts: Sequence[Sequence[Part]]) -> str:
        paragraphs: list[str] = []
        numbers = map(str, itertools.count(1))
        for run, of_cue in zip(self._runs, parts, strict=True):
            for (block, markup, _), shown in _shown(run, of_cue):
                paragraphs += block.preamble
                for n, part in enumerate(shown):
                    identifier = None if n else block.identifier
                    text = markup.excerpt(part.offset, part.offset + len(part.text))
                    lines = [
                        next(numbers) if self.format == "srt" else identifier,
                        timing(part, self.format, hours=block.shows_hours) + block.settings,
                        labelled(text, part.speaker, self.format),
                    ]
                    paragraphs.append("\n".join(filter(None, lines)))
        return "".join(f"{paragraph}\n\n" for paragraph in paragraphs + self._last_notes)


def timing(part: Part, format: str, *, hours: bool = True) -> str:
    mark = "," if format == "srt" else "."
    return " --> ".join(timestamp(time, mark, hours=hours) for time in (part.start, part.end))


def _without_labels(blocks: Sequence[SubtitleBlock], format: str) -> Iterator[Subtitle]:
    texts = ["\n".join(block.lines) for block in blocks]
    # Where few cues begin so, `[Laughs]: ` is something that the transcript says.
    has_labels = 2 * sum(bool(LABEL.match(text)) for text in texts) > sum(map(bool, texts))
    for block, text in zip(blocks, texts, strict=True):
        speaker = None
        if voice := VOICE.search(text):
            speaker = html.unescape(voice[1] or "")
            text = "\n".join(filter(str.strip, VOICE.sub("", text).split("\n")))
        elif has_labels and (label := LABEL.match(text)):
            speaker, text = label[1] or label[2], text[label.end() :]
        yield Subtitle(block, Markup(text, format), speaker)


def _are_rolling(subtitles: Sequence[Subtitle]) -> bool:
    """Whether each line moves up and stays on show above the next, as in YouTube's captions."""
    n_scrolls = 0
    for before, subtitle in itertools.pairwise(subtitles):
        if n_old := _n_old_lines(before, subtitle):
            scrolls = n_old < len(subtitle.lines)
            if (before.is_brief and scrolls) or (subtitle.is_brief and before.markup.times()):
                return True
            n_scrolls += scrolls
    return n_scrolls >= max(_MIN_SCROLLS, len(subtitles) / 2)


def _n_old_lines(before: Subtitle, subtitle: Subtitle) -> int:
    """How many of its first lines are the last lines of the subtitle before."""
    shown, lines = before.lines, subtitle.lines
    # A line that is said twice is shown under itself, or has its own times, or follows a pause.
    only_lingers = subtitle.is_brief or (
        len(lines) == 1
        and not subtitle.markup.times()
        and subtitle.block.start - before.block.end < _SCROLL_SECONDS
    )
    most = min(len(shown), len(lines) - (not only_lingers))
    return next((n for n in range(most, 0, -1) if lines[:n] == shown[-n:]), 0)


def _unrolled(subtitles: Sequence[Subtitle], format: str) -> tuple[list[Subtitle], list[str]]:
    """Each line once, in the subtitle that first shows it, and the notes that follow the last."""
    kept: list[Subtitle] = []
    notes: list[str] = []
    counts = [0, *itertools.starmap(_n_old_lines, itertools.pairwise(subtitles))]
    for subtitle, n_old in zip(subtitles, counts, strict=True):
        block, markup, speaker = subtitle
        notes += block.preamble
        if n_old < len(subtitle.lines):
            offset = 0
            for line in subtitle.lines[:n_old]:
                offset = markup.plain.index(line, offset) + len(line)
            new = Markup(markup.excerpt(offset, len(markup.plain)), format)
            kept.append(Subtitle(replace(block, preamble=notes), new, speaker))
            notes = []
    return kept, notes


def _runs(subtitles: Iterable[Subtitle]) -> Iterator[list[Subtitle]]:
    run: list[Subtitle] = []
    reached = None  # How far the run's underline has come.
    for subtitle in subtitles:
        place = _underline(subtitle)
        if run and not (
            reached is not None
            and (place is None or place > reached)
            and _letters(subtitle.markup.plain) == _letters(run[0].markup.plain)
        ):
            yield run
            run, reached = [], None
        run.append(subtitle)
        reached = reached if place is None else place
    if run:
        yield run


def _cue(run: Sequence[Subtitle]) -> Cue:
    block, markup, speaker = run[0]
    text, tokens, offsets = markup.plain, [], []
    if len(run) > 1:
        for subtitle in run:
            if word := subtitle.markup.underlined():
                span = (subtitle.block.start, subtitle.block.end)
                tokens.append(Token(subtitle.markup.plain[word], span))
                offsets.append(_carried(word.start, subtitle.markup.plain, text))
    elif times := markup.times():
        edges = [(0, block.start), *times, (len(text), block.end)]
        for (offset, start), (stop, end) in itertools.pairwise(edges):
            if word_text := text[offset:stop].lstrip():
                tokens.append(Token(word_text, (start, max(start, end))))
                offsets.append(stop - len(word_text))
    places = [offset if offset < len(text) else None for offset in offsets]
    end = max(subtitle.block.end for subtitle in run)
    return Cue(block.start, end, text, find_words(text, tokens, places), speaker)


def _shown(run: Sequence[Subtitle], parts: Sequence[Part]) -> Iterator[tuple[Subtitle, list[Part]]]:
    """What each subtitle becomes. One of a run keeps its time, and shows its own word's part."""
    if len(run) == 1:
        yield run[0], list(parts)
        return
    text = run[0].markup.plain
    places = [len(_letters(text[: part.offset])) for part in parts]
    part = parts[0]
    for subtitle in run:
        if (place := _underline(subtitle)) is not None:
            part = parts[bisect_right(places, place) - 1]
        block, own = subtitle.block, subtitle.markup.plain
        start, stop = (_carried(i, text, own) for i in (part.offset, part.offset + len(part.text)))
        yield subtitle, [Part(block.start, block.end, own[start:stop], part.speaker, start)]


def _letters(text: str) -> str:
    """WhisperX spaces the same words differently within a run, so spaces do not count."""
    return "".join(text.split())


def _underline(subtitle: Subtitle) -> int | None:
    """How many letters come before the underlined word."""
    word = subtitle.markup.underlined()
    return word and len(_letters(subtitle.markup.plain[: word.start]))


def _carried(offset: int, source: str, target: str) -> int:
    """The offset in `target` of the first letter from `offset` in `source`."""
    if source == target:
        return len(source) - len(source[offset:].lstrip())
    letters = [i for i, character in enumerate(target) if not character.isspace()]
    return [*letters, len(target)][len(_letters(source[:offset]))]
