"""What the applications need of files of turns, besides `read_turns` and `write_turns`."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pycasp import PyCASPWarning, Turn, read_turns
from pycasp.io import (
    TURN_ENDINGS,
    Clock,
    Recordings,
    holds_turns,
    holds_words,
    one_word,
    read_text,
)

# JOINED from clock.py:
# Turns that know how their recording was read: its clock, and which of its microphones.


class TimedTurns(list[Turn]):
    clock: Clock | None
    """How the recording's times differ from a count of its samples."""
    microphones: Sequence[Any] = ()
    """Those that were heard, if not just the main track's mix."""


def with_clock(
    turns: list[Turn], clock: Clock | None, microphones: Sequence[Any] = ()
) -> list[Turn]:
    """For nearly all recordings there is nothing to know, and the list stays a plain one."""
    if not clock and not microphones:
        return turns
    timed = TimedTurns(turns)
    timed.clock, timed.microphones = clock, microphones
    return timed


def clock_of(turns: Iterable[Turn]) -> Clock | None:
    return turns.clock if isinstance(turns, TimedTurns) else None


def microphones_of(turns: Iterable[Turn]) -> Sequence[Any]:
    return turns.microphones if isinstance(turns, TimedTurns) else ()


# JOINED from turn_files.py:
# What the applications need of files of turns, besides `read_turns` and `write_turns`.

# The endings that only files of turns have, and those that notes and transcripts have too.
_OURS, _ANYONES = (".rttm", ".textgrid", ".eaf"), (".txt", ".csv", ".tsv", ".json", ".jsonl")
_COPY = re.compile(r"(.+)\.copy(\.\d+)?")


def turn_files(folder: Path) -> dict[Path, Recordings]:
    if not (found := any_turn_files(folder)):
        raise ValueError(f"There are no files of turns in the folder {folder}.")
    return found


def any_turn_files(folder: Path) -> dict[Path, Recordings]:
    """The files of turns in a folder and below it. Notes beside them are left out.

    A recording's turns are often there in two formats. Then the newer file is taken. A transcript
    with speakers, such as talk.words.tsv, is taken only if there is no plain file of turns for it.
    """
    plain, worded = dict[Path, list[Path]](), list[Path]()
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or path.suffix.lower() not in (*_OURS, *_ANYONES) or not path.is_file():
            continue
        if path.suffix.lower() in _OURS:
            plain.setdefault(path.with_suffix(""), []).append(path)
        elif holds_words(text := read_text(path)):
            worded.append(path)
        elif holds_turns(text):
            plain.setdefault(path.with_suffix(""), []).append(path)
    has_plain = set(plain)
    for path in worded:
        if not has_plain & {base := path.with_suffix(""), base.with_suffix("")}:
            plain.setdefault(base, []).append(path)

    found: dict[Path, Recordings] = {}
    for base, paths in sorted(plain.items()):
        if (original := original_of(base.name)) and base.with_name(original) in plain:
            message = (
                f"Leaving out {paths[0]}, a second version that a review saved. To count it in "
                "place of the first, move the first away."
            )
            warnings.warn(message, PyCASPWarning, stacklevel=2)
            continue
        newest, *older = sorted(paths, key=lambda path: -path.stat().st_mtime_ns)
        for path in older:
            message = f"Taking {newest}, and not the older {path.name}."
            warnings.warn(message, PyCASPWarning, stacklevel=2)
        found[newest] = read_turns(newest)
    return found


def original_of(stem: str) -> str | None:
    """If a review's copy has this stem, that of the file beside which it was saved."""
    copied = _COPY.fullmatch(stem)
    return copied[1] if copied else None


def turns_beside(recording: Path) -> list[Path]:
    """The files of turns that are named like it, the newest first."""
    beside = (recording.with_suffix(ending) for ending in TURN_ENDINGS.values())
    found = [path for path in beside if path.is_file() and holds_turns(read_text(path))]
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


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
