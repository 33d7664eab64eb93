"""Artists, titles and albums: cleaning them, guessing them, and matching what people type."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_MAX_TAG = 500
_ACCENTS = re.compile("[\u0300-\u036f]")  # Other marks, such as Hindi's vowels, are spelling.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff]")
_TRACK_NUMBER = re.compile(r"^(\d{1,3}(\.| -) |0\d )(?=\S)")
# What Unicode does not take apart: letters with strokes, ligatures, and typeset punctuation.
_PLAIN = str.maketrans(
    dict(
        zip(
            "øłđðħ\u0131\u2018\u2019\u201c\u201d\u2010\u2013\u2014_",
            "olddhi''\"\"--- ",
            strict=True,
        )
    )
    | {"æ": "ae", "œ": "oe", "þ": "th"}
)


class Tags(NamedTuple):
    """Each is one line of printable text, and empty if it is unknown."""

    artist: str
    title: str
    album: str

    @classmethod
    def of(cls, stem: str, artist: str = "", title: str = "", album: str = "") -> "Tags":
        """Without a title, the file's `stem` is read as "07 - Artist - Title", or part of that."""
        artist, title, album = map(_clean, (artist, title, album))
        if fold(artist) == "unknown artist":  # From a CD ripper.
            artist = ""
        if not title:
            title = _TRACK_NUMBER.sub("", _clean(stem))
            first, dash, rest = title.partition(" - ")
            if dash and fold(artist) in ("", fold(first)):
                artist, title = artist or first, _TRACK_NUMBER.sub("", rest)
        return cls(artist, title, album)


def fold(text: str) -> str:
    """The same for names that differ in case, accents or spacing."""
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", _clean(text)).casefold())
    return " ".join(bare.translate(_PLAIN).split())


def nearest(key: str, keys: Iterable[str], count: int = 3) -> list[str]:
    """Of folded names, those that contain `key` and then those that are spelt like it."""
    keys = list(keys)
    containing = sorted((other for other in keys if key in other), key=len)
    return list(dict.fromkeys(containing + difflib.get_close_matches(key, keys, count)))[:count]


def _clean(text: str) -> str:
    encodable = text.encode(errors="replace").decode()  # A file's name may not be Unicode.
    return " ".join(_UNPRINTABLE.sub(" ", encodable).split())[:_MAX_TAG]
