"""Characters that whisper.cpp has cut in two.

Its tokens are runs of bytes, and it writes each as it is. So a token, or with --max-len a whole
cue, can end in the middle of a character that the next one finishes.
"""

import contextlib
import json
import re
from collections.abc import Sequence

from pycasp_apps.transcripts.markup import TIME

# Here a stray byte is the lone surrogate that errors="surrogateescape" makes of it.
_STRAY = re.compile("[\udc80-\udcff]")
_WHOLE = re.compile("[^\0-\x7f\udc80-\udcff]")
_BEGINNING, _REST = re.compile("[\udcc2-\udcf4][\udc80-\udcbf]*$"), re.compile("^[\udc80-\udcbf]+")
_BETWEEN_CUES = re.compile(rf"((?:\r?\n)+(?:\d+\r?\n)?{TIME} --> {TIME}\r?\n|\s*\Z)")


def with_whole_characters(data: bytes, name: str) -> bytes:
    """Each character goes to the text in which it begins. Any other file is left as it is."""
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
    """A half whose other half is nowhere becomes U+FFFD, as in Whisper's own output."""
    texts, first = list(texts), None
    for n, text in enumerate(texts):
        if first is not None and (rest := _REST.match(text)):
            joined = (texts[first] + rest[0]).encode(errors="surrogateescape")
            texts[first], texts[n] = joined.decode(errors="surrogateescape"), text[rest.end() :]
        if texts[n]:
            first = n if _BEGINNING.search(texts[n]) else None
    return [_BEGINNING.sub("\ufffd", _REST.sub("\ufffd", text)) for text in texts]
