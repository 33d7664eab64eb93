"""NIST's text formats for who spoke when (RTTM), and for which parts to score (UEM)."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pycasp.io.files import File, name_of, replacing
from pycasp.io.tables import Cells, Line, below_heading, filled_lines, split
from pycasp.io.text import excerpt, read_text

Regions = dict[str, list[tuple[float, float]]]

# The other kinds of line that NIST's specification defines. They say nothing about turns.
_OTHER_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"),
    *("EDIT", "IP", "SU", "CB", "A/P", "SPKR-INFO"),
}
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_REMARK = re.compile(r"^([^;]*);;.*")  # After a semicolon, ;; is an empty cell instead.
_MAX_NUMBER = 30  # Of names such as `Host 1` and `Guest 2`. Higher ones may be percentages.


class Turn(NamedTuple):
    """One speaker talking from `start` to `end`, in seconds."""

    start: float
    end: float
    speaker: str


class _Row(NamedTuple):
    """A SPEAKER line, as it is written."""

    recording: str
    times: Cells
    name: str
    number: str
    """Any that follows the name after a blank: a confidence, or the end of `Speaker 1`."""


def read_rttm(path: File) -> dict[str, list[Turn]]:
    """The turns of each recording in an RTTM file, by the recording's id."""
    return _turns(_lines(path))


def read_uem(path: File) -> Regions:
    """The (start, end) regions of each recording in a UEM file, in seconds."""
    return _regions(_lines(path))


def read_regions(path: File) -> Regions:
    """Those of a UEM file, or the turns of an RTTM file without their speakers."""
    lines = _lines(path)
    if not any(_is_rttm(split(line.text, _is_rttm)) for line in lines):
        return _regions(lines)
    return {name: [turn[:2] for turn in turns] for name, turns in _turns(lines).items()}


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


def _lines(file: File) -> list[Line]:
    """Those that are not blank, a comment or a heading."""
    lines = (
        line._replace(text=_REMARK.sub(r"\1", line.text))
        for line in filled_lines(read_text(file), name_of(file))
        if not line.text.lstrip().startswith(";")
        and (not line.is_commented or _is_region(split(line.text, _is_region)))
    )
    return list(below_heading(lines, lambda text: _might_be_row(split(text, _might_be_row))))


def _turns(lines: Iterable[Line]) -> dict[str, list[Turn]]:
    rows: dict[Line, _Row] = {}
    for line in lines:
        cells = split(line.text, _speaker_row, _is_rttm)
        if row := _speaker_row(cells):
            rows[line] = row
        elif cells[0].upper() not in _OTHER_TYPES and not line.is_commented:
            raise ValueError(
                f"{line.where}: expected `SPEAKER id channel start duration <NA> <NA> name <NA> "
                f"<NA>`, with no spaces in the id, but found {excerpt(line.text)}."
            )
    recordings = defaultdict(list)
    times = _seconds({line: row.times for line, row in rows.items()})
    for row, name, (start, duration) in zip(rows.values(), _names(rows), times, strict=True):
        recordings[row.recording].append(Turn(start, round(start + duration, 9), name))
    return dict(recordings)


def _regions(lines: Iterable[Line]) -> Regions:
    rows = {line: split(line.text, _is_region, lambda cells: len(cells) == 4) for line in lines}
    for line, cells in rows.items():
        if len(cells) != 4:
            raise ValueError(
                f"{line.where}: expected `id channel start end`, with no spaces in the id, but "
                f"found {excerpt(line.text)}."
            )
    recordings = defaultdict(list)
    times = _seconds({line: cells[2:] for line, cells in rows.items()})
    for (line, cells), (start, end) in zip(rows.items(), times, strict=True):
        if end < start:
            raise ValueError(f"{line.where}: the region ends, at {end:g}, before it starts.")
        recordings[cells[0]].append((start, end))
    return dict(recordings)


def _speaker_row(cells: Cells) -> _Row | None:
    """The name is what is left of the eighth cell on, without the two columns that may follow."""
    if len(cells) < 8 or cells[0].upper() != "SPEAKER" or not all([cells[1], *cells[3:5]]):
        return None
    name, after = cells[7:], list[str]()
    while len(name) > 1 and len(after) < 2 and (_is_blank(name[-1]) or _is_number(name[-1])):
        after.insert(0, name.pop())
    # Spaces in the id, or a line end that is missing, move other columns to where the name is.
    words = " ".join(name).split()
    if not words or _is_number(cells[5]) or (len(words) > 1 and any(map(_is_blank, words))):
        return None
    return _Row(cells[1], cells[3:5], " ".join(words), "".join(filter(_is_number, after[:1])))


def _names(rows: Mapping[Line, _Row]) -> list[str]:
    """In `Speaker 1 <NA>`, the 1 stands where a confidence may. The other rows tell which it is."""
    numbers = defaultdict(set)
    for row in rows.values():
        if row.number:
            numbers[row.name].add(row.number)
    are_whole = all(number.isdecimal() for own in numbers.values() for number in own)
    if not are_whole or all(own in ({"0"}, {"1"}) for own in numbers.values()):
        return [row.name for row in rows.values()]
    if len(numbers) > 1 and not all(int(n) < _MAX_NUMBER for own in numbers.values() for n in own):
        line, row = next((line, row) for line, row in rows.items() if row.number)
        raise ValueError(
            f"{line.where}: {row.number} may be the end of the name {row.name}, or a confidence. "
            "Put _ for the spaces in names, or give confidences from 0.0 to 1.0."
        )
    return [f"{row.name} {row.number}".rstrip() for row in rows.values()]


def _seconds(rows: Mapping[Line, Sequence[str]]) -> Iterator[list[float]]:
    """A comma is a decimal mark. In a file that has points too, it may mark thousands instead."""
    has_points = any("." in cell for cells in rows.values() for cell in cells)
    for line, cells in rows.items():
        for cell in cells:
            if not _is_number(cell) or not 0 <= float(cell.replace(",", ".")) < math.inf:
                raise ValueError(
                    f"{line.where}: expected seconds, 0 or more, such as 12.5, but found {cell!r}."
                )
            if has_points and "," in cell:
                raise ValueError(
                    f"{line.where}: {cell!r} has a comma, and other times have a point. Use one "
                    "decimal mark throughout, and none for thousands."
                )
        yield [float(cell.replace(",", ".")) for cell in cells]


def _is_rttm(cells: Cells) -> bool:
    return len(cells) > 4 and cells[0].upper() in ("SPEAKER", *_OTHER_TYPES)


def _is_region(cells: Cells) -> bool:
    """Its id may begin with #, but not with # and a space."""
    return (
        len(cells) == 4 and all(map(_is_number, cells[2:])) and not re.match(r"#+( |$)", cells[0])
    )


def _might_be_row(cells: Cells) -> bool:
    return sum(map(_is_number, cells)) >= 2 or cells[0] in ("SPEAKER", *_OTHER_TYPES)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _is_blank(cell: str) -> bool:
    return cell.upper() in ("<NA>", "NA", "")
