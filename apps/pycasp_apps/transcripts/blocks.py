"""The lines of an SRT or VTT file, as blocks. Lenient about layout, but no line is dropped."""

import re
from dataclasses import dataclass, field

from pycasp_apps.transcripts.markup import TIME, seconds

_TIMING = re.compile(rf"\s*({TIME})\s*-->\s*({TIME})(\s.*)?")
_MEANT_AS_TIMING = re.compile(
    r"\s*(-?\d+:\d\S*\s*[-\u2013\u2014]+ ?>|\S*\s*-->\s*\d+:\d|\d+:\d+:\d+[,.]\d)"
)
_UNPADDED = re.compile(r"(?:(?:0|[1-9]\d*)[:.,]){3}(?:0|[1-9]\d{0,2})")
_NOT_A_CUE = re.compile(r"\s*((?i:WEBVTT)|NOTE|STYLE|REGION)(\s|$)")


@dataclass
class SubtitleBlock:
    """One subtitle, as it stands in the file."""

    start: float
    end: float
    identifier: str | None
    settings: str
    shows_hours: bool
    preamble: list[str]
    """The header, notes and styles that come before it."""
    lines: list[str] = field(default_factory=list)


def parse(text: str, format: str, name: str) -> tuple[list[SubtitleBlock], list[str]]:
    """The subtitles, and the notes that follow the last."""
    lines = re.split(r"\r*\n|\r", text)
    blocks: list[SubtitleBlock] = []
    notes: list[str] = []
    identifier = None
    times = [time for line in lines if (t := _TIMING.fullmatch(line)) for time in t.group(1, 2)]
    read = _padded_seconds if _lack_padding(times) else seconds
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
            blocks.append(
                SubtitleBlock(start, end, identifier, settings.rstrip(), shows_hours, notes)
            )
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
    """Whether they are four whole numbers, as Teams writes 7.080 s as `0:0:7.80`.

    Someone who types `0:0:7.5` or `0:00:07.50` means a decimal fraction.
    """
    short = [time for time in times if re.search(r"[.,]\d\d?$", time)]
    return all(map(_UNPADDED.fullmatch, short)) and any(
        _UNPADDED.fullmatch(time) and re.search(r"[.,](\d{3}|\d0)$", time) for time in times
    )


def _padded_seconds(time: str) -> float:
    return seconds(re.sub(r"(?<=[.,])\d+", lambda milliseconds: milliseconds[0].zfill(3), time))
