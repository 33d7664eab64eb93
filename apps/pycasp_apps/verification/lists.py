"""The lists of an evaluation. A path is relative to its list, and may hold spaces."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pycasp.io import Listed, excerpt, locate, read_list
from pycasp_apps.verification import names

_ANSWERS = {"target": True, "nontarget": False, "non-target": False}


class Trial(NamedTuple):
    speaker: str
    written: str
    """The path as the list has it."""
    path: Path
    is_target: bool


def read_background(file: Path) -> list[Path]:
    """Lines of `path`, which may be a folder."""
    return [_path(file, row, 0) for row in _rows(file, "path")]


def read_enrolments(file: Path) -> dict[str, list[Path]]:
    """Lines of `speaker path`."""
    speakers: dict[str, list[Path]] = {}
    for row in _rows(file, "speaker path"):
        speakers.setdefault(_speaker(row), []).append(_path(file, row, 1))
    return speakers


def read_trials(file: Path, speakers: Collection[str]) -> list[Trial]:
    """Lines of `speaker path target|nontarget`. `Ann_Lee` may stand for `Ann Lee`."""
    trials, layout = [], "speaker path target|nontarget"
    whole = names.by_word(speakers)
    for row in _rows(file, layout):
        if (is_target := _ANSWERS.get(row.cells[2].lower())) is None:
            raise _unexpected(row, layout)
        if (speaker := whole.get(speaker := _speaker(row), speaker)) not in speakers:
            raise ValueError(f"{row.line.where}: {speaker!r} is not enrolled. Enrol them first.")
        trials.append(Trial(speaker, row.cells[1], _path(file, row, 1), is_target))
    return trials


def _rows(file: Path, layout: str) -> Iterator[Listed]:
    columns = layout.split()
    before = columns.index("path")
    if not (rows := read_list(file, before=before, after=len(columns) - before - 1)):
        raise ValueError(f"{file} lists nothing. Put one recording on each line.")
    for row in rows:
        if len(row.cells) != len(columns):
            raise _unexpected(row, layout)
        yield row


def _unexpected(row: Listed, layout: str) -> ValueError:
    return ValueError(f"{row.line.where}: expected `{layout}`, but found {excerpt(row.line.text)}.")


def _speaker(row: Listed) -> str:
    try:
        return names.checked(row.cells[0])
    except ValueError as error:
        raise ValueError(f"{row.line.where}: {error}") from None


def _path(file: Path, row: Listed, column: int) -> Path:
    written = row.cells[column]
    if written and os.path.lexists(path := locate(file, written)):
        return Path(path)
    raise FileNotFoundError(
        f"{row.line.where}: there is no file {excerpt(written)}. A path is relative to the list's "
        "own folder."
    )
