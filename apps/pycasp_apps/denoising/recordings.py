"""Reading and writing sound a block at a time, with its own rate and all its channels."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
import soundfile
from tqdm import tqdm

from pycasp import PyCASPWarning
from pycasp_apps.denoising.spectra import Samples
from pycasp_apps.files import replacing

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

_BLOCK = 1 << 15
_LOUDEST = 1e9  # Far beyond full scale, and its power still fits in float32.
_MOST_BYTES = {"WAV": 1 << 32, "AIFF": 1 << 31}  # What their headers can count.
_DEEP = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")


class Recording(NamedTuple):
    rate: int
    n_channels: int
    subtype: str | None
    """libsndfile's name for how its samples are stored."""
    blocks: Iterator[Samples]
    n_samples: int | None
    """As far as its header knows."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Recording]:
    """Raises ValueError, now or when the blocks are read, unless all of the sound can be."""
    with path.open("rb", buffering=0) as file, contextlib.ExitStack() as stack:
        if not file.seekable():
            raise ValueError(f"{path} is a pipe. Save the sound in a file first.")
        recording = _with_libsndfile(file, stack) or _with_ffmpeg(file, path, stack)
        yield recording._replace(blocks=_checked(recording.blocks, path))


def write(path: Path, blocks: Iterable[Samples], like: Recording) -> None:
    """In the format that the ending names. The file is either complete or untouched."""
    kind, subtype = FORMATS[path.suffix.lower()]
    if subtype is None:
        wanted = [like.subtype, "PCM_24"] if like.subtype in _DEEP else []
        subtype = next((s for s in wanted if soundfile.check_format(kind, s)), "PCM_16")
    bar = tqdm(total=like.n_samples, unit="sample", unit_scale=True, leave=False, disable=None)
    with bar, replacing(path) as file:
        try:
            form = like.rate, like.n_channels, subtype
            with soundfile.SoundFile(os.dup(file.fileno()), "w", *form, format=kind) as sound:
                for block in blocks:
                    sound.write(block)
                    bar.update(len(block))
        except soundfile.LibsndfileError as error:
            raise ValueError(
                f"Cannot write {path}, at {like.rate} Hz with channels: {like.n_channels} "
                f"({error.error_string.rstrip('.')}). Check for room on the disk, or write a .wav."
            ) from error
        if os.fstat(file.fileno()).st_size >= _MOST_BYTES.get(kind, np.inf):
            raise ValueError(f"The sound is too long for {path}. Write a .flac or a .w64 instead.")


def _with_libsndfile(file: BinaryIO, stack: contextlib.ExitStack) -> Recording | None:
    """It guesses the length of an MP3, and believes a header that a recorder left at 0."""
    if file.read(4) in (
        b"RIFF",
        b"RIFX",
        b"RF64",
        b"riff",
        b"FORM",
        b"NIST",
        b"caff",
        b"fLaC",
        b"OggS",
    ):
        file.seek(0)
        with contextlib.suppress(soundfile.LibsndfileError):
            sound = stack.enter_context(soundfile.SoundFile(os.dup(file.fileno())))
            if 0 < sound.frames < 1 << 62:
                reads = (sound.read(_BLOCK, "float32", always_2d=True) for _ in itertools.count())
                blocks = itertools.takewhile(len, reads)
                return Recording(
                    sound.samplerate, sound.channels, sound.subtype, blocks, sound.frames
                )
    file.seek(0)
    return None


def _with_ffmpeg(file: BinaryIO, path: Path, stack: contextlib.ExitStack) -> Recording:
    try:  # With no protocols, a playlist cannot make FFmpeg open other files or the network.
        container = stack.enter_context(av.open(file, "r", options={"protocol_whitelist": "none"}))
        stream = container.streams.best("audio")
        frames = container.decode(stream) if isinstance(stream, av.AudioStream) else iter([])
        first = next(frames, None)
    except av.FFmpegError as error:
        raise ValueError(
            f"{path} is not audio or video in a known format, or is damaged ({error.strerror})."
        ) from error
    if first is None:
        raise ValueError(f"{path} holds no sound.")
    rate, n_channels = first.sample_rate, first.layout.nb_channels

    def blocks() -> Iterator[Samples]:
        packer = av.AudioResampler("flt")
        for frame in itertools.chain([first], frames):
            if (frame.sample_rate, frame.layout.nb_channels) != (rate, n_channels):
                raise ValueError(f"{path} changes its rate or its channels. Convert it to WAV.")
            yield from (
                each.to_ndarray().reshape(-1, n_channels) for each in packer.resample(frame)
            )

    n_samples = container.duration and container.duration * rate // av.time_base
    return Recording(rate, n_channels, None, blocks(), n_samples)


def _checked(blocks: Iterator[Samples], path: Path) -> Iterator[Samples]:
    has_warned = False
    try:
        for block in blocks:
            if not (is_sound := abs(block) < _LOUDEST).all() and not has_warned:
                message = f"{path} has samples that are NaN or huge, which were set to 0."
                warnings.warn(message, PyCASPWarning, stacklevel=2)
                has_warned = True
            yield np.where(is_sound, block, np.float32(0))
    except (av.FFmpegError, soundfile.LibsndfileError) as error:
        raise ValueError(
            f"{path} is damaged, and cannot be read to the end. Convert what is left of it to WAV."
        ) from error
