"""Text that people type or save."""

import json
import logging
import re
from collections.abc import Mapping, Sequence

from pycasp.io.files import File, name_of, read_whole

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # We raise where it complains.

# What a terminal acts on, what ends a line or a field, and what turns the direction of writing.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def read_text(file: File) -> str:
    content = read_whole(file)
    return content if isinstance(content, str) else decode(content, name_of(file))


def decode(data: bytes, name: str) -> str:
    """In the encoding that a byte-order mark names, or else UTF-8, or else Windows-1252."""
    from bs4 import UnicodeDammit  # Slow to import, and most runs read no text.

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (text and decoded.contains_replacement_characters):
        raise ValueError(f"{name} is not UTF-8 text, nor UTF-16 or Windows-1252. Save it as UTF-8.")
    return text.replace("\ufeff", "")  # Files that were joined have a mark where each began.


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 100 else f"{text[:100]}...")


def printable(text: str) -> str:
    """With control characters spelled out as JSON has them, such as \\t and \\u001b."""
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], text)


def json_line(row: Mapping[str, object]) -> str:
    return printable(json.dumps(row, ensure_ascii=False))


def json_array(rows: Sequence[Mapping[str, object]]) -> str:
    """An array with a row on each line."""
    lines = ",\n".join(f"  {json_line(row)}" for row in rows)
    return f"[\n{lines}\n]\n" if rows else "[]\n"
