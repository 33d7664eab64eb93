"""Recommendations as a table, as JSON and as a playlist."""

import os
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pycasp_apps.cli import outputs

if TYPE_CHECKING:
    from pycasp_apps.music import Recommendation


def table(songs: "Sequence[Recommendation]") -> str:
    from pycasp_apps.common.text import printable

    if not songs:
        return ""
    rows = [("Score", "Artist", "Title", "Path")]
    for song in songs:
        rows.append((f"{song.score:5.2f}", song.artist, song.title, printable(_short(song))))
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    padded = (
        (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
    return "".join("  ".join(cells).rstrip() + "\n" for cells in padded)


def json_array(songs: "Sequence[Recommendation]") -> str:
    rows = [
        vars(s) | {"path": str(s.path), "score": round(s.score, 4), "seconds": round(s.seconds, 2)}
        for s in songs
    ]
    return outputs.json_array(rows)


def m3u(songs: "Sequence[Recommendation]") -> bytes:
    """With absolute paths, so that it plays wherever it is saved."""
    lines = [b"#EXTM3U"]
    for song in songs:
        name = " - ".join(filter(None, [song.artist, song.title]))
        path = os.fsencode(song.path)
        lines.append(f"#EXTINF:{song.seconds:.0f},{name}".encode())
        lines.append(path if path.splitlines() == [path] else song.path.as_uri().encode())
    return b"\n".join([*lines, b""])


def _short(song: "Recommendation") -> str:
    here = song.path.cwd()
    return str(song.path.relative_to(here) if song.path.is_relative_to(here) else song.path)


def _width(text: str) -> int:
    """In a terminal's columns."""
    spacing = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)
