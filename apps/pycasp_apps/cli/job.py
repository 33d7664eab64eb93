"""The work of `pycasp diarize` on one recording, as a function that another process can run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pycasp import Turn
from pycasp_apps.diarization import diarize
from pycasp_apps.transcripts import Transcript

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier


class Request(NamedTuple):
    source: Path | str
    transcript: Path | None
    speech: list[tuple[float, float]] | None


def diarize_file(
    request: Request,
    *,
    verifier: "Verifier | None",
    false_accept: float,
    format: str | None,
    **options: Any,
) -> tuple[list[Turn], str | None]:
    """The turns, and the text of any transcript with their speakers. Nothing is written.

    `options` are those of `diarize`.
    """
    path, transcript, speech = request
    words = None if transcript is None else Transcript(transcript)  # Its faults are told first.
    turns = diarize(path, speech=speech, **options)
    if verifier is not None:
        turns = verifier.name_turns(path, turns, false_accept=false_accept)
    return turns, None if words is None else words.label(turns, format=format)
