"""The cues that every format is read into, and where words and sentences begin in any script.

A cue's text is the authority. A recognizer's tokens may lack its punctuation, be pieces of words,
or be out of date after an edit. So tokens only say where the text can be cut, and at what time.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Scripts without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff00-\uff9f\U00020000-\U0003ffff]"
)
# A dash counts, since it marks where someone breaks off.
_SENTENCE_END = re.compile(r"[.?!…\-\u2013\u2014。\uff1f\uff01؟।]\W*$")
_LETTER = re.compile(r"\w")

# A token is looked for this many characters ahead, and this much further after each miss.
_LOOK_AHEAD = 40


class Token(NamedTuple):
    """A word or a piece of one, as the recognizer lists it. It may lack a time."""

    text: str
    span: tuple[float, float] | None


class Word(NamedTuple):
    """A place where a cue can be cut, and the times of the text from there to the next place."""

    offset: int
    """Its position in the cue's text."""
    token: int
    """The index of its first token."""
    start: float
    end: float


class Cue(NamedTuple):
    """A subtitle or a segment. Its text is plain, without markup or a speaker's label."""

    start: float
    end: float
    text: str
    words: Sequence[Word] = ()
    speaker: str | None = None
    lacks_pauses: bool = False
    """Whether its words were timed on sound from which the pauses had been cut."""


class Part(NamedTuple):
    """The stretch of a cue that one speaker says. A cue's parts cover all its text and tokens."""

    start: float
    end: float
    text: str
    speaker: str | None
    offset: int = 0
    token: int = 0


def timestamp(seconds: float, decimal_mark: str, *, hours: bool = True) -> str:
    """`01:02:03.456`, or without the hours if they are 0 and not asked for."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    clock = f"{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
    return f"{minutes // 60:02}:{clock}" if hours or minutes >= 60 else clock


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text[-8:]))


def continues_word(before: str, text: str) -> bool:
    """Whether the text is the rest of the word before it, or that word's punctuation."""
    if not before.strip() or before[-1].isspace() or text[:1].isspace():
        return False
    return not (text[:1].isalnum() and _UNSPACED.search(before[-1] + text[0]))


def join_lines(texts: Iterable[str]) -> str:
    """Join the texts' lines into one, with spaces between them unless their script has none."""
    pieces: list[str] = []
    for line in filter(None, (line.strip() for text in texts for line in text.splitlines())):
        if pieces and not (_UNSPACED.match(pieces[-1][-1]) and _UNSPACED.match(line)):
            pieces.append(" ")
        pieces.append(line)
    return "".join(pieces)


def spaced(text: str) -> str:
    """The text with a space around each character of a script that has none between its words."""
    return _UNSPACED.sub(r" \g<0> ", text)


def locate_tokens(text: str, tokens: Sequence[Token]) -> list[int | None]:
    """Where each token begins in the text, or None for one that is not there."""
    text = _folded(text)
    keys = [(i, key) for i, token in enumerate(tokens) if (key := _folded(token.text).strip())]
    offsets: list[int | None] = [None] * len(tokens)
    cursor, reach = 0, _LOOK_AHEAD

    def is_next(key: str, position: int) -> bool:
        found = text.find(key, position, position + _LOOK_AHEAD + len(key))
        return found >= 0 and not _LETTER.search(text, position, found)

    for n, (index, key) in enumerate(keys):
        found = text.find(key, cursor, cursor + reach + len(key))
        following = keys[n + 1][1] if n + 1 < len(keys) else ""
        # To pass over letters takes two tokens in a row, since one may match by chance.
        if found >= 0 and (is_next(key, cursor) or is_next(following, found + len(key))):
            offsets[index] = found
            cursor, reach = found + len(key), _LOOK_AHEAD
        else:
            reach += _LOOK_AHEAD
    return offsets


def find_words(text: str, tokens: Sequence[Token], offsets: Sequence[int | None]) -> list[Word]:
    """Gather tokens into words. One with no time, or no place in the text, joins a neighbour."""
    words: list[Word] = []
    opening: tuple[int, int] | None = (0, 0)  # Where a word began that has no time yet.
    reached = 0
    for index, (token, offset) in enumerate(zip(tokens, offsets, strict=True)):
        if offset is None:
            continue
        span = token.span if _LETTER.search(token.text) else None  # Punctuation is not spoken.
        cut = None if opening else _cut_since(text, reached, offset)
        reached = offset + len(token.text.strip())
        if cut is not None and cut > words[-1].offset:
            leads = _can_open_word(text[offset]) or ends_sentence(text[words[-1].offset : cut])
            opening = (cut, index) if span or leads else None
        if span and opening:
            words.append(Word(*opening, *span))
            opening = None
        elif span:
            words[-1] = words[-1]._replace(end=max(words[-1].end, span[1]))
    return words


def _cut_since(text: str, reached: int, offset: int) -> int | None:
    """The cut before `offset`, or an earlier one if a sentence begins in text with no tokens."""
    for position in reversed(range(reached, offset + 1)):
        cut = _cut_before(text, position) if text[position].isalnum() else None
        if cut is not None and ends_sentence(text[max(reached - 1, 0) : cut]):
            return cut
    return _cut_before(text, offset)


def _cut_before(text: str, offset: int) -> int | None:
    """Where to cut so that the token at `offset` begins a part, unless it is inside a word."""
    cut = offset
    while cut and _can_open_word(text[cut - 1]):
        cut -= 1
    if cut and text[cut - 1].isspace():
        while cut and text[cut - 1].isspace():  # The space goes with the word, as in Whisper.
            cut -= 1
        return cut
    while cut < offset and unicodedata.category(text[cut]) not in ("Ps", "Pi"):
        cut += 1
    begins = text[offset].isalnum() or unicodedata.category(text[offset]) in ("Ps", "Pi")
    return cut if begins and _UNSPACED.search(text, max(cut - 1, 0), offset + 1) else None


def _can_open_word(character: str) -> bool:
    """Whether it can stand at the front of a word, as a bracket, a quote or a currency does."""
    return character in "\"'¿¡-#@" or unicodedata.category(character) in ("Ps", "Pi", "Sc")


def _folded(text: str) -> str:
    """The text in lower case, with its length unchanged."""
    return text.replace("İ", "i").lower()
