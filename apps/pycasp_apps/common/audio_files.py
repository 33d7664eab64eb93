"""Reading and writing sound a block at a time, with its own rate and all its channels."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from pycasp.io import stream_blocks

Samples = NDArray[np.float32]

FORMATS = {
    ".wav": ("WAV", None),
    ".flac": ("FLAC", None),
    ".aiff": ("AIFF", None),
    ".aif": ("AIFF", None),
    ".caf": ("CAF", None),
    ".w64": ("W64", None),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
}
"""By the file's ending: libsndfile's format, and its codec if there is no choice."""

_MAX_AMPLITUDE = 1e9  # Far beyond full scale, and its power still fits in float32.
_MAX_BYTES = {"WAV": 1 << 32, "AIFF": 1 << 31}  # What their headers can count.
_DEEP = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")


class AudioStream(NamedTuple):
    rate: int
    n_channels: int
    subtype: str | None
    """libsndfile's name for how its samples are stored."""
    blocks: Iterator[Samples]


def read(path: Path, track: int | None = None) -> AudioStream:
    blocks = stream_blocks(path, mono=False, progress=sys.stderr.isatty(), track=track)
    if (first := next(blocks, None)) is None:
        raise ValueError(f"{path} holds no sound.")
    form, subtype = (first[1], first[0].shape[1]), None
    if path.is_file():  # A pipe cannot be read twice.
        with contextlib.suppress(soundfile.LibsndfileError), path.open("rb") as file:
            subtype = soundfile.info(os.dup(file.fileno())).subtype

    def steady() -> Iterator[Samples]:
        for samples, rate in itertools.chain([first], blocks):
            if (rate, samples.shape[1]) != form:
                raise ValueError(f"{path} changes its rate or its channels. Convert it to WAV.")
            yield samples.clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)

    return AudioStream(*form, subtype, steady())


@contextlib.contextmanager
def writing(file: BinaryIO, path: Path, like: AudioStream) -> Iterator[Callable[[Samples], None]]:
    """Gives a function that adds a block. The format is the one that the ending of `path` names."""
    kind, subtype = FORMATS[path.suffix.lower()]
    if subtype is None:
        wanted = [like.subtype, "PCM_24"] if like.subtype in _DEEP else []
        subtype = next((s for s in wanted if soundfile.check_format(kind, s)), "PCM_16")
    try:
        form = like.rate, like.n_channels, subtype
        with soundfile.SoundFile(os.dup(file.fileno()), "w", *form, format=kind) as sound:
            yield sound.write
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"Cannot write {path}, at {like.rate} Hz with channels: {like.n_channels} "
            f"({error.error_string.rstrip('.')}). Check for room on the disk, or write a .wav."
        ) from error
    if os.fstat(file.fileno()).st_size >= _MAX_BYTES.get(kind, np.inf):
        raise ValueError(f"The sound is too long for {path}. Write a .flac or a .w64 instead.")
