"""A transcript in any format, and writing it with speakers in its own format or in another."""

import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycasp import PyCASPWarning, Turn
from pycasp.io import (
    Diarization,
    File,
    MediaClock,
    atomic_write,
    display_name,
    is_path_or_file,
    read_text,
    watch_media_clock,
)
from pycasp_apps.common.results import encoded
from pycasp_apps.common.turns import clock_of
from pycasp_apps.transcripts.attribution import (
    Timeline,
    attribute_words,
    check_times,
    on_transcript_clock,
    speaker_runs,
)
from pycasp_apps.transcripts.cues import Part
from pycasp_apps.transcripts.subtitles import Subtitles
from pycasp_apps.transcripts.whisper import WhisperJSON, with_whole_characters
from pycasp_apps.transcripts.writers import WRITERS, Speech, in_phrases, write_docx


class Transcript:
    """An SRT, VTT or JSON file, whatever its name, or the result of Whisper's `transcribe`.

    Raises OSError if the file cannot be read, and ValueError if it is none of these.
    """

    turns: Diarization | None
    """The turns that `transcribe` used, if it made this transcript."""

    def __init__(self, source: File | dict[str, Any] | list[Any]) -> None:
        self._document: Subtitles | WhisperJSON
        if is_path_or_file(source):
            self._name, self._document = display_name(source), _read(source)
        else:
            self._name = "The transcript"
            self._document = WhisperJSON(source, self._name)
        self.turns = self._document.turns() if isinstance(self._document, WhisperJSON) else None

    @property
    def format(self) -> str:
        """`"srt"`, `"vtt"` or `"json"`."""
        return self._document.format

    @property
    def has_speakers(self) -> bool:
        """Whether it names any speaker itself."""
        return any(cue.speaker for cue in self._document.cues)

    def label(
        self, turns: Iterable[Turn], *, format: str | None = None, recording: File | None = None
    ) -> str:
        """The text of the transcript with the speakers of `turns`.

        `format` is `"srt"`, `"vtt"`, `"json"`, `"txt"`, `"csv"`, `"eaf"` or `"textgrid"`. By
        default it is the transcript's own. Then only the speakers are added, and cues are split
        where the speaker changes.

        Whisper's times leave out a late start and any gaps in the sound. The list that `diarize`
        returns carries what is needed to correct for that. For turns from anywhere else, pass their
        `recording`.

        Raises ValueError if the transcript's times lie outside the turns, as they do when they are
        a timecode, in milliseconds or of another recording.
        """
        if format is not None and format not in WRITERS:
            formats = ", ".join(WRITERS)
            raise ValueError(f"format must be one of {formats} or None, not {format!r}.")
        return self._text(format or self.format, self._checked(turns, recording), recording)

    def export(
        self, format: str, turns: Iterable[Turn] | None = None, *, recording: File | None = None
    ) -> bytes:
        """The content of a file in any format of `label`, or "docx" for Word.

        Without `turns`, the speakers are the transcript's own. `recording` gives a Word file its
        title, and is linked in an ELAN file. Only the clock that `turns` carry is used.
        """
        if format not in (*WRITERS, "docx"):
            raise ValueError(f"format must be one of {', '.join(WRITERS)} or docx, not {format!r}.")
        timeline = self._checked(turns or [], None)
        if format == "docx":
            return write_docx(self._speech(timeline, recording))
        return encoded(self._text(format, timeline, recording))

    def save(self, path: str | os.PathLike[str], turns: Iterable[Turn] | None = None) -> None:
        """Write what `export` gives, in the format that the path's ending names."""
        content = self.export(Path(path).suffix.lower().removeprefix("."), turns)
        with atomic_write(path) as file:
            file.write(content)

    def words(self, turns: Iterable[Turn] | None = None) -> list[Part]:
        """Each word's `start`, `end`, `text` and `speaker`, at the recording's own times.

        A cue whose words have no times counts as one word. The turns may be in the middle of an
        edit, so the transcript need not lie within them.
        """
        return self._placed(turns, lambda speech: speech.words)

    def phrases(self, turns: Iterable[Turn] | None = None) -> list[Part]:
        """Like `words`, for each speaker's part of each cue."""
        return self._placed(turns, lambda speech: speech.phrases)

    def probabilities(self) -> list[float | None]:
        """For each of the `words`, how sure the recognizer was, if it says."""
        words = enumerate(attribute_words(self._document.cues, None))
        if isinstance(document := self._document, WhisperJSON):
            return [document.probability(n, word.token) for n, own in words for word in own]
        return [None for _, own in words for _ in own]

    def corrected(self, texts: Mapping[int, str]) -> "Transcript":
        """A copy in which the `words` with these indices have new texts. It is in JSON."""
        by_cue, indices = attribute_words(self._document.cues, None), itertools.count()
        changes = [
            {word: texts[k] for word, k in zip(own, indices, strict=False) if k in texts}
            for own in by_cue
        ]
        document = self._document
        if isinstance(document, Subtitles):
            document = WhisperJSON.of_words(document.cues, by_cue)
            changes = [
                {x._replace(token=k): own[x] for k, x in enumerate(words) if x in own}
                for words, own in zip(by_cue, changes, strict=True)
            ]
        copy = Transcript(document.corrected(changes))
        copy._name = self._name
        return copy

    def _checked(self, turns: Iterable[Turn], recording: File | None) -> Timeline | None:
        clock, seconds = (clock_of(turns), None) if recording is None else measure(recording)
        timeline, _ = on_transcript_clock(list(turns), clock, self._document.cues)
        if timeline:
            check_times(self._document.cues, timeline, seconds, self._name)
        return timeline

    def _text(self, format: str, timeline: Timeline | None, recording: File | None) -> str:
        if format == self.format:
            cues, document = self._document.cues, self._document
            if timeline and isinstance(document, WhisperJSON):
                document = document.with_turns(timeline.turns)
            return document.write(speaker_runs(cues, attribute_words(cues, timeline)))
        return WRITERS[format](self._speech(timeline, recording))

    def _speech(self, timeline: Timeline | None, recording: File | None) -> Speech:
        words = attribute_words(cues := self._document.cues, timeline)
        path = Path(recording) if isinstance(recording, str | os.PathLike) else None
        return Speech(in_phrases(speaker_runs(cues, words)), [*itertools.chain(*words)], path)

    def _placed(
        self, turns: Iterable[Turn] | None, pick: Callable[[Speech], Sequence[Part]]
    ) -> list[Part]:
        clock = clock_of(turns if turns is not None else [])
        timeline, is_decoded = on_transcript_clock(list(turns or []), clock, self._document.cues)
        parts = pick(self._speech(timeline, None))
        if clock and is_decoded:
            convert = clock.to_file_time
            return [x._replace(start=convert(x.start), end=convert(x.end)) for x in parts]
        return list(parts)


def file_format(path: File) -> str:
    """What `Transcript(path).format` would be, without the work of parsing."""
    return _format(read_text(path, warns=False, preprocess=with_whole_characters))


def _format(text: str) -> str:
    start = text.lstrip()
    if start.startswith("{") or (start.startswith("[") and start[1:].lstrip()[:1] in ("{", "]")):
        return "json"
    return "vtt" if start[:6].upper() == "WEBVTT" else "srt"


def _read(file: File) -> Subtitles | WhisperJSON:
    text, name = read_text(file, preprocess=with_whole_characters), display_name(file)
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


def measure(recording: File) -> tuple[MediaClock, float]:
    """Decode a recording to find its clock, and its length in seconds."""
    from pycasp.io import stream_blocks  # Its decoders are slow to import.

    with watch_media_clock() as clock:
        seconds = sum(len(samples) / rate for samples, rate in stream_blocks(recording))
    return clock, seconds
