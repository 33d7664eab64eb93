"""Songs and their covers, in forms that every browser takes."""

import functools
import hashlib
import threading
from pathlib import Path

import av

from pycasp.io import Stamp, replacing, stamp, stream_audio
from pycasp_apps.common import audio_files
from pycasp_apps.common.audio_files import AudioStream
from pycasp_apps.music import tags

_SONGS_KEPT, _COVERS_KEPT = 8, 512
_MONO_RATE = 44100
_COVER_PIXELS, _MAX_PIXELS = 256, 50_000_000


class Converter:
    """Keeps the latest few songs in a folder as FLAC, whole, so that a player can seek in them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._kept: dict[Path, None] = {}  # The last is the one that was used last.

    def flac(self, song: Path) -> Path:
        path = (
            self._folder / f"{hashlib.sha256(ascii((song, stamp(song))).encode()).hexdigest()}.flac"
        )
        with self._lock:
            if path not in self._kept:
                try:
                    _write(path, audio_files.read(song))
                except ValueError:  # Its rate or its channels change, or are beyond FLAC.
                    _write(path, AudioStream(_MONO_RATE, 1, None, stream_audio(song, _MONO_RATE)))
            self._kept.pop(path, None)
            self._kept[path] = None
            for old in list(self._kept)[:-_SONGS_KEPT]:
                del self._kept[old]
                old.unlink(missing_ok=True)
        return path


def _write(path: Path, sound: AudioStream) -> None:
    with replacing(path) as file, audio_files.writing(file, path, sound) as write:
        for block in sound.blocks:
            write(block)


def cover(song: Path) -> bytes | None:
    """A small JPEG. It is made afresh, so nothing of the file's own reaches the browser."""
    return _cover(song, stamp(song), song.parent.stat().st_mtime_ns)


@functools.lru_cache(_COVERS_KEPT)
def _cover(song: Path, *stamps: Stamp | int | None) -> bytes | None:
    if not (picture := tags.cover(song)):
        return None
    decoder = av.VideoCodecContext.create("png" if picture.startswith(b"\x89PNG") else "mjpeg", "r")
    decoder.options = {"max_pixels": str(_MAX_PIXELS)}
    try:
        frame, *_ = decoder.decode(av.Packet(picture)) + decoder.decode(None)
    except ValueError:  # FFmpeg's for damage, and ours for no frame.
        return None
    encoder = av.VideoCodecContext.create("mjpeg", "w")
    scale = min(_COVER_PIXELS / max(frame.width, frame.height), 1)
    encoder.width, encoder.height = (max(round(n * scale), 1) for n in (frame.width, frame.height))
    encoder.pix_fmt, encoder.qmax = "yuvj420p", 4
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))
