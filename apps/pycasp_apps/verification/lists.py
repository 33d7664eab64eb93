"""The lists of an evaluation. A path is relative to its list, and may hold spaces."""

import contextlib
import csv
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pycasp_apps.common.files import listed_lines, text_lines
from pycasp_apps.verification import names

_ANSWERS = {"target": True, "nontarget": False, "non-target": False}
# A name has spaces only if it is in quotes, or a tab follows it.
_NAME_AND_PATH = r'("[^"]+"|[^\t]+(?=\t)|\S+)\s+(\S.*?)'


class Trial(NamedTuple):
    speaker: str
    written: str
    """The path as the list has it."""
    path: Path
    is_target: bool


def read_background(file: Path) -> list[Path]:
    """Lines of `path`, which may be a folder."""
    return [_path(file, where, line) for where, line in _lines(file, 1)]


def read_enrolments(file: Path) -> dict[str, list[Path]]:
    """Lines of `speaker path`."""
    speakers: dict[str, list[Path]] = {}
    for where, line in _lines(file, 2):
        if not (fields := re.fullmatch(_NAME_AND_PATH, line)):
            raise ValueError(f"{where}: expected `speaker path`, but found {line[:100]!r}.")
        speakers.setdefault(_name(where, fields[1]), []).append(_path(file, where, fields[2]))
    return speakers


def read_trials(file: Path, speakers: Collection[str]) -> list[Trial]:
    """Lines of `speaker path target|nontarget`, of which there must be both kinds."""
    trials = []
    for where, line in _lines(file, 3):
        rest, answer = (line.rsplit(maxsplit=1) * 2)[:2]
        fields, is_target = (
            re.fullmatch(_NAME_AND_PATH, rest),
            _ANSWERS.get(answer.strip('"').lower()),
        )
        if not fields or is_target is None:
            raise ValueError(
                f"{where}: expected `speaker path target` or `speaker path nontarget`, "
                f"but found {line[:100]!r}."
            )
        if (speaker := _name(where, fields[1])) not in speakers:
            raise ValueError(f"{where}: {speaker!r} is not in the enrolment list. Add them to it.")
        trials.append(Trial(speaker, fields[2], _path(file, where, fields[2]), is_target))
    if len({trial.is_target for trial in trials}) < 2:
        raise ValueError(f"{file} needs both target and nontarget trials, to give an error rate.")
    return trials


def _lines(file: Path, n_columns: int) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is not blank or a comment."""
    if not (lines := list(listed_lines(text_lines(file), _folder(file)))):
        raise ValueError(f"{file} lists nothing. Put one recording on each line.")
    return ((f"{file}, line {n}", _with_tabs(file, line.strip(), n_columns)) for n, line in lines)


def _with_tabs(file: Path, line: str, n_columns: int) -> str:
    """A spreadsheet's semicolons or commas part the fields, unless they are in a file's name."""
    if not (marks := [mark for mark in ";," if mark in line]):
        return line
    plain = re.fullmatch(_NAME_AND_PATH + r"\s+\S+" * (n_columns == 3), line)
    if _found(file, plain[2] if plain and n_columns > 1 else line):
        return line
    for mark in marks:
        with contextlib.suppress(csv.Error):
            (cells,) = csv.reader([line.rstrip(mark)], delimiter=mark, skipinitialspace=True)
            if len(cells) == n_columns:
                return "\t".join(cell.strip() for cell in cells)
    return line


def _name(where: str, field: str) -> str:
    try:
        return names.checked(field.strip('"'))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _folder(file: Path) -> Path:
    return file.parent if file.is_file() else Path()  # A pipe lies in no folder of the user's.


def _found(file: Path, field: str) -> Path | None:
    plain = field.strip('"').replace("\\", "/")  # Windows adds quotes, and a Mac splits accents.
    for spelling in (field, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))):
        path = _folder(file) / os.fsdecode(
            spelling.encode()
        )  # The list's own bytes, in any locale.
        if os.path.lexists(path):
            return path
    return None


def _path(file: Path, where: str, field: str) -> Path:
    if field.strip('"') and (path := _found(file, field)):
        return path
    raise FileNotFoundError(
        f"{where}: there is no file {field[:200]!r}. A path is relative to the list's own folder."
    )
