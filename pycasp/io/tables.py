"""Rows and cells of text, as programs write them, people type them and spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pycasp.io.text import excerpt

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


def named_columns(
    text: str, name: str, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[Line, Cells]]:
    """The cells of these columns in each row below the header, which is the line that names them.

    The columns may come in any order and letter case, among others. A missing one gives "".
    """
    lines, wanted = list(_lines(text, name)), [*required, *optional]
    line, separator, header = _header(lines, required)
    if twice := [column for column in wanted if header.count(column) > 1]:
        raise ValueError(f"{line.where}: two columns are called {twice[0]}. Rename one.")
    below = lines[line.number :]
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
                yield line, picked
    except csv.Error as error:
        raise ValueError(f"{line.where}: {error}.") from None


def has_header(text: str, columns: Sequence[str]) -> bool:
    """Whether `named_columns` would find these."""
    with contextlib.suppress(ValueError):
        return bool(_header(list(_lines(text, "")), columns))
    return False


def csv_table(rows: Iterable[Iterable[object]]) -> str:
    """For a spreadsheet, which is to run no text as a formula, and needs a mark to read UTF-8."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def as_typed(cell: str) -> str:
    """Without the apostrophe that `csv_table` adds."""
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
        f"further down, but found {excerpt(first.text)}."
    )
