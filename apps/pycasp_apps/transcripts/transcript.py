"""The public class, which tells a transcript's format and joins the steps."""

import html
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pycasp import PyCASPWarning, Turn
from pycasp.io import (
    File,
    MediaClock,
    decode_text,
    display_name,
    is_path_or_file,
    printable,
    read_whole,
    watch_media_clock,
)
from pycasp_apps.common.turns import clock_of
from pycasp_apps.transcripts.attribution import (
    as_transcribed,
    attribute,
    check_times,
    is_on_decoded_clock,
)
from pycasp_apps.transcripts.cues import Part, continues, ends_sentence, join, timestamp
from pycasp_apps.transcripts.subtitles import Subtitles, as_srt_text, labelled, timing
from pycasp_apps.transcripts.whisper import WhisperJSON, dumps, with_whole_characters

# JOINED from conversion.py:
# Writing a transcript in a format other than its own, from words, times and speakers alone.

# Two lines of 42 characters is the usual limit of a subtitle.
SUBTITLE_CHARACTERS = 84
# A longer silence between two words ends a subtitle, and a word is seldom longer.
PAUSE_SECONDS = 1.0
# In plain text, a long turn begins a new paragraph at the first sentence after this many.
PARAGRAPH_CHARACTERS = 600


def _srt(parts: Sequence[Part]) -> str:
    blocks = []
    for number, part in enumerate(in_phrases(parts), 1):
        text = labelled(as_srt_text(part.text), part.speaker, "srt")
        blocks.append(f"{number}\n{timing(part, 'srt')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(parts: Sequence[Part]) -> str:
    blocks = ["WEBVTT"]
    for part in in_phrases(parts):
        text = labelled(html.escape(part.text, quote=False), part.speaker, "vtt")
        blocks.append(f"{timing(part, 'vtt')}\n{text}")
    return "\n\n".join(blocks) + "\n\n"


def _json(parts: Sequence[Part]) -> str:
    phrases = in_phrases(parts)
    segments = [
        {"id": n, "start": p.start, "end": p.end, "text": join([p.text]), "speaker": p.speaker}
        for n, p in enumerate(phrases)
    ]
    return dumps({"text": join(part.text for part in phrases), "segments": segments})


def _txt(parts: Sequence[Part]) -> str:
    def is_full(run: list[Part], _: Part) -> bool:
        return ends_sentence(run[-1].text) and _length(run) > PARAGRAPH_CHARACTERS

    phrases = in_phrases(parts)
    hours = any(part.start >= 3600 for part in phrases)
    paragraphs = []
    for run in _runs(phrases, is_full):
        clock = timestamp(run[0].start, ".", hours=hours).partition(".")[0]
        name = f"{printable(join([run[0].speaker]))}: " if run[0].speaker else ""
        paragraphs.append(f"[{clock}] {name}{join(part.text for part in run)}\n")
    return "\n".join(paragraphs)


WRITERS = {"srt": _srt, "vtt": _vtt, "json": _json, "txt": _txt}


def in_phrases(parts: Sequence[Part]) -> list[Part]:
    """The parts that have text, trimmed. If each is a single word, they are made into phrases."""

    def is_full(run: list[Part], word: Part) -> bool:
        return (
            ends_sentence(run[-1].text)
            or _length([*run, word]) > SUBTITLE_CHARACTERS
            or word.start - run[-1].end > PAUSE_SECONDS
        ) and not (are_spaced and continues(run[-1].text, word.text))

    parts = [part for part in parts if part.text.strip()]
    n_brief = sum(part.end - part.start < PAUSE_SECONDS for part in parts)
    if 2 * n_brief > len(parts) and all(len(part.text.split()) == 1 for part in parts):
        # Where words bring their own spaces, one without any is the rest of the word before.
        are_spaced = any(part.text != part.text.strip() for part in parts[1:])
        glue = "".join if are_spaced else join
        parts = [
            run[0]._replace(end=run[-1].end, text=glue([word.text for word in run]))
            for run in _runs(parts, is_full)
        ]
    return [
        part._replace(text="\n".join(filter(None, map(str.strip, part.text.splitlines()))))
        for part in parts
    ]


def _runs(
    parts: Sequence[Part], is_full: Callable[[list[Part], Part], bool]
) -> Iterator[list[Part]]:
    """Runs of one speaker's parts, each ending early if it is too full to take the next."""
    run: list[Part] = []
    for part in parts:
        if run and (part.speaker != run[-1].speaker or is_full(run, part)):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _length(run: Sequence[Part]) -> int:
    return sum(len(part.text) for part in run)


# JOINED from transcript.py:
# The public class, which tells a transcript's format and joins the steps.


class Transcript:
    """An SRT, VTT or JSON file, whatever its name, or the result of Whisper's `transcribe`.

    Raises OSError if the file cannot be read, and ValueError if it is none of these.
    """

    def __init__(self, source: File | dict[str, Any] | list[Any]) -> None:
        self._document: Subtitles | WhisperJSON
        if is_path_or_file(source):
            self._name, self._document = display_name(source), _read(source)
        else:
            self._name = "The transcript"
            self._document = WhisperJSON(source, self._name)

    @property
    def format(self) -> str:
        """`"srt"`, `"vtt"` or `"json"`."""
        return self._document.format

    def label(
        self, turns: Iterable[Turn], *, format: str | None = None, recording: File | None = None
    ) -> str:
        """The text of the transcript with the speakers of `turns`.

        `format` is `"srt"`, `"vtt"`, `"json"` or `"txt"`. By default it is the transcript's own,
        in which all but the speakers and the splitting of cues stays as it was.

        Whisper leaves a late start and any gaps out of its times. The list that `diarize` gave
        knows of those. For turns from anywhere else, name their `recording`.

        Raises ValueError if the transcript's times lie outside the turns, as they do when they
        are a timecode, in milliseconds or of another recording.
        """
        if format is not None and format not in WRITERS:
            raise ValueError(f"format must be one of {', '.join(WRITERS)} or None, not {format!r}.")
        clock, seconds = (clock_of(turns), None) if recording is None else _measured(recording)
        cues, turns = self._document.cues, list(turns)
        if turns:
            check_times(cues, as_transcribed(turns, clock, cues), seconds, self._name)
        parts = attribute(cues, turns, clock)
        if format is None or format == self.format:
            return self._document.write(parts)
        return WRITERS[format]([part for of_cue in parts for part in of_cue])


def phrases(
    transcript: Transcript, turns: list[Turn]
) -> list[tuple[float, float, str, str | None]]:
    """The start, end, text and speaker of each, with times on the recording's own clock.

    The turns may be in the middle of an edit, so the transcript need not lie within them.
    """
    cues, clock = transcript._document.cues, clock_of(turns)
    parts = in_phrases([part for of_cue in attribute(cues, turns, clock) for part in of_cue])
    if clock and is_on_decoded_clock(turns, clock, cues):
        parts = [p._replace(start=clock.in_file(p.start), end=clock.in_file(p.end)) for p in parts]
    return [part[:4] for part in parts]


def file_format(path: File) -> str:
    """What `Transcript(path).format` would be, without the work of parsing."""
    return _format(_text(path, warns=False))


def _format(text: str) -> str:
    start = text.lstrip()
    if start.startswith("{") or (start.startswith("[") and start[1:].lstrip()[:1] in ("{", "]")):
        return "json"
    return "vtt" if start[:6].upper() == "WEBVTT" else "srt"


def _read(file: File) -> Subtitles | WhisperJSON:
    text, name = _text(file, warns=True), display_name(file)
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


def _text(file: File, *, warns: bool) -> str:
    content, name = read_whole(file), display_name(file)
    if isinstance(content, str):
        return content
    return decode_text(with_whole_characters(content, name), name, warns=warns)


def _measured(recording: File) -> tuple[MediaClock, float]:
    """Its clock, and its length in seconds."""
    from pycasp.io import stream_blocks  # Its decoders are slow to import.

    with watch_media_clock() as clock:
        blocks = stream_blocks(recording, mono=False, progress=False)
        seconds = sum(len(samples) / rate for samples, rate in blocks)
    return clock, seconds
