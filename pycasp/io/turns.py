"""Turns in every format that PyCASP reads and writes. The content tells which a file is in."""

import json
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pycasp.errors import warn
from pycasp.io import rttm, tiers
from pycasp.io.files import File, name_of, replacing
from pycasp.io.rttm import Recordings, Regions, Turn, is_number, one_word, seconds_in
from pycasp.io.tables import (
    Cells,
    as_typed,
    below_heading,
    csv_table,
    filled_lines,
    has_header,
    named_columns,
    split,
)
from pycasp.io.text import excerpt, json_array, read_text

ENDINGS = {
    "rttm": ".rttm",
    "json": ".json",
    "csv": ".csv",
    "audacity": ".txt",
    "textgrid": ".TextGrid",
    "eaf": ".eaf",
}
FOR_ONE_RECORDING = ("audacity", "textgrid", "eaf")

_START = 8000  # The characters that show a file's format.
# What ends a line or a cell, and what XML or UTF-8 cannot hold.
_NOT_IN_A_NAME = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


def read_turns(path: File) -> Recordings:
    """The turns of each recording in an RTTM, JSON, CSV, Audacity, TextGrid or ELAN file.

    A format that has no ids gives one recording, which is named after the file.
    """
    return parse_turns(read_text(path), name_of(path))


def write_turns(
    path: str | os.PathLike[str],
    recordings: Mapping[str, Iterable[Turn]],
    *,
    format: str | None = None,
) -> None:
    """In the format that the path's ending names. On failure, any old file is unchanged."""
    text = format_turns(recordings, format or format_named_by(path)).encode()
    with replacing(path) as file:
        file.write(text)


def read_regions(path: File) -> Regions:
    """Those of a UEM file, or the turns of any other without their speakers."""
    text, name = read_text(path), name_of(path)
    if format_of(text) in ("rttm", "audacity") and rttm.is_uem(text):
        return rttm.parse_uem(text, name)
    return {id: [turn[:2] for turn in turns] for id, turns in parse_turns(text, name).items()}


def parse_turns(text: str, name: str) -> Recordings:
    try:
        return _unified(_READERS[format := format_of(text)](text, name), name)
    except ValueError as error:
        if format != "rttm" or "SPEAKER" in text.upper():
            raise
        raise ValueError(
            f"{name} holds no turns in any format that PyCASP reads: {', '.join(ENDINGS)}. A table "
            "needs a header with the columns start, end and speaker."
        ) from error


def format_turns(
    recordings: Mapping[str, Iterable[Turn]], format: str, media: Mapping[str, Path | str] = {}
) -> str:
    """Times are to the millisecond. JSON and ELAN name the files that `media` gives for the ids."""
    if format not in ENDINGS:
        raise ValueError(f"format must be one of {', '.join(ENDINGS)}, not {format!r}.")
    checked = {str(id): [checked_turn(*t) for t in turns] for id, turns in recordings.items()}
    if format == "rttm":
        return rttm.format_with_names(checked)
    if format == "json":
        return json_array(
            [row for id in checked for row in json_rows(id, checked[id], media.get(id))]
        )
    if format == "csv":
        rows = [(id, *turn) for id, turns in checked.items() for turn in turns]
        return csv_table([("id", *Turn._fields), *rows])
    if len(checked) > 1:
        raise ValueError(
            f"The {format} format holds one recording, and there are {len(checked)}. Write a file "
            "for each, or use RTTM, JSON or CSV."
        )
    id, turns = next(iter(checked.items()), ("", []))
    if format == "audacity":
        return "".join(f"{start:.3f}\t{end:.3f}\t{speaker}\n" for start, end, speaker in turns)
    return (
        tiers.format_textgrid(turns)
        if format == "textgrid"
        else tiers.format_eaf(turns, media.get(id))
    )


def format_of(text: str) -> str:
    start = text.lstrip()[:_START]
    if re.match(r'\[\s*([{\]]|$)|\{\s*"', start):
        return "json"
    if start.startswith("<") and "<ANNOTATION_DOCUMENT" in start:
        return "eaf"
    if re.match(r'File type\s*=\s*"ooTextFile', start):
        return "textgrid"
    rows = [line.text for line in filled_lines(start, "") if not line.is_commented]
    if any(map(rttm.is_turn, rows)):
        return "rttm"
    if has_header(start, ["start", "speaker"]):
        return "csv"
    return "audacity" if any(_is_label(_label_cells(row)) for row in rows) else "rttm"


def holds_turns(text: str) -> bool:
    """Whether it begins as a file of turns does, and not as a transcript, a table or a note."""
    if (format := format_of(text)) == "json":
        first = re.match(r"[\s\[]*\{[^{\[]*?\}", text)
        keys = set(re.findall(r'"(\w+)"\s*:', first[0].lower())) if first else set()
        return set(Turn._fields) <= keys and "text" not in keys
    return format != "rttm" or any(map(rttm.is_turn, text[:_START].splitlines()))


def format_named_by(path: str | os.PathLike[str]) -> str:
    for format, ending in ENDINGS.items():
        if Path(path).suffix.lower() == ending.lower():
            return format
    raise ValueError(
        f"The ending of {path} names no format of turns. Use {', '.join(ENDINGS.values())}, or "
        "give the format."
    )


def checked_turn(start: float, end: float, speaker: object) -> Turn:
    """As every format can hold it."""
    if not 0 <= start <= end < math.inf:
        raise ValueError(f"A turn needs 0 <= start <= end, not {start} and {end}.")
    if not (name := str(speaker).strip()) or _NOT_IN_A_NAME.search(name):
        raise ValueError(f"A speaker's name must be one line of text, not {speaker!r}.")
    return Turn(round(float(start), 3), round(float(end), 3), name)


def json_rows(id: str, turns: Iterable[Turn], media: Path | str | None) -> list[dict[str, Any]]:
    place = {"id": id} if media is None else {"path": str(media), "id": id}
    return [place | Turn(round(a, 3), round(b, 3), name)._asdict() for a, b, name in turns]


def media_in(text: str, name: str) -> dict[str, Path | str]:
    """The files that our JSON names, by their ids."""
    rows = _json_values(text, name) if format_of(text) == "json" else []
    return {str(row["id"]): str(row["path"]) for row in rows if {"id", "path"} <= set(row)}


def _unified(recordings: Recordings, name: str) -> Recordings:
    """Names or ids that look the same are one, in the spelling that comes first."""
    spellings: dict[str, str] = {}

    def usual(text: str) -> str:
        return spellings.setdefault(unicodedata.normalize("NFKC", text).strip(), text)

    result, alike = Recordings(), dict[str, str]()
    for id, turns in recordings.items():
        result.setdefault(id := usual(id), []).extend(Turn(a, b, usual(c)) for a, b, c in turns)
        if (other := alike.setdefault(id.casefold().rstrip("."), id)) != id:
            warn(f"{name} has the ids {other} and {id}, which are taken for two recordings.")
    return result


def _json_values(text: str, name: str) -> list[Any]:
    """Those of an array, or one on each line."""
    decoder, rows, text = json.JSONDecoder(), [], text.rstrip()
    position = len(text) - len(text.lstrip())
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            rows += value if isinstance(value, list) else [value]
            while text[position : position + 1].isspace():
                position += 1
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error}). Mend it there.") from None
    return rows


def _from_json(text: str, name: str) -> Recordings:
    recordings = defaultdict(list)
    for number, given in enumerate(_json_values(text, name), 1):
        row = {k.lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
        start, end, speaker = (row.get(key) for key in Turn._fields)
        if not {type(start), type(end)} <= {int, float} or type(speaker) not in (str, int):
            raise ValueError(
                f'{name}, turn {number}: expected {{"start": 1.5, "end": 4, "speaker": "Ann"}}, '
                f"but found {excerpt(json.dumps(given))}."
            )
        id = str(row.get("id") or _id_of(str(row.get("path") or name)))
        recordings[id].append(_turn(f"{name}, turn {number}", start, end, speaker))
    return dict(recordings)


def _from_csv(text: str, name: str) -> Recordings:
    has_end = has_header(text, ["start", "end", "speaker"])
    if not has_end and not has_header(text, ["start", "duration", "speaker"]):
        raise ValueError(f"{name} has no column called end or duration. Add one.")
    columns = ["start", "end" if has_end else "duration", "speaker"]
    rows = dict(named_columns(text, name, columns, ["id"]))
    recordings = defaultdict(list)
    times = seconds_in({line: cells[:2] for line, cells in rows.items()})
    for (line, cells), (start, other) in zip(rows.items(), times, strict=True):
        speaker, id = map(as_typed, cells[2:])
        end = other if has_end else round(start + other, 9)
        recordings[id].append(_turn(line.where, start, end, speaker))
    if "" in recordings and len(recordings) > 1:
        line = next(line for line, cells in rows.items() if not cells[3])
        if len(recordings) > 2:
            raise ValueError(f"{line.where}: the id is empty. Say which recording the turn is in.")
        return {max(recordings): sorted(turn for own in recordings.values() for turn in own)}
    return {id or _id_of(name): turns for id, turns in recordings.items()}


def _from_audacity(text: str, name: str) -> Recordings:
    """A line that begins with a backslash has the frequencies of the label above it."""

    def might_be_row(row: str) -> bool:
        return any(map(is_number, _label_cells(row)[:2]))

    lines = (
        line
        for line in filled_lines(text, name)
        if not line.text.startswith("\\") and not re.match(r"\s*#+( |[^\t]*$)", line.text)
    )
    rows = {line: _label_cells(line.text) for line in below_heading(lines, might_be_row)}
    for line, cells in rows.items():
        if len(cells) != 3:
            raise ValueError(
                f"{line.where}: expected a start, an end and a speaker, with tabs between them, "
                f"but found {excerpt(line.text)}."
            )
    times = seconds_in({line: cells[:2] for line, cells in rows.items()})
    pairs = zip(rows.items(), times, strict=True)
    return {_id_of(name): [_turn(line.where, a, b, cells[2]) for (line, cells), (a, b) in pairs]}


def _label_cells(row: str) -> Cells:
    """Audacity itself never quotes a label."""
    cells = [cell.strip() for cell in row.strip().split("\t")]
    is_plain = len(cells) == 3 and '"' not in cells[0]
    return cells if is_plain else split(row, _is_label, around=(2, 0))


def _is_label(cells: Cells) -> bool:
    return len(cells) == 3 and all(map(is_number, cells[:2]))


def _from_tiers(parse: Callable[[str, str], list[Turn]]) -> Callable[[str, str], Recordings]:
    return lambda text, name: {_id_of(name): [_turn(name, *turn) for turn in parse(text, name)]}


def _turn(where: str, start: Any, end: Any, speaker: object) -> Turn:
    try:
        return checked_turn(start, end, speaker)._replace(start=float(start), end=float(end))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{where}: {error}") from None


def _id_of(name: str) -> str:
    return one_word(Path(name).stem)


_READERS = {
    "rttm": rttm.parse_rttm,
    "json": _from_json,
    "csv": _from_csv,
    "audacity": _from_audacity,
    "textgrid": _from_tiers(tiers.parse_textgrid),
    "eaf": _from_tiers(tiers.parse_eaf),
}
