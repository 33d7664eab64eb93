"""Kaldi's scripts: lines of `key archive:offset`, which say where each utterance's matrix lies."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pycasp.io import ark
from pycasp.io.binary import bytes_left, open_regular
from pycasp.io.tables import filled_lines
from pycasp.io.text import decode_text, excerpt, read_text
from pycasp.io.utterances import Reader, Utterances

# A range of rows, and perhaps of columns, may follow. It includes both ends, and ":" is all.
_RANGE = r"\d{1,18}:\d{1,18}|:"
_LINE = re.compile(
    r"(?P<key>\S+)\s+(?P<file>[^\s\0](?:[^\0]*?[^\s\0])??)(?::(?P<offset>\d{1,18}))?"
    rf"(?:\[(?P<rows>{_RANGE})(?:,(?P<columns>{_RANGE}))?\])?"
)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_MAX_LINE = 8192
_ROWS_FORGIVEN = 3  # Kaldi lets a range overshoot, as ranges are made from rounded times.


def recognises(head: bytes, path: Path) -> bool:
    """Whether this is text, and its first line a command or the place of a matrix."""
    if b"\0\0" in head:  # As in the header of nearly any audio.
        return False
    try:
        text = decode_text(head, str(path)).strip()
    except ValueError:
        return False
    line = None if _CONTROL.search(text) else _LINE.fullmatch(re.split("[\r\n]", text)[0].strip())
    if line is None:
        return False
    if line["file"].endswith("|") or (line["offset"] and re.search("[./]", line["file"])):
        return True
    with contextlib.suppress(OSError), open_regular(_find(line["file"], path)) as file:
        file.seek(min(int(line["offset"] or 0), bytes_left(file)))
        return ark.starts_matrix(file.read(64))
    return False


def read(path: Path) -> Utterances:
    return Utterances(_entries(path))


def _entries(path: Path) -> Iterator[tuple[str, Reader]]:
    archives: dict[str, tuple[Path, int]] = {}
    for row in filled_lines(read_text(path), str(path)):
        where = f"{row.where}:"
        line = _parse(row.text.strip(), where)
        if line["file"] not in archives:
            archives[line["file"]] = _measure(_find(line["file"], path), where)
        (archive, size), offset = archives[line["file"]], int(line["offset"] or 0)
        if offset >= size:
            raise ValueError(
                f"{where} {archive} has only {size:,} bytes. It is cut short, or the script "
                "was made for another version of it."
            )
        yield line["key"], partial(_frames, archive, offset, where, *line.groups()[-2:])


def _parse(text: str, where: str) -> re.Match[str]:
    if text.endswith("|"):
        raise ValueError(
            f"{where} this is a command, and PyCASP runs none. Write the features to an archive "
            "first, as with copy-feats scp:feats.scp ark:feats.ark."
        )
    if len(text) > _MAX_LINE or not (line := _LINE.fullmatch(text)):
        raise ValueError(f"{where} expected `key archive:offset`, not {excerpt(text)}.")
    return line


def _find(name: str, script: Path) -> Path:
    """Beside the script, or else from the working folder, which is Kaldi's own rule."""
    beside = script.parent / name
    return Path(name).absolute() if not beside.exists() and Path(name).exists() else beside


def _measure(archive: Path, where: str) -> tuple[Path, int]:
    try:
        with open_regular(archive) as file:
            return archive, bytes_left(file)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{where} there is no {archive}. Give its whole path, or one from the script's folder "
            "or the working folder."
        ) from None


def _frames(
    archive: Path, offset: int, where: str, rows: str | None, columns: str | None
) -> NDArray[Any]:
    matrix = ark.read_matrix(archive, offset, f"{where} {archive}")
    n_rows, n_columns = matrix.shape
    return matrix[_slice(rows, n_rows, _ROWS_FORGIVEN, where), _slice(columns, n_columns, 0, where)]


def _slice(text: str | None, length: int, forgiven: int, where: str) -> slice:
    if text is None or text == ":":
        return slice(None)
    first, last = map(int, text.split(":"))
    if not (first <= last < length + forgiven and first < length):
        raise ValueError(f"{where} the range {text} does not lie within 0:{length - 1}.")
    return slice(first, last + 1)
