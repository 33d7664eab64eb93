"""Playlists in the extended M3U format."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    place: Path | str
    """An absolute path, so that the list plays wherever it is saved, or else a web address."""
    artist: str
    title: str
    seconds: float


def m3u(entries: Iterable[Entry]) -> bytes:
    lines = [b"#EXTM3U"]
    for place, artist, title, seconds in entries:
        lines.append(f"#EXTINF:{seconds:.0f},{' - '.join(filter(None, [artist, title]))}".encode())
        line = os.fsencode(place)
        lines.append(line if line.splitlines() == [line] else Path(place).as_uri().encode())
    return b"\n".join([*lines, b""])
