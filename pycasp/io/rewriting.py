"""Putting corrected turns into a file, and leaving everything else in it as it is.

A layout finds the rows or intervals that `parse_turns` read, and changes only those that were
edited. The result is then parsed again, so a file that a layout misunderstands is refused, and
never spoiled.
"""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from pycasp.io.rttm import Turn, TurnsByRecording, speaker_cells
from pycasp.io.text import csv_reader, decode_text, escape_formula, find_header, format_json
from pycasp.io.turns import (
    FILE_COLUMNS,
    TURN_SUFFIXES,
    checked_turn,
    eaf_origin,
    eaf_speaker,
    format_of,
    format_turns,
    is_status,
    json_values,
    parse_textgrid,
    parse_turns,
    recording_paths_in,
    turn_format_for_path,
)

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class TurnFile:
    """The content of a file of turns, from which to make versions with corrected turns.

    `path` names the file, which is neither read nor written. In the methods, `id` picks one of its
    recordings, and `media` is that recording's audio or video file.
    """

    recordings: TurnsByRecording
    """The turns of each recording, as `read_turns` gives them."""

    def __init__(self, content: bytes, path: Path) -> None:
        self._content, self._path = content, path
        self._text = decode_text(content, str(path), warns=True)
        self.recordings = parse_turns(self._text, str(path))
        self._format = format_of(self._text)
        if not self._text.strip():
            with contextlib.suppress(ValueError):
                self._format = turn_format_for_path(path)

    def is_annotated(self, id: str) -> bool:
        """Whether any turn has something of its own, such as words, besides times and a name."""
        try:
            return bool(self.recordings.get(id)) and self._layout(id).is_annotated()
        except _CannotHoldError:
            return False

    def with_turns(self, id: str, turns: Sequence[Turn], media: Path) -> bytes | None:
        """The content with these turns in place of the recording's, and all else unchanged.

        It is None if the file cannot hold the turns without losing something.
        """
        wanted = self.recordings | {id: sorted(turns)}
        if _comparable(wanted) == _comparable(self.recordings):
            return self._content
        with contextlib.suppress(_CannotHoldError):
            for content in self._encodings(self._edited_text(wanted, id, media)):
                if self._reads_as(content, wanted):
                    return content
        return None

    def with_only_turns(self, id: str, turns: Sequence[Turn], media: Path) -> tuple[bytes, str]:
        """The content and the suffix of a new file that holds these turns and nothing else.

        It has this file's format if that can hold the turns, and is otherwise JSON, which can.
        """
        wanted = {id: sorted(turns)}
        content = self._as_utf8(self._formatted(wanted, self._format, id, media))
        if self._reads_as(content, wanted):
            return content, self._path.suffix
        return self._as_utf8(self._formatted(wanted, "json", id, media)), TURN_SUFFIXES["json"]

    def _edited_text(self, wanted: TurnsByRecording, id: str, media: Path) -> str:
        plain = self._formatted(self.recordings, self._format, id, media).removeprefix("\ufeff")
        if self._text.strip() in ("", plain.strip()):  # The file holds nothing but turns.
            return self._formatted(wanted, self._format, id, media)
        if not self.recordings and self._format == "rttm":
            return f"{self._text.rstrip()}\n{format_turns(wanted, 'rttm')}"
        return self._layout(id).rewritten(wanted[id])

    def _layout(self, id: str) -> "_Layout":
        try:
            return _LAYOUTS[format_of(self._text)](self._text, self._path, self.recordings, id)
        except (LookupError, StopIteration, csv.Error, ElementTree.ParseError) as error:
            raise _CannotHoldError from error

    def _formatted(self, recordings: TurnsByRecording, format: str, id: str, media: Path) -> str:
        paths = {id: media, **recording_paths_in(self._text, str(self._path))}
        return format_turns(recordings, format, paths, self._path.parent)

    def _encodings(self, text: str) -> Iterator[bytes]:
        """The text in the file's own encoding, for the program that wrote it, and then in UTF-8."""
        if self._format != "eaf":  # Its first line names UTF-8.
            with contextlib.suppress(UnicodeError):
                for mark, encoding in _BYTE_ORDER_MARKS.items():
                    if self._content.startswith(mark):
                        yield mark + text.removeprefix("\ufeff").encode(encoding)
                if not self._content.isascii() and self._text.encode("cp1252") == self._content:
                    yield text.encode("cp1252")
        yield self._as_utf8(text)

    def _as_utf8(self, text: str) -> bytes:
        """CSV gets the byte order mark that Excel needs, unless the file was UTF-8 without one."""
        old = self._content
        was_unmarked = not old.isascii() and self._text.encode(errors="replace") == old
        if format_of(text) == "csv" and not text.isascii() and not was_unmarked:
            text = "\ufeff" + text.removeprefix("\ufeff")
        return text.encode(errors="backslashreplace")

    def _reads_as(self, content: bytes, wanted: TurnsByRecording) -> bool:
        name = str(self._path)
        try:
            return _comparable(parse_turns(decode_text(content, name), name)) == _comparable(wanted)
        except ValueError:
            return False


def _comparable(recordings: TurnsByRecording) -> TurnsByRecording:
    """The turns as reading them from a file would give them, where lookalike names are one."""
    return {
        id: sorted(checked_turn(a, b, unicodedata.normalize("NFKC", name)) for a, b, name in turns)
        for id, turns in recordings.items()
        if turns
    }


class _CannotHoldError(ValueError):
    """The file cannot hold the edited turns without losing something that it has now."""


class _Layout(ABC):
    """Where one recording's turns are in a file's text."""

    def __init__(self, recordings: TurnsByRecording, id: str) -> None:
        self._exact = recordings.get(id, [])
        self._turns = [checked_turn(*turn) for turn in self._exact]

    @abstractmethod
    def is_annotated(self) -> bool:
        """See `TurnFile.is_annotated`."""

    @abstractmethod
    def rewritten(self, turns: Sequence[Turn]) -> str:
        """The text with these turns in place of the recording's. It can be called only once."""


# Matching the edited turns to the file's


class _Edits(NamedTuple):
    became: list[Turn | None]
    """What each of the file's turns became, in order, or None if it was deleted."""
    added: list[Turn]
    names: dict[str, str]
    """The new name of each speaker who was renamed."""


def _match_turns(before: Sequence[Turn], after: Sequence[Turn]) -> _Edits:
    """Pair each old turn with the new one that has its times, or else that it overlaps most."""
    became: dict[int, Turn] = {}
    free: defaultdict[tuple[float, float], list[Turn]] = defaultdict(list)
    for turn in after:
        free[turn[:2]].append(turn)
    for k, turn in enumerate(before):
        if turn in (same := free[turn[:2]]):
            became[k] = same.pop(same.index(turn))

    # Where several turns have the same times, the speakers' other turns tell which is which.
    left = [(k, turn) for k, turn in enumerate(before) if k not in became]
    pairs = [(k, old.speaker, new) for k, old in left for new in free[old[:2]]]
    votes = Counter((name, new.speaker) for _, name, new in pairs)
    for k, _, new in sorted(pairs, key=lambda pair: -votes[pair[1], pair[2].speaker]):
        if k not in became and new in free[new[:2]]:
            free[new[:2]].remove(new)
            became[k] = new

    names, rest = _new_names(before, became), sorted(itertools.chain(*free.values()))
    moved = {
        k: old._replace(speaker=names.get(old.speaker, old.speaker))
        for k, old in left
        if k not in became
    }
    matches = _by_overlap(moved, rest)
    became |= {k: rest[j] for j, k in matches.items()}
    added = [turn for j, turn in enumerate(rest) if j not in matches]
    return _Edits([became.get(k) for k in range(len(before))], added, _new_names(before, became))


def _by_overlap(old: Mapping[int, Turn], new: Sequence[Turn]) -> dict[int, int]:
    """Map indices in `new` to the keys of their matches in `old`, preferring the same speaker."""
    starts, ends = (np.array([turn[edge] for turn in new], float) for edge in (0, 1))
    candidates, parts = [], set()
    for k, (start, end, speaker) in old.items():
        shared = np.minimum(ends, end) - np.maximum(starts, start)
        for j in map(int, np.flatnonzero((shared > 0) | ((shared == 0) & (start == end)))):
            union = max(new[j].end, end) - min(new[j].start, start)
            candidates.append((new[j].speaker != speaker, -shared[j] / (union or 1), k, j))
            if new[j].speaker == speaker and start <= new[j].start and new[j].end <= end:
                parts.add(j)  # It is part of a split turn, and must not take a deleted one's words.
    matches, taken = dict[int, int](), set[int]()
    for is_another, _, k, j in sorted(candidates):
        if j not in matches and k not in taken and not (is_another and j in parts):
            matches[j] = k
            taken.add(k)
    return matches


def _new_names(before: Sequence[Turn], became: Mapping[int, Turn]) -> dict[str, str]:
    """A speaker was renamed if none of their turns keeps the name, unless they were merged."""
    votes = Counter((before[k].speaker, turn.speaker) for k, turn in became.items())
    kept = {old for old, new in votes if old == new}
    names: dict[str, str] = {}
    for (old, new), _ in votes.most_common():
        if not {old, new} & kept and old not in names and new not in names.values():
            names[old] = new
    return names


# Formats with a row for each turn

_TURN_COLUMNS = "start", "end", "duration", "speaker"
_RECORDING_COLUMNS = "id", *FILE_COLUMNS
_LINE = re.compile(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+")


@dataclass(eq=False)
class _Row:
    cells: dict[Any, Any]
    """By column name for the columns that identify a turn, and by any key for the others."""
    source: Any
    """What the cells were read from."""
    is_edited: bool = False
    start: float = 0


class _Table(_Layout):
    BLANK: str | None = ""

    def __init__(self, text: str, path: Path, recordings: TurnsByRecording, id: str) -> None:
        super().__init__(recordings, id)
        self._id, self._text = id, text
        self._newline = next(iter(re.findall(r"\r*\n|\r", text[:10000])), "\n")
        self._parts = list(self._read(text if text[-1] in "\r\n" else text + self._newline))
        self._rows = [part for part in self._parts if isinstance(part, _Row)]
        self._own = self._rows_of(recordings)

    @cached_property
    def _common(self) -> dict[Any, Any]:
        """The cells that all the recording's rows share, such as a channel. A new row gets them."""
        first, *others = [row.cells for row in self._own]
        return {
            key: cell
            for key, cell in first.items()
            if (others or key in (*_RECORDING_COLUMNS, "type", "channel"))
            and all(row.get(key) == cell for row in others)
        }

    @abstractmethod
    def _read(self, text: str) -> Iterator[_Row | str]:
        """The rows of turns, and the lines between them."""

    @abstractmethod
    def _line(self, row: _Row) -> str: ...

    def _rows_of(self, recordings: TurnsByRecording) -> list[_Row]:
        """This recording's rows, by whichever column groups the rows as `recordings` does."""
        recordings = {id: turns for id, turns in recordings.items() if turns}
        sizes = [len(turns) for turns in recordings.values()]
        for columns in [(), *zip(_RECORDING_COLUMNS), _RECORDING_COLUMNS]:
            groups = defaultdict(list)
            for row in self._rows:
                groups[tuple(str(row.cells.get(key)).strip() for key in columns)].append(row)
            if [len(rows) for rows in groups.values()] == sizes:
                return dict(zip(recordings, groups.values(), strict=True))[self._id]
        raise _CannotHoldError

    def is_annotated(self) -> bool:
        return any(
            key not in (*_TURN_COLUMNS, *_RECORDING_COLUMNS, "spelling", "confidence")
            and cell != self._common.get(key, self.BLANK)
            for row in self._own
            for key, cell in row.cells.items()
        )

    def rewritten(self, turns: Sequence[Turn]) -> str:
        edits = _match_turns(self._turns, turns)
        self._prepare(turns, edits)
        instead = defaultdict[_Row, list[_Row]](list)
        for row, exact, new in zip(self._own, self._exact, edits.became, strict=True):
            instead[row] += [self._edited(row, exact, new)] if new else []
        starts = np.array([turn.start for turn in self._turns])
        for turn in edits.added:
            earlier = np.flatnonzero(starts <= turn.start)
            like = self._own[earlier[starts[earlier].argmax()] if len(earlier) else 0]
            instead[like].append(self._edited(self._new_row(like), None, turn))
        for rows in instead.values():
            rows.sort(key=lambda row: row.start)
        return self._joined(
            each
            for part in self._parts
            for each in (instead.get(part, [part]) if isinstance(part, _Row) else [part])
        )

    def _prepare(self, turns: Sequence[Turn], edits: _Edits) -> None:
        """A hook for formats in which speakers' names also appear outside the turns' rows."""

    def _new_row(self, like: _Row) -> _Row:
        cells = {
            key: cell if key in _TURN_COLUMNS else self._common.get(key, self.BLANK)
            for key, cell in like.cells.items()
        }
        ids = {str(row.cells.get("id")).strip() for row in self._rows}
        if "id" in cells and "id" not in self._common and len(ids) == len(self._rows):
            number = 1 + max((int(id) for id in ids if id.isdecimal()), default=0)
            cells["id"] = number if isinstance(like.cells["id"], int) else str(number)
        self._rows.append(row := _Row(cells, like.source))
        return row

    def _edited(self, row: _Row, exact: Turn | None, new: Turn) -> _Row:
        """Write a turn into its row. A time that was not moved keeps all its digits."""
        old = checked_turn(*exact) if exact else None
        times = {
            key: getattr(new, key)
            for key in ("start", "end")
            if getattr(old, key, None) != getattr(new, key)
        }
        if times:
            start, end, _ = (exact or new)._replace(**times)
            times["duration"] = round(end - start, 6)
        for key in times.keys() & row.cells.keys():
            row.cells[key] = self._time(times[key], row.cells[key])
        if not old or old.speaker != new.speaker:
            self._name(row, new.speaker)
        row.is_edited, row.start = new != old, new.start
        return row

    def _time(self, seconds: float, like: Any) -> Any:
        digits = re.sub(r"(\.\d{3}\d*?)0+$", r"\1", f"{seconds:.6f}")
        if ":" in like:
            minutes, whole = divmod(int(seconds), 60)
            digits = f"{minutes // 60}:{minutes % 60:02}:{whole:02}.{digits.partition('.')[2]}"
        return digits.replace(".", ",") if self._has_commas else digits

    @cached_property
    def _has_commas(self) -> bool:
        return any("," in row.cells.get(key, "") for row in self._rows for key in _TURN_COLUMNS[:3])

    def _name(self, row: _Row, speaker: str) -> None:
        row.cells["speaker"] = speaker

    def _joined(self, parts: Iterable[_Row | str]) -> str:
        return "".join(
            part if isinstance(part, str) else self._line(part) if part.is_edited else part.source
            for part in parts
        )


def _keys(columns: Iterable[str]) -> list[Any]:
    names = (column.strip().casefold() for column in columns)
    return [
        name if name in _TURN_COLUMNS + _RECORDING_COLUMNS else k for k, name in enumerate(names)
    ]


class _CSV(_Table):
    def _read(self, text: str) -> Iterator[_Row | str]:
        lines = _LINE.findall(text)
        header, self._separator, _ = find_header(text, "", ["start", "speaker"])
        yield from lines[: (first := header.number)]
        keys = _keys(next(csv_reader([header.text], self._separator)))
        reader, done = csv_reader(lines[first:], self._separator), first
        for cells in reader:
            source, done = "".join(lines[done : first + reader.line_num]), first + reader.line_num
            is_turn = "".join(cells).strip() and not {"start", "speaker"} <= set(_keys(cells))
            padded = itertools.chain(cells, itertools.repeat(""))
            yield _Row(dict(zip(keys, padded, strict=False)), source) if is_turn else source

    def _name(self, row: _Row, speaker: str) -> None:
        row.cells["speaker"] = escape_formula(speaker)

    def _line(self, row: _Row) -> str:
        csv.writer(text := io.StringIO(), delimiter=self._separator).writerow(row.cells.values())
        return text.getvalue().removesuffix("\r\n") + self._newline


class _JSON(_Table):
    BLANK = None

    def _read(self, text: str) -> Iterator[_Row | str]:
        for row in json_values(text, self._id):
            if is_status(row):
                yield format_json([row], lines=True)
                continue
            cells = {key.lower(): cell for key, cell in row.items()}
            yield _Row(cells if len(cells) == len(row) else row, row)  # Keys may differ in case.

    def _time(self, seconds: float, like: Any) -> Any:
        return seconds

    def _line(self, row: _Row) -> str:
        return format_json([self._object(row)], lines=True).replace("\n", self._newline)

    def _object(self, row: _Row) -> dict[str, Any]:
        return dict(zip(row.source, row.cells.values(), strict=True))

    def _joined(self, parts: Iterable[_Row | str]) -> str:
        rows = [self._object(x) if isinstance(x, _Row) else json.loads(x) for x in parts if x]
        if self._text.lstrip().startswith("["):
            return format_json(rows)
        return format_json(rows, lines=True).replace("\n", self._newline)


class _Audacity(_Table):
    def _read(self, text: str) -> Iterator[_Row | str]:
        # A line that begins with a backslash has the frequencies of the label above it.
        for source in re.findall(rf"(?:{_LINE.pattern})(?:\\(?:{_LINE.pattern}))?", text):
            line, *below = _LINE.findall(source)
            if re.match(r"([\d.,:]+\t){2}", line):
                cells = line.rstrip("\r\n").split("\t", 3)
                keys = zip((*Turn._fields, "more"), cells, strict=False)
                yield _Row(dict(keys) | {"below": "".join(below)}, source)
            else:
                yield source

    def _line(self, row: _Row) -> str:
        *cells, below = row.cells.values()
        return "\t".join(cells).rstrip("\t") + self._newline + str(below)


class _RTTM(_Table):
    BLANK = "<NA>"
    COLUMNS = "type", "id", "channel", "start", "duration", "spelling", "kind", "speaker"

    def __init__(self, text: str, path: Path, recordings: TurnsByRecording, id: str) -> None:
        super().__init__(text, path, recordings, id)
        for row, turn in zip(self._own, self._turns, strict=True):
            if " " in turn.speaker:  # Other programs write such a name as several cells.
                cells = list(row.cells.values())
                if " ".join(cells[7 : (end := 7 + len(turn.speaker.split()))]) == turn.speaker:
                    row.cells = self._cells([*cells[:7], turn.speaker, *cells[end:]])
            if unquote(row.cells["spelling"]) not in (self.BLANK, turn.speaker):
                row.cells = {
                    "said" if key == "spelling" else key: row.cells[key] for key in row.cells
                }

    def _cells(self, cells: Sequence[str]) -> dict[Any, str]:
        return dict(zip(itertools.chain(self.COLUMNS, itertools.count()), cells, strict=False))

    def _read(self, text: str) -> Iterator[_Row | str]:
        for line in _LINE.findall(text):
            if found := re.match(r"\s*SPEAKER([ \t;,|])", line, re.IGNORECASE):
                self._separator = found[1]
                cells = line.split() if found[1] == " " else line.strip().split(found[1])
                yield _Row(self._cells(cells), line) if len(cells) > 7 else line
            else:
                yield line

    def _prepare(self, turns: Sequence[Turn], edits: _Edits) -> None:
        self._spelled = speaker_cells(turn.speaker for turn in turns)
        # The recording's other lines, such as its words, name their speakers too.
        old = {
            row.cells["speaker"]: t.speaker for row, t in zip(self._own, self._turns, strict=True)
        }
        for k, line in enumerate(self._parts):
            cells = self._cells(line.split() if isinstance(line, str) else [])
            if cells.get("id") != self._own[0].cells["id"] or cells.get("speaker") not in old:
                continue
            name = old[cells["speaker"]]
            is_spelled_out = cells["type"] == "SPKR-INFO" and "%" in cells["spelling"]
            if is_spelled_out and name not in self._spelled:
                self._parts[k] = ""  # An earlier release spelled out the name there.
            elif name in edits.names:
                cells["speaker"], _ = self._spelled[edits.names[name]]
                self._parts[k] = self._line(_Row(cells, line))

    def _new_row(self, like: _Row) -> _Row:
        row = super()._new_row(like)
        row.cells = self._cells(list(row.cells.values()))
        row.cells |= {key: like.cells[key] for key in self.COLUMNS[:3]}
        return row

    def _name(self, row: _Row, speaker: str) -> None:
        row.cells["speaker"], spelling = self._spelled[speaker]
        if "spelling" in row.cells:
            row.cells["spelling"] = spelling

    def _line(self, row: _Row) -> str:
        return self._separator.join(row.cells.values()) + self._newline


# Formats with a tier for each speaker


@dataclass(eq=False)
class _Interval:
    start: float
    end: float
    text: str
    source: Element | None = None


@dataclass(eq=False)
class _Tier:
    name: str
    intervals: list[_Interval] = field(default_factory=list)
    source: Any = None

    def has_room(self, new: _Interval) -> bool:
        return not any(old.start < new.end and new.start < old.end for old in self.intervals)


class _Position(NamedTuple):
    tier: _Tier
    start: float
    end: float


class _Tiered(_Layout):
    def __init__(self, tiers: list[_Tier], recordings: TurnsByRecording, id: str) -> None:
        super().__init__(recordings, id)
        self._tiers = tiers
        at = defaultdict(list)
        for tier in tiers:
            for each in tier.intervals:
                at[round(max(each.start, 0), 3), round(each.end, 3)].append((tier, each))
        self._places: list[tuple[_Tier, _Interval] | None] = []
        for start, end, speaker in self._turns:
            found = [place for place in at[start, end] if place[1].text.strip() == speaker]
            found += [place for place in at[start, end] if place[0].name.strip() == speaker]
            self._places.append(found[0] if found else None)
            if found:
                at[start, end].remove(found[0])

    def is_annotated(self) -> bool:
        return any(
            not place or place[1].text.strip() not in ("", turn.speaker)
            for place, turn in zip(self._places, self._turns, strict=True)
        )

    def _edit(self, turns: Sequence[Turn]) -> _Edits:
        """Apply the edits to the tiers. A turn's words go with it to its new speaker's tier."""
        edits = _match_turns(self._turns, turns)
        filled = {tier for tier in self._tiers if tier.intervals}
        people = {turn.speaker for turn in self._turns}
        # A shared tier has everyone's turns, and each interval's text is its speaker.
        shared = [
            tier
            for tier in dict.fromkeys(place[0] for place in self._places if place)
            if tier.name.strip().rstrip("+") not in people and tier.name.strip() not in people
        ]
        # A time that was not moved keeps all its digits, and one that is moved to it takes them.
        edges = (
            x for tier in self._tiers for each in tier.intervals for x in (each.start, each.end)
        )
        exact = {round(seconds, 3): seconds for seconds in edges}
        for tier in self._tiers:
            if (stem := tier.name.strip().rstrip("+")) in edits.names and tier.name not in people:
                tier.name = tier.name.replace(stem, edits.names[stem])
            else:
                tier.name = edits.names.get(tier.name.strip(), tier.name)

        to_place: list[tuple[_Interval, str, list[_Tier]]] = []
        for place, old, new in zip(self._places, self._turns, edits.became, strict=True):
            if new == old or not place:
                continue
            tier, interval = place
            if new and interval.text.strip() == old.speaker:
                interval.text = new.speaker
            if new == old._replace(speaker=edits.names.get(old.speaker, old.speaker)):
                continue
            tier.intervals.remove(interval)
            if new:
                if new.start != old.start:
                    interval.start = exact.get(new.start, new.start)
                if new.end != old.end:
                    interval.end = exact.get(new.end, new.end)
                stays = tier in shared or tier.name.strip() == new.speaker
                to_place.append((interval, new.speaker, [tier] * stays))
        for start, end, speaker in edits.added:
            interval = _Interval(exact.get(start, start), exact.get(end, end), speaker)
            to_place.append((interval, speaker, shared))

        for interval, speaker, preferred in to_place:
            own = [tier for tier in self._tiers if tier.name.strip() == speaker]
            if not (home := next((t for t in [*preferred, *own] if t.has_room(interval)), None)):
                self._tiers.append(home := _Tier(speaker))
            home.intervals.append(interval)
        self._emptied = {tier for tier in filled if not tier.intervals and turns}
        for tier in self._tiers:
            tier.intervals.sort(key=lambda each: each.start)
        return edits


class _TextGrid(_Tiered):
    def __init__(self, text: str, path: Path, recordings: TurnsByRecording, id: str) -> None:
        self._start, self._end, parsed = parse_textgrid(text, str(path))
        tiers = [_Tier(tier.name, [], tier) for tier in parsed]
        self._points = {tier for tier in tiers if tier.source.kind != "IntervalTier"}
        for tier in set(tiers) - self._points:
            tier.intervals = [_Interval(*item) for item in tier.source.items if item[2].strip()]
        super().__init__([tier for tier in tiers if tier not in self._points], recordings, id)
        self._order = tiers

    def rewritten(self, turns: Sequence[Turn]) -> str:
        self._edit(turns)
        tiers = [t for t in dict.fromkeys(self._order + self._tiers) if t not in self._emptied]
        self._start = min([self._start, *(turn.start for turn in turns)])
        self._end = max([self._end, *(each.end for tier in tiers for each in tier.intervals)])
        span = self._lines(xmin=self._start, xmax=self._end)
        lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *span]
        lines += ["tiers? <exists> ", f"size = {len(tiers)} ", "item []: "]
        for number, tier in enumerate(tiers, 1):
            if tier in self._points:
                kind, called = tier.source.kind, "points"
                items = [self._lines(number=time, mark=mark) for time, mark in tier.source.items]
            else:
                kind, called = "IntervalTier", "intervals"
                items = [self._lines(xmin=a, xmax=b, text=c) for a, b, c in self._filled(tier)]
            body = [*self._lines(**{"class": kind}, name=tier.name), *span]
            body.append(f"{called}: size = {len(items)} ")
            for k, item in enumerate(items, 1):
                body += [f"{called} [{k}]:", *(f"    {line}" for line in item)]
            lines += [f"    item [{number}]:", *(f"        {line}" for line in body)]
        return "\n".join(lines) + "\n"

    def _filled(self, tier: _Tier) -> Iterator[tuple[float, float, str]]:
        """A tier's intervals, with empty ones in the gaps. Old boundaries inside a gap stay."""
        pairs = itertools.pairwise(tier.source.items if tier.source else [])
        bare = [a[1] for a, b in pairs if not (a[2] + b[2]).strip()]
        done = self._start
        for each in [*tier.intervals, _Interval(self._end, self._end, "")]:
            edges = [done, *(edge for edge in bare if done < edge < each.start), each.start]
            yield from ((a, b, "") for a, b in itertools.pairwise(edges) if a < b)
            if each.text:
                yield each.start, each.end, each.text
            done = each.end

    @staticmethod
    def _lines(**data: float | str) -> list[str]:
        def written(value: float | str) -> str:
            if isinstance(value, str):
                return '"' + value.replace('"', '""') + '"'
            return np.format_float_positional(value, trim="-")

        return [f"{key} = {written(value)} " for key, value in data.items()]


class _EAF(_Tiered):
    SLOTS = "TIME_SLOT_REF1", "TIME_SLOT_REF2"

    def __init__(self, text: str, path: Path, recordings: TurnsByRecording, id: str) -> None:
        start, end = text.index("<ANNOTATION_DOCUMENT"), text.rindex("</ANNOTATION_DOCUMENT")
        declared = r"""encoding=["'].*?["']"""
        self._before = re.sub(declared, 'encoding="UTF-8"', text[:start], count=1)
        self._after = text[end:].partition(">")[2]
        builder = ElementTree.TreeBuilder(insert_comments=True, insert_pis=True)
        self._root = ElementTree.fromstring(text[start:], ElementTree.XMLParser(target=builder))
        self._slots = {
            slot.attrib["TIME_SLOT_ID"]: int(float(slot.attrib["TIME_VALUE"]))
            for slot in self._root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
        }
        self._origin = eaf_origin(self._root, path.name)
        tiers = [
            _Tier(eaf_speaker(node), self._intervals(node), node)
            for node in self._root.iterfind("TIER")
            if not node.get("PARENT_REF")
        ]
        super().__init__(tiers, recordings, id)

    def _intervals(self, tier: Element) -> list[_Interval]:
        """The tier's annotations whose two slots both have times."""
        return [
            _Interval(
                (self._slots[inner.attrib[self.SLOTS[0]]] + self._origin) / 1000,
                (self._slots[inner.attrib[self.SLOTS[1]]] + self._origin) / 1000,
                inner.findtext("ANNOTATION_VALUE", ""),
                node,
            )
            for node in tier.iterfind("ANNOTATION")
            for inner in node.iterfind("ALIGNABLE_ANNOTATION")
            if all(inner.get(key) in self._slots for key in self.SLOTS)
        ]

    def is_annotated(self) -> bool:
        return super().is_annotated() or self._root.find("TIER[@PARENT_REF]/*") is not None

    def rewritten(self, turns: Sequence[Turn]) -> str:
        was = self._positions()
        edits = self._edit(turns)
        now = self._positions()
        changed = [each for each in was if now.get(each) != was[each]]
        for each in changed:
            self._check_dependents(each, was[each], now.get(each))
            was[each].tier.source.remove(each.source)
        attributes = (pair for node in self._root.iter() for pair in node.items())
        self._used = {value for key, value in attributes if key.endswith("_ID")}
        self._rename(edits.names)
        for tier in self._tiers:
            if tier.source is None:
                tier.source = self._new_tier(tier.name)
            for k, each in enumerate(tier.intervals):
                if was.get(each) != now[each]:
                    tier.source.insert(k, self._annotation(each))
                assert each.source is not None
                for value in each.source.iter("ANNOTATION_VALUE"):
                    value.text = each.text
        parents = {node.get("PARENT_REF") for node in self._root.iterfind("TIER")}
        for tier in self._emptied:
            if not len(tier.source) and tier.source.get("TIER_ID") not in parents:
                self._root.remove(tier.source)
        ElementTree.indent(self._root, "    ")
        return self._before + ElementTree.tostring(self._root, "unicode") + self._after

    def _positions(self) -> dict[_Interval, _Position]:
        return {x: _Position(tier, x.start, x.end) for tier in self._tiers for x in tier.intervals}

    def _check_dependents(self, interval: _Interval, was: _Position, now: _Position | None) -> None:
        """Refuse an edit that would strand the annotations that depend on this one.

        An annotation with dependents cannot leave its tier, and cannot move if they have times too.
        """
        assert interval.source is not None
        id = next(interval.source.iter("ALIGNABLE_ANNOTATION")).get("ANNOTATION_ID")
        stays = now is not None and now.tier is was.tier
        for child in self._root.iterfind("TIER"):
            if child.get("PARENT_REF") != was.tier.source.get("TIER_ID"):
                continue
            slots = [
                x.get(key, "") for x in child.iter("ALIGNABLE_ANNOTATION") for key in self.SLOTS
            ]
            times = [(self._slots[x] + self._origin) / 1000 for x in slots if x in self._slots]
            inside = [seconds for seconds in times if was.start <= seconds <= was.end]
            refers = any(x.get("ANNOTATION_REF") == id for x in child.iter("REF_ANNOTATION"))
            if inside or (refers and not stays):
                raise _CannotHoldError
        links = self._root.iterfind("REF_LINK_SET/*")
        if now is None and any(id in " ".join(link.attrib.values()).split() for link in links):
            raise _CannotHoldError

    def _rename(self, names: Mapping[str, str]) -> None:
        tiers = self._root.findall("TIER")
        ids = {node.attrib["TIER_ID"] for node in tiers}
        new_ids = {old: new for old, new in names.items() if new not in ids}
        for node in tiers:
            if (participant := node.get("PARTICIPANT", "").strip()) in names:
                node.set("PARTICIPANT", names[participant])
        for tier in self._tiers:
            if (node := tier.source) is None or node.get("PARTICIPANT"):
                continue
            if tier.name != new_ids.get(id := node.attrib["TIER_ID"], id):
                node.set("PARTICIPANT", tier.name)
        for node, key in itertools.product(tiers, ("TIER_ID", "PARENT_REF")):
            if node.get(key) in new_ids:
                node.set(key, new_ids[node.attrib[key]])
        self._used |= set(new_ids.values())

    def _new_id(self, names: Iterable[str]) -> str:
        self._used.add(id := next(name for name in names if name not in self._used))
        return id

    def _new_tier(self, name: str) -> Element:
        """Add a tier of the same linguistic type as the one that holds the file's first turn."""
        like = next((place[0] for place in self._places if place), self._tiers[0]).source
        if like is None:
            raise _CannotHoldError
        id = self._new_id(name + "+" * n for n in itertools.count())
        kind = like.get("LINGUISTIC_TYPE_REF", "")
        node = Element("TIER", LINGUISTIC_TYPE_REF=kind, PARTICIPANT=name, TIER_ID=id)
        self._root.insert(list(self._root).index(self._root.findall("TIER")[-1]) + 1, node)
        return node

    def _annotation(self, interval: _Interval) -> Element:
        if interval.source is None:
            counter = self._root.find("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']")
            last = (counter.text or "").strip() if counter is not None else ""
            first = int(last) + 1 if last.isdecimal() else 1
            id = self._new_id(f"a{n}" for n in itertools.count(first))
            if counter is not None:
                counter.text = id[1:]
            interval.source = Element("ANNOTATION")
            inner = SubElement(interval.source, "ALIGNABLE_ANNOTATION", ANNOTATION_ID=id)
            SubElement(inner, "ANNOTATION_VALUE")
        inner = next(interval.source.iter("ALIGNABLE_ANNOTATION"))
        for key, seconds in zip(self.SLOTS, (interval.start, interval.end), strict=True):
            if (time := round(seconds * 1000) - self._origin) < 0:
                raise _CannotHoldError  # ELAN's clock starts later than the recording.
            if self._slots.get(inner.get(key, "")) != time:
                inner.set(key, self._new_slot(time))  # Another annotation may use the old slot.
        return interval.source

    def _new_slot(self, time: int) -> str:
        (order,) = self._root.iterfind("TIME_ORDER")
        id = self._new_id(f"ts{n}" for n in itertools.count(len(order) + 1))
        times = (self._slots.get(slot.get("TIME_SLOT_ID", ""), -1) for slot in order)
        place = next((k for k, other in enumerate(times) if other > time), len(order))
        order.insert(place, Element("TIME_SLOT", TIME_SLOT_ID=id, TIME_VALUE=str(time)))
        self._slots[id] = time
        return id


_LAYOUTS: dict[str, Callable[[str, Path, TurnsByRecording, str], _Layout]] = {
    "rttm": _RTTM,
    "json": _JSON,
    "csv": _CSV,
    "audacity": _Audacity,
    "textgrid": _TextGrid,
    "eaf": _EAF,
}
