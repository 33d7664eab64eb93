"""Spectrograms, filter banks and cepstra. Each takes the same analysis one stage further."""

import functools
from collections.abc import Callable, Iterable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import Device, DeviceArray
from pycasp.composition import memory
from pycasp.composition.pipeline import analyser
from pycasp.io.files import File, is_path_or_file
from pycasp.specializers.arguments import is_number, real_array, whole_number
from pycasp.specializers.features.spec import TRAJECTORIES, Analysis, Shape, SpectraSpec
from pycasp.specializers.rows import max_bytes_copied, precision

Samples = ArrayLike | File

_FILE_RATE = 16000
_DECODED_AT_ONCE = 1 << 19  # Samples: few enough to be still in the cache.

_SLOPE = np.arange(-2, 3) / 10  # Of the best line through five frames, as in Kaldi and HTK.
_MAX_DELTAS, _MAX_WARP = 3, 6001

Features = NDArray[np.float32] | DeviceArray

_TRIAL_WORK = 1 << 28


@analyser
def spectrogram(
    samples: Samples,
    rate: int | None = None,
    *,
    window_seconds: float = 0.025,
    hop_seconds: float = 0.01,
    window: str = "hann",
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, n_fft / 2 + 1) float32 power spectra, of samples or of a file as for `mfcc`.

    A frame is multiplied by the `window`, "hann", "hamming" or "povey", and padded with zeros to
    n_fft, the next power of two. Column k is the squared magnitude at k * rate / n_fft Hz.
    """
    waveform = _Waveform(samples, rate, progress)
    analysis = Analysis.check(waveform.rate, window_seconds, hop_seconds, window)
    return _extract(waveform, analysis, 0, None, backend)


@analyser
def fbank(
    samples: Samples,
    rate: int | None = None,
    *,
    n_filters: int = 80,
    window_seconds: float = 0.025,
    hop_seconds: float = 0.01,
    window: str = "povey",
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, filters) float32 natural logarithms of the power in mel filters, as Kaldi's.

    `window` is "povey", "hamming" or "hann". The other arguments are those of `mfcc`.
    """
    waveform = _Waveform(samples, rate, progress)
    analysis = Analysis.check(waveform.rate, window_seconds, hop_seconds, window)
    return _extract(waveform, analysis.with_filters(n_filters), deltas, warp_seconds, backend)


@analyser
def mfcc(
    samples: Samples,
    rate: int | None = None,
    *,
    n_coefficients: int = 19,
    window_seconds: float = 0.03,
    hop_seconds: float = 0.01,
    include_c0: bool = False,
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, coefficients) float32 mel cepstra of mono `samples` at `rate` Hz.

    `samples` may be a file's path, whose sound is decoded a piece at a time, at 16 kHz by default.
    The columns are c1 onwards, which do not depend on loudness, or c0 onwards if `include_c0`.
    Frame i starts at sample i * round(hop_seconds * rate), and only whole frames are made.
    `warp_seconds` makes each column normal within a sliding window of that length. Then `deltas`
    orders of differences are added, each as `n_coefficients` more columns. `progress` shows
    how much of a file has been read.
    """
    waveform = _Waveform(samples, rate, progress)
    analysis = Analysis.check(waveform.rate, window_seconds, hop_seconds, "hamming")
    analysis = analysis.with_cepstra("mel", n_coefficients, include_c0)
    return _extract(waveform, analysis, deltas, warp_seconds, backend)


@analyser
def lfcc(
    samples: Samples,
    rate: int | None = None,
    *,
    n_coefficients: int = 19,
    window_seconds: float = 0.03,
    hop_seconds: float = 0.01,
    include_c0: bool = False,
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """`mfcc`, with filters of equal width in hertz."""
    waveform = _Waveform(samples, rate, progress)
    analysis = Analysis.check(waveform.rate, window_seconds, hop_seconds, "hamming")
    analysis = analysis.with_cepstra("linear", n_coefficients, include_c0)
    return _extract(waveform, analysis, deltas, warp_seconds, backend)


def _extract(
    waveform: "_Waveform", analysis: Analysis, deltas: int, warp: float | None, name: str | None
) -> Features:
    if (deltas := whole_number("deltas", deltas, 0)) > _MAX_DELTAS:
        raise ValueError(f"deltas counts orders, from 0 to {_MAX_DELTAS}, and is {deltas}.")
    warp_frames = 0 if warp is None else _warp_frames(warp, analysis.hop / analysis.rate)
    name = None if name is None else config.backend_name(name)
    backend = backends.select_near(waveform.device, "Features", name)
    shape, tables = Shape(analysis.n_fft, waveform.dtype.itemsize), analysis.tables(waveform.dtype)
    spec = backend.best(shape, lambda each: trial(backend, analysis, each))
    uploaded = memory.cached(backend, tables, None, lambda: [*map(backend.upload, tables.arrays)])
    parts = []
    for piece, n_frames in waveform.pieces(backend, analysis.window, analysis.hop, spec.work):
        parts.append(backend.empty((n_frames, analysis.n_columns), np.float32))
        backend.launch(spec, "spectra", piece, analysis.hop, *uploaded, parts[-1])

    no_frames = np.empty((0, analysis.n_columns), np.float32)
    features = memory.concatenate(backend, parts) if parts else no_frames
    finite = memory.is_finite(backend, features)
    # If the features are finite, so are the samples in their frames, which saves a pass over them.
    is_covered = finite and analysis.hop <= analysis.window
    waveform.check_from(backend, len(features) * analysis.hop * is_covered)
    if not finite:
        raise ValueError("The samples are so large that their power overflows. Scale them down.")
    return _postprocessed(backend, features, warp_frames, deltas)


def trial(backend: Backend, analysis: Analysis, spec: SpectraSpec) -> Callable[[], object]:
    """The analysis of some noise, for tuning."""
    dtype, n_frames = np.dtype(f"f{spec.itemsize}"), _TRIAL_WORK // spec.work + 1
    hop = min(analysis.hop, analysis.window)
    noise = np.random.default_rng(0).standard_normal(n_frames * hop + analysis.window, dtype)
    samples, *tables = map(backend.upload, (noise, *analysis.tables(dtype).arrays))
    out = backend.empty((n_frames, analysis.n_columns), np.float32)

    def run() -> object:
        backend.launch(spec, "spectra", samples, hop, *tables, out)
        return backend.download(out)

    return run


class _Waveform:
    """A user's samples or file, which is cut into pieces of whole frames."""

    def __init__(self, given: Any, rate: int | None, progress: bool) -> None:
        self._progress = progress
        self._path = given if is_path_or_file(given) else None
        samples = _as_samples(given) if self._path is None else np.empty(0, np.float32)
        self._samples = samples
        self.dtype = precision(samples.dtype)
        self.device = samples.device if isinstance(samples, DeviceArray) else None
        if rate is None and self._path is None:
            raise ValueError("Samples need their rate in Hz, as in rate=16000.")
        self.rate = _FILE_RATE if rate is None else whole_number("rate", rate, 1000)

    def pieces(
        self, backend: Backend, window: int, hop: int, work: int
    ) -> Iterator[tuple[Buffer, int]]:
        """Samples on the device, and the number of frames in them, each of which costs `work`."""
        if isinstance(self._samples, DeviceArray) and not backend.holds(self._samples):
            self._samples = self._samples.read()
        whole = backend.place(self._on) if self._path is None else None
        limit = max(backend.work_per_launch // work, 1)
        if whole is None:
            limit = min(limit, max(max_bytes_copied(backend) // (self.dtype.itemsize * hop), 1))
        stretches: Iterable[NDArray[Any] | DeviceArray] = [
            self._samples if whole is None else whole
        ]
        if self._path is not None:
            from pycasp.io.audio import stream_audio  # Its decoders are slow to import.

            blocks = stream_audio(self._path, self.rate, progress=self._progress)
            stretches = _overlapping(blocks, window, hop)
        for samples in stretches:
            n_frames = _count_frames(len(samples), window, hop)
            for first in range(0, n_frames, limit):
                count = min(limit, n_frames - first)
                piece = samples
                if count < n_frames:
                    piece = samples[first * hop : (first + count - 1) * hop + window]
                yield self._upload(backend, piece), count

    def check_from(self, backend: Backend, first: int) -> None:
        """Raises ValueError unless the samples from `first` on are finite. A file's always are."""
        samples = self._samples[first:]
        if isinstance(samples, DeviceArray):
            if not len(samples) or memory.is_finite(backend, samples):
                return
            samples = samples.read()
        if len(samples) and not np.isfinite([samples.min(), samples.max()]).all():
            raise ValueError(
                f"Sample {first + np.isfinite(samples).argmin()} is NaN or infinite. Replace such "
                "samples, as with np.nan_to_num(samples, posinf=0, neginf=0)."
            )

    def _upload(self, backend: Backend, piece: NDArray[Any] | DeviceArray) -> Buffer:
        if isinstance(piece, DeviceArray):
            return Buffer(piece)
        return backend.upload(np.require(piece, self.dtype, ["C", "ALIGNED"]))

    def _on(self, device: Device) -> DeviceArray | None:
        """All the samples on the device, where later analyses find them, if they leave it room."""
        if isinstance(samples := self._samples, DeviceArray):
            return samples
        return memory.shared_if_room(device, samples, self.dtype)


def _as_samples(given: Any) -> NDArray[Any] | DeviceArray:
    samples: NDArray[Any] | DeviceArray = memory.adopt(given)
    if not isinstance(samples, DeviceArray):
        samples = real_array("samples", samples)
    if len(samples.shape) != 1:
        raise ValueError(
            f"samples must be mono, with one dimension, not of shape {samples.shape}. Average the "
            "channels, as in samples.mean(axis=1)."
        )
    return samples


def _count_frames(n_samples: int, window: int, hop: int) -> int:
    return max((n_samples - window) // hop + 1, 0)


def _overlapping(blocks: Iterable[NDArray[Any]], window: int, hop: int) -> Iterator[NDArray[Any]]:
    """Stretches of the blocks, each of which starts at the first frame that the last one lacked."""
    held: list[NDArray[Any]] = []
    length = 0  # Below 0 while the samples between two frames are being passed over.
    for block in blocks:
        held.append(block[max(-length, 0) :])
        length += len(block)
        if length >= max(_DECODED_AT_ONCE, window):
            yield (stretch := np.concatenate(held))
            used = _count_frames(length, window, hop) * hop
            held, length = [stretch[used:]], length - used
    if held:
        yield np.concatenate(held)


def _warp_frames(seconds: float, hop_seconds: float) -> int:
    """The odd number of frames in the window of warping."""
    low, high = 2 * hop_seconds, (_MAX_WARP - 1) * hop_seconds
    if not (is_number(seconds) and low <= seconds <= high):
        raise ValueError(
            f"warp_seconds must be None, or from {low:g} to {high:g}, not {seconds!r}. 3 is usual."
        )
    return 2 * round(float(seconds) / hop_seconds / 2) + 1


def _postprocessed(backend: Backend, x: Features, warp_frames: int, deltas: int) -> Features:
    """What is done to features along time: warping, and then deltas. 0 leaves either out."""
    N, D = x.shape
    if N == 0:
        return np.empty((0, D * (1 + deltas)), np.float32)
    if not (warp_frames or deltas):
        return x
    result = Buffer(x) if isinstance(x, DeviceArray) else backend.upload(x)
    if warp_frames:
        table = memory.share_constant(backend, _quantiles(min(warp_frames, N)))
        before, result = result, backend.empty((N, D), np.float32)
        backend.launch(TRAJECTORIES, "warp_features", before, table, result)
    if deltas:
        table = memory.share_constant(backend, _taps(deltas))
        before, result = result, backend.empty((N, D * (1 + deltas)), np.float32)
        backend.launch(TRAJECTORIES, "add_deltas", before, table, result)
    return backend.result(result)


@functools.lru_cache(maxsize=16)
def _quantiles(n_frames: int) -> NDArray[np.float32]:
    """By twice the rank, so that ties share the middle of their ranks. The first is never used."""
    shares = (max(k, 1) / (2 * n_frames) for k in range(2 * n_frames))
    return np.fromiter(map(NormalDist().inv_cdf, shares), np.float32)


@functools.cache
def _taps(deltas: int) -> NDArray[np.float32]:
    """A filter for each order from 0, each the last one's slope."""
    taps = [np.ones(1)]
    for _ in range(deltas):
        taps.append(np.convolve(taps[-1], _SLOPE))
    return np.array([np.pad(each, 2 * (deltas - k)) for k, each in enumerate(taps)], np.float32)
