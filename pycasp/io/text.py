"""Text that people type or save."""

import codecs
import contextlib
import json
import re
from collections.abc import Mapping, Sequence

from pycasp.errors import warn
from pycasp.io.files import File, name_of, read_whole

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
_WORD = re.compile(rb"[@-~\x80-\xff]+")
_HOW_TO_SET = (
    "it as UTF-8, or name its encoding with the `encoding` setting, as in "
    "PYCASP_ENCODING=windows-1251."
)

# What a terminal acts on, what ends a line or a field, and what turns the direction of writing.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def read_text(file: File) -> str:
    content = read_whole(file)
    return content if isinstance(content, str) else decode_text(content, name_of(file), warns=True)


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
    words = list(dict.fromkeys(word for line in lines for word in _WORD.findall(line)))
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
            f"Windows-1252, which gives {excerpt(word)}. If that is wrong, save {_HOW_TO_SET}"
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
