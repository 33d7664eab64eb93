"""NIST's text formats for who spoke when (RTTM), and for which parts to score (UEM)."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pycasp.io.files import replacing
from pycasp.io.text import below_heading, excerpt, numbered_lines

# The other kinds of line that NIST's specification defines. They say nothing about turns.
_OTHER_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"),
    *("EDIT", "IP", "SU", "CB", "A/P", "SPKR-INFO"),
}


class Turn(NamedTuple):
    """One speaker talking from `start` to `end`, in seconds."""

    start: float
    end: float
    speaker: str


def read_rttm(path: str | os.PathLike[str]) -> dict[str, list[Turn]]:
    """The turns of each recording in an RTTM file, by the recording's id."""
    recordings: dict[str, list[Turn]] = {}
    for where, fields in _lines(path):
        if fields[0].upper() in _OTHER_TYPES:
            continue
        # A longer line has a space in a name, so its fields are not where they seem to be.
        sound = len(fields) <= 10 and all(map(_is_number_or_blank, fields[8:]))
        if fields[0].upper() != "SPEAKER" or len(fields) < 8 or not sound:
            raise ValueError(
                f"{where}: expected `SPEAKER id channel start duration <NA> <NA> name <NA> <NA>`, "
                f"with no spaces in the id or the name, but found {_excerpt(fields)}."
            )
        start, duration = _seconds(where, fields[3]), _seconds(where, fields[4])
        turn = Turn(start, round(start + duration, 9), fields[7])
        recordings.setdefault(fields[1], []).append(turn)
    return recordings


def read_uem(path: str | os.PathLike[str]) -> dict[str, list[tuple[float, float]]]:
    """The (start, end) regions of each recording in a UEM file, in seconds."""
    recordings: dict[str, list[tuple[float, float]]] = {}
    for where, fields in _lines(path):
        if len(fields) != 4:
            raise ValueError(
                f"{where}: expected `id channel start end`, but found {_excerpt(fields)}."
            )
        start, end = _seconds(where, fields[2]), _seconds(where, fields[3])
        if end < start:
            raise ValueError(f"{where}: the region ends, at {end:g}, before it starts.")
        recordings.setdefault(fields[0], []).append((start, end))
    return recordings


def format_rttm(recordings: Mapping[str, Iterable[Turn]]) -> str:
    """The RTTM text for the turns of each recording, to the millisecond."""
    lines = []
    for recording, turns in recordings.items():
        for start, end, speaker in turns:
            for name in (str(recording), str(speaker)):
                if name.split() != [name]:
                    raise ValueError(f"A name in RTTM must be one word, not {name!r}. Use _.")
            if not 0 <= start <= end < math.inf:
                raise ValueError(f"A turn needs 0 <= start <= end, not {start} and {end}.")
            times = f"{start:.3f} {round(end, 3) - round(start, 3):.3f}"
            lines.append(f"SPEAKER {recording} 1 {times} <NA> <NA> {speaker} <NA> <NA>\n")
    return "".join(lines)


def write_rttm(path: str | os.PathLike[str], recordings: Mapping[str, Iterable[Turn]]) -> None:
    """Write an RTTM file, which is complete or, on failure, unchanged."""
    text = format_rttm(recordings).encode()
    with replacing(path) as file:
        file.write(text)


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[str, list[str]]]:
    """The place and the fields of each line that is not blank or a comment."""
    with Path(path).open("rb") as file:
        lines = numbered_lines(file, os.fspath(path))
        rows = ((n, line.partition(";;")[0]) for n, line in lines if line.lstrip()[:1] not in "#;")
        for number, row in below_heading(rows, _might_be_row):
            yield f"{os.fspath(path)}, line {number}", _fields(row)


def _fields(row: str) -> list[str]:
    """A spreadsheet leaves semicolons or commas between them, and no spaces."""
    fields = row.split()
    for mark in ";," if len(fields) == 1 else "":
        if row.count(mark) >= 3:
            return [field.strip('"') for field in fields[0].rstrip(mark).split(mark)]
    return fields


def _might_be_row(row: str) -> bool:
    fields = _fields(row)
    has_times = sum(bool(re.fullmatch(r"-?[\d.,]+", field)) for field in fields) >= 2
    return has_times or fields[0] in ("SPEAKER", *_OTHER_TYPES)


def _seconds(where: str, field: str) -> float:
    try:
        if 0 <= float(field) < math.inf:
            return float(field)
    except ValueError:
        pass
    raise ValueError(f"{where}: expected seconds, 0 or more, such as 12.5, but found {field!r}.")


def _is_number_or_blank(field: str) -> bool:
    return field.upper().strip("<>") == "NA" or not field.strip("0123456789.+-eE")


def _excerpt(fields: list[str]) -> str:
    return excerpt(" ".join(fields))
