"""The JSON of Whisper and its ports, which differ in the names of their fields.

openai-whisper, faster-whisper, WhisperX   segments: [{start, end, text, words: [{word, ...}]}]
OpenAI's API                               the same or no segments, and the words beside them
whisper.cpp                                transcription: [{offsets, text, tokens: [...]}]
Hugging Face                               chunks: [{timestamp: [start, end], text}]
"""

import contextlib
import copy
import itertools
import json
import math
import re
import reprlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pycasp import Turn
from pycasp.io import Diarization, checked_turn
from pycasp_apps.transcripts.cues import (
    Cue,
    Part,
    Token,
    Word,
    find_words,
    join_lines,
    locate_tokens,
    timestamp,
)
from pycasp_apps.transcripts.subtitles import TIME

_Item = dict[str, Any]
_Times = tuple[float | None, float | None]

_LISTS_OF_SEGMENTS = ("segments", "transcription", "chunks")
# Lists of all the words, beside the segments: the API's, and WhisperX's copy.
_LISTS_OF_WORDS = ("words", "word_segments")
# whisper.cpp's tokens that are not text, such as [_BEG_], and the halves of characters.
_NOT_TEXT = re.compile(r"\[_\w+\]|<\|\w+\|>|\ufffd")
# Ordinary speech, for guessing the end that Hugging Face leaves out of a last chunk.
_CHARACTERS_PER_SECOND = 15
# Without --vad, whisper.cpp keeps tokens within their segment to less than this.
_VAD_SECONDS = 0.25


class WhisperJSON:
    format = "json"

    def __init__(self, document: Any, name: str) -> None:
        self._is_list = isinstance(document, list)
        self._root = root = {"segments": document} if self._is_list else document
        keys = [
            key
            for key in (*_LISTS_OF_SEGMENTS, *_LISTS_OF_WORDS)
            if isinstance(root, dict) and isinstance(root.get(key), list)
        ]
        filled = [key for key in keys if root[key]]
        if not keys or (not filled and str(root.get("text") or "").strip()):
            raise ValueError(
                f"{name} has no list of segments, chunks or words with times. Transcribe with "
                "timestamps: response_format=verbose_json for OpenAI's API, or "
                "return_timestamps=True for Hugging Face."
            )
        self._key = (filled or keys)[0]
        self._segments: list[_Item] = root[self._key]
        try:
            self.cues = self._read()
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _read(self) -> list[Cue]:
        texts = [_item_text(segment) for segment in self._segments]
        if self._key in _LISTS_OF_WORDS and isinstance(self._root.get("text"), str):
            texts = _punctuated(self._root["text"], self._segments) or texts
        self._shares = {
            key: _share_out(self._root[key], texts)
            for key in _LISTS_OF_WORDS
            if key != self._key and isinstance(self._root.get(key), list) and self._root[key]
        }
        tokens = [_tokens(self._words(n)) for n in range(len(texts))]
        words = list(map(find_words, texts, tokens, map(locate_tokens, texts, tokens)))
        times = list(map(_segment_times, self._segments, words))
        speakers = [segment.get("speaker") for segment in self._segments]
        cues = [
            Cue(start, end, texts[n], words[n], None if speakers[n] is None else str(speakers[n]))
            for n, (start, end) in enumerate(_spans(times, texts))
        ]
        if self._key == "transcription" and any(map(_shows_vad, cues, self._segments)):
            return [cue._replace(lacks_pauses=True) for cue in cues]
        return cues

    def _words(self, n: int) -> list[_Item]:
        """The words of segment n: its own, or else its share of a list beside the segments."""
        if key := _words_key(self._segments[n]):
            return list(self._segments[n][key])
        return next((shares[n] for shares in self._shares.values()), [])

    @classmethod
    def of_words(cls, cues: Sequence[Cue], words: Sequence[Sequence[Part]]) -> "WhisperJSON":
        """Subtitles, with all their times."""
        segments = [
            {"start": cue.start, "end": cue.end, "text": cue.text}
            | ({"speaker": cue.speaker} if cue.speaker else {})
            | {
                "words": [
                    {"word": x.text, "start": x.start, "end": x.end} for x in own if cue.words
                ]
            }
            for cue, own in zip(cues, words, strict=True)
        ]
        return cls({"segments": segments}, "The transcript")

    def turns(self) -> Diarization | None:
        """Those that `transcribe` wrote beside the segments."""
        try:
            rows = self._root["turns"]
            turns = Diarization(checked_turn(*map(row.__getitem__, Turn._fields)) for row in rows)
            turns.confidences = [float(row["confidence"]) for row in rows if "confidence" in row]
        except (LookupError, TypeError, ValueError, AttributeError):  # It is another program's.
            return None
        return turns

    def with_turns(self, turns: Sequence[Turn]) -> "WhisperJSON":
        """A copy with these in place of any turns of its own. One that has not moved is as sure."""
        if not (old := self.turns()):
            return self
        sure = dict(zip((turn[:2] for turn in old), old.confidences, strict=False))
        rows = [x._asdict() | ({"confidence": sure[x[:2]]} if x[:2] in sure else {}) for x in turns]
        new = copy.copy(self)
        new._root = self._root | {"turns": rows}
        return new

    def probability(self, n: int, token: int) -> float | None:
        items = self._words(n)[token:][:1]
        found = (item.get(key) for item in items for key in ("probability", "score", "p"))
        return next((x for x in found if isinstance(x, int | float) and 0 <= x <= 1), None)

    def corrected(self, changes: Sequence[Mapping[Part, str]]) -> Any:
        """A copy of the JSON in which each cue's words have these new texts, and count as sure."""
        root = copy.deepcopy(self._root)
        own, texts = WhisperJSON(root, ""), [cue.text for cue in self.cues]
        for n, (cue, segment) in enumerate(zip(own.cues, own._segments, strict=True)):
            shares = (each[n] for each in own._shares.values())
            lists = [own._words(n), *(x for x in shares if len(x) == len(own._words(n)))]
            for word, text in sorted(changes[n].items(), key=lambda item: -item[0].offset):
                texts[n] = texts[n][: word.offset] + text + texts[n][word.offset + len(word.text) :]
                stop = next((x.token for x in cue.words if x.offset > word.offset), None)
                for items in lists:
                    tokens = [x for x in items[word.token : stop] if _tokens([x])[0].text]
                    for item, new in itertools.zip_longest(
                        tokens, [text][: len(tokens)], fillvalue=""
                    ):
                        _retype(item, new, tokens[-1])
                segment[_text_key(segment)] = texts[n]
        if any(changes) and isinstance(root.get("text"), str):
            are_spaced = any(text[:1].isspace() for text in texts[1:])
            root["text"] = "".join(texts) if are_spaced else join_lines(texts)
        return root["segments"] if self._is_list else root

    def write(self, parts: Sequence[Sequence[Part]]) -> str:
        segments = [
            new
            for segment, of_cue in zip(self._segments, parts, strict=True)
            for new in _split(segment, of_cue)
        ]
        if len(segments) > len(self._segments) and all(type(s.get("id")) is int for s in segments):
            for number, segment in enumerate(segments, segments[0]["id"]):
                segment["id"] = number
        root = self._root | {self._key: segments}
        for key, shares in self._shares.items():
            root[key] = [
                word
                for share, cue, of_cue in zip(shares, self.cues, parts, strict=True)
                for word in _with_speakers(share, cue, of_cue)
            ]
        return dump_json(segments if self._is_list else root)


def _retype(item: Any, text: str, last: Any) -> None:
    """Give a word's token its new text. The first token takes the time of them all."""
    item[_text_key(item)] = text
    item |= {key: 1.0 for key in ("probability", "score", "p") if key in item}
    if text and item is not last and "end" in last:
        item["end"] = last["end"]


def dump_json(document: Any) -> str:
    """Readable JSON. A result that is still in memory may hold NumPy's numbers."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise ValueError(f"JSON cannot hold the transcript's {type(value).__name__} object.")
        return value.tolist()

    return json.dumps(document, ensure_ascii=False, indent=2, default=plain) + "\n"


def _tokens(items: Sequence[_Item]) -> list[Token]:
    tokens = []
    for item in items:
        spoken = _NOT_TEXT.sub("", _item_text(item))
        start, end = _item_times(item)
        tokens.append(Token(spoken, None if start is None else (start, max(start, end or 0))))
    return tokens


def _shows_vad(cue: Cue, segment: _Item) -> bool:
    """Whether whisper.cpp's --vad timed this segment's tokens on the speech alone.

    Segments are still timed on the recording. So the words begin before their segment does, or the
    token that closes the segment comes too early.
    """
    if not cue.words or _words_key(segment) != "tokens":
        return False
    last = segment["tokens"][-1]
    closed = _item_times(last)[1] if _item_text(last).startswith("[_TT_") else None
    return max(cue.start - cue.words[0].start, cue.end - (closed or cue.end)) > _VAD_SECONDS


def _segment_times(segment: _Item, words: Sequence[Word]) -> _Times:
    start, end = _item_times(segment)
    if not words:
        return start, end
    return words[0].start if start is None else start, words[-1].end if end is None else end


def _spans(times: Sequence[_Times], texts: Sequence[str]) -> Iterator[tuple[float, float]]:
    """Each segment's times, with any that is still missing taken from its neighbours."""
    if times and all(start is None for start, _ in times):
        raise ValueError("its segments have no start times. Transcribe with timestamps.")
    reached = 0.0
    for n, (start, end) in enumerate(times):
        start = reached if start is None else start
        if end is None:
            following = times[n + 1][0] if n + 1 < len(times) else None
            end = start + len(texts[n]) / _CHARACTERS_PER_SECOND
            end = end if following is None else min(end, following)
        reached = max(start, end)
        yield start, reached


def _offsets(text: str, items: Sequence[_Item]) -> list[int]:
    """Where each word begins in the text. One that is not there stays with the one before."""
    return list(itertools.accumulate((i or 0 for i in locate_tokens(text, _tokens(items))), max))


def _share_out(items: list[_Item], texts: Sequence[str]) -> list[list[_Item]]:
    """Divide one list of all the words among the texts."""
    offsets = _offsets(" ".join(texts), items)
    starts = itertools.accumulate((len(text) + 1 for text in texts[:-1]), initial=0)
    edges = [*(bisect_left(offsets, start) for start in starts), len(items)]
    return [items[first:stop] for first, stop in itertools.pairwise(edges)]


def _punctuated(text: str, items: Sequence[_Item]) -> list[str]:
    """The whole text, cut into a piece for each of the words, which lack its punctuation."""
    tokens = _tokens(items)
    words = find_words(text, tokens, locate_tokens(text, tokens))
    pieces = [""] * len(items) if words else []
    for word, stop in zip(words, [*(word.offset for word in words[1:]), None], strict=False):
        pieces[word.token] = text[word.offset : stop]
    return pieces


def _with_speakers(items: Sequence[_Item], cue: Cue, parts: Sequence[Part]) -> Iterator[_Item]:
    starts = [part.offset for part in parts[1:]]
    for item, offset in zip(items, _offsets(cue.text, items), strict=True):
        yield item | {"speaker": parts[bisect_left(starts, offset + 1)].speaker}


def _split(segment: _Item, parts: Sequence[Part]) -> Iterator[_Item]:
    key = _words_key(segment)
    stops = [*(part.token for part in parts[1:]), None]
    for n, (part, stop) in enumerate(zip(parts, stops, strict=True)):
        new = segment | {"speaker": part.speaker}
        if len(parts) > 1:
            new |= _fields_for_part(segment, part)
        if n:  # Token ids and WhisperX's characters cannot be cut, so the first part keeps them.
            new |= {k: [] for k in ("tokens", "chars") if isinstance(segment.get(k), list)}
        if key:
            new[key] = [w | {"speaker": part.speaker} for w in segment[key][part.token : stop]]
        yield new


# The fields of a segment or a word, under the names that each recognizer gives them


def _item_text(item: Any) -> str:
    value = item.get(_text_key(item)) if isinstance(item, dict) else None
    if not isinstance(value, str):
        raise ValueError(
            'expected a segment or a word such as {"start": 1.5, "end": 2, "text": "Hello"}, '
            f"but found {reprlib.repr(item)}."
        )
    return value


def _item_times(item: _Item) -> _Times:
    """The start and the end in seconds. Either may be missing."""
    if isinstance(offsets := item.get("offsets"), dict):
        return _seconds(offsets.get("from"), 1000), _seconds(offsets.get("to"), 1000)
    if isinstance(pair := item.get("timestamp"), list | tuple) and len(pair) == 2:
        return _seconds(pair[0]), _seconds(pair[1])
    return _seconds(item.get("start")), _seconds(item.get("end"))


def _words_key(segment: _Item) -> str | None:
    """Where a segment lists its words. Outside whisper.cpp, `tokens` holds only numbers."""
    words, tokens = segment.get("words"), segment.get("tokens")
    if isinstance(words, list) and words:
        return "words"
    return "tokens" if isinstance(tokens, list) and tokens and isinstance(tokens[0], dict) else None


def _fields_for_part(segment: _Item, part: Part) -> _Item:
    """The fields that change when a segment is cut down to one of its parts."""
    changed: _Item = {_text_key(segment): part.text}
    start, end = part.start, part.end
    if isinstance(segment.get("offsets"), dict):
        changed["offsets"] = {"from": round(start * 1000), "to": round(end * 1000)}
        changed["timestamps"] = {"from": timestamp(start, ","), "to": timestamp(end, ",")}
    elif isinstance(segment.get("timestamp"), list | tuple):
        changed["timestamp"] = [start, end]
    else:
        changed |= {"start": start, "end": end}
    return changed


def _text_key(item: _Item) -> str:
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


# Characters that whisper.cpp has cut in two

# Here a stray byte is the lone surrogate that errors="surrogateescape" makes of it.
_STRAY = re.compile("[\udc80-\udcff]")
_WHOLE = re.compile("[^\0-\x7f\udc80-\udcff]")
_BEGINNING, _REST = re.compile("[\udcc2-\udcf4][\udc80-\udcbf]*$"), re.compile("^[\udc80-\udcbf]+")
_BETWEEN_CUES = re.compile(rf"((?:\r?\n)+(?:\d+\r?\n)?{TIME} --> {TIME}\r?\n|\s*\Z)")


def with_whole_characters(data: bytes, name: str) -> bytes:
    """Mend the characters that whisper.cpp has cut in two. Any other file is left as it is.

    Its tokens are runs of bytes, and it writes each as it is. So a token, or with --max-len a whole
    cue, can end in the middle of a character that the next one finishes. The whole character goes
    to the text in which it begins.
    """
    text = data.decode(errors="surrogateescape")
    if not _STRAY.search(text) or "\0" in text:
        return data
    pieces = _BETWEEN_CUES.split(text)
    pieces[::2] = _rejoined(pieces[::2])
    mended = "".join(pieces)
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        document = json.loads(text.removeprefix("\ufeff"), strict=False)
        segments = document["transcription"]
        for segment, whole in zip(segments, _rejoined([s["text"] for s in segments]), strict=True):
            segment["text"] = whole
            for token in segment.get("tokens", []):  # These only give times.
                token["text"] = _STRAY.sub("\ufffd", token["text"])
        mended = json.dumps(document, ensure_ascii=False)
    if len(_WHOLE.findall(mended.replace("\ufffd", ""))) <= len(_STRAY.findall(mended)):
        return data  # It is in another encoding.
    if stray := _STRAY.search(mended):
        around = _STRAY.sub("?", mended[max(stray.start() - 20, 0) : stray.end() + 20])
        raise ValueError(f"{name} mixes UTF-8 with another encoding, at {around!r}. Retype that.")
    return mended.encode(errors="replace")


def _rejoined(texts: Sequence[str]) -> list[str]:
    """Join the halves of characters. A lone half becomes U+FFFD, as in Whisper's own output."""
    texts, first = list(texts), None
    for n, text in enumerate(texts):
        if first is not None and (rest := _REST.match(text)):
            joined = (texts[first] + rest[0]).encode(errors="surrogateescape")
            texts[first], texts[n] = joined.decode(errors="surrogateescape"), text[rest.end() :]
        if texts[n]:
            first = n if _BEGINNING.search(texts[n]) else None
    return [_BEGINNING.sub("\ufffd", _REST.sub("\ufffd", text)) for text in texts]
