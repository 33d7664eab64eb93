"""The text of one subtitle: its tags, its speaker's label, and cutting it with tags intact."""

import html
import re
from typing import NamedTuple

from pycasp.io import printable

TIME = r"(?:\d{1,4}:)?\d{1,4}:\d{1,2}(?:[.,]\d+)?"

# Only the tags that the formats define: Whisper does not escape text, so any other < is text.
_TAG = rf"</?(?:[biuc]|ruby|rt)(?:\.[^\s<>]*)?>|</?(?:lang|font)\b[^<>\n]*>|<{TIME}>"
_MARKUP = {
    "srt": re.compile(rf"({_TAG}|\{{\\[^{{}}\n]*\}})", re.IGNORECASE),
    "vtt": re.compile(rf"({_TAG}|&#?\w+;)", re.IGNORECASE),
}
VOICE = re.compile(r"<v(?:\.[^\s<>]*)?(?:[ \t]+([^<>\n]*))?>|</v>")
# Ours and WhisperX's, `[name]: `, and whisper.cpp's, `(speaker 0)`.
LABEL = re.compile(r"\s*(?:\[((?:[^][\n]|\[[^][\n]*\])+)\]:(?!\S)|\((speaker [\d?])\)) ?")


class Run(NamedTuple):
    """A tag, a character reference or a stretch of text, and its place in the plain text."""

    raw: str
    plain: str
    offset: int


def seconds(time: str) -> float:
    fields = time.replace(",", ".").split(":")
    return round(sum(float(field) * 60.0**n for n, field in enumerate(reversed(fields))), 6)


def labelled(text: str, speaker: str | None, format: str) -> str:
    """Marked-up text, as said by a speaker."""
    if not (text and speaker):
        return text
    name = printable(" ".join(speaker.split()))
    if format == "vtt":
        return f"<v {html.escape(name, quote=False)}>{text}"
    name = _widened(name, "<>{}\\" if LABEL.fullmatch(f"[{name}]: ") else "<>{}\\[]")
    return f"[{name}]: {text}"


def as_srt_text(plain: str) -> str:
    return _MARKUP["srt"].sub(lambda tag: _widened(tag[0], "<>{}"), plain)


def _widened(text: str, marks: str) -> str:
    """SRT has no escapes, so what a player would act on becomes its full-width twin."""
    return text.translate({ord(mark): ord(mark) + 0xFEE0 for mark in marks})


class Markup:
    def __init__(self, raw: str, format: str) -> None:
        self._runs: list[Run] = []
        offset = 0
        for n, piece in enumerate(_MARKUP[format].split(raw)):
            plain = piece if n % 2 == 0 else html.unescape(piece) if piece[0] == "&" else ""
            if piece:
                self._runs.append(Run(piece, plain, offset))
            offset += len(plain)
        self.plain = "".join(run.plain for run in self._runs)

    def times(self) -> list[tuple[int, float]]:
        """The offset and the seconds of each inline timestamp."""
        return [(run.offset, seconds(run.raw[1:-1])) for run in self._runs if _is_time(run)]

    def underlined(self) -> slice | None:
        """The plain text's one underlined stretch, if it has exactly one."""
        edges = [run.offset for run in self._runs if run.raw in ("<u>", "</u>")]
        return slice(*edges) if len(edges) == 2 else None

    def excerpt(self, start: int, stop: int) -> str:
        """The markup of `plain[start:stop]`, stripped, with its tags opened and closed."""
        text = self.plain[start:stop]
        start, stop = stop - len(text.lstrip()), start + len(text.rstrip())
        if text.strip() == self.plain.strip():
            return "".join(run.raw for run in self._runs).strip()
        pieces: list[str] = []
        open_tags: list[str] = []
        for run in self._runs:
            if run.offset >= stop:
                break
            if run.plain and run.offset + len(run.plain) > start:
                inside = run.raw[max(start - run.offset, 0) : stop - run.offset]
                pieces += [*([] if pieces else open_tags), inside if _is_text(run) else run.raw]
            elif not run.plain:
                pieces += [run.raw] if pieces else []
                if run.raw.startswith("</"):
                    del open_tags[-1:]
                elif run.raw.startswith("<") and not _is_time(run):
                    open_tags.append(run.raw)
        closing = (re.sub(r"<(\w+).*", r"</\1>", tag) for tag in reversed(open_tags))
        return "".join([*pieces, *closing])


def _is_text(run: Run) -> bool:
    return run.raw == run.plain


def _is_time(run: Run) -> bool:
    return not run.plain and run.raw[1].isdigit()
