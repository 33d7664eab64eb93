"""Turns in every format that PyCASP reads and writes. A file's content tells its format.

RTTM, JSON, CSV and Audacity's labels have a row for each turn. Praat's TextGrid and ELAN's EAF have
a tier of intervals for each speaker.
"""

import itertools
import json
import math
import mimetypes
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from pycasp.errors import warn
from pycasp.io import rttm
from pycasp.io.files import File, atomic_write, display_name
from pycasp.io.rttm import (
    Diarization,
    Regions,
    Turn,
    TurnsByRecording,
    is_number,
    parse_times,
    rttm_id,
)
from pycasp.io.text import (
    Cells,
    below_heading,
    filled_lines,
    format_csv,
    format_json,
    has_columns,
    parse_table,
    quoted_excerpt,
    read_text,
    split_cells,
    unescape_formula,
)

TURN_SUFFIXES = {
    "rttm": ".rttm",
    "json": ".json",
    "csv": ".csv",
    "audacity": ".txt",
    "textgrid": ".TextGrid",
    "eaf": ".eaf",
}
"""The name of each format, and the suffix of its files."""
SINGLE_RECORDING_FORMATS = ("audacity", "textgrid", "eaf")
"""The formats whose files hold the turns of only one recording."""
FILE_COLUMNS = "path", "file", "filename", "file name", "file_name", "recording"

_HEAD_CHARACTERS = 8000  # The characters that show a file's format.
# Characters that end a line or a cell, or that XML or UTF-8 cannot hold.
_NOT_IN_A_NAME = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


class _Row(NamedTuple):
    """A turn in a table or in JSON. Its id and its file may be empty."""

    id: str
    file: str
    where: str
    turn: Turn


def read_turns(path: File) -> TurnsByRecording:
    """The turns of each recording in an RTTM, JSON, CSV, Audacity, TextGrid or ELAN file.

    A format that has no ids gives one recording, which is named after the file.
    """
    return parse_turns(read_text(path), display_name(path))


def write_turns(
    path: str | os.PathLike[str],
    recordings: Mapping[str, Iterable[Turn]],
    *,
    format: str | None = None,
) -> None:
    """Write turns, by default in the format of the path's suffix. A failure changes no file."""
    text = format_turns(recordings, format or turn_format_for_path(path)).encode()
    with atomic_write(path) as file:
        file.write(text)


def read_regions(path: File) -> Regions:
    """The (start, end) regions of each recording in a UEM file, or in any file of turns.

    A file whose name has the word `segments` may also be Kaldi's, whose columns resemble a UEM's.
    """
    text, name = read_text(path), display_name(path)
    is_rows = format_of(text) in ("rttm", "audacity")
    if is_rows and rttm.is_uem(text):
        is_kaldi = "segments" in Path(name).name.lower() and Path(name).suffix.lower() != ".uem"
        return (rttm.parse_segments if is_kaldi else rttm.parse_uem)(text, name)
    if is_rows and not rttm.has_rttm_lines(text):
        recordings = _from_audacity(text, name, unnamed="speech")
    else:
        recordings = parse_turns(text, name)
    return {id: [turn[:2] for turn in turns] for id, turns in recordings.items()}


def parse_turns(text: str, name: str) -> TurnsByRecording:
    """What `read_turns` gives for a file with this text. `name` is the file's name."""
    try:
        return _merge_lookalikes(_READERS[format := format_of(text)](text, name), name)
    except ValueError as error:
        if format != "rttm" or "SPEAKER" in text.upper():
            raise
        raise ValueError(
            f"{name} holds no turns in any format that PyCASP reads: {', '.join(TURN_SUFFIXES)}. "
            "A table needs a header with the columns start, end and speaker."
        ) from error


def format_turns(
    recordings: Mapping[str, Iterable[Turn]],
    format: str,
    media: Mapping[str, Path | str] = {},
    folder: Path | None = None,
    *,
    said: Mapping[Turn, str] = {},
) -> str:
    """The text that `write_turns` would write in this format. Times are to the millisecond.

    `media` gives the audio or video file of each id, which JSON and ELAN record. ELAN also records
    its path from the `folder` in which the text will be saved. In ELAN and TextGrid, a turn's
    interval holds what was `said` in it, or else its speaker's name.
    """
    if format not in TURN_SUFFIXES:
        raise ValueError(f"format must be one of {', '.join(TURN_SUFFIXES)}, not {format!r}.")
    recordings = rttm.by_recording(recordings)
    checked = {str(id): [checked_turn(*t) for t in turns] for id, turns in recordings.items()}
    if format == "rttm":
        return rttm.format_rttm_with_any_names(checked)
    rows = [_Row(id, "", "", turn) for id, turns in checked.items() for turn in turns]
    # Ids that could be mistaken for row numbers are repeated in a column called file.
    again = ["file"] * _are_distinct_numbers(rows)
    if format == "json":
        for id, turns in recordings.items():
            checked[str(id)] = own = Diarization(checked[str(id)])
            own.confidences = getattr(turns, "confidences", [])
        found = [row for id in checked for row in turns_as_dicts(id, checked[id], media.get(id))]
        return format_json([row | dict.fromkeys(again, row["id"]) for row in found])
    if format == "csv":
        cells = [(row.id, *row.turn, *[row.id] * len(again)) for row in rows]
        return format_csv([("id", *Turn._fields, *again), *cells])
    if len(checked) > 1:
        raise ValueError(
            f"The {format} format holds one recording, and there are {len(checked)}. Write a file "
            "for each, or use RTTM, JSON or CSV."
        )
    id, turns = next(iter(checked.items()), ("", []))
    if format == "audacity":
        return "".join(f"{start:.3f}\t{end:.3f}\t{speaker}\n" for start, end, speaker in turns)
    if format == "textgrid":
        return _format_textgrid(_tiers_of_turns(turns, said))
    return _format_eaf(_tiers_of_turns(turns, said), media.get(id), folder)


def format_of(text: str) -> str:
    start = text.lstrip()[:_HEAD_CHARACTERS]
    if re.match(r'\[\s*([{\]]|$)|\{\s*"', start):
        return "json"
    if start.startswith("<") and "<ANNOTATION_DOCUMENT" in start:
        return "eaf"
    if re.match(r'File type\s*=\s*"ooTextFile', start):
        return "textgrid"
    rows = [line.text for line in filled_lines(start, "") if not line.is_commented]
    if any(map(rttm.is_speaker_line, rows)):
        return "rttm"
    if has_columns(start, ["start", "speaker"]):
        return "csv"
    return "audacity" if any(_is_label(_label_cells(row)) for row in rows) else "rttm"


def looks_like_turns(text: str) -> bool:
    """Whether a text begins as a file of turns does, and not as a transcript or a note."""
    if (format := format_of(text)) == "json":
        keys = _first_keys(text)
        return set(Turn._fields) <= keys and "text" not in keys
    return format != "rttm" or any(map(rttm.is_speaker_line, text[:_HEAD_CHARACTERS].splitlines()))


def looks_like_turns_with_words(text: str) -> bool:
    """Whether a text can be read as turns but also has what was said, as a transcript does."""
    if (format := format_of(text)) == "json":
        return {*Turn._fields, "text"} <= _first_keys(text)
    if format == "csv":
        head = text[:_HEAD_CHARACTERS]
        return any(has_columns(head, ["speaker", each]) for each in ("text", "word"))
    first = itertools.islice(filled_lines(text, ""), 1)
    return format == "audacity" and any(line.text.strip().count("\t") > 2 for line in first)


def _first_keys(text: str) -> set[str]:
    """The keys of the first object in a JSON array or in JSON Lines, in lower case."""
    try:
        first, _ = json.JSONDecoder().raw_decode(text.lstrip().removeprefix("[").lstrip())
    except (ValueError, RecursionError):
        return set()
    return set(map(str.lower, first)) if isinstance(first, dict) else set()


def turn_format_for_path(path: str | os.PathLike[str]) -> str:
    """The format of turns that a path's suffix names. Raises ValueError if it names none."""
    for format, ending in TURN_SUFFIXES.items():
        if Path(path).suffix.lower() == ending.lower():
            return format
    raise ValueError(
        f"The ending of {path} names no format of turns. Use {', '.join(TURN_SUFFIXES.values())}, "
        "or give the format."
    )


def checked_turn(start: float, end: float, speaker: object) -> Turn:
    """A `Turn` that every format can hold, with times rounded to the millisecond.

    Raises ValueError unless 0 <= start <= end, and the speaker's name is one line of text.
    """
    if not 0 <= start <= end < math.inf:
        raise ValueError(f"A turn needs 0 <= start <= end, not {start} and {end}.")
    if not (name := str(speaker).strip()) or _NOT_IN_A_NAME.search(name):
        raise ValueError(f"A speaker's name must be one line of text, not {speaker!r}.")
    return Turn(round(float(start), 3), round(float(end), 3), name)


def turns_as_dicts(
    id: str, turns: Iterable[Turn], media: Path | str | None = None
) -> list[dict[str, Any]]:
    """The rows that the JSON format has for one recording. `media` is its audio or video file."""
    place = {"id": id} if media is None else {"path": str(media), "id": id}
    rows = [place | Turn(round(a, 3), round(b, 3), name)._asdict() for a, b, name in turns]
    for row, confidence in zip(rows, getattr(turns, "confidences", ()), strict=False):
        row |= {} if math.isnan(confidence) else {"confidence": confidence}
    return rows


def read_recording_paths(file: File) -> dict[str, Path | str]:
    """The audio or video file of each id in a file of turns. Only the JSON format has them."""
    return recording_paths_in(read_text(file), display_name(file))


def recording_paths_in(text: str, name: str) -> dict[str, Path | str]:
    """The files that our JSON names, by their ids."""
    rows = json_values(text, name) if format_of(text) == "json" else []
    return {str(row["id"]): str(row["path"]) for row in rows if {"id", "path"} <= set(row)}


def _merge_lookalikes(recordings: TurnsByRecording, name: str) -> TurnsByRecording:
    """Make names or ids that look the same into one, in the spelling that comes first."""
    spellings: dict[str, str] = {}

    def usual(text: str) -> str:
        return spellings.setdefault(unicodedata.normalize("NFKC", text).strip(), text)

    result, alike = TurnsByRecording(), dict[str, str]()
    for id, turns in recordings.items():
        result.setdefault(id := usual(id), []).extend(Turn(a, b, usual(c)) for a, b, c in turns)
        if (other := alike.setdefault(id.casefold().rstrip("."), id)) != id:
            warn(f"{name} has the ids {other} and {id}, which are taken for two recordings.")
    return result


def _checked_at(where: str, start: Any, end: Any, speaker: object) -> Turn:
    """Check a turn that was read at this place in a file. Its times keep all their digits."""
    try:
        return checked_turn(start, end, speaker)._replace(start=float(start), end=float(end))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{where}: {error}") from None


def _id_of(name: str) -> str:
    return rttm_id(Path(name).stem)


# Formats with a row for each turn


def json_values(text: str, name: str) -> list[Any]:
    """The items of a JSON array, or the values in JSON Lines."""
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


def _from_json(text: str, name: str) -> TurnsByRecording:
    rows, silent = [], TurnsByRecording()
    for number, given in enumerate(json_values(text, name), 1):
        if is_status(given):
            silent |= {str(given["id"]): []} if given["status"] != "failed" else {}
            continue
        row = {k.lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
        start, end, speaker = (row.get(key) for key in Turn._fields)
        if not {type(start), type(end)} <= {int, float} or type(speaker) not in (str, int):
            raise ValueError(
                f'{name}, turn {number}: expected {{"start": 1.5, "end": 4, "speaker": "Ann"}}, '
                f"but found {quoted_excerpt(json.dumps(given))}."
            )
        where, id = f"{name}, turn {number}", "" if row.get("id") is None else str(row["id"])
        file = next(filter(None, map(row.get, FILE_COLUMNS)), "")
        rows.append(_Row(id, str(file), where, _checked_at(where, start, end, speaker)))
    found = _by_recording(rows, name)
    return found | {id: turns for id, turns in silent.items() if id not in found}


def is_status(value: object) -> bool:
    """Whether an item of our JSON is no turn, but says that a recording is silent or failed."""
    return isinstance(value, dict) and {"id", "status"} <= value.keys() and "start" not in value


def _from_csv(text: str, name: str) -> TurnsByRecording:
    has_end = has_columns(text, ["start", "end", "speaker"])
    if not has_end and not has_columns(text, ["start", "duration", "speaker"]):
        raise ValueError(f"{name} has no column called end or duration. Add one.")
    columns = ["start", "end" if has_end else "duration", "speaker"]
    table, rows = parse_table(text, name, columns, ["id", *FILE_COLUMNS]), []
    times = parse_times({where: cells[:2] for where, cells in table.items()})
    for (where, cells), (start, other) in zip(table.items(), times, strict=True):
        speaker, id, *files = map(unescape_formula, cells[2:])
        turn = _checked_at(where, start, other if has_end else round(start + other, 9), speaker)
        rows.append(_Row(id, next(filter(None, files), ""), where, turn))
    return _by_recording(rows, name)


def _by_recording(rows: list[_Row], name: str) -> TurnsByRecording:
    """Group the rows by their id, or else by their file. An id may be just a row number."""
    files = {row.file: PureWindowsPath(row.file) for row in rows if row.file}
    stems = Counter(path.stem for path in set(files.values()))
    ids = {
        file: rttm_id(
            path.stem if stems[path.stem] == 1 else "_".join(path.parts[bool(path.anchor) :])
        )
        for file, path in files.items()
    }
    is_numbered = _are_distinct_numbers(rows) and (bool(files) or _are_one_recording(rows))
    # An id does not name a recording if it is on several files, or is new on each turn of one.
    pairs = {(row.id, files[row.file]) for row in rows if row.id and row.file}
    is_numbered |= len(pairs) > len(dict(pairs)) or len(files) < len(pairs) == len(rows)
    found = [(("" if is_numbered else row.id) or ids.get(row.file, ""), row) for row in rows]

    recordings = defaultdict(list)
    for id, row in found:
        recordings[id].append(row.turn)
    if "" in recordings and len(recordings) > 1:
        if len(recordings) > 2:
            where = next(row.where for id, row in found if not id)
            raise ValueError(f"{where}: the id is empty. Say which recording the turn is in.")
        return {max(recordings): sorted(row.turn for row in rows)}
    return {id or _id_of(name): turns for id, turns in recordings.items()}


def _are_distinct_numbers(rows: list[_Row]) -> bool:
    return len(rows) == len({row.id for row in rows if re.fullmatch(r"\d+(\.0+)?", row.id)}) > 1


def _are_one_recording(rows: list[_Row]) -> bool:
    """Whether rows with distinct numeric ids are one recording, and not one recording each.

    The turns of one recording follow one another. Recordings of a single turn each tend to have
    some moment at which all of them have speech.
    """
    turns = [row.turn for row in sorted(rows, key=lambda row: float(row.id))]
    if max(turn.start for turn in turns) < min(turn.end for turn in turns):
        return False
    numbers = sorted(float(row.id) for row in rows)
    is_count = numbers[0] <= 1 and numbers[-1] - numbers[0] < len(rows)
    if is_count or all(a.start <= b.start for a, b in itertools.pairwise(turns)):
        return True
    raise ValueError(
        f"{rows[0].where}: each turn has a number of its own as its id. If those number the rows, "
        "remove them. If they name recordings, call them file, and not id."
    )


def _from_audacity(text: str, name: str, unnamed: str | None = None) -> TurnsByRecording:
    """Read Audacity's labels. A label without a text is refused, unless `unnamed` is given.

    A line that begins with a backslash has the frequencies of the label above it.
    """

    def might_be_row(row: str) -> bool:
        return any(map(is_number, _label_cells(row)[:2]))

    lines = (
        line
        for line in filled_lines(text, name)
        if not line.text.startswith("\\") and not re.match(r"\s*#+( |[^\t]*$)", line.text)
    )
    rows = {line: _label_cells(line.text) for line in below_heading(lines, might_be_row)}
    for line, cells in rows.items():
        cells += [unnamed] if unnamed and len(cells) == 2 else []
        if len(cells) != 3:
            raise ValueError(
                f"{line.where}: expected a start, an end and a speaker, with tabs between them, "
                f"but found {quoted_excerpt(line.text)}."
            )
    times = parse_times({line.where: cells[:2] for line, cells in rows.items()})
    pairs = zip(rows.items(), times, strict=True)
    turns = [_checked_at(line.where, a, b, cells[2]) for (line, cells), (a, b) in pairs]
    return {_id_of(name): turns}


def _label_cells(row: str) -> Cells:
    """Split a label's line. Audacity itself uses tabs, and never quotes a label."""
    cells = [cell.strip() for cell in row.strip().split("\t")]
    is_plain = len(cells) == 3 and '"' not in cells[0]
    return cells if is_plain else split_cells(row, _is_label, around=(2, 0))


def _is_label(cells: Cells) -> bool:
    return len(cells) == 3 and all(map(is_number, cells[:2]))


# Formats with a tier for each speaker

_Tier = tuple[str, list[Turn]]
"""A tier's name and its intervals. An interval's `speaker` is its text."""

# A tier with one of these names has everyone's turns, and each interval's text is its speaker.
_SHARED_TIER = re.compile(r"speakers?|turns?|diari[sz]ation|labels?|default", re.IGNORECASE)
# What Praat's detectors of silence and of speech call their tiers, and their intervals.
_DETECTOR_TIERS = {"silences", "vad", "speech activity"}
_SILENT, _SOUNDING = {"silent", "silence", "nonspeech", "non-speech"}, {"sounding", "speech"}

# By Praat's manual, a file's data are its quoted texts and the numbers that stand free. All else is
# a comment, so the long form and the short one are the same.
_DATUM = re.compile(r'"((?:[^"]|"")*)"|!.*|(?<![^\s=])([-+]?\d*\.?\d+\.?(?:[eE][-+]?\d+)?)(?!\S)')


class TextGridTier(NamedTuple):
    kind: str
    name: str
    items: list[Any]
    """Each is (start, end, text) in an IntervalTier, and (time, mark) in a tier of points."""


def parse_textgrid(text: str, name: str) -> tuple[float, float, list[TextGridTier]]:
    """The start, the end and the tiers of a TextGrid, as they are in the file."""
    data = (
        float(found[2]) if found[2] else found[1].replace('""', '"')
        for found in _DATUM.finditer(text)
        if found.lastindex
    )

    def take(kind: type) -> Any:
        if (value := next(data, None)) is None:
            raise ValueError(f"{name} is cut short. Save it again from Praat.")
        if not isinstance(value, kind) or value in (math.inf, -math.inf):
            raise damaged
        return value

    damaged = ValueError(f"{name} is a damaged TextGrid. Save it again from Praat.")
    if (take(str), take(str))[1] != "TextGrid":
        raise damaged
    start, end, tiers = take(float), take(float), []
    for _ in range(0 if text.rstrip().endswith("<absent>") else int(take(float))):
        kind, tier, _, _, count = take(str), take(str), take(float), take(float), int(take(float))
        types = (float, float, str) if kind == "IntervalTier" else (float, str)
        tiers.append(TextGridTier(kind, tier, [list(map(take, types)) for _ in range(count)]))
    if next(data, None) is not None:  # It has more than its counts say.
        raise damaged
    return start, end, tiers


def _from_textgrid(text: str, name: str) -> TurnsByRecording:
    tiers = [
        (tier.name, [Turn(a, b, said.strip()) for a, b, said in tier.items if said.strip()])
        for tier in parse_textgrid(text, name)[2]
        if tier.kind == "IntervalTier"
    ]
    return _one_recording(_turns_of_tiers(tiers), name)


def _format_textgrid(given: Sequence[_Tier]) -> str:
    from praatio.utilities import textgrid_io

    span = {"xmin": 0, "xmax": max((own[-1].end for _, own in given), default=0) or 1}
    tiers = [
        {"class": "IntervalTier", "name": name, "entries": own, **span}
        for name, own in given or [("speakers", [])]
    ]
    return str(textgrid_io.getTextgridAsStr({"tiers": tiers, **span}, "long_textgrid", True))


def _from_eaf(text: str, name: str) -> TurnsByRecording:
    """The turns of the independent tiers. A dependent tier only annotates another tier."""
    try:
        document = ElementTree.fromstring(re.sub(r"^\s*<\?xml.*?\?>", "", text))
        origin, slots, tiers = eaf_origin(document, name), _slot_times(document), list[_Tier]()
        for tier in document.iterfind("TIER"):
            intervals = [
                Turn(
                    (slots[each.attrib["TIME_SLOT_REF1"]] + origin) / 1000,
                    (slots[each.attrib["TIME_SLOT_REF2"]] + origin) / 1000,
                    each.findtext("ANNOTATION_VALUE", "").strip(),
                )
                for each in tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
            ]
            if not tier.get("PARENT_REF"):
                tiers.append((eaf_speaker(tier), intervals))
    except (ElementTree.ParseError, KeyError, ValueError):
        raise ValueError(f"{name} is a damaged ELAN file. Save it again from ELAN.") from None
    return _one_recording(_turns_of_tiers(tiers), name)


def eaf_speaker(tier: ElementTree.Element) -> str:
    return tier.get("PARTICIPANT") or tier.attrib["TIER_ID"]


def eaf_origin(document: ElementTree.Element, name: str) -> int:
    """The millisecond of the recording at which ELAN's own clock starts."""
    origins = {
        PureWindowsPath(unquote(each.get("MEDIA_URL", ""))): int(each.get("TIME_ORIGIN") or 0)
        for each in document.iterfind("HEADER/MEDIA_DESCRIPTOR")
    }
    if len(set(origins.values())) < 2:
        return next(iter(origins.values()), 0)
    media = min(origins, key=lambda each: each.stem != Path(name).stem)
    warn(f"The files that {name} links start at different times. Its turns follow {media.name}.")
    return origins[media]


def _slot_times(document: ElementTree.Element) -> dict[str, float]:
    """Each slot's time in milliseconds. As in ELAN, slots without one are spaced evenly."""
    slots = document.findall("TIME_ORDER/TIME_SLOT")
    times, last = [0.0] * len(slots), -1
    for k, slot in enumerate(slots):
        if (value := slot.get("TIME_VALUE")) is None:
            times[k] = times[max(last, 0)]
            continue
        times[k] = float(value)
        for j in range(last + 1, k):
            times[j] += (times[k] - times[j]) * (j - last) / (k - last)
        last = k
    return {slot.attrib["TIME_SLOT_ID"]: time for slot, time in zip(slots, times, strict=True)}


def _format_eaf(tiers: Sequence[_Tier], media: Path | str | None, folder: Path | None) -> str:
    """`folder` is where the file will be saved. By default, that is beside the media."""
    from pympi import Elan

    document = Elan.Eaf(author="")
    if isinstance(media, Path) and str(media := media.absolute()).isprintable():
        try:
            relative = Path(os.path.relpath(media, folder or media.parent)).as_posix()
        except ValueError:  # They are on different drives of Windows.
            relative = media.name
        kind = "audio/x-wav" if media.suffix.lower() == ".wav" else mimetypes.guess_type(media)[0]
        document.add_linked_file(
            f"file:///{media.as_posix().removeprefix('/')}",  # ELAN does not decode %20.
            relative if relative.startswith("../") else f"./{relative}",
            kind or "audio/*",
        )
    if tiers:
        document.remove_tier("default")
    for name, own in tiers:
        document.add_tier(name)
        for start, end, speaker in own:
            document.add_annotation(name, round(start * 1000), round(end * 1000), speaker)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{Elan.to_string(document).strip()}\n'


def _tiers_of_turns(turns: Iterable[Turn], said: Mapping[Turn, str]) -> list[_Tier]:
    """A tier for each speaker. Intervals cannot overlap, so a speaker may need several tiers."""
    turns = [turn for turn in sorted(turns) if turn.start < turn.end]
    tiers: dict[str, list[Turn]] = {turn.speaker: [] for turn in turns}
    for turn in turns:
        name = turn.speaker
        while (own := tiers.setdefault(name, [])) and own[-1].end > turn.start:
            name += "+"
        own.append(turn._replace(speaker=said.get(turn, turn.speaker)))
    return list(tiers.items())


def _turns_of_tiers(tiers: Sequence[_Tier]) -> list[Turn]:
    """An interval's speaker is its tier's name, unless its text is itself a speaker's name.

    A text is a name if it is that of a tier, or if it lies in a tier that everyone shares.
    """
    people = [(name, own) for name, own in tiers if not _is_detector_tier(name, own)]
    tiers = people if any(own for _, own in people) else tiers
    tiers = [(name, _without_silences(name, own)) for name, own in tiers]
    names = {name.strip() for name, _ in tiers}
    return sorted(
        Turn(
            max(start, 0),
            end,
            text if text in names or (text and _SHARED_TIER.fullmatch(name)) else name,
        )
        for name, intervals in tiers
        for start, end, text in intervals
        if end > 0 or start >= 0  # Leave out what lies before the recording starts.
    )


def _marks_only_speech(name: str, intervals: list[Turn]) -> bool:
    """Whether a tier marks only speech and silence. Ours have the tier's name as each text."""
    texts = {turn.speaker for turn in intervals}
    return texts != {name.rstrip("+")} and set(map(str.casefold, texts)) <= _SILENT | _SOUNDING


def _is_detector_tier(name: str, intervals: list[Turn]) -> bool:
    return name.casefold() in _DETECTOR_TIERS and _marks_only_speech(name, intervals)


def _without_silences(name: str, intervals: list[Turn]) -> list[Turn]:
    if not _marks_only_speech(name, intervals):
        return intervals
    return [turn for turn in intervals if turn.speaker.casefold() in _SOUNDING]


def _one_recording(turns: list[Turn], name: str) -> TurnsByRecording:
    return {_id_of(name): [_checked_at(name, *turn) for turn in turns]}


_READERS = {
    "rttm": rttm.parse_rttm,
    "json": _from_json,
    "csv": _from_csv,
    "audacity": _from_audacity,
    "textgrid": _from_textgrid,
    "eaf": _from_eaf,
}
