"""Any audio or video file, as mono samples at one rate.

The content decides the format, never the name. libsndfile reads the uncompressed kinds, some of
which FFmpeg misreads (big-endian WAV, for one), and FFmpeg, through PyAV, reads the rest.
PyAV is slow to import, and a WAV file at the wanted rate does without it.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import soundfile
from numpy.typing import NDArray

from pycasp import errors, limits
from pycasp.deferral import deferrable
from pycasp.io.files import File, display_name, opened_at_start
from pycasp.io.timing import Block, Samples, synchronised, window_length

Progress = bool | Callable[[str, float], object]
"""Whether to show a bar, or else a function that takes a step's name and the share that is done."""

_RATES = range(1000, 768_001)
_UNCOMPRESSED = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"NIST", b".snd", b"caff")
_MAX_BARE_HEADER = 8192
_MONO_SAMPLES_AT_ONCE = 1 << 17  # With no channels to mix, only the cache limits a block.


@deferrable(reads_file=True)
def load_audio(path: File, rate: int = 16000) -> Samples:
    """The sound of an audio or video file, or file object, as mono float32 samples at `rate` Hz.

    Channels are averaged, after inverting any that is in opposite phase. Full scale is 1, and
    sample i sounds i / rate seconds into the file. A file that is cut short or partly damaged gives
    what can be read, with a warning. Raises OSError if there is nothing to read.
    """
    samples = bytearray()  # Grown in place, so a long recording is never in memory twice.
    for block in stream_audio(path, rate):
        samples += block.data
    return np.frombuffer(samples, np.float32)


def stream_audio(path: File, rate: int, *, progress: Progress = False) -> Iterator[Samples]:
    """Yield the samples of `load_audio` a block at a time. Any warning of damage comes last."""
    if rate not in _RATES:
        raise ValueError(
            f"rate must be a whole number of Hz from {_RATES[0]} to {_RATES[-1]}, not {rate!r}."
        )
    yield from resample_stream(stream_blocks(path, mono=True, progress=progress), int(rate))


def stream_blocks(
    path: File,
    *,
    mono: bool = False,
    progress: Progress = False,
    track: int | None = None,
    warn: Callable[[str], object] | None = None,
) -> Iterator[Block]:
    """Yield `(samples, rate)` blocks of a file, at its own rate, which may change midway.

    A block is (samples, channels), or one-dimensional if `mono`. `track` counts from 1, and is by
    default the main sound track. If `warn` is given, it is called with the message about any
    damage, and no warning is issued.
    """
    name = display_name(path)
    faults: dict[str, None] = {}  # An ordered set.
    seconds = 0.0
    with _open(path) as file, _progress_bar(file, progress) as show:
        blocks = (mix_down if mono else _in_windows)(_decoded_audio(file, name, faults, track))
        for samples, rate in _repaired(blocks, name, faults):
            seconds += len(samples) / rate
            _check_length(name, seconds)
            show()
            yield samples, rate
    if faults and not seconds:
        raise OSError(f"{name} holds no sound that can be read: {'; '.join(faults)}.")
    if faults:
        message = f"{name} is damaged: {'; '.join(faults)}. Using the {seconds:.2f} s that remain."
        (warn or errors.warn)(message)


def sound_tracks(path: File) -> list[int]:
    """The numbers of a file's sound tracks, from 1, with the main track first.

    Dubs, commentaries and other versions of the main track are left out.
    """
    return _header(path)[0] or [1]


def stated_seconds(path: File) -> float:
    """The length that a file's header states, which may be wrong. It is 0 if there is none."""
    return _header(path)[1]


def _header(path: File) -> tuple[list[int], float]:
    """The sound tracks and the seconds. If the file is damaged, reading it will say so."""
    with _open(path) as file:
        if (sound := _uncompressed(file)) is not None:
            with sound:
                return [1], sound.frames / max(sound.samplerate, 1)
        from pycasp.io import containers

        return containers.header(file)


@contextlib.contextmanager
def as_seekable(source: File) -> Iterator[File]:
    """A block that gives a file which can be read more than once.

    That is `source` itself or, if it is a pipe, a temporary copy with the same name.
    """
    is_path = isinstance(source, str | os.PathLike)
    if os.path.isfile(display_name(source)) if is_path else getattr(source, "seekable", bool)():  # noqa: PTH113
        yield source
        return
    with _open(source) as copy:
        copy.name = display_name(source)  # type: ignore[misc]
        yield copy


def _check_length(name: str, seconds: float) -> None:
    if seconds > limits.MAX_HOURS * 3600:
        raise OSError(f"{name} is longer than the limit of {limits.MAX_HOURS} hours. Split it.")


@contextlib.contextmanager
def _open(source: File) -> Iterator[IO[bytes]]:
    """Open a file unbuffered. Decoders seek by descriptor, so a pipe or an object is copied."""
    with opened_at_start(source) as file:
        if file is not source and file.seekable():
            yield file
            return
        if isinstance(file.read(0), str):
            raise ValueError(f"{display_name(source)} is open as text. Open it with mode='rb'.")
        with tempfile.TemporaryFile(buffering=0) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


@contextlib.contextmanager
def _progress_bar(file: IO[bytes], wanted: Progress) -> Iterator[Callable[[], object]]:
    """Gives a function that moves a bar to the file's position, which works for every format."""
    if not wanted:
        yield lambda: None
        return
    size = os.fstat(file.fileno()).st_size
    if callable(wanted):
        yield lambda: wanted("reading", min(file.tell() / size, 1))
        wanted("reading", 1)
        return
    from tqdm import tqdm

    with tqdm(desc="reading", total=size, unit="B", unit_scale=True, leave=False) as bar:
        yield lambda: bar.update(file.tell() - bar.n)


def _decoded_audio(
    file: IO[bytes], name: str, faults: dict[str, None], track: int | None
) -> Iterator[Block]:
    """Blocks of (samples, channels), from whichever decoder suits the file."""
    if not file.read(1):
        raise OSError(f"{name} is empty. Check that it was copied or recorded in full.")
    if (sound := _uncompressed(file)) is not None:
        limits.check_track(name, track, 1)
        return _from_libsndfile(sound, name, faults)
    from pycasp.io import containers

    return synchronised(containers.decode_frames(file, name, faults, track), name, faults)


def _uncompressed(file: IO[bytes]) -> soundfile.SoundFile | None:
    """The file opened by libsndfile, if that should read it. Otherwise it is left at its start."""
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic in _UNCOMPRESSED:
        # It may still be an AVI, say, or use a codec that libsndfile lacks.
        with contextlib.suppress(soundfile.LibsndfileError):
            # libsndfile gets a descriptor, since Ctrl-C would be lost in its calls back to a Python
            # file. The descriptor is a copy, since libsndfile closes it even if it fails.
            sound = soundfile.SoundFile(os.dup(file.fileno()))
            # A recorder that was stopped abruptly leaves a length of 0, which FFmpeg sees past.
            has_length = sound.frames or os.fstat(file.fileno()).st_size < _MAX_BARE_HEADER
            # In MPEG audio, libsndfile would stop at the first hole.
            if has_length and not sound.subtype.startswith("MPEG"):
                return sound
            sound.close()
        file.seek(0)
    return None


def _from_libsndfile(
    sound: soundfile.SoundFile, name: str, faults: dict[str, None]
) -> Iterator[Block]:
    with sound:
        _check_length(name, sound.frames / max(sound.samplerate, _RATES[0]))
        limits.check_channels(name, sound.channels)
        # Only libsndfile's log tells of a header that promises too much data. Programs
        # that write to a pipe cannot know the length, and promise about 2 or 4 GiB on purpose.
        claim = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
        if claim and int(claim[2]) < int(claim[1]) < 0x7F000000:
            faults["it is shorter than its header says"] = None
        length = window_length(sound.samplerate, sound.channels)
        length = max(length, _MONO_SAMPLES_AT_ONCE) if sound.channels == 1 else length
        # NumPy scales 16-bit samples to the same floats, several times as fast.
        dtype, scale = ("int16", 2**-15) if sound.subtype == "PCM_16" else ("float32", 1)
        try:
            while len(block := sound.read(length, dtype, always_2d=True)):
                yield np.multiply(block, scale, dtype=np.float32), sound.samplerate
        except soundfile.LibsndfileError as error:
            faults[error.error_string.rstrip(".")] = None


def _repaired(blocks: Iterable[Block], name: str, faults: dict[str, None]) -> Iterator[Block]:
    for samples, rate in blocks:
        if rate not in _RATES:
            raise OSError(f"{name} claims a sample rate of {rate} Hz, so its header is damaged.")
        if not np.isfinite(samples).all():
            faults["samples that are NaN or infinite were set to 0"] = None
            samples = np.nan_to_num(samples, nan=0, posinf=0, neginf=0)
        yield samples, rate


# Mixing channels and changing the rate

_MIN_JUDGED = 1 / 8  # In a smaller share of a window, two channels may be opposed by chance.
_SAMPLES_JUDGED = 8192
_FADE_SECONDS = 0.02

# The correlations at which a channel is inverted, and at which it is restored. Speech at two
# simulated microphones, 0.25 to 2.5 ms apart, came below -0.7 in one of 1,100 windows, and never
# below -0.8. The wide gap between the two keeps a channel from flipping back and forth.
_OPPOSED, _AGREED = -0.8, 0.3


def mix_down(blocks: Iterable[Block]) -> Iterator[Block]:
    """Mix `(samples, rate)` blocks of (samples, channels) to mono blocks, as `load_audio` does.

    The channels are averaged, after inverting any that would cancel another. Each window of the
    sound is judged by itself, so that neither a long silence nor a loud opening outweighs what
    follows. Samples that are not finite stay so.
    """
    for (rate, n_channels), run in itertools.groupby(_in_windows(blocks), _rate_and_channels):
        windows = (window for window, _ in run)
        if n_channels == 1:
            yield from ((window[:, 0], rate) for window in windows)
        else:
            yield from ((mono, rate) for mono in _mixed_windows(windows, rate))


def _in_windows(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same samples, in blocks of a window or more. A codec's blocks are far shorter."""
    for (rate, n_channels), run in itertools.groupby(blocks, _rate_and_channels):
        held, count, length = [], 0, window_length(rate, n_channels)
        for block, _ in run:
            held.append(block)
            count += len(block)
            if count >= length:
                yield block if len(held) == 1 else np.concatenate(held), rate
                held, count = [], 0
        if count:
            yield np.concatenate(held), rate


def _rate_and_channels(block: Block) -> tuple[int, int]:
    return block[1], block[0].shape[1]


def _mixed_windows(windows: Iterator[Samples], rate: int) -> Iterator[Samples]:
    """Mix each window. A change of sign fades in during the window before, to lose no onset."""
    window = next(windows)
    length = window_length(rate, window.shape[1])
    signs = _channel_signs(window, np.ones(window.shape[1]), length)
    for following in windows:
        mono, next_signs = _average(window, signs), _channel_signs(following, signs, length)
        if (next_signs != signs).any():
            n = min(int(_FADE_SECONDS * rate) + 1, len(mono))
            share = np.linspace(0, 1, n)
            with np.errstate(all="ignore"):
                mono[-n:] = (1 - share) * mono[-n:] + share * _average(window[-n:], next_signs)
        yield mono
        window, signs = following, next_signs
    yield _average(window, signs)


def _channel_signs(window: Samples, signs: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    """The sign of each channel in this window, by the earlier channel that it most resembles.

    Where the window shows nothing clear, a channel keeps the sign that it had.
    """
    if len(window) < _MIN_JUDGED * length:
        return signs
    some = np.array(window[:: len(window) // _SAMPLES_JUDGED + 1].T, np.float64, order="C")
    some[~np.isfinite(some)] = 0
    some -= some.mean(axis=1, keepdims=True)  # A DC offset is not sound.
    products = some @ some.T
    norms = np.sqrt(products.diagonal()).clip(min=1e-30)  # A silent channel resembles none.
    correlations, signs = products / np.outer(norms, norms), signs.copy()
    for channel in range(1, len(signs)):
        earlier = correlations[channel, :channel] * signs[:channel]
        nearest = earlier[abs(earlier).argmax()]
        if not _OPPOSED < nearest < _AGREED:
            signs[channel] = np.sign(nearest)
    return signs


def _average(window: Samples, signs: NDArray[np.float64]) -> Samples:
    mono = window[:, 0].copy()  # The first channel is never inverted.
    with np.errstate(all="ignore"):
        for channel, sign in zip(window.T[1:], signs[1:], strict=True):
            (np.add if sign > 0 else np.subtract)(mono, channel, out=mono)
        mono /= len(signs)
    return mono


def resample_stream(blocks: Iterable[Block], rate: int) -> Iterator[Samples]:
    """Convert mono `(samples, rate)` blocks, whose rates may differ, to samples at `rate` Hz."""
    for source_rate, run in itertools.groupby(blocks, key=lambda block: block[1]):
        stretch = (samples for samples, _ in run)
        yield from stretch if source_rate == rate else resample(stretch, source_rate, rate)


def resample(blocks: Iterable[Samples], source_rate: int, rate: int) -> Iterator[Samples]:
    """Convert consecutive blocks of mono samples from `source_rate` to `rate` Hz, with no delay.

    It yields one block for each that it takes, and then one more with the end of the sound.
    """
    import av

    resampler = av.AudioResampler("flt", "mono", rate)

    def convert(samples: Samples) -> Samples:
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = source_rate
        results = [result.to_ndarray()[0] for result in resampler.resample(frame)]
        return np.concatenate([samples[:0], *results], dtype=np.float32)

    n_read = n_made = 0
    for samples in blocks:
        result = convert(samples)
        n_read, n_made = n_read + len(samples), n_made + len(result)
        yield result
    # Silence pushes the rest out of the filter. Flushing would drop a sound shorter than it.
    rest = convert(np.zeros(source_rate // 8, np.float32))
    yield rest[: max(round(n_read * rate / source_rate) - n_made, 0)]
