"""Text that people type or that spreadsheets save: its encoding, its tables and its lists of paths.

The readers accept titles, comments, blank rows and any common separator. Where a line is ambiguous,
they raise an error that names it. The writers make text that is safe to show in a terminal or to
open in a spreadsheet.
"""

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
from pycasp.io.files import File, display_name, is_hdfs, opened_at_start

# Encodings

# UTF-32's mark comes first, since it begins with UTF-16's mark.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A file whose distinct words have fewer non-ASCII bytes than this fits many encodings.
_MIN_EVIDENCE_BYTES = 8
# On short subtitles in 28 languages and on lists of names, most of chardet's wrong answers had a
# confidence under 0.12.
_MIN_CONFIDENCE = 0.15
# Below this byte, Windows' code pages have quotes and dashes, on which they agree.
_ABOVE_PUNCTUATION = 0x98
# The second byte of a Chinese or Japanese character may be any ASCII character from "@" on.
_ENCODED_WORD = re.compile(rb"[@-~\x80-\xff]+")
_HOW_TO_SET = (
    "it as UTF-8, or name its encoding with the `encoding` setting, as in "
    "PYCASP_ENCODING=windows-1251."
)


def read_text(
    file: File, *, warns: bool = True, preprocess: Callable[[bytes, str], bytes] | None = None
) -> str:
    """Read a text file, finding its encoding as `decode_text` does.

    `preprocess(content, name)` may change the bytes before they are decoded, for example to
    decompress them. A file object that was opened as text is read as it is.
    """
    with opened_at_start(file) as opened:
        content, name = opened.read(), display_name(file)
    if isinstance(content, str):
        return content
    return decode_text(preprocess(content, name) if preprocess else content, name, warns=warns)


def decode_text(data: bytes, name: str, *, warns: bool = False) -> str:
    """Decode bytes as Unicode, or else in the configured encoding, or else in a detected one.

    Text that is too short for detection is read as Windows-1252, with a warning if `warns` is true.
    `name` is what messages call the file. Raises ValueError if no encoding fits.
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
    # Give chardet each word once. Times, or a name that is on every line, would mislead it.
    lines = (line for line in data.splitlines() if not line.isascii())
    words = list(dict.fromkeys(word for line in lines for word in _ENCODED_WORD.findall(line)))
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
    """The text, or None if the bytes are not text in this encoding."""
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := data.decode(encoding)):
            # Files that were concatenated have a byte order mark where each one began.
            return text.replace("\ufeff", "")
    return None


def _detected(words: bytes) -> str | None:
    if sum(byte > 127 for byte in words) < _MIN_EVIDENCE_BYTES:
        return None
    import chardet  # Slow to import too.

    # An encoding of DOS, old Macs or mainframes is more likely a wrong guess than the truth.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    found = chardet.detect(words, encoding_era=eras, prefer_superset=True)
    if found["language"] == "en" and max(words) >= _ABOVE_PUNCTUATION:
        return None  # English says nothing of how the foreign names in it are written.
    return found["encoding"] if found["confidence"] >= _MIN_CONFIDENCE else None


# Tables

Cells = list[str]

_SEPARATORS = "\t;,|"
_MAX_HEADING = 8  # Lines.
_LINE = re.compile(r"([^\r\n]*)(?:\r*\n|\r|\Z)")
_CONTENT = re.compile(rf'[^\s"{_SEPARATORS}]')
_QUOTED_OR_BARE_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')


class Line(NamedTuple):
    file: str
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.number}"

    @property
    def is_commented(self) -> bool:
        """Whether it begins with #. So may a row's first cell, which only its reader can tell."""
        return self.text.lstrip(' \t"').startswith("#")


def parse_table(
    text: str, name: str, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, Cells]:
    """Read the named columns of a CSV table, as `{place: cells}` with an entry for each row.

    A place is a text such as "labels.csv, line 3", for messages. The cells are those of the
    `required` columns and then the `optional` ones, which are "" if they are missing. Give the
    columns' names in lower case. In the table, they may come in any order and letter case.
    """
    line, separator, header = find_header(text, name, required)
    wanted = [*required, *optional]
    if twice := [column for column in wanted if header.count(column) > 1]:
        raise ValueError(f"{line.where}: two columns are called {twice[0]}. Rename one.")
    below, rows = list(_lines(text, name))[line.number :], {}
    reader = csv_reader((f"{each.text}\n" for each in below), separator)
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
            if "".join(row).strip() and not is_header:  # Joined tables repeat their header.
                rows[line.where] = picked
    except csv.Error as error:
        raise ValueError(f"{line.where}: {error}.") from None
    return rows


def has_columns(text: str, columns: Sequence[str]) -> bool:
    """Whether any line of the text is a header with all these columns, as `parse_table` needs."""
    with contextlib.suppress(ValueError):
        return bool(find_header(text, "", columns))
    return False


def find_header(text: str, name: str, required: Sequence[str]) -> tuple[Line, str, Cells]:
    """The first line that names the required columns, its separator, and all its columns."""
    for line in _lines(text, name):
        for separator, cells in _separated(line.text.casefold()):
            if set(required) <= set(cells):
                return line, separator, cells
    lines = list(_lines(text, name))
    first = next((line for line in lines if line.text.strip()), lines[0])
    raise ValueError(
        f"{first.where}: expected a header with the columns {' and '.join(required)}, here or "
        f"further down, but found {quoted_excerpt(first.text)}."
    )


def filled_lines(text: str, name: str) -> Iterator[Line]:
    """The lines that are not blank, and are not a spreadsheet's row of empty cells."""
    return (line for line in _lines(text, name) if _CONTENT.search(line.text))


def below_heading(
    lines: Iterable[Line],
    might_be_row: Callable[[str], bool],
    names_columns: Callable[[str], bool] | None = None,
) -> Iterator[Line]:
    """The lines of a table, without any title and header above its first row.

    A line that might be a mistyped row is never dropped. If a title can look like a mistyped row,
    give `names_columns`: then lines are dropped only down to a header that names the columns.
    """
    rest = iter(lines)
    top = list(itertools.islice(rest, _MAX_HEADING + 1))
    first = next((k for k, line in enumerate(top) if might_be_row(line.text)), 0)
    while first and names_columns and not names_columns(top[first - 1].text):
        first -= 1
    return itertools.chain(top[first:], rest)


def split_cells(
    text: str, *tests: Callable[[Cells], object], around: tuple[int, int] | None = None
) -> Cells:
    """Split a line into cells at tabs, semicolons, commas, bars or spaces.

    The separator is never guessed. It is the first whose cells pass the first of the `tests`, or
    else the second, and so on. If no cells pass, the separator that gives the most cells is used,
    so that the reader can say what is wrong with them. If one cell may hold spaces without quotes,
    `around` gives the numbers of cells before it and after it.
    """
    ways = list(_ways_to_split(text, around))
    if len(ways) == 1:
        return ways[0]
    fitting = (cells for fits in tests for cells in ways if fits(cells))
    return next(fitting, max(ways[::-1], key=len))


def _lines(text: str, name: str) -> Iterator[Line]:
    return (Line(name, number, line[1]) for number, line in enumerate(_LINE.finditer(text), 1))


def csv_reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separated(text: str) -> Iterator[tuple[str, Cells]]:
    """Each separator in the line, with the cells that it gives, up to the last that is filled."""
    for separator in filter(text.__contains__, _SEPARATORS):
        with contextlib.suppress(csv.Error):
            (cells,) = csv_reader([text.rstrip(f" {separator}")], separator)
            yield separator, [cell.strip() for cell in cells]


def _ways_to_split(text: str, around: tuple[int, int] | None) -> Iterator[Cells]:
    for _, cells in _separated(text):
        # A spreadsheet that does not know the format keeps a whole row in its first cell.
        yield _words(cells[0], around) if len(cells) == 1 else cells
    yield _words(text, around)


def _words(text: str, around: tuple[int, int] | None) -> Cells:
    if around is None and '"' not in text:
        return text.split()
    words = list(_QUOTED_OR_BARE_WORD.finditer(text))
    cells = [word[0] for word in words]
    if around is not None and len(words) > sum(around):
        first, last = around[0], len(words) - around[1] - 1
        cells[first : last + 1] = [text[words[first].start() : words[last].end()]]
    return [cell[1:-1] if cell[0] == cell[-1] == '"' else cell for cell in cells]


# Lists of paths

_LIKE_A_PATH = re.compile(r"[/\\]|\.[A-Za-z]")
_COLUMN_NAME = re.compile(
    "answer|audio|file(name|s)?|id|key|label|model|name|paths?|recording|speaker|target|test|truth"
)


class PathListRow(NamedTuple):
    """One row of a list of paths."""

    where: str
    """The file and the line, for messages."""
    text: str
    cells: Cells
    """A malformed row may have too few."""


def read_path_list(file: File, *, before: int = 0, after: int = 0) -> list[PathListRow]:
    """Read a text file that has one path on each line, as it is written there.

    Each path has `before` other cells before it, and `after` cells after it. Blank rows, comments
    and any heading are left out. Text that names an existing file is always taken for a path, even
    if it holds a separator or looks like a comment.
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
        if exists([text]):
            return [text]
        return split_cells(text, is_plain, exists, is_complete, around=(before, after))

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
    """Find a path that is written in the file `listing`, starting from that file's folder.

    Windows writes backslashes, and macOS splits accents from their letters, so those spellings are
    tried too. The result is a string, since a Path would drop any `/./` in it.
    """
    if is_hdfs(written):
        return written
    # A pipe, as from the shell's <(...), has no folder to start from.
    is_on_disk = isinstance(listing, str | os.PathLike) and Path(listing).is_file()
    folder = os.path.dirname(display_name(listing)) if is_on_disk else ""  # noqa: PTH120
    plain = written.replace("\\", "/")
    spellings = [written, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    paths = [  # Decode each as a command-line argument would be, even in an ASCII locale.
        os.path.join(folder, os.fsdecode(spelling.removeprefix("./").encode()))  # noqa: PTH118
        for spelling in spellings
    ]
    return next(filter(os.path.lexists, paths), paths[0])


# Writing

# Characters that a terminal acts on, that end a line or a field, or that reverse the writing.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"'*[=+\-@]")  # With any apostrophes that already escape it.


def quoted_excerpt(text: str) -> str:
    """The first 100 characters of a text in quotation marks, for an error message."""
    return repr(text if len(text) <= 100 else f"{text[:100]}...")


def printable(text: str) -> str:
    """The text with its control characters escaped as in JSON, so that it is safe to print."""
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], text)


def format_json(rows: Sequence[Mapping[str, object]], *, lines: bool = False) -> str:
    """A JSON array with one object on each line, or with `lines=True`, JSON Lines."""
    objects = [printable(json.dumps(row, ensure_ascii=False)) for row in rows]
    if lines:
        return "".join(f"{each}\n" for each in objects)
    return "[\n  " + ",\n  ".join(objects) + "\n]\n" if rows else "[]\n"


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV that is safe to open in a spreadsheet.

    Text that looks like a formula gets an apostrophe before it. A table that is not all ASCII
    begins with a byte order mark, without which Excel does not read UTF-8.
    """
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
