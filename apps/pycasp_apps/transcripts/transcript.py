"""A transcript in any format, and writing it with speakers in its own format or in another."""

import html
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pycasp import PyCASPWarning, Turn
from pycasp.io import (
    File,
    MediaClock,
    display_name,
    is_path_or_file,
    printable,
    read_text,
    watch_media_clock,
)
from pycasp_apps.common.turns import clock_of
from pycasp_apps.transcripts.attribution import attribute, check_times, on_transcript_clock
from pycasp_apps.transcripts.cues import Part, continues_word, ends_sentence, join_lines, timestamp
from pycasp_apps.transcripts.subtitles import Subtitles, as_srt_text, labelled, timing_line
from pycasp_apps.transcripts.whisper import WhisperJSON, dump_json, with_whole_characters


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

        `format` is `"srt"`, `"vtt"`, `"json"` or `"txt"`. By default it is the transcript's own.
        Then only the speakers are added, and cues are split where the speaker changes.

        Whisper's times leave out a late start and any gaps in the sound. The list that `diarize`
        returns carries what is needed to correct for that. For turns from anywhere else, pass their
        `recording`.

        Raises ValueError if the transcript's times lie outside the turns, as they do when they are
        a timecode, in milliseconds or of another recording.
        """
        if format is not None and format not in _WRITERS:
            formats = ", ".join(_WRITERS)
            raise ValueError(f"format must be one of {formats} or None, not {format!r}.")
        clock, seconds = (clock_of(turns), None) if recording is None else _measure(recording)
        cues = self._document.cues
        timeline, _ = on_transcript_clock(list(turns), clock, cues)
        if timeline:
            check_times(cues, timeline, seconds, self._name)
        parts = attribute(cues, timeline)
        if format is None or format == self.format:
            return self._document.write(parts)
        return _WRITERS[format](_in_phrases(parts))


def phrases(
    transcript: Transcript, turns: list[Turn]
) -> list[tuple[float, float, str, str | None]]:
    """Each phrase's start, end, text and speaker, with times on the recording's own clock.

    The turns may be in the middle of an edit, so the transcript need not lie within them.
    """
    cues, clock = transcript._document.cues, clock_of(turns)
    timeline, is_decoded = on_transcript_clock(turns, clock, cues)
    parts = _in_phrases(attribute(cues, timeline))
    if clock and is_decoded:
        convert = clock.to_file_time
        parts = [p._replace(start=convert(p.start), end=convert(p.end)) for p in parts]
    return [part[:4] for part in parts]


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


def _measure(recording: File) -> tuple[MediaClock, float]:
    """Decode a recording to find its clock, and its length in seconds."""
    from pycasp.io import stream_blocks  # Its decoders are slow to import.

    with watch_media_clock() as clock:
        seconds = sum(len(samples) / rate for samples, rate in stream_blocks(recording))
    return clock, seconds


# Writing another format than the transcript's own, from words, times and speakers alone

# Two lines of 42 characters is the usual limit of a subtitle.
_SUBTITLE_CHARACTERS = 84
# A longer silence between two words ends a subtitle, and a word is seldom longer.
_PAUSE_SECONDS = 1.0
# In plain text, a long turn begins a new paragraph at the first sentence after this length.
_PARAGRAPH_CHARACTERS = 600


def _write_srt(parts: Sequence[Part]) -> str:
    blocks = []
    for number, part in enumerate(parts, 1):
        text = labelled(as_srt_text(part.text), part.speaker, "srt")
        blocks.append(f"{number}\n{timing_line(part, 'srt')}\n{text}\n\n")
    return "".join(blocks)


def _write_vtt(parts: Sequence[Part]) -> str:
    blocks = ["WEBVTT"]
    for part in parts:
        text = labelled(html.escape(part.text, quote=False), part.speaker, "vtt")
        blocks.append(f"{timing_line(part, 'vtt')}\n{text}")
    return "\n\n".join(blocks) + "\n\n"


def _write_json(parts: Sequence[Part]) -> str:
    segments = [
        {"id": n, "start": start, "end": end, "text": join_lines([text]), "speaker": speaker}
        for n, (start, end, text, speaker, *_) in enumerate(parts)
    ]
    return dump_json({"text": join_lines(part.text for part in parts), "segments": segments})


def _write_txt(parts: Sequence[Part]) -> str:
    def is_full(run: list[Part], _: Part) -> bool:
        return ends_sentence(run[-1].text) and _length(run) > _PARAGRAPH_CHARACTERS

    hours = any(part.start >= 3600 for part in parts)
    paragraphs = []
    for run in _runs(parts, is_full):
        clock = timestamp(run[0].start, ".", hours=hours).partition(".")[0]
        name = f"{printable(join_lines([run[0].speaker]))}: " if run[0].speaker else ""
        paragraphs.append(f"[{clock}] {name}{join_lines(part.text for part in run)}\n")
    return "\n".join(paragraphs)


_WRITERS = {"srt": _write_srt, "vtt": _write_vtt, "json": _write_json, "txt": _write_txt}


def _in_phrases(by_cue: Sequence[Sequence[Part]]) -> list[Part]:
    """The parts that have text, trimmed. If each is a single word, they are made into phrases."""

    def is_full(run: list[Part], word: Part) -> bool:
        return (
            ends_sentence(run[-1].text)
            or _length([*run, word]) > _SUBTITLE_CHARACTERS
            or word.start - run[-1].end > _PAUSE_SECONDS
        ) and not (are_spaced and continues_word(run[-1].text, word.text))

    parts = [part for of_cue in by_cue for part in of_cue if part.text.strip()]
    n_brief = sum(part.end - part.start < _PAUSE_SECONDS for part in parts)
    if 2 * n_brief > len(parts) and all(len(part.text.split()) == 1 for part in parts):
        # Where words bring their own spaces, one without any is the rest of the word before.
        are_spaced = any(part.text != part.text.strip() for part in parts[1:])
        glue = "".join if are_spaced else join_lines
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
    """Runs of one speaker's parts. A run ends early if `is_full(run, next_part)`."""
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
