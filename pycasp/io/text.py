"""Reading text files that people type or save, a line at a time."""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LONGEST_HEADING = 8  # Lines.
_CONTENT = re.compile(r'[^\s;,"]')
# An encoding, what to make of bytes that do not fit it, and how to find those afterwards.
_UTF_8 = "utf-8", "surrogateescape", re.compile("[\udc80-\udcff]")
_UTF_16 = "utf-16", "replace", re.compile("\ufffd")


def numbered_lines(file: Any, name: str) -> Iterator[tuple[int, str]]:
    """The lines of a buffered binary file of UTF-8, or of UTF-16 with its byte-order mark."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding, errors, undecodable = _UTF_16 if is_wide else _UTF_8
    text = io.TextIOWrapper(file, encoding, errors)
    try:
        for number, line in enumerate(text, 1):
            if not line.isascii() and undecodable.search(line):
                raise ValueError(
                    f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                )
            # Files that were joined together can have byte-order marks on any line.
            yield number, line.replace("\ufeff", "")
    finally:
        if not text.closed:  # It is the caller's to close.
            text.detach()


def below_heading(
    lines: Iterable[tuple[int, str]],
    might_be_row: Callable[[str], bool],
    names_columns: Callable[[str], bool] | None = None,
) -> Iterator[tuple[int, str]]:
    """The lines of a table, less its blank rows and any title and header above the first row.

    A line that might be a mistyped row is never dropped. Where a title cannot be told from one,
    give `names_columns`: then the heading must end with a header.
    """
    filled = (line for line in lines if _CONTENT.search(line[1]))
    top = list(itertools.islice(filled, _LONGEST_HEADING + 1))
    first = next((k for k, (_, text) in enumerate(top) if might_be_row(text)), 0)
    while first and names_columns and not names_columns(top[first - 1][1]):
        first -= 1
    return itertools.chain(top[first:], filled)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 100 else f"{text[:100]}...")
