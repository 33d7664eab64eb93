"""Artists, titles and albums: cleaning them, telling placeholders, and matching what is typed."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_MAX_TAG = 500
_ACCENTS = re.compile("[\u0300-\u036f]")  # Other marks, such as Hindi's vowels, are spelling.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff]")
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
_BETWEEN_ARTISTS = re.compile(r";| / | \(?(?:feat\.?|ft\.|featuring) ")  # Not "&", nor AC/DC's.

# What rippers and players write, in several languages, when they do not know.
_UNKNOWN = (
    "unknown|unbekannte?[rs]?|inconnu|desconocido|desconhecido|sconosciuto|onbekende?|no|new|"
    "various|varios|vari|divers|verschiedene|неизвестныи"
)
_ROLE = "artist[aes]?s?|artiest|kunstler|interpret(en)?|album|исполнитель|альбом"
_NOBODY = re.compile(
    f"({_UNKNOWN}) ({_ROLE})( [0-9 ]+)?|({_ROLE}) ({_UNKNOWN})|unknown|various|v ?a|n a|artist|"
    "未知艺术家|不明なアーティスト"
)
_UNTITLED = re.compile(
    "((audio ?|cd ?|unknown )?track|piste|pista|titel|title|traccia|faixa|spur|дорожка|трек|"
    "untitled|unknown( title)?|no title)( no)? ?[0-9]*"
)
# These are real titles, but an artist may give one to many pieces.
_SHARED_TITLE = re.compile(
    r"\D{0,12}\d{1,3}|([ivx]+ )?(intro|outro|interlude|prelude|skit|bonus track|hidden track|"
    "overture|finale|theme|allegro|adagio|andante|largo|presto)"
)


class Tags(NamedTuple):
    """Each is one line of printable text, and empty if it is unknown."""

    artist: str
    title: str
    album: str

    @property
    def artists(self) -> list[str]:
        """Each one who is credited."""
        return list(_credited(self.artist))

    @property
    def names_one_song(self) -> bool:
        """Whether another file with this artist and title would be the same song."""
        is_shared = is_untitled(self.title) or _SHARED_TITLE.fullmatch(" ".join(words(self.title)))
        return bool(self.artists) and not is_shared


@functools.lru_cache(maxsize=1024)
def _credited(artist: str) -> tuple[str, ...]:
    parts = map(str.strip, _BETWEEN_ARTISTS.split(artist))
    names = (name if "(" in name else name.removesuffix(")") for name in parts)
    return tuple(name for name in names if not is_nobody(name))


def is_nobody(name: str) -> bool:
    return not clean(name) or bool(_NOBODY.fullmatch(" ".join(words(name))))


def is_untitled(title: str) -> bool:
    return not title or bool(_UNTITLED.fullmatch(" ".join(words(title))))


def words(text: str) -> list[str]:
    """Folded, and cut at spaces and at punctuation."""
    if not (folded := fold(text)).replace(" ", "").isalnum():
        folded = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded)
    return folded.split()


def spellings(text: str) -> list[list[str]]:
    """The words of each piece between spaces. "R.E.M." can be typed as those, or all joined."""
    return [own for piece in fold(text).replace("&", " and ").split() if (own := words(piece))]


def fold(text: str) -> str:
    """The same for names that differ in case, accents or spacing."""
    if text.isascii() and text.isprintable():
        return " ".join(text[:_MAX_TAG].lower().replace("_", " ").split())
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", clean(text)).casefold())
    return " ".join(bare.translate(_PLAIN).split())


def nearest(key: str, keys: Iterable[str], count: int = 3) -> list[str]:
    """Of folded names, those that contain `key` and then those that are spelt like it."""
    keys = list(keys)
    containing = sorted((other for other in keys if key in other), key=len)
    return list(dict.fromkeys(containing + difflib.get_close_matches(key, keys, count)))[:count]


def clean(text: str) -> str:
    encodable = text.encode(errors="replace").decode()  # A file's name may not be Unicode.
    return " ".join(_UNPRINTABLE.sub(" ", encodable).split())[:_MAX_TAG]
