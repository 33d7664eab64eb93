"""The public class, which tells a transcript's format and joins the steps."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pycasp import PyCASPWarning, Turn
from pycasp_apps.transcripts.attribution import attribute
from pycasp_apps.transcripts.conversion import WRITERS
from pycasp_apps.transcripts.subtitles import Subtitles
from pycasp_apps.transcripts.whisper_json import WhisperJSON


class Transcript:
    """An SRT, VTT or JSON file, whatever its name, or the result of Whisper's `transcribe`.

    Raises OSError if the file cannot be read, and ValueError if it is none of these.
    """

    def __init__(self, source: str | os.PathLike[str] | dict[str, Any] | list[Any]) -> None:
        self._document: Subtitles | WhisperJSON
        if isinstance(source, str | os.PathLike):
            self._document = _read(os.fspath(source))
        else:
            self._document = WhisperJSON(source, "The transcript")

    @property
    def format(self) -> str:
        """`"srt"`, `"vtt"` or `"json"`."""
        return self._document.format

    def label(self, turns: Iterable[Turn], *, format: str | None = None) -> str:
        """The text of the transcript with the speakers of `turns`.

        `format` is `"srt"`, `"vtt"`, `"json"` or `"txt"`. By default it is the transcript's own,
        in which all but the speakers and the splitting of cues stays as it was.
        """
        if format is not None and format not in WRITERS:
            raise ValueError(f"format must be one of {', '.join(WRITERS)} or None, not {format!r}.")
        parts = attribute(self._document.cues, turns)
        if format is None or format == self.format:
            return self._document.write(parts)
        return WRITERS[format]([part for of_cue in parts for part in of_cue])


def file_format(path: str | os.PathLike[str]) -> str:
    """What `Transcript(path).format` would be, without the work of parsing."""
    data = Path(path).read_bytes()
    return _format(data.decode(json.detect_encoding(data), "replace"))


def _format(text: str) -> str:
    start = text.lstrip()
    if start.startswith("{") or (start.startswith("[") and start[1:].lstrip()[:1] in ("{", "]")):
        return "json"
    return "vtt" if start[:6].upper() == "WEBVTT" else "srt"


def _read(name: str) -> Subtitles | WhisperJSON:
    text = _decode(Path(name).read_bytes(), name)
    format = _format(text)
    document: Subtitles | WhisperJSON
    if format == "json":
        try:
            document = WhisperJSON(json.loads(text, strict=False), name)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{name}, line {error.lineno}, column {error.colno}: this is not valid JSON "
                f"({error.msg}). Mend it there or, if it was cut short, transcribe again."
            ) from None
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply to be a transcript.") from None
    else:
        document = Subtitles(text, format, name)
    if not any(cue.text.strip() for cue in document.cues):
        warnings.warn(f"There are no words in {name}.", PyCASPWarning, stacklevel=3)
    return document


def _decode(data: bytes, name: str) -> str:
    """Unlike `text_lines` this allows U+FFFD, which Whisper writes for half a character."""
    encoding = json.detect_encoding(data)  # By byte-order mark, or else UTF-8.
    try:
        return data.decode(encoding).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        text = data.decode(encoding, "replace")
        if _is_broken_only_in_tokens(text):
            return text
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None


def _is_broken_only_in_tokens(text: str) -> bool:
    """whisper.cpp cuts characters between tokens, but has them whole in the segment's text."""
    try:
        segments = json.loads(text, strict=False)["transcription"]
        return not any("\ufffd" in segment["text"] for segment in segments)
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
