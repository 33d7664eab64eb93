"""The work of `pycasp diarize` on one recording, as a function that another process can run."""

from pathlib import Path
from typing import Any, NamedTuple

from pycasp import Turn
from pycasp_apps.diarization import diarize
from pycasp_apps.transcripts import Transcript


class Request(NamedTuple):
    source: Path | str
    transcript: Path | None
    speech: list[tuple[float, float]] | None


def diarize_file(
    request: Request, *, known: Path | None, format: str | None, **options: Any
) -> tuple[list[Turn], str | None]:
    """The turns, and the text of any transcript with their speakers. Nothing is written.

    `options` are those of `diarize`.
    """
    path, transcript, speech = request
    words = None if transcript is None else Transcript(transcript)  # Its faults are told first.
    turns = diarize(path, speech=speech, **options)
    if known is not None:
        from pycasp_apps.verification import Speakers

        turns = Speakers(known).name_turns(path, turns)
    return turns, None if words is None else words.label(turns, format=format)
