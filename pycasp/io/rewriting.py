"""Putting corrected turns into the text of a file, and leaving the rest of it as it is.

Each format finds the rows or intervals that `parse_turns` read, and changes only those that were
edited. Whoever saves the result parses it again, so a file that is misunderstood here is refused,
and never spoiled.
"""

import csv
import io
import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from pycasp.io.rttm import Turn, TurnsByRecording
from pycasp.io.text import format_csv, format_json, json_line
from pycasp.io.turns import (
    FILE_COLUMNS,
    checked_turn,
    eaf_origin,
    format_of,
    format_turns,
    json_values,
    textgrid_data,
)


class NoPlaceError(ValueError):
    """The edits leave no place for something that the file holds."""


class Changes(NamedTuple):
    became: list[Turn | None]
    """For each of the file's turns, in order. None stands for one that was deleted."""
    added: list[Turn]
    names: dict[str, str]
    """The new name of each speaker who has one."""


class Layout(ABC):
    """Where one recording's turns lie in a text."""

    @staticmethod
    def of(text: str, path: Path, recordings: TurnsByRecording, id: str) -> "Layout":
        kinds = {"rttm": _RTTM, "csv": _CSV, "json": _JSON, "audacity": _Labels}
        kind: Any = (kinds | {"textgrid": _TextGrid, "eaf": _EAF})[format_of(text)]
        try:
            layout: Layout = kind(text, path, recordings, id)
        except (LookupError, StopIteration, csv.Error, ElementTree.ParseError) as error:
            raise NoPlaceError from error
        return layout

    def __init__(self, recordings: TurnsByRecording, id: str) -> None:
        self._exact = recordings.get(id, [])
        self._turns = [checked_turn(*turn) for turn in self._exact]

    @abstractmethod
    def is_annotated(self) -> bool:
        """Whether any turn has something of its own, such as words, besides times and a name."""

    @abstractmethod
    def rewritten(self, turns: Sequence[Turn]) -> str:
        """The text with these turns in place of the recording's. It can be called only once."""


def changes(before: Sequence[Turn], after: Sequence[Turn]) -> Changes:
    """A turn becomes the one with the same times, or else the one that it overlaps most."""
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
    return Changes([became.get(k) for k in range(len(before))], added, _new_names(before, became))


def _by_overlap(old: Mapping[int, Turn], new: Sequence[Turn]) -> dict[int, int]:
    """The key in `old` for each index in `new` that has a match. The same speaker comes first."""
    starts, ends = (np.array([turn[edge] for turn in new], float) for edge in (0, 1))
    candidates, parts = [], set()
    for k, (start, end, speaker) in old.items():
        shared = np.minimum(ends, end) - np.maximum(starts, start)
        for j in map(int, np.flatnonzero((shared > 0) | ((shared == 0) & (start == end)))):
            union = max(new[j].end, end) - min(new[j].start, start)
            candidates.append((new[j].speaker != speaker, -shared[j] / (union or 1), k, j))
            if new[j].speaker == speaker and start <= new[j].start and new[j].end <= end:
                parts.add(j)  # Of a turn that was split, so it takes no deleted turn's words.
    matches, taken = dict[int, int](), set[int]()
    for is_another, _, k, j in sorted(candidates):
        if j not in matches and k not in taken and not (is_another and j in parts):
            matches[j] = k
            taken.add(k)
    return matches


def _new_names(before: Sequence[Turn], became: Mapping[int, Turn]) -> dict[str, str]:
    """Someone was renamed if no turn of theirs keeps the name. One who was merged was not."""
    votes = Counter((before[k].speaker, turn.speaker) for k, turn in became.items())
    kept = {old for old, new in votes if old == new}
    names: dict[str, str] = {}
    for (old, new), _ in votes.most_common():
        if not {old, new} & kept and old not in names and new not in names.values():
            names[old] = new
    return names


# Formats with a row for each turn

_OF_A_TURN = "start", "end", "duration", "speaker"
_OF_A_RECORDING = "id", *FILE_COLUMNS
_LINE = re.compile(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+")


@dataclass(eq=False)
class _Row:
    cells: dict[Any, Any]
    """By the column's name, for those that say which turn this is. Others have any key."""
    source: Any
    """What the cells were read from."""
    is_edited: bool = False
    start: float = 0


class _Table(Layout):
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
        """What all of the recording's rows say, such as its channel, holds for a new row too."""
        first, *others = [row.cells for row in self._own]
        return {
            key: cell
            for key, cell in first.items()
            if (others or key in (*_OF_A_RECORDING, "type", "channel"))
            and all(row.get(key) == cell for row in others)
        }

    @abstractmethod
    def _read(self, text: str) -> Iterator[_Row | str]:
        """The rows of turns, and the lines between them."""

    @abstractmethod
    def _line(self, row: _Row) -> str: ...

    def _rows_of(self, recordings: TurnsByRecording) -> list[_Row]:
        """Recordings are read in the order of their first rows, whichever column names them."""
        sizes = [len(turns) for turns in recordings.values()]
        for columns in [(), *zip(_OF_A_RECORDING), _OF_A_RECORDING]:
            groups = defaultdict(list)
            for row in self._rows:
                groups[tuple(str(row.cells.get(key)).strip() for key in columns)].append(row)
            if [len(rows) for rows in groups.values()] == sizes:
                return dict(zip(recordings, groups.values(), strict=True))[self._id]
        raise NoPlaceError

    def is_annotated(self) -> bool:
        return any(
            key not in (*_OF_A_TURN, *_OF_A_RECORDING, "spelling")
            and cell != self._common.get(key, self.BLANK)
            for row in self._own
            for key, cell in row.cells.items()
        )

    def rewritten(self, turns: Sequence[Turn]) -> str:
        edits = changes(self._turns, turns)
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

    def _prepare(self, turns: Sequence[Turn], edits: Changes) -> None:
        """For a format in which names stand elsewhere too."""

    def _new_row(self, like: _Row) -> _Row:
        cells = {
            key: cell if key in _OF_A_TURN else self._common.get(key, self.BLANK)
            for key, cell in like.cells.items()
        }
        ids = {str(row.cells.get("id")).strip() for row in self._rows}
        if "id" in cells and "id" not in self._common and len(ids) == len(self._rows):
            number = 1 + max((int(id) for id in ids if id.isdecimal()), default=0)
            cells["id"] = number if isinstance(like.cells["id"], int) else str(number)
        self._rows.append(row := _Row(cells, like.source))
        return row

    def _edited(self, row: _Row, exact: Turn | None, new: Turn) -> _Row:
        """A time that was not moved keeps all its digits."""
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
        return any("," in row.cells.get(key, "") for row in self._rows for key in _OF_A_TURN[:3])

    def _name(self, row: _Row, speaker: str) -> None:
        row.cells["speaker"] = speaker

    def _joined(self, parts: Iterable[_Row | str]) -> str:
        return "".join(
            part if isinstance(part, str) else self._line(part) if part.is_edited else part.source
            for part in parts
        )


def _keys(columns: Iterable[str]) -> list[Any]:
    names = (column.strip().casefold() for column in columns)
    return [name if name in _OF_A_TURN + _OF_A_RECORDING else k for k, name in enumerate(names)]


class _CSV(_Table):
    def _read(self, text: str) -> Iterator[_Row | str]:
        lines = _LINE.findall(text)
        first, self._separator, keys = next(
            (number, separator, keys)
            for number, line in enumerate(lines, 1)
            for separator in "\t;,|"
            if {"start", "speaker"} <= set(keys := _keys(next(_reader([line], separator))))
        )
        yield from lines[:first]
        reader, done = _reader(lines[first:], self._separator), first
        for cells in reader:
            source, done = "".join(lines[done : first + reader.line_num]), first + reader.line_num
            is_turn = "".join(cells).strip() and not {"start", "speaker"} <= set(_keys(cells))
            padded = itertools.chain(cells, itertools.repeat(""))
            yield _Row(dict(zip(keys, padded, strict=False)), source) if is_turn else source

    def _name(self, row: _Row, speaker: str) -> None:
        (row.cells["speaker"],) = next(csv.reader([format_csv([[speaker]]).lstrip("\ufeff")]))

    def _line(self, row: _Row) -> str:
        csv.writer(text := io.StringIO(), delimiter=self._separator).writerow(row.cells.values())
        return text.getvalue().removesuffix("\r\n") + self._newline


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


class _JSON(_Table):
    BLANK = None

    def _read(self, text: str) -> Iterator[_Row | str]:
        for row in json_values(text, self._id):
            yield _Row({key.lower(): row[key] for key in row} if _is_plain(row) else row, row)

    def _time(self, seconds: float, like: Any) -> Any:
        return seconds

    def _line(self, row: _Row) -> str:
        return json_line(self._object(row)) + self._newline

    def _object(self, row: _Row) -> dict[str, Any]:
        return dict(zip(row.source, row.cells.values(), strict=True))

    def _joined(self, parts: Iterable[_Row | str]) -> str:
        rows = [part for part in parts if isinstance(part, _Row)]
        if self._text.lstrip().startswith("["):
            return format_json(list(map(self._object, rows)))
        return "".join(map(self._line, rows))


def _is_plain(row: Mapping[str, Any]) -> bool:
    """Whether no two keys differ only in case."""
    return len(set(map(str.lower, row))) == len(row)


class _Labels(_Table):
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

    def _prepare(self, turns: Sequence[Turn], edits: Changes) -> None:
        names = sorted({turn.speaker for turn in turns})
        lines = format_turns({"_": [Turn(0, 1, name) for name in names]}, "rttm").splitlines()
        self._spelled = {name: self._cells(x.split()) for name, x in zip(names, lines, strict=True)}
        # The recording's other lines, such as its words, name their speakers too.
        old = {
            row.cells["speaker"]: t.speaker for row, t in zip(self._own, self._turns, strict=True)
        }
        for k, line in enumerate(self._parts):
            cells = self._cells(line.split() if isinstance(line, str) else [])
            if cells.get("id") != self._own[0].cells["id"] or cells.get("speaker") not in old:
                continue
            name = old[cells["speaker"]]
            if cells["type"] == "SPKR-INFO" and "%" in cells["spelling"] and name not in names:
                self._parts[k] = ""  # An earlier release spelled out the name there.
            elif name in edits.names:
                cells["speaker"] = self._spelled[edits.names[name]]["speaker"]
                self._parts[k] = self._line(_Row(cells, line))

    def _new_row(self, like: _Row) -> _Row:
        row = super()._new_row(like)
        row.cells = self._cells(list(row.cells.values()))
        row.cells |= {key: like.cells[key] for key in self.COLUMNS[:3]}
        return row

    def _name(self, row: _Row, speaker: str) -> None:
        for key in {"speaker", "spelling"} & row.cells.keys():
            row.cells[key] = self._spelled[speaker][key]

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


class _Tiered(Layout):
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

    def _edit(self, turns: Sequence[Turn]) -> Changes:
        """A turn's words go with it to its new speaker's tier."""
        edits = changes(self._turns, turns)
        filled = {tier for tier in self._tiers if tier.intervals}
        people = {turn.speaker for turn in self._turns}
        # Such a tier has everyone's turns, and their texts are the names.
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

        homeless: list[tuple[_Interval, str, list[_Tier]]] = []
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
                homeless.append((interval, new.speaker, [tier] * stays))
        for start, end, speaker in edits.added:
            interval = _Interval(exact.get(start, start), exact.get(end, end), speaker)
            homeless.append((interval, speaker, shared))

        for interval, speaker, preferred in homeless:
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
        data = textgrid_data(text)

        def take(count: int) -> list[Any]:
            return [next(data) for _ in range(count)]

        _, _, self._start, self._end = take(4)
        tiers = []
        for _ in range(int(next(data, 0))):
            kind, name, _, _, count = take(5)
            items = [take(3 if kind == "IntervalTier" else 2) for _ in range(int(count))]
            own = [_Interval(*each) for each in items if len(each) == 3 and each[2].strip()]
            tiers.append(_Tier(name, own, (kind, items)))
        self._points = {tier for tier in tiers if tier.source[0] != "IntervalTier"}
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
                kind, called = tier.source[0], "points"
                items = [self._lines(number=time, mark=mark) for time, mark in tier.source[1]]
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
        """With empty intervals in the gaps. A boundary that lay between two of those stays."""
        pairs = itertools.pairwise(tier.source[1] if tier.source else [])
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
        self._before = re.sub(
            r"""encoding=["'].*?["']""", 'encoding="UTF-8"', text[:start], count=1
        )
        self._after = text[end:].partition(">")[2]
        builder = ElementTree.TreeBuilder(insert_comments=True, insert_pis=True)
        self._root = ElementTree.fromstring(text[start:], ElementTree.XMLParser(target=builder))
        self._slots = {
            slot.attrib["TIME_SLOT_ID"]: int(float(slot.attrib["TIME_VALUE"]))
            for slot in self._root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
        }
        self._origin = eaf_origin(self._root, path.name)
        tiers = [
            _Tier(node.get("PARTICIPANT") or node.attrib["TIER_ID"], self._intervals(node), node)
            for node in self._root.iterfind("TIER")
            if not node.get("PARENT_REF")
        ]
        super().__init__(tiers, recordings, id)

    def _intervals(self, tier: Element) -> list[_Interval]:
        """Those that have times of their own."""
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
        was = {
            each: (tier, each.start, each.end) for tier in self._tiers for each in tier.intervals
        }
        edits = self._edit(turns)
        now = {
            each: (tier, each.start, each.end) for tier in self._tiers for each in tier.intervals
        }
        changed = [each for each in was if now.get(each) != was[each]]
        for each in changed:
            self._check_dependents(each, was[each], now.get(each))
            was[each][0].source.remove(each.source)
        self._used = {
            value
            for node in self._root.iter()
            for key, value in node.items()
            if key.endswith("_ID")
        }
        self._rename(edits.names)
        for tier in self._tiers:
            if tier.source is None:
                tier.source = self._new_tier(tier.name)
            for k, each in enumerate(tier.intervals):
                if was.get(each) != now[each]:
                    tier.source.insert(k, self._annotation(each))
                for value in (
                    each.source.iter("ANNOTATION_VALUE") if each.source is not None else ()
                ):
                    value.text = each.text
        parents = {node.get("PARENT_REF") for node in self._root.iterfind("TIER")}
        for tier in self._emptied:
            if not len(tier.source) and tier.source.get("TIER_ID") not in parents:
                self._root.remove(tier.source)
        ElementTree.indent(self._root, "    ")
        return self._before + ElementTree.tostring(self._root, "unicode") + self._after

    def _check_dependents(
        self,
        interval: _Interval,
        was: tuple[_Tier, float, float],
        now: tuple[_Tier, float, float] | None,
    ) -> None:
        """What depends on an annotation cannot leave its tier, nor move if it has times itself."""
        assert interval.source is not None
        id = next(interval.source.iter("ALIGNABLE_ANNOTATION")).get("ANNOTATION_ID")
        stays = now is not None and now[0] is was[0]
        for child in self._root.iterfind("TIER"):
            if child.get("PARENT_REF") != was[0].source.get("TIER_ID"):
                continue
            slots = [
                x.get(key, "") for x in child.iter("ALIGNABLE_ANNOTATION") for key in self.SLOTS
            ]
            times = [(self._slots[x] + self._origin) / 1000 for x in slots if x in self._slots]
            inside = [seconds for seconds in times if was[1] <= seconds <= was[2]]
            refers = any(x.get("ANNOTATION_REF") == id for x in child.iter("REF_ANNOTATION"))
            if inside or (refers and not stays):
                raise NoPlaceError
        links = self._root.iterfind("REF_LINK_SET/*")
        if now is None and any(id in " ".join(link.attrib.values()).split() for link in links):
            raise NoPlaceError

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
        """Of the same type as the tier of the file's first turn."""
        like = next((place[0] for place in self._places if place), self._tiers[0]).source
        if like is None:
            raise NoPlaceError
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
                raise NoPlaceError  # ELAN's clock starts later than the recording.
            if self._slots.get(inner.get(key, "")) != time:
                inner.set(key, self._new_slot(time))  # The old one may end another annotation.
        return interval.source

    def _new_slot(self, time: int) -> str:
        (order,) = self._root.iterfind("TIME_ORDER")
        id = self._new_id(f"ts{n}" for n in itertools.count(len(order) + 1))
        times = (self._slots.get(slot.get("TIME_SLOT_ID", ""), -1) for slot in order)
        place = next((k for k, other in enumerate(times) if other > time), len(order))
        order.insert(place, Element("TIME_SLOT", TIME_SLOT_ID=id, TIME_VALUE=str(time)))
        self._slots[id] = time
        return id
