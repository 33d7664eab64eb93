"""The list of labelled clips: a CSV file, as people save one from a spreadsheet."""

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pycasp_apps.common.text import locate, named_columns, read_text
from pycasp_apps.events.model import NONE

COLUMNS = "path", "label", "fold"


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
    rows = list(named_columns(read_text(file), str(file), COLUMNS[:2], optional=COLUMNS[2:]))
    has_folds = any(fold for _, (*_, fold) in rows)
    for line, (written, label, fold) in rows:
        where, number = line.where, line.number
        for name, value in zip(COLUMNS, (written, label, fold or not has_folds), strict=True):
            if not value:
                raise ValueError(f"{where}: the {name} is empty. Fill it in, or delete the row.")
        label = " ".join(unicodedata.normalize("NFC", label).split())
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise ValueError(f"{where}: the label {label!r} has a control character. Retype it.")
        label = spellings.setdefault(label.casefold(), label)
        clip = Clip(Path(locate(file, written)), label, _fold(fold))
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


def _fold(written: str) -> str:
    """A spreadsheet may write 1 as 1.0 or 1,0."""
    try:
        return repr(float(written.replace(",", "."))).removesuffix(".0")
    except ValueError:
        return written.casefold()
