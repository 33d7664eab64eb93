"""SRT and VTT: reading cues and the times of their words, and writing the file with speakers.

The reader is lenient about layout, but it never drops a line that it does not understand.
"""

import html
import itertools
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pycasp.io import printable
from pycasp_apps.transcripts.cues import Cue, Part, Token, find_words, timestamp

TIME = r"(?:\d{1,4}:)?\d{1,4}:\d{1,2}(?:[.,]\d+)?"

# YouTube scrolls its captions during a cue of 10 ms, which shows only what was there before.
_SCROLL_SECONDS = 0.015
# Without such cues, fewer repeated lines than this may be a refrain.
_MIN_SCROLLS = 3


@dataclass
class _Block:
    """One subtitle, as it stands in the file."""

    start: float
    end: float
    identifier: str | None
    settings: str
    shows_hours: bool
    preamble: list[str]
    """The header, notes and styles that come before it."""
    lines: list[str] = field(default_factory=list)


class _Subtitle(NamedTuple):
    block: _Block
    markup: "_Markup"
    speaker: str | None

    @property
    def lines(self) -> list[str]:
        return list(filter(None, map(str.strip, self.markup.plain.split("\n"))))

    @property
    def is_brief(self) -> bool:
        return self.block.end - self.block.start < _SCROLL_SECONDS


class Subtitles:
    """A file's cues. A cue is one subtitle or, with Whisper's --highlight_words, a run of them.

    Each subtitle in such a run shows the same text, with the next word underlined.
    """

    def __init__(self, text: str, format: str, name: str) -> None:
        self.format = format
        blocks, self._last_notes = _parse_blocks(text, format, name)
        subtitles = list(_without_labels(blocks, format))
        if _are_roll_up(subtitles):
            subtitles, notes = _without_repeated_lines(subtitles, format)
            self._last_notes[:0] = notes
        self._runs = list(_highlight_runs(subtitles))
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
                        timing_line(part, self.format, hours=block.shows_hours) + block.settings,
                        labelled(text, part.speaker, self.format),
                    ]
                    paragraphs.append("\n".join(filter(None, lines)))
        return "".join(f"{paragraph}\n\n" for paragraph in paragraphs + self._last_notes)


def timing_line(part: Part, format: str, *, hours: bool = True) -> str:
    mark = "," if format == "srt" else "."
    return " --> ".join(timestamp(time, mark, hours=hours) for time in (part.start, part.end))


def _without_labels(blocks: Sequence[_Block], format: str) -> Iterator[_Subtitle]:
    texts = ["\n".join(block.lines) for block in blocks]
    # Where few cues begin so, `[Laughs]: ` is something that the transcript says.
    has_labels = 2 * sum(bool(_LABEL.match(text)) for text in texts) > sum(map(bool, texts))
    for block, text in zip(blocks, texts, strict=True):
        speaker = None
        if voice := _VOICE.search(text):
            speaker = html.unescape(voice[1] or "")
            text = "\n".join(filter(str.strip, _VOICE.sub("", text).split("\n")))
        elif has_labels and (label := _LABEL.match(text)):
            speaker, text = label[1] or label[2], text[label.end() :]
        yield _Subtitle(block, _Markup(text, format), speaker)


def _are_roll_up(subtitles: Sequence[_Subtitle]) -> bool:
    """Whether each line moves up and stays on show above the next, as in YouTube's captions."""
    n_scrolls = 0
    for before, subtitle in itertools.pairwise(subtitles):
        if n_old := _n_old_lines(before, subtitle):
            scrolls = n_old < len(subtitle.lines)
            if (before.is_brief and scrolls) or (subtitle.is_brief and before.markup.times()):
                return True
            n_scrolls += scrolls
    return n_scrolls >= max(_MIN_SCROLLS, len(subtitles) / 2)


def _n_old_lines(before: _Subtitle, subtitle: _Subtitle) -> int:
    """How many of a subtitle's first lines repeat the last lines of the one before."""
    shown, lines = before.lines, subtitle.lines
    # A line that is said twice is shown under itself, or has its own times, or follows a pause.
    only_lingers = subtitle.is_brief or (
        len(lines) == 1
        and not subtitle.markup.times()
        and subtitle.block.start - before.block.end < _SCROLL_SECONDS
    )
    most = min(len(shown), len(lines) - (not only_lingers))
    return next((n for n in range(most, 0, -1) if lines[:n] == shown[-n:]), 0)


def _without_repeated_lines(
    subtitles: Sequence[_Subtitle], format: str
) -> tuple[list[_Subtitle], list[str]]:
    """Keep each line only in the subtitle that first shows it. Also return the last notes."""
    kept: list[_Subtitle] = []
    notes: list[str] = []
    counts = [0, *itertools.starmap(_n_old_lines, itertools.pairwise(subtitles))]
    for subtitle, n_old in zip(subtitles, counts, strict=True):
        block, markup, speaker = subtitle
        notes += block.preamble
        if n_old < len(subtitle.lines):
            offset = 0
            for line in subtitle.lines[:n_old]:
                offset = markup.plain.index(line, offset) + len(line)
            new = _Markup(markup.excerpt(offset, len(markup.plain)), format)
            kept.append(_Subtitle(replace(block, preamble=notes), new, speaker))
            notes = []
    return kept, notes


def _highlight_runs(subtitles: Iterable[_Subtitle]) -> Iterator[list[_Subtitle]]:
    run: list[_Subtitle] = []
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


def _cue(run: Sequence[_Subtitle]) -> Cue:
    block, markup, speaker = run[0]
    text, tokens, offsets = markup.plain, [], []
    if len(run) > 1:
        for subtitle in run:
            if word := subtitle.markup.underlined():
                span = (subtitle.block.start, subtitle.block.end)
                tokens.append(Token(subtitle.markup.plain[word], span))
                offsets.append(_offset_in(word.start, subtitle.markup.plain, text))
    elif times := markup.times():
        edges = [(0, block.start), *times, (len(text), block.end)]
        for (offset, start), (stop, end) in itertools.pairwise(edges):
            if word_text := text[offset:stop].lstrip():
                tokens.append(Token(word_text, (start, max(start, end))))
                offsets.append(stop - len(word_text))
    places = [offset if offset < len(text) else None for offset in offsets]
    end = max(subtitle.block.end for subtitle in run)
    return Cue(block.start, end, text, find_words(text, tokens, places), speaker)


def _shown(
    run: Sequence[_Subtitle], parts: Sequence[Part]
) -> Iterator[tuple[_Subtitle, list[Part]]]:
    """The parts that each subtitle shows. In a run, each shows the part with its own word."""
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
        start = _offset_in(part.offset, text, own)
        stop = _offset_in(part.offset + len(part.text), text, own)
        yield subtitle, [Part(block.start, block.end, own[start:stop], part.speaker, start)]


def _letters(text: str) -> str:
    """The text without spaces, since WhisperX spaces the same words differently within a run."""
    return "".join(text.split())


def _underline(subtitle: _Subtitle) -> int | None:
    """How many letters come before the underlined word."""
    word = subtitle.markup.underlined()
    return word and len(_letters(subtitle.markup.plain[: word.start]))


def _offset_in(offset: int, source: str, target: str) -> int:
    """The offset in `target` of the first letter from `offset` in `source`."""
    if source == target:
        return len(source) - len(source[offset:].lstrip())
    letters = [i for i, character in enumerate(target) if not character.isspace()]
    return [*letters, len(target)][len(_letters(source[:offset]))]


# The lines of a file

_TIMING = re.compile(rf"\s*({TIME})\s*-->\s*({TIME})(\s.*)?")
_MEANT_AS_TIMING = re.compile(
    r"\s*(-?\d+:\d\S*\s*[-\u2013\u2014]+ ?>|\S*\s*-->\s*\d+:\d|\d+:\d+:\d+[,.]\d)"
)
_UNPADDED = re.compile(r"(?:(?:0|[1-9]\d*)[:.,]){3}(?:0|[1-9]\d{0,2})")
_NOT_A_CUE = re.compile(r"\s*((?i:WEBVTT)|NOTE|STYLE|REGION)(\s|$)")


def _parse_blocks(text: str, format: str, name: str) -> tuple[list[_Block], list[str]]:
    """The file's subtitles, and the notes that follow the last of them."""
    lines = re.split(r"\r*\n|\r", text)
    blocks: list[_Block] = []
    notes: list[str] = []
    identifier = None
    times = [time for line in lines if (t := _TIMING.fullmatch(line)) for time in t.group(1, 2)]
    read = _padded_seconds if _lack_padding(times) else _seconds
    for n, line in enumerate(lines):
        if not line.strip():
            continue
        is_first = n == 0 or not lines[n - 1].strip()
        is_before_timing = n + 1 < len(lines) and _TIMING.fullmatch(lines[n + 1])
        is_number = line.strip().isdecimal()
        if timing := _TIMING.fullmatch(line):
            start, end, settings = read(timing[1]), read(timing[2]), timing[3] or ""
            end = max(start, end)  # whisper.cpp writes some cues that end before they start.
            shows_hours = format == "srt" or timing[1].count(":") == 2
            blocks.append(_Block(start, end, identifier, settings.rstrip(), shows_hours, notes))
            notes, identifier = [], None
        elif format == "vtt" and is_first and _NOT_A_CUE.match(line):
            notes.append(line.lstrip())
        elif is_before_timing and (is_number or (is_first and format == "vtt")):
            identifier = line
        elif notes and not _MEANT_AS_TIMING.match(line):
            notes[-1] += f"\n{line}"
        elif blocks and not _MEANT_AS_TIMING.match(line):
            blocks[-1].lines.append(line.rstrip())
        elif not is_number:
            example = "00:00:01{0}000 --> 00:00:04{0}500".format("," if format == "srt" else ".")
            raise ValueError(
                f"{name}, line {n + 1}: expected times such as `{example}`, but found "
                f"{line[:60]!r}. A transcript must be SRT, VTT or Whisper's JSON."
            )
    return blocks, notes


def _lack_padding(times: list[str]) -> bool:
    """Whether times are four whole numbers, as when Teams writes 7.080 s as `0:0:7.80`.

    Someone who types `0:0:7.5` or `0:00:07.50` means a decimal fraction.
    """
    short = [time for time in times if re.search(r"[.,]\d\d?$", time)]
    return all(map(_UNPADDED.fullmatch, short)) and any(
        _UNPADDED.fullmatch(time) and re.search(r"[.,](\d{3}|\d0)$", time) for time in times
    )


def _padded_seconds(time: str) -> float:
    return _seconds(re.sub(r"(?<=[.,])\d+", lambda milliseconds: milliseconds[0].zfill(3), time))


def _seconds(time: str) -> float:
    fields = time.replace(",", ".").split(":")
    return round(sum(float(field) * 60.0**n for n, field in enumerate(reversed(fields))), 6)


# The text of one subtitle

# Only the tags that the formats define: Whisper does not escape text, so any other < is text.
_TAG = rf"</?(?:[biuc]|ruby|rt)(?:\.[^\s<>]*)?>|</?(?:lang|font)\b[^<>\n]*>|<{TIME}>"
_MARKUP = {
    "srt": re.compile(rf"({_TAG}|\{{\\[^{{}}\n]*\}})", re.IGNORECASE),
    "vtt": re.compile(rf"({_TAG}|&#?\w+;)", re.IGNORECASE),
}
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?(?:[ \t]+([^<>\n]*))?>|</v>")
# Ours and WhisperX's, `[name]: `, and whisper.cpp's, `(speaker 0)`.
_LABEL = re.compile(r"\s*(?:\[((?:[^][\n]|\[[^][\n]*\])+)\]:(?!\S)|\((speaker [\d?])\)) ?")


class _Piece(NamedTuple):
    """A tag, a character reference or a stretch of text, and its place in the plain text."""

    raw: str
    plain: str
    offset: int

    @property
    def is_time(self) -> bool:
        return not self.plain and self.raw[1].isdigit()


def labelled(text: str, speaker: str | None, format: str) -> str:
    """Marked-up text with its speaker's label before it."""
    if not (text and speaker):
        return text
    name = printable(" ".join(speaker.split()))
    if format == "vtt":
        return f"<v {html.escape(name, quote=False)}>{text}"
    name = _full_width(name, "<>{}\\" if _LABEL.fullmatch(f"[{name}]: ") else "<>{}\\[]")
    return f"[{name}]: {text}"


def as_srt_text(plain: str) -> str:
    return _MARKUP["srt"].sub(lambda tag: _full_width(tag[0], "<>{}"), plain)


def _full_width(text: str, marks: str) -> str:
    """SRT has no escapes, so marks that a player would act on become their full-width forms."""
    return text.translate({ord(mark): ord(mark) + 0xFEE0 for mark in marks})


class _Markup:
    """The text of one subtitle, which can be cut with its tags intact."""

    def __init__(self, raw: str, format: str) -> None:
        self._pieces: list[_Piece] = []
        offset = 0
        for n, text in enumerate(_MARKUP[format].split(raw)):
            plain = text if n % 2 == 0 else html.unescape(text) if text[0] == "&" else ""
            if text:
                self._pieces.append(_Piece(text, plain, offset))
            offset += len(plain)
        self.plain = "".join(piece.plain for piece in self._pieces)

    def times(self) -> list[tuple[int, float]]:
        """The offset and the seconds of each inline timestamp."""
        return [(each.offset, _seconds(each.raw[1:-1])) for each in self._pieces if each.is_time]

    def underlined(self) -> slice | None:
        """The plain text's one underlined stretch, if it has exactly one."""
        edges = [piece.offset for piece in self._pieces if piece.raw in ("<u>", "</u>")]
        return slice(*edges) if len(edges) == 2 else None

    def excerpt(self, start: int, stop: int) -> str:
        """The markup of `plain[start:stop]`, stripped, with its tags opened and closed."""
        text = self.plain[start:stop]
        start, stop = stop - len(text.lstrip()), start + len(text.rstrip())
        if text.strip() == self.plain.strip():
            return "".join(piece.raw for piece in self._pieces).strip()
        kept: list[str] = []
        open_tags: list[str] = []
        for piece in self._pieces:
            raw, plain, offset = piece
            if offset >= stop:
                break
            if plain and offset + len(plain) > start:
                inside = raw[max(start - offset, 0) : stop - offset] if raw == plain else raw
                kept += [*([] if kept else open_tags), inside]
            elif not plain:
                kept += [raw] if kept else []
                if raw.startswith("</"):
                    del open_tags[-1:]
                elif raw.startswith("<") and not piece.is_time:
                    open_tags.append(raw)
        closing = (re.sub(r"<(\w+).*", r"</\1>", tag) for tag in reversed(open_tags))
        return "".join([*kept, *closing])
