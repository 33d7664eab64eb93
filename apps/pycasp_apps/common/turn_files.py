"""What the applications need of files of turns, besides `read_turns` and `write_turns`."""

import unicodedata
import warnings
from pathlib import Path

from pycasp import PyCASPWarning, Turn, read_turns
from pycasp.io.rttm import Recordings, seconds_in
from pycasp.io.turns import (
    ENDINGS,
    FOR_ONE_RECORDING,
    checked_turn,
    format_named_by,
    format_of,
    format_turns,
    holds_turns,
    json_rows,
    media_in,
    parse_turns,
    read_regions,
)
from pycasp_apps.common.ids import one_word
from pycasp_apps.common.text import read_text

__all__ = [
    "ENDINGS",
    "FOR_ONE_RECORDING",
    "Recordings",
    "any_turn_files",
    "checked_turn",
    "format_named_by",
    "format_of",
    "format_turns",
    "holds_turns",
    "id_of",
    "json_rows",
    "media_in",
    "parse_turns",
    "read_regions",
    "seconds_in",
    "turn_files",
    "turns_of",
]


def turn_files(folder: Path) -> dict[Path, Recordings]:
    if not (found := any_turn_files(folder)):
        raise ValueError(f"There are no files of turns in the folder {folder}.")
    return found


def any_turn_files(folder: Path) -> dict[Path, Recordings]:
    """The files of turns in a folder and below it. Transcripts and notes beside them are left out.

    A recording's turns are often there in two formats. Then the newer file is taken.
    """
    found: dict[Path, Recordings] = {}
    endings = {ending.lower(): format for format, ending in ENDINGS.items()}
    paths = (p for p in folder.rglob("*") if p.suffix.lower() in endings and p.is_file())
    for path in sorted(paths, key=lambda p: (p.with_suffix(""), -p.stat().st_mtime_ns, p)):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        text = read_text(path)
        if path.suffix.lower() in (".txt", ".csv", ".json") and not holds_turns(text):
            continue
        if newer := [other for other in found if other.with_suffix("") == path.with_suffix("")]:
            message = f"Taking {newer[0]}, and not the older {path.name}."
            warnings.warn(message, PyCASPWarning, stacklevel=2)
        else:
            found[path] = parse_turns(text, str(path))
    return found


def turns_of(recording: Path, file: Path) -> list[Turn]:
    recordings = read_turns(file)
    return recordings.get(id_of(recording, recordings, file), [])


def id_of(recording: Path, recordings: Recordings, file: Path) -> str:
    """The id under which a file of turns has this recording, or would have it if it is empty."""
    own = one_word(recording.stem)
    for id in recordings:
        if _composed(id) in (_composed(own), _composed(recording.name)):
            return id
    if len(recordings) > 1:
        raise ValueError(f"{file} has no turns whose id is {own}. Add them, or correct the id.")
    only = next(iter(recordings), own)
    if only not in (own, one_word(file.stem)):
        message = f"Taking {only} in {file} to be the recording {recording}."
        warnings.warn(message, PyCASPWarning, stacklevel=2)
    return only


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", one_word(name))
