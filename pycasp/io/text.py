"""Text that people type or save."""

import logging

from pycasp.io.files import File, name_of, read_whole

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # We raise where it complains.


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
