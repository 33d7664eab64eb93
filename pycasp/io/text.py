"""Reading text files that people type or save, a line at a time."""

import codecs
import io
from collections.abc import Iterator
from typing import Any


def numbered_lines(file: Any, name: str) -> Iterator[tuple[int, str]]:
    """The lines of a buffered binary file of UTF-8, or of UTF-16 with its byte-order mark."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", errors="replace")
    for number, line in enumerate(text, 1):
        if "\ufffd" in line:
            raise ValueError(
                f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
            )
        # Files that were joined together can have byte-order marks on any line.
        yield number, line.replace("\ufeff", "")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 100 else f"{text[:100]}...")
