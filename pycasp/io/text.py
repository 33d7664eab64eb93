"""Text that people type or save."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pycasp.errors import warn
from pycasp.io.files import File, display_name, read_whole
from pycasp.io.hdfs import is_hdfs

# JOINED from text.py:
# Text that people type or save.

# UTF-32's comes first, since it begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# With fewer non-ASCII bytes than this in its different words, a file fits many encodings.
_MIN_EVIDENCE_BYTES = 8
# On short subtitles in 28 languages and on lists of names, most wrong answers had under 0.12.
_MIN_CONFIDENCE = 0.15
# Below this byte, Windows' code pages have quotes and dashes, on which they agree.
_ABOVE_PUNCTUATION = 0x98
# The second byte of a Chinese or Japanese character may be any ASCII character from "@" on.
# JOINED: `_WORD` clashed and was renamed by a tool; name it well, or merge the two.
_WORD_TEXT = re.compile(rb"[@-~\x80-\xff]+")
_HOW_TO_SET = (
    "it as UTF-8, or name its encoding with the `encoding` setting, as in "
    "PYCASP_ENCODING=windows-1251."
)

# What a terminal acts on, what ends a line or a field, and what turns the direction of writing.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def read_text(file: File) -> str:
    content = read_whole(file)
    return (
        content
        if isinstance(content, str)
        else decode_text(content, display_name(file), warns=True)
    )


def decode_text(data: bytes, name: str, *, warns: bool = False) -> str:
    """As Unicode, or else in the configured encoding, or else in the one that chardet finds.

    What is too little to tell by is read as Windows-1252. With `warns`, a warning says so.
    """
    marked = (encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    if (text := _decoded(data, next(marked, "utf-8"))) is not None:
        return text
    from pycasp.config import settings  # Slow to import, and most text is UTF-8.

    data = data.removeprefix(codecs.BOM_UTF8)  # Another program has added to such a file.
    if encoding := settings().encoding:
        if (text := _decoded(data, encoding)) is None:
            raise ValueError(
                f"{name} is not UTF-8 text, nor {encoding}, which the `encoding` setting names. "
                "Save it as UTF-8, or change that setting."
            )
        return text
    # Times, and a name that is on every line, would drown the language.
    lines = (line for line in data.splitlines() if not line.isascii())
    words = list(dict.fromkeys(word for line in lines for word in _WORD_TEXT.findall(line)))
    if (encoding := _detected(b" ".join(words))) and (text := _decoded(data, encoding)):
        return text
    if (text := _decoded(data, "windows-1252")) is None:
        raise ValueError(
            f"{name} is not UTF-8 text, and its encoding is unknown. Save {_HOW_TO_SET}"
        )
    if warns:
        word = max(words, key=max).decode("windows-1252")
        warn(
            f"{name} is not UTF-8, and has too little text to tell its encoding. It was read as "
            f"Windows-1252, which gives {quoted_excerpt(word)}. If that is wrong, save "
            f"{_HOW_TO_SET}"
        )
    return text


def _decoded(data: bytes, encoding: str) -> str | None:
    """None unless it is text in that encoding."""
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := data.decode(encoding)):
            return text.replace(
                "\ufeff", ""
            )  # Files that were joined have a mark where each began.
    return None


def _detected(words: bytes) -> str | None:
    if sum(byte > 127 for byte in words) < _MIN_EVIDENCE_BYTES:
        return None
    import chardet  # Slow to import too.

    # Those of DOS, old Macs and mainframes are likelier to be mistakes than to be met.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    found = chardet.detect(words, encoding_era=eras, prefer_superset=True)
    if found["language"] == "en" and max(words) >= _ABOVE_PUNCTUATION:
        return None  # English says nothing of how the foreign names in it are written.
    return found["encoding"] if found["confidence"] >= _MIN_CONFIDENCE else None


def quoted_excerpt(text: str) -> str:
    return repr(text if len(text) <= 100 else f"{text[:100]}...")


def printable(text: str) -> str:
    """With control characters spelled out as JSON has them, such as \\t and \\u001b."""
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], text)


def json_line(row: Mapping[str, object]) -> str:
    return printable(json.dumps(row, ensure_ascii=False))


def format_json(rows: Sequence[Mapping[str, object]], *, lines: bool = False) -> str:
    """An array with a row on each line."""
    if lines:
        return "".join(f"{json_line(row)}\n" for row in rows)
    items = ",\n".join(f"  {json_line(row)}" for row in rows)
    return f"[\n{items}\n]\n" if rows else "[]\n"


# JOINED from tables.py:
# Rows and cells of text, as programs write them, people type them and spreadsheets save them.

Cells = list[str]

_SEPARATORS = "\t;,|"
_MAX_HEADING = 8  # Lines.
_LINE = re.compile(r"([^\r\n]*)(?:\r*\n|\r|\Z)")
_CONTENT = re.compile(rf'[^\s"{_SEPARATORS}]')
_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')
_FORMULA = re.compile(r"'*[=+\-@]")  # With any apostrophes that keep it from being one.


class Line(NamedTuple):
    file: str
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.number}"

    @property
    def is_commented(self) -> bool:
        """A row whose first cell begins with # looks the same, and only its reader can tell."""
        return self.text.lstrip(' \t"').startswith("#")


def filled_lines(text: str, name: str) -> Iterator[Line]:
    """Less the blank ones, and a spreadsheet's rows of empty cells."""
    return (line for line in _lines(text, name) if _CONTENT.search(line.text))


def below_heading(
    lines: Iterable[Line],
    might_be_row: Callable[[str], bool],
    names_columns: Callable[[str], bool] | None = None,
) -> Iterator[Line]:
    """The lines of a table, less any title and header above the first row.

    A line that might be a mistyped row is never dropped. Where a title cannot be told from one,
    give `names_columns`: then the heading must end with a header.
    """
    rest = iter(lines)
    top = list(itertools.islice(rest, _MAX_HEADING + 1))
    first = next((k for k, line in enumerate(top) if might_be_row(line.text)), 0)
    while first and names_columns and not names_columns(top[first - 1].text):
        first -= 1
    return itertools.chain(top[first:], rest)


def split(
    text: str, *tests: Callable[[Cells], object], around: tuple[int, int] | None = None
) -> Cells:
    """A line's cells, parted at tabs, semicolons, commas, bars or blanks.

    The separator is never guessed: it is the first that gives cells which pass the first test, or
    else the next. If none does, it is the one that gives the most, for the reader to complain of.
    `around` counts the cells before and after one that may hold blanks without quotes.
    """
    ways = list(_ways_to_split(text, around))
    if len(ways) == 1:
        return ways[0]
    return next(
        (cells for fits in tests for cells in ways if fits(cells)), max(ways[::-1], key=len)
    )


def parse_table(
    text: str, name: str, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, Cells]:
    """The cells of these columns in each row below the header, which is the line that names them.

    The columns may come in any order and letter case, among others. A missing one gives "".
    """
    lines, wanted = list(_lines(text, name)), [*required, *optional]
    line, separator, header = _header(lines, required)
    if twice := [column for column in wanted if header.count(column) > 1]:
        raise ValueError(f"{line.where}: two columns are called {twice[0]}. Rename one.")
    below, rows = lines[line.number :], {}
    reader = _reader((f"{each.text}\n" for each in below), separator)
    try:
        while reader.line_num < len(below):
            line = below[reader.line_num]
            row = next(reader)
            cells = dict(zip(header, map(str.strip, row), strict=False))
            picked = [cells.get(column, "") for column in wanted]
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has more cells than the header. Quote any with {separator!r}")
            if "\n" in "".join(row if len(row) < len(header) else picked):
                raise csv.Error("a quotation mark is not closed. Close it, or remove it")
            is_header = all(cells.get(column, "").casefold() == column for column in required)
            if "".join(row).strip() and not is_header:  # Tables that were joined have several.
                rows[line.where] = picked
    except csv.Error as error:
        raise ValueError(f"{line.where}: {error}.") from None
    return rows


def has_columns(text: str, columns: Sequence[str]) -> bool:
    """Whether `parse_table` would find these."""
    with contextlib.suppress(ValueError):
        return bool(_header(list(_lines(text, "")), columns))
    return False


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """For a spreadsheet, which is to run no text as a formula, and needs a mark to read UTF-8."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def as_typed(cell: str) -> str:
    """Without the apostrophe that `format_csv` adds."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _lines(text: str, name: str) -> Iterator[Line]:
    return (Line(name, number, line[1]) for number, line in enumerate(_LINE.finditer(text), 1))


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separated(text: str) -> Iterator[tuple[str, Cells]]:
    """Each separator that the line has, and the cells up to the last that is not empty."""
    for separator in filter(text.__contains__, _SEPARATORS):
        with contextlib.suppress(csv.Error):
            (cells,) = _reader([text.rstrip(f" {separator}")], separator)
            yield separator, [cell.strip() for cell in cells]


def _ways_to_split(text: str, around: tuple[int, int] | None) -> Iterator[Cells]:
    for _, cells in _separated(text):
        # A spreadsheet that does not know the format keeps a whole row in its first cell.
        yield _words(cells[0], around) if len(cells) == 1 else cells
    yield _words(text, around)


def _words(text: str, around: tuple[int, int] | None) -> Cells:
    if around is None and '"' not in text:
        return text.split()
    words = list(_WORD.finditer(text))
    cells = [word[0] for word in words]
    if around is not None and len(words) > sum(around):
        first, last = around[0], len(words) - around[1] - 1
        cells[first : last + 1] = [text[words[first].start() : words[last].end()]]
    return [cell[1:-1] if cell[0] == cell[-1] == '"' else cell for cell in cells]


def _header(lines: Sequence[Line], required: Sequence[str]) -> tuple[Line, str, Cells]:
    for line in lines:
        for separator, cells in _separated(line.text.casefold()):
            if set(required) <= set(cells):
                return line, separator, cells
    first = next((line for line in lines if line.text.strip()), lines[0])
    raise ValueError(
        f"{first.where}: expected a header with the columns {' and '.join(required)}, here or "
        f"further down, but found {quoted_excerpt(first.text)}."
    )


_LIKE_A_PATH = re.compile(r"[/\\]|\.[A-Za-z]")
_COLUMN_NAME = re.compile(
    "answer|audio|file(name|s)?|id|key|label|model|name|paths?|recording|speaker|target|test|truth"
)


class PathListRow(NamedTuple):
    where: str
    text: str
    cells: Cells
    """They may be too few."""


def read_path_list(file: File, *, before: int = 0, after: int = 0) -> list[PathListRow]:
    """The rows of a list of paths, which have so many other cells before and after them.

    Blank rows, comments and any heading are left out. What names a file that is there is a path,
    whatever separators it holds or comment it resembles.
    """

    def is_complete(cells: Cells) -> bool:
        return len(cells) == before + 1 + after

    def exists(cells: Cells) -> bool:
        return (
            is_complete(cells)
            and bool(cells[before])
            and os.path.lexists(resolve_listed_path(file, cells[before]))
        )

    def is_plain(cells: Cells) -> bool:
        return " " not in "".join(cells[:before]) and exists(cells)

    def cells_of(text: str) -> Cells:
        return (
            [text]
            if exists([text])
            else split(text, is_plain, exists, is_complete, around=(before, after))
        )

    def might_be_row(text: str) -> bool:
        return bool(_LIKE_A_PATH.search(text)) or exists(cells_of(text))

    def names_columns(text: str) -> bool:
        return all(map(_COLUMN_NAME.fullmatch, re.findall(r"[^\W_]+", text.lower()) or [""]))

    lines = (
        line
        for line in filled_lines(read_text(file), display_name(file))
        if not line.is_commented or (not before and exists(cells_of(line.text)))
    )
    rows = below_heading(lines, might_be_row, names_columns)
    return [PathListRow(line.where, line.text, cells_of(line.text)) for line in rows]


def resolve_listed_path(listing: File, written: str) -> str:
    """The path that is written in a list, from the list's own folder.

    Windows writes backslashes, and a Mac splits accents from their letters, so those spellings are
    tried too. The result is text, which keeps any `/./`.
    """
    if is_hdfs(written):
        return written
    # A pipe, as from the shell's <(...), lies in no folder of the user's.
    is_on_disk = isinstance(listing, str | os.PathLike) and Path(listing).is_file()
    folder = os.path.dirname(display_name(listing)) if is_on_disk else ""  # noqa: PTH120
    plain = written.replace("\\", "/")
    spellings = [written, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    paths = [  # As an argument would be, even in an ASCII locale.
        os.path.join(folder, os.fsdecode(spelling.removeprefix("./").encode()))  # noqa: PTH118
        for spelling in spellings
    ]
    return next(filter(os.path.lexists, paths), paths[0])
