"""NIST's text formats for who spoke when (RTTM), and for which parts to score (UEM)."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from pycasp.io.files import File, atomic_write, display_name
from pycasp.io.text import (
    Cells,
    Line,
    below_heading,
    filled_lines,
    quoted_excerpt,
    read_text,
    split_cells,
)

if TYPE_CHECKING:
    from pycasp.io.timing import MediaClock

# The other kinds of line that NIST's specification defines. They say nothing about turns.
_OTHER_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"),
    *("EDIT", "IP", "SU", "CB", "A/P", "SPKR-INFO"),
}
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_CLOCK = re.compile(r"[0-9]+(:[0-5][0-9]){1,2}([.,][0-9]+)?")
_REMARK = re.compile(r"^([^;]*);;.*")  # After a semicolon, ;; is an empty cell instead.
_MAX_NUMBER = 30  # In names such as `Host 1` and `Guest 2`. A higher number may be a percentage.


class Turn(NamedTuple):
    """One speaker talking from `start` to `end`, in seconds."""

    start: float
    end: float
    speaker: str


class Diarization(list[Turn]):
    """A list of turns, with what diarization knows about them. A slice of it is a plain list."""

    embeddings: dict[str, Any]
    """A unit vector for each speaker's voice. It is empty without the speaker network."""

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        super().__init__(turns)
        self._confidences: dict[Turn, float] = {}
        self.embeddings = {}
        self.voices: dict[str, Any] = {}
        """For each speaker, the statistics by which voices are compared, if the method has any."""
        self.clock: MediaClock | None = None
        """How the recording's times differ from a count of its samples."""
        self.microphones: Sequence[Any] = ()
        """The microphones that were diarized, unless that was just the main track's mix."""

    @property
    def confidences(self) -> list[float]:
        """For each turn, the probability that its speaker is right. Empty without the networks.

        They follow the turns if the list is sorted or edited. A turn that was added has NaN.
        """
        return [self._confidences.get(turn, math.nan) for turn in self if self._confidences]

    @confidences.setter
    def confidences(self, values: Iterable[float]) -> None:
        self._confidences = dict(zip(self, values, strict=False))

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> "Diarization":
        """A copy, which keeps whatever the turns know."""
        copy = cls(turns)
        if isinstance(turns, cls):
            vars(copy).update(vars(turns))
        return copy

    def renamed(self, names: Mapping[str, str]) -> "Diarization":
        """A copy in which speakers have the new names that `names` gives."""
        copy = self.of(self)
        copy[:] = (turn._replace(speaker=names.get(turn.speaker, turn.speaker)) for turn in self)
        copy.confidences, copy.voices, copy.embeddings = self.confidences, {}, {}
        for own, new in (self.voices, copy.voices), (self.embeddings, copy.embeddings):
            for label, row in own.items():  # Speakers who get the same name are merged.
                new[names.get(label, label)] = new.get(names.get(label, label), 0) + row
        copy.embeddings = {k: row / (row @ row) ** 0.5 for k, row in copy.embeddings.items()}
        return copy


TurnsByRecording = dict[str, list[Turn]]
"""The turns of each recording, by the recording's id."""

Regions = dict[str, list[tuple[float, float]]]


# Reading


class _Row(NamedTuple):
    """A SPEAKER line, as it is written."""

    recording: str
    times: Cells
    name: str
    number: str
    """Any number after the name. It may be a confidence, or the end of `Speaker 1`."""


def read_rttm(path: File) -> TurnsByRecording:
    """The turns of each recording in an RTTM file, by the recording's id."""
    return parse_rttm(read_text(path), display_name(path))


def read_uem(path: File) -> Regions:
    """The (start, end) regions of each recording in a UEM file, in seconds."""
    return parse_uem(read_text(path), display_name(path))


def parse_rttm(text: str, file: str) -> TurnsByRecording:
    rows: dict[Line, _Row] = {}
    spelled: dict[tuple[str, str], str] = {}
    for line in _content_lines(text, file):
        cells = split_cells(line.text, _speaker_row, _is_rttm)
        if row := _speaker_row(cells):
            rows[line] = row
            if _is_spelling_of(cells[5], row.name):
                spelled[row.recording, row.name] = unquote(cells[5])
        elif cells[0].upper() == "SPKR-INFO" and len(cells) > 7 and "%" in cells[5]:
            # Earlier releases wrote the whole name here.
            spelled[cells[1], cells[7]] = unquote(cells[5])
        elif cells[0].upper() not in _OTHER_TYPES and not line.is_commented:
            raise ValueError(
                f"{line.where}: expected `SPEAKER id channel start duration <NA> <NA> name <NA> "
                f"<NA>`, with no spaces in the id, but found {quoted_excerpt(line.text)}."
            )
    recordings = defaultdict(list)
    times = parse_times({line.where: row.times for line, row in rows.items()})
    names = _speaker_names(rows)
    for row, name, (start, duration) in zip(rows.values(), names, times, strict=True):
        speaker = spelled.get((row.recording, name), name)
        recordings[row.recording].append(Turn(start, round(start + duration, 9), speaker))
    return dict(recordings)


def parse_uem(text: str, file: str) -> Regions:
    rows = {}
    for line in _content_lines(text, file):
        rows[line.where] = cells = split_cells(line.text, _is_region, lambda row: len(row) == 4)
        if len(cells) != 4:
            raise ValueError(
                f"{line.where}: expected `id channel start end`, with no spaces in the id, but "
                f"found {quoted_excerpt(line.text)}."
            )
    recordings = defaultdict(list)
    times = parse_times({where: cells[2:] for where, cells in rows.items()})
    for (where, cells), (start, end) in zip(rows.items(), times, strict=True):
        if end < start:
            raise ValueError(f"{where}: the region ends, at {end:g}, before it starts.")
        recordings[cells[0]].append((start, end))
    return dict(recordings)


def parse_segments(text: str, file: str) -> Regions:
    """Kaldi's list of utterances. An end of -1 is the end of the recording."""
    rows = {line: split_cells(line.text, _is_segment) for line in _content_lines(text, file)}
    recordings = defaultdict(list)
    for line, cells in rows.items():
        if not _is_segment(cells):
            raise ValueError(
                f"{line.where}: expected `utterance recording start end`, but found "
                f"{quoted_excerpt(line.text)}."
            )
        start, end = map(_seconds, cells[2:4])
        if not 0 <= start <= (end := math.inf if end == -1 else end):
            raise ValueError(f"{line.where}: a segment needs 0 <= start <= end. Correct it.")
        recordings[cells[1]].append((start, end))
    return dict(recordings)


def _is_segment(cells: Cells) -> bool:
    return len(cells) in (4, 5) and all(map(is_number, cells[2:4]))  # A fifth is the channel.


def parse_times(rows: Mapping[str, Sequence[str]]) -> Iterator[list[float]]:
    """Yield the cells of each row of `{place: cells}` as seconds. Errors name the place.

    A cell is a number, or a time such as 1:02:03.5. A comma is a decimal mark. In a file that has
    decimal points too, a comma might mark thousands, so it raises ValueError.
    """
    has_points = any("." in cell for cells in rows.values() for cell in cells)
    for where, cells in rows.items():
        for cell in cells:
            if not 0 <= _seconds(cell) < math.inf:
                raise ValueError(
                    f"{where}: expected seconds, 0 or more, such as 12.5, but found {cell!r}."
                )
            if has_points and "," in cell:
                raise ValueError(
                    f"{where}: {cell!r} has a comma, and other times have a point. Use one "
                    "decimal mark throughout, and none for thousands."
                )
        yield list(map(_seconds, cells))


def has_rttm_lines(text: str) -> bool:
    return any(_is_rttm(split_cells(line.text, _is_rttm)) for line in _content_lines(text, ""))


def is_uem(text: str) -> bool:
    """Whether the text is neither RTTM nor Audacity's labels, whose rows can resemble a UEM's."""
    if has_rttm_lines(text):
        return False
    lines = [line.text for line in _content_lines(text, "")]
    return not lines or not all(re.match(r"[\d.,]+\t[\d.,]+(\t[^\t]*)?$|\\", x) for x in lines)


def is_speaker_line(line: str) -> bool:
    return _speaker_row(split_cells(line, _speaker_row)) is not None


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _content_lines(text: str, name: str) -> list[Line]:
    """The lines that are not blank, a comment or a heading, without any remark after `;;`."""
    lines = (
        line._replace(text=_REMARK.sub(r"\1", line.text))
        for line in filled_lines(text, name)
        if not line.text.lstrip().startswith(";")
        and (not line.is_commented or _is_region(split_cells(line.text, _is_region)))
    )
    return list(below_heading(lines, lambda text: _might_be_row(split_cells(text, _might_be_row))))


def _is_spelling_of(cell: str, word: str) -> bool:
    """Whether the cell spells out this word. It does not if someone has retyped the word."""
    shortened = rttm_id(unquote(cell)).replace('"', "%22")
    return "%" in cell and word.rstrip("_") == shortened.rstrip("_")


def _speaker_row(cells: Cells) -> _Row | None:
    """Parse a SPEAKER line. The name runs from the eighth cell to the last two columns."""
    if len(cells) < 8 or cells[0].upper() != "SPEAKER" or not all([cells[1], *cells[3:5]]):
        return None
    name, after = cells[7:], list[str]()
    while len(name) > 1 and len(after) < 2 and (_is_blank(name[-1]) or is_number(name[-1])):
        after.insert(0, name.pop())
    # Spaces in the id, or a line end that is missing, move other columns to where the name is.
    words = " ".join(name).split()
    if not words or is_number(cells[5]) or (len(words) > 1 and any(map(_is_blank, words))):
        return None
    return _Row(cells[1], cells[3:5], " ".join(words), "".join(filter(is_number, after[:1])))


def _speaker_names(rows: Mapping[Line, _Row]) -> list[str]:
    """In `Speaker 1 <NA>`, the 1 could be a confidence. The other rows tell which it is."""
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


def _seconds(cell: str) -> float:
    """The seconds in a number, or in a time such as 1:02:03.5 or 2:03. Anything else is NaN."""
    if not is_number(cell) and not _CLOCK.fullmatch(cell):
        return math.nan
    parts = reversed(cell.replace(",", ".").split(":"))
    return sum(float(part) * 60.0**k for k, part in enumerate(parts))


def _is_rttm(cells: Cells) -> bool:
    return len(cells) > 4 and cells[0].upper() in ("SPEAKER", *_OTHER_TYPES)


def _is_region(cells: Cells) -> bool:
    """Whether the cells are a UEM row. Its id may begin with #, but not with # and a space."""
    return len(cells) == 4 and all(map(is_number, cells[2:])) and not re.match(r"#+( |$)", cells[0])


def _might_be_row(cells: Cells) -> bool:
    return sum(map(is_number, cells)) >= 2 or cells[0] in ("SPEAKER", *_OTHER_TYPES)


def _is_blank(cell: str) -> bool:
    return cell.upper() in ("<NA>", "NA", "")


# Writing


def write_rttm(path: str | os.PathLike[str], recordings: Mapping[str, Iterable[Turn]]) -> None:
    """Write an RTTM file, which is complete or, on failure, unchanged."""
    text = format_rttm(recordings).encode()
    with atomic_write(path) as file:
        file.write(text)


def format_rttm(recordings: Mapping[str, Iterable[Turn]]) -> str:
    """The RTTM text for the turns of each recording, to the millisecond.

    Turns of no length are left out, since scorers refuse them.
    """
    return _speaker_lines(by_recording(recordings), {})


def by_recording(recordings: Mapping[str, Iterable[Turn]]) -> Mapping[str, Iterable[Turn]]:
    """The argument as it is, unless it lacks the recordings' ids."""
    if not isinstance(recordings, Mapping):
        raise ValueError(
            f"Turns are written by recording, and this is a {type(recordings).__name__}. Give "
            'them an id, as in {"talk": turns}.'
        )
    return recordings


def format_rttm_with_any_names(recordings: TurnsByRecording) -> str:
    cells = speaker_cells(turn.speaker for turns in recordings.values() for turn in turns)
    ids = rttm_ids(recordings)
    renamed = {
        ids[id]: [turn._replace(speaker=cells[turn.speaker][0]) for turn in turns]
        for id, turns in recordings.items()
    }
    return _speaker_lines(renamed, dict(cells.values()))


def speaker_cells(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each name, the word that goes in the eighth column and the spelling in the sixth.

    A name that is not a plain word is spelled out in the sixth column, with percent escapes. That
    column is for what was said, so other programs ignore it. Some refuse other kinds of line.
    """
    words = {name: word.replace('"', "%22") for name, word in rttm_ids(names).items()}
    return {
        name: (word, "<NA>" if word == name else quote(name, safe=""))
        for name, word in words.items()
    }


def rttm_id(name: str) -> str:
    """A name as one word that RTTM can hold, with `_` for spaces, semicolons and controls."""
    return "".join(c if c.isprintable() and c not in " ;" else "_" for c in name) or "_"


def rttm_ids(names: Iterable[str]) -> dict[str, str]:
    """A different `rttm_id` for each of the names. A name that is already one word keeps it."""
    ids, taken = dict[str, str](), set[str]()
    for name in sorted(set(names), key=lambda name: (name != rttm_id(name), name)):
        word = rttm_id(name)
        while word in taken:
            word += "_"
        ids[name] = word
        taken.add(word)
    return ids


def _speaker_lines(recordings: Mapping[str, Iterable[Turn]], spellings: Mapping[str, str]) -> str:
    lines = []
    for recording, turns in recordings.items():
        for start, end, speaker in turns:
            for name in (str(recording), str(speaker)):
                if name.split() != [name]:
                    raise ValueError(f"A name in RTTM must be one word, not {name!r}. Use _.")
            if not 0 <= start <= end < math.inf:
                raise ValueError(f"A turn needs 0 <= start <= end, not {start} and {end}.")
            if duration := round(end, 3) - round(start, 3):
                facts = f"{start:.3f} {duration:.3f} {spellings.get(speaker, '<NA>')} <NA>"
                lines.append(f"SPEAKER {recording} 1 {facts} {speaker} <NA> <NA>\n")
    return "".join(lines)
