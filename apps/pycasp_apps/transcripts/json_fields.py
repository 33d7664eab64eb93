"""The text and times of one segment or word, under the names that each recognizer gives them."""

import math
import reprlib
from typing import Any

from pycasp_apps.transcripts.cues import Part, timestamp

Item = dict[str, Any]
Times = tuple[float | None, float | None]


def text(item: Any) -> str:
    value = item.get(_text_key(item)) if isinstance(item, dict) else None
    if not isinstance(value, str):
        raise ValueError(
            'expected a segment or a word such as {"start": 1.5, "end": 2, "text": "Hello"}, '
            f"but found {reprlib.repr(item)}."
        )
    return value


def times(item: Item) -> Times:
    """The start and the end in seconds. Either may be missing."""
    if isinstance(offsets := item.get("offsets"), dict):
        return _seconds(offsets.get("from"), 1000), _seconds(offsets.get("to"), 1000)
    if isinstance(pair := item.get("timestamp"), list | tuple) and len(pair) == 2:
        return _seconds(pair[0]), _seconds(pair[1])
    return _seconds(item.get("start")), _seconds(item.get("end"))


def words_key(segment: Item) -> str | None:
    """Where a segment lists its words. Outside whisper.cpp, `tokens` holds only numbers."""
    words, tokens = segment.get("words"), segment.get("tokens")
    if isinstance(words, list) and words:
        return "words"
    return "tokens" if isinstance(tokens, list) and tokens and isinstance(tokens[0], dict) else None


def for_part(segment: Item, part: Part) -> Item:
    """The fields that change when a segment is cut down to one of its parts."""
    changed: Item = {_text_key(segment): part.text}
    start, end = part.start, part.end
    if isinstance(segment.get("offsets"), dict):
        changed["offsets"] = {"from": round(start * 1000), "to": round(end * 1000)}
        changed["timestamps"] = {"from": timestamp(start, ","), "to": timestamp(end, ",")}
    elif isinstance(segment.get("timestamp"), list | tuple):
        changed["timestamp"] = [start, end]
    else:
        changed |= {"start": start, "end": end}
    return changed


def _text_key(item: Item) -> str:
    return "word" if "word" in item else "text"


def _seconds(value: Any, per_second: int = 1) -> float | None:
    if value is None:
        return None
    try:
        seconds = float(value) / per_second
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"expected a time as a number, such as 12.5, but found {reprlib.repr(value)}."
        ) from None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
