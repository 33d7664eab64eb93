"""From a recording to its description: features for each 1.28 s window, and each frame's level.

Detection and search work from the description alone, so an index gives the same results as the
file. A window's features are the texture of the sound, the texture of its foreground (what is left
without speech and music), and some fine features. None depends on the volume. Stored indexes and
models hold them, so a change here or to foreground.npz needs new versions of both formats.
"""

import functools
import math
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from scipy.ndimage import uniform_filter1d

import pycasp
from pycasp.io import stream_blocks
from pycasp_apps.speech import detector
from pycasp_apps.speech.detector import CONTEXT, STEP
from pycasp_apps.speech.frames import (
    HOP,
    HOP_SECONDS,
    RATE,
    Frames,
    Samples,
    Source,
    at_16_khz,
    checked_source,
    dct_matrix,
)

WINDOW_SECONDS = 0.025
N_BANDS = 64

# These factors undo fbank's window and pre-emphasis, so that the bands add up to the mean square.
_CENTRES = 700 * (np.geomspace(1 + 20 / 700, 1 + RATE / 2 / 700, N_BANDS + 2)[1:-1] - 1)
_EMPHASIS = np.abs(1 - 0.97 * np.exp(2j * np.pi * _CENTRES / RATE)) ** 2
TO_MEAN_SQUARE = (1 / (256 * (np.hamming(400) ** 2).sum() * _EMPHASIS)).astype(np.float32)

WINDOW, WINDOW_HOP = 128, 64  # Frames.
MIN_SECONDS, RELIABLE_SECONDS = 0.5, 1.0
SILENCE = -90  # Decibels from full scale. The last of sixteen bits is at -96.

_N_TEXTURES = 273
MIXTURE, FOREGROUND = slice(_N_TEXTURES), slice(_N_TEXTURES, 2 * _N_TEXTURES)
FINE, SHARES = slice(2 * _N_TEXTURES, -2), slice(-2, None)
"""The columns of a row: the two textures and the fine features, or else a network's output. The
last two are the foreground's share of the window's power and of its peak, in bels."""

_ALL_ABOVE, _BURST, _STEADY, _RUMBLE_HERTZ = 100, 4, 3, 300  # The first three are ratios of power.
_SMOOTHED_FRAMES = 5
_RANGE = 1e-5  # At 50 dB under the loudest sound, a codec's noise and true silence are alike.

Starts = NDArray[np.int64]
"""The first frame of each window."""
Rows = NDArray[np.float16]
"""(windows, features)."""


class SilentError(ValueError):
    """The recording is silent, or too short to describe."""


class Description(NamedTuple):
    rows: Rows
    levels: NDArray[np.int8]
    """In decibels from full scale."""
    foreground: NDArray[np.int8]
    """The levels without speech and music."""

    @property
    def starts(self) -> Starts:
        return _windows_over(len(self.levels))

    @property
    def peaks(self) -> Frames:
        """The foreground's highest level in each window."""
        return np.asarray(in_windows(self.foreground.astype(np.float32), self.starts).max(axis=1))


class Features(NamedTuple):
    """The feature extractor, which makes descriptions."""

    network: bytes | None = None
    """An ONNX file, to use in place of textures."""

    @classmethod
    def of(cls, path: str | os.PathLike[str] | None) -> "Features":
        """A network is run once here, so that an unsuitable one is refused before any work."""
        if path is None:
            return cls()
        _embed(pycasp.Network(path), np.zeros(RATE, np.float32), np.arange(2), str(path))
        return cls(Path(path).read_bytes())

    def describe(self, samples: Samples) -> Description:
        masked = _foreground(power := powers(samples))
        starts, whole, own = _windows_over(len(power)), levels(power), levels(masked)
        if self.network is None:
            fine = _fine_features(samples, power, starts)
            parts = [_textures(power, starts), _textures(masked, starts), fine]
        else:
            parts = [_embed(_loaded(self.network), samples, starts, "The network")]
        part, every = (10 ** (in_windows(each, starts) / 10) for each in (own, whole))
        shares = [part.sum(axis=1) / every.sum(axis=1), part.max(axis=1) / every.max(axis=1)]
        rows = np.column_stack([*parts, *np.log10(shares)]).astype(np.float16)
        decibels = (each.round().clip(max=127).astype(np.int8) for each in (whole, own))
        return Description(rows, *decibels)


def foreground_shares(rows: Rows) -> Frames:
    """The foreground's share of each window's power, from 0 to 1."""
    return np.asarray(10 ** rows[:, SHARES][:, 0].astype(np.float32))


def samples_of(source: Source, rate: int | None) -> Samples:
    """The samples at 16 kHz. Raises SilentError if there are too few to describe."""
    sound = at_16_khz(source, rate)
    samples = sound if isinstance(sound, np.ndarray) else pycasp.load_audio(sound, RATE)
    if (length := round(len(samples) / RATE, 2)) < MIN_SECONDS:
        raise SilentError(
            f"Its sound lasts only {length:g} s, and {MIN_SECONDS} s are needed. Use a longer clip."
        )
    if length < RELIABLE_SECONDS:
        message = f"Its sound lasts only {length:g} s, so the result is unreliable."
        warnings.warn(message, pycasp.PyCASPWarning, stacklevel=2)
    return samples


def check_audible(decibels: Frames | NDArray[np.int8]) -> None:
    if decibels.max() < SILENCE:
        raise SilentError("It is silent.")


def check_in_band(source: Source, rate: int | None) -> None:
    """Raises ValueError if what there is to hear, such as a bat, is lost at 16 kHz."""
    sound = checked_source(source, rate)
    blocks = [(sound, rate)] if isinstance(sound, np.ndarray) else stream_blocks(sound, mono=True)
    parts = [_band_powers(samples, own) for samples, own in _in_seconds(blocks) if own > RATE]
    if not sum(map(len, parts)):
        return
    (low, middle, high), usual = np.vstack(parts).max(axis=0), np.median(np.vstack(parts), axis=0)
    is_all_above = high > _ALL_ABOVE * (low + middle)
    only_noise_below = middle < _STEADY * usual[1] and high > max(_BURST * usual[2], middle)
    if is_all_above or only_noise_below:
        raise ValueError(
            f"Its sound lies above {RATE // 2000} kHz, and PyCASP hears only what is below that. "
            "For bats and the like, slow down both the example and the recordings, such as tenfold."
        )


def _in_seconds(blocks: Iterable[tuple[Samples, Any]]) -> Iterator[tuple[Samples, int]]:
    for samples, rate in blocks:
        for first in range(0, len(samples), step := round(rate or RATE)):
            yield samples[first : first + step], step


def _band_powers(samples: Samples, rate: int) -> Frames:
    """(frames, 3): the power of each 50 ms in the rumble, in the rest that is heard, and above."""
    length = rate // 20
    frames = samples[: len(samples) // length * length].reshape(-1, length)
    spectra = np.square(abs(fft.rfft(frames * np.hanning(length))))
    bands = np.digitize(fft.rfftfreq(length, 1 / rate), [_RUMBLE_HERTZ, RATE / 2])
    return np.asarray(spectra @ np.eye(3)[bands], np.float32)


@functools.lru_cache(maxsize=1)
def _loaded(content: bytes) -> pycasp.Network:
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        (path := Path(folder, "features.onnx")).write_bytes(content)
        return pycasp.Network(path)


def _embed(network: pycasp.Network, samples: Samples, starts: Starts, name: str) -> Frames:
    """(windows, D). Each window's samples are brought to one peak, so that no level matters."""
    takes, gives = list(network.inputs.values()), list(network.outputs.values())
    if [len(shape) for shape in takes] != [2] or len(gives[0]) not in (2, 3):
        raise ValueError(
            f"{name} takes {network.inputs} and gives {network.outputs}. To make features, it must "
            "take (batch, samples) at 16 kHz, and first give (batch, features) or (batch, frames, "
            "features)."
        )
    length = takes[0][1] or WINDOW * HOP
    middles = (starts + WINDOW // 2) * HOP + round((WINDOW_SECONDS - HOP_SECONDS) * RATE / 2)

    def window(first: int) -> Samples:
        own = np.pad(samples[max(first, 0) : first + length], (max(-first, 0), length))[:length]
        return np.asarray(own * (0.5 / max(abs(own).max(), 1e-9)))

    outputs = network.map_rows(map(window, (middles - length // 2).tolist()))
    firsts = (each[0] if isinstance(each, tuple) else each for each in outputs)
    rows = np.array([np.atleast_2d(each).mean(axis=0) for each in firsts], np.float32)
    if not (abs(rows) <= np.finfo(np.float16).max).all():
        raise ValueError(f"{name} gives NaN, or values beyond 65,504. Put a floor under its logs.")
    return rows


def powers(samples: Samples) -> Frames:
    """(N, 64): the power in each mel band."""
    spectra = pycasp.fbank(
        samples, RATE, n_filters=N_BANDS, window_seconds=WINDOW_SECONDS, window="hamming"
    )
    np.exp(spectra, out=spectra)
    return spectra


def levels(power: Frames) -> Frames:
    """(N,): decibels from full scale, over the 50 ms around each frame."""
    squares = np.einsum("nb,b->n", power, TO_MEAN_SQUARE).astype(float)
    smooth = uniform_filter1d(squares, _SMOOTHED_FRAMES)
    return np.asarray(10 * np.log10(smooth.clip(1e-12)), np.float32)


def seconds(frame: int) -> float:
    return round(frame * HOP_SECONDS, 2)


def _windows_over(n_frames: int) -> Starts:
    """Windows that span the frames. Those of a very short recording reach beyond its ends."""
    first, last = sorted([0, n_frames - WINDOW])
    return np.linspace(first, last, math.ceil((last - first) / WINDOW_HOP) + 1).astype(np.int64)


def in_windows(values: Frames, starts: Starts) -> Frames:
    """(windows, frames): the values of the frames in each window."""
    return values.take(starts[:, None] + np.arange(WINDOW), mode="clip")


# The foreground. A network of the speech detector's design, but wider, gives the share of each
# band's power that is neither speech nor music: a ratio mask (Wang, Narayanan and Wang, 2014).

SEPARATOR_FILE = Path(__file__).with_name("foreground.npz")  # training/train_separator.py makes it.
MASK_FLOOR = 1e-4  # A smaller share would only be the network's noise.


def _foreground(power: Frames) -> Frames:
    """(N, 64): the part of each band's power that is neither speech nor music."""
    masked, weights = np.empty_like(power), _separator_weights()

    def fill(frames: slice, steps: Frames, _: Frames) -> None:
        log_odds = mask_logits(weights, steps)[: len(masked[frames])]
        shares = (1 + MASK_FLOOR) / 2 + (1 - MASK_FLOOR) / 2 * np.tanh(log_odds / 2)
        np.multiply(power[frames], shares, out=masked[frames])

    detector.in_stretches(np.log(power), fill)
    return masked


@functools.cache
def _separator_weights() -> dict[str, Frames]:
    with np.load(SEPARATOR_FILE) as arrays:
        return {name: array.astype(np.float32) for name, array in arrays.items()}


def mask_logits(weights: Mapping[str, Any], steps: Any) -> Any:
    """(S, 4 x 64) -> (4 (S - 2 CONTEXT), 64): the log-odds of the foreground in each band.

    A step's first 64 outputs are slopes: how fast each band's log-odds fall as the band gets
    louder. With them, the network need not carry every harmonic of a voice through its layers.
    """
    n_bands = steps.shape[1] // STEP
    outputs = detector.forward(weights, steps).reshape(-1, 1 + STEP, n_bands)
    spectra = steps[CONTEXT:-CONTEXT].reshape(-1, STEP, n_bands)
    return (outputs[:, 1:] - outputs[:, :1] * spectra).reshape(-1, n_bands)


# Textures. The moments and correlations of band envelopes follow McDermott and Simoncelli (2011),
# and the rates and scales of modulation follow Chi, Ru and Shamma (2005).

_N_CEPSTRA, _N_ENVELOPE_CEPSTRA = 20, 12
_TEXTURES_AT_ONCE = 8  # Few enough to stay in the cache.


def _triangles(length: int, peaks: ArrayLike) -> Frames:
    """(length, peaks): weights that rise to each peak from the one before, and fall to the next."""
    places = np.asarray(peaks, float)
    columns = [np.interp(np.arange(length), places, own) for own in np.eye(len(places))]
    return np.array(columns, np.float32).T


_TO_CEPSTRA = dct_matrix(N_BANDS)
_REGIONS = _triangles(N_BANDS, np.linspace(0, N_BANDS - 1, 8))
_REGIONS /= _REGIONS.sum(axis=0)
_RATES = _triangles(WINDOW // 2, 2 ** np.arange(7) - 1).T  # Octaves, from 0.8 to 50 Hz.
_SCALES = _triangles(N_BANDS, [0, 2, 4, 8, 16, 32, N_BANDS - 1])
_TAPER = np.sqrt(np.hanning(WINDOW + 2)[1:-1, None]).astype(np.float32)


def _textures(power: Frames, starts: Starts) -> Frames:
    """(windows, 273). Beyond either end of the recording there is silence."""
    rows = np.empty((len(starts), _N_TEXTURES), np.float32)
    for first in range(0, len(starts), _TEXTURES_AT_ONCE):
        frames = starts[first : first + _TEXTURES_AT_ONCE, None] + np.arange(WINDOW)
        windows = power.take(frames, axis=0, mode="clip")
        windows[(frames < 0) | (frames >= len(power))] = 0
        with pycasp.single_threaded_blas():
            parts = [part.reshape(len(windows), -1) for part in _statistics(windows)]
        rows[first : first + _TEXTURES_AT_ONCE] = np.hstack(parts)
    return rows


def _statistics(power: Frames) -> Sequence[Frames]:
    """`power` is (windows, frames, bands). Each constant in a logarithm is a floor on noise."""
    loudness = power @ np.ones((N_BANDS, 1), np.float32) + 1e-20
    shares = (loudness / loudness.sum(axis=1, keepdims=True)).swapaxes(1, 2)
    spectra = np.log(power / loudness.max(axis=1, keepdims=True) + _RANGE / N_BANDS)
    cepstra = spectra @ _TO_CEPSTRA[:, :_N_CEPSTRA]
    envelope = cepstra[..., :_N_ENVELOPE_CEPSTRA] @ _TO_CEPSTRA[:, :_N_ENVELOPE_CEPSTRA].T
    changes = spectra - _mean(spectra)
    return [
        *_timbre(cepstra, shares),
        *_modulation(changes),
        *_shape(levels := changes @ _REGIONS),
        *_shape(_slopes(levels)),
        *_harmonics(spectra - envelope, shares),
    ]


def _timbre(cepstra: Frames, shares: Frames) -> Sequence[Frames]:
    """The mean cepstrum, that of the loud frames, and how far and how fast it strays."""
    spreads = (np.log(_deviation(each) + 0.05) for each in (cepstra, _slopes(cepstra)))
    return [_mean(cepstra), shares @ cepstra, *spreads]


def _modulation(changes: Frames) -> Sequence[Frames]:
    """The power at each rate of change: by region of the spectrum, and by scale of its ripples."""
    waves = fft.rfft(changes * _TAPER, axis=1)[:, 1:]
    parts = np.concatenate([waves.real, waves.imag], axis=1)
    rates = np.hstack([_RATES, _RATES])
    return [
        np.log1p(rates @ np.square(parts) @ _REGIONS),
        np.log1p(rates @ np.square(parts @ _TO_CEPSTRA) @ _SCALES),
    ]


def _shape(levels: Frames) -> Sequence[Frames]:
    """Each region's skewness and kurtosis, and its correlation with a near one and a far one."""
    z = levels / (_deviation(levels) + 0.02)
    squares, correlations = z * z, z.swapaxes(1, 2) @ z / z.shape[1]
    return [
        np.arcsinh(_mean(squares * z)),
        np.log1p(_mean(squares * squares)),
        *(correlations.diagonal(apart, 1, 2) for apart in (1, 3)),
    ]


def _harmonics(detail: Frames, shares: Frames) -> Sequence[Frames]:
    """How much fine structure each region has, and how much of it lasts 30 ms, 120 ms and all."""
    strength, *lasting = (
        shares[..., lag:] @ (detail[:, lag:] * detail[:, : WINDOW - lag]) @ _REGIONS
        for lag in (0, 3, 12)
    )
    return [
        np.log(strength + 0.01),
        *(each / (strength + 0.01) for each in lasting),
        np.log(np.square(_mean(detail)) @ _REGIONS + 0.001),
    ]


def _slopes(values: Frames) -> Frames:
    return values[:, 2:] - values[:, :-2]


def _mean(values: Frames) -> Frames:
    """The mean over time. A product is several times quicker than NumPy's mean on that axis."""
    return np.full((1, values.shape[1]), 1 / values.shape[1], np.float32) @ values


def _deviation(values: Frames) -> Frames:
    return np.sqrt(_mean(np.square(values - _mean(values))))


# Fine features, for which mel bands of 25 ms are too coarse. Steady pitches tell music from
# machines, crackle tells rain from hiss, and a regular beat tells a rotor from either.

_LENGTH, _STRIDE = 2048, 8  # A long frame's samples, and the short frames from one to the next.
_EDGES = np.array([4, 32, 90, 230, 480])  # Of regions, in bins of 7.8 Hz.
_ENVELOPE_BINS, _PEAK = 17, 1.0
_LAGS = 1, 2, 4, 8
_SEMITONES = np.exp(24j * np.pi * np.log2(np.arange(_EDGES[-1]).clip(1))).astype(np.complex64)
_BLOCK = 16  # Samples.
_BEATS = slice(3, 14), slice(14, 64)  # Lags in frames: a rotor's, and those of steps or barks.
_BEAT_BANDS = np.eye(4, dtype=np.float32).repeat(N_BANDS // 4, axis=0)[:, :3]
_FINE_AT_ONCE = 48  # Few enough to stay in the cache.


def _fine_features(samples: Samples, power: Frames, starts: Starts) -> Frames:
    """(windows, 42). `power` is that of the samples' mel bands."""
    rows = []
    for own in np.split(starts, range(_FINE_AT_ONCE, len(starts), _FINE_AT_ONCE)):
        first, stop = max(own[0] // _STRIDE - 2 * _LAGS[-1], 0) * _STRIDE, own[-1] + 2 * WINDOW
        rows.append(_fine_block(samples[first * HOP : stop * HOP], power[first:stop], own - first))
    return np.vstack(rows)


def _fine_block(samples: Samples, power: Frames, starts: Starts) -> Frames:
    length = (len(power) + _STRIDE) * HOP
    padded = np.pad(samples, (_LENGTH // 2, length - len(samples) + _LENGTH))
    parts = [_pitches(padded, starts), _crackle(padded[_LENGTH // 2 :][: length + 1], starts)]
    return np.hstack([*parts, _beat(power, starts)], dtype=np.float32)


def _pitches(padded: Samples, starts: Starts) -> Frames:
    """For each region: how peaked it is, how long the peaks stay, and how well they fit a scale."""
    window, hop = _LENGTH / RATE, _STRIDE * HOP / RATE
    power = pycasp.spectrogram(padded, RATE, window_seconds=window, hop_seconds=hop)
    power = power[:, : _EDGES[-1]]
    logs = np.log(power + _RANGE * power.max(axis=1, keepdims=True) + 1e-20)
    ripples = logs - uniform_filter1d(logs, _ENVELOPE_BINS)
    peaks = (ripples - _PEAK).clip(0)
    frames = (starts[:, None] // _STRIDE + np.arange(WINDOW // _STRIDE)).clip(0, len(power) - 1)
    loudness = np.sqrt(power.sum(axis=1))[frames] + 1e-12
    shares = (loudness / loudness.sum(axis=1, keepdims=True))[:, None]

    def mean(values: Frames) -> Frames:
        by_region = np.add.reduceat(values, _EDGES[:-1], axis=1) / np.diff(_EDGES)
        return np.asarray((shares @ by_region[frames])[:, 0])

    spread, height = mean(ripples * ripples) + 0.05, mean(peaks) + 0.005
    lasting = (mean(ripples * np.roll(ripples, lag, axis=0)) / spread for lag in _LAGS)
    in_tune = abs(mean(peaks * _SEMITONES)) / height
    return np.hstack([np.log(spread), np.log(height), *lasting, np.sqrt(in_tune)])


def _crackle(samples: Samples, starts: Starts) -> Frames:
    """How unevenly the power is spread over the milliseconds of a frame, in low and high sound."""
    columns = []
    for band in (samples[1:] + samples[:-1], samples[1:] - samples[:-1]):
        blocks = band.reshape(-1, HOP // _BLOCK, _BLOCK)
        energies = np.einsum("fbs,fbs->fb", blocks, blocks) + 1e-16
        shares = energies / energies.sum(axis=1, keepdims=True)
        unevenness = np.sort(in_windows(np.einsum("fb,fb->f", shares, shares), starts), axis=1)
        columns.append(np.log(unevenness[:, [WINDOW // 4, 3 * WINDOW // 4, -6, -2]]))
    return np.hstack(columns)


def _beat(power: Frames, starts: Starts) -> Frames:
    """How nearly the rises of each of three regions repeat."""
    rises = np.diff(np.log(power @ _BEAT_BANDS), axis=0).T.clip(-2, 2)
    spectra = fft.rfft([in_windows(region, starts) for region in rises], 2 * WINDOW)
    products = fft.irfft(np.square(abs(spectra)))
    peaks = [products[..., lags].max(axis=2) / (products[..., 0] + 1) for lags in _BEATS]
    return np.vstack(peaks).T
