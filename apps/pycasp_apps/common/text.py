"""Text, for all the applications: reading lists of files, and printing what users have named."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from pycasp.io.tables import (
    Cells,
    Line,
    below_heading,
    csv_table,
    filled_lines,
    has_header,
    named_columns,
    split,
)
from pycasp.io.text import decode, excerpt, json_array, json_line, printable, read_text
from pycasp_apps.common.files import File, is_hdfs, name_of

__all__ = [
    "Listed",
    "csv_table",
    "decode",
    "excerpt",
    "has_header",
    "json_array",
    "json_line",
    "locate",
    "named_columns",
    "printable",
    "read_list",
    "read_text",
]

_LIKE_A_PATH = re.compile(r"[/\\]|\.[A-Za-z]")
_COLUMN_NAME = re.compile(
    "answer|audio|file(name|s)?|id|key|label|model|name|paths?|recording|speaker|target|test|truth"
)


class Listed(NamedTuple):
    line: Line
    cells: Cells
    """They may be too few."""


def read_list(file: File, *, before: int = 0, after: int = 0) -> list[Listed]:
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
            and os.path.lexists(locate(file, cells[before]))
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
        for line in filled_lines(read_text(file), name_of(file))
        if not line.is_commented or (not before and exists(cells_of(line.text)))
    )
    rows = below_heading(lines, might_be_row, names_columns)
    return [Listed(line, cells_of(line.text)) for line in rows]


def locate(listing: File, written: str) -> str:
    """The path that is written in a list, from the list's own folder.

    Windows writes backslashes, and a Mac splits accents from their letters, so those spellings are
    tried too. The result is text, which keeps any `/./`.
    """
    if is_hdfs(written):
        return written
    # A pipe, as from the shell's <(...), lies in no folder of the user's.
    is_on_disk = isinstance(listing, str | os.PathLike) and Path(listing).is_file()
    folder = os.path.dirname(name_of(listing)) if is_on_disk else ""  # noqa: PTH120
    plain = written.replace("\\", "/")
    spellings = [written, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    paths = [  # As an argument would be, even in an ASCII locale.
        os.path.join(folder, os.fsdecode(spelling.removeprefix("./").encode()))  # noqa: PTH118
        for spelling in spellings
    ]
    return next(filter(os.path.lexists, paths), paths[0])
