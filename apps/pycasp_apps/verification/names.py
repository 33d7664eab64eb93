"""What a speaker may be called, and what those who are not enrolled are called."""

import difflib
import re
import unicodedata
from collections.abc import Collection

from pycasp.io import speaker_ids

NOBODY = "nobody"


def unknown(number: int) -> str:
    return f"unknown_{number}"


def is_anonymous(label: str) -> bool:
    """Whether it is a label that a diarizer gives, ours or another, and so nobody's name."""
    return bool(re.fullmatch(rf"{NOBODY}|(speaker|spk|unknown|s)?[-_\s]?\d+|<na>", label.lower()))


def by_word(enrolled: Collection[str]) -> dict[str, str]:
    """The names by the one word that each is in RTTM, such as `Ann_Lee`."""
    return {word: name for name, word in speaker_ids(enrolled).items()}


def written_as(label: str, enrolled: Collection[str]) -> str:
    """The enrolled name that a label stands for, or else the label as a new name."""
    return by_word(enrolled).get(checked(label), checked(label))


def checked(name: str) -> str:
    """The name as it is stored, in which an accent is the same however it was typed."""
    is_line = isinstance(name, str) and all(
        unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp") for character in name
    )
    if not is_line or not name.strip():
        raise ValueError(f"A speaker's name must be one line of text, not {name!r}.")
    if re.fullmatch(rf"{NOBODY}|unknown[_\s]\d+", name.strip()):
        raise ValueError(f"{name!r} is kept for voices that are not enrolled. Choose another name.")
    return composed(name.strip())


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def among(name: str, enrolled: Collection[str]) -> str:
    """The same, of someone who must be enrolled."""
    name = checked(name)
    if name in enrolled:
        return name
    nearest = difflib.get_close_matches(name, enrolled, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else "`pycasp verify list` shows who is."
    raise ValueError(f"{name!r} is not enrolled. {advice}")
