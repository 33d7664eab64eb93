"""The list of labelled clips: a CSV file, as people save one from a spreadsheet."""

import csv
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pycasp_apps.common.files import text_lines
from pycasp_apps.events.model import NONE

COLUMNS = "path", "label", "fold"
_DELIMITERS = ",;\t|"


class Clip(NamedTuple):
    path: Path
    label: str
    fold: str
    """Empty if the list has none."""


def read_labels(file: Path, missing: Callable[[Path, Exception], None]) -> list[Clip]:
    """The clips in the order of their paths, each once. `missing` is told of those not there."""
    clips: dict[Path, tuple[int, Clip]] = {}
    spellings = {NONE: NONE}  # Labels that differ only in case are one, as it is first written.
    absent: list[tuple[Path, Exception]] = []
    rows = list(_rows(file))
    has_folds = any(fold for *_, fold in rows)
    for number, written, label, fold in rows:
        where = f"{file}, line {number}"
        for name, value in zip(COLUMNS, (written, label, fold or not has_folds), strict=True):
            if not value:
                raise ValueError(f"{where}: the {name} is empty. Fill it in, or delete the row.")
        label = " ".join(unicodedata.normalize("NFC", label).split())
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise ValueError(f"{where}: the label {label!r} has a control character. Retype it.")
        label = spellings.setdefault(label.casefold(), label)
        clip = Clip(_path(file, written), label, _fold(fold))
        first, earlier = clips.setdefault(clip.path, (number, clip))
        if earlier != clip:
            raise ValueError(
                f"{where}: {written} has another label or fold on line {first}. Keep one of them."
            )
        if first == number and not os.path.lexists(clip.path):
            advice = "A path is relative to the list's own folder."
            error = FileNotFoundError(f"{where}: there is no file {clip.path}. {advice}")
            absent.append((clip.path, error))
    if not clips:
        raise ValueError(f"{file} lists no clips. Put one on each row, below the header.")
    if len(absent) == len(clips):
        raise absent[0][1]
    for path, cause in absent:
        missing(path, cause)
        del clips[path]
    return [clips[path][1] for path in sorted(clips)]


def _rows(file: Path) -> Iterator[tuple[int, str, str, str]]:
    """(line, path, label, fold) for each row below the header that is not blank."""
    lines = [line for _, line in text_lines(file)]
    skipped, delimiter, header = _header(file, lines)
    places = [header.index(name) if name in header else len(header) for name in COLUMNS]
    reader = csv.reader(
        (f"{line}\n" for line in lines[skipped:]), delimiter=delimiter, skipinitialspace=True
    )
    number = skipped + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(header) + 1)
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header. Quote any with {delimiter!r}")
            path, label, fold = (cells[place] for place in places)
            if "\n" in path + label + fold or (len(row) < len(header) and "\n" in "".join(row)):
                raise csv.Error("a quotation mark is not closed. Close it, or remove it")
            is_header = (path.casefold(), label.casefold()) == COLUMNS[:2]  # Of a joined list.
            if any(cells) and not is_header:
                yield number, path, label, fold
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file}, line {number}: {error}.") from None


def _header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its cells."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = [cell.strip().strip('"').strip().casefold() for cell in line.split(delimiter)]
            if "path" in cells and "label" in cells:
                if twice := [name for name in COLUMNS if cells.count(name) > 1]:
                    raise ValueError(
                        f"{file}, line {number}: two columns are called {twice[0]}. Rename one."
                    )
                return number, delimiter, cells
    first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, ""))
    raise ValueError(
        f"{file}, line {first[0]}: expected a header with the columns path and label, here or "
        f"further down, but found {first[1][:100]!r}."
    )


def _fold(written: str) -> str:
    """A spreadsheet may write 1 as 1.0."""
    try:
        return repr(float(written)).removesuffix(".0")
    except ValueError:
        return written.casefold()


def _path(file: Path, written: str) -> Path:
    """Windows writes backslashes, and a Mac splits accents from their letters."""
    folder = file.parent if file.is_file() else Path()  # A pipe lies in no folder of the user's.
    plain = written.replace("\\", "/")
    spellings = written, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))
    paths = [folder / os.fsdecode(spelling.encode()) for spelling in spellings]
    return next(filter(os.path.lexists, paths), paths[0])
