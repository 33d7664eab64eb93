"""From a recording to band powers, and to the textures of those.

A texture is statistics of 1.28 s of the spectrum, and of how that moves. None depends on the
volume. The moments and correlations of band envelopes follow McDermott and Simoncelli (2011), and
the rates and scales of modulation follow Chi, Ru and Shamma (2005). Stored indexes and models hold
these numbers, so a change here needs a new version of both formats.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.fft import rfft
from scipy.ndimage import uniform_filter1d

import pycasp
from pycasp import single_threaded_blas
from pycasp_apps.speech.frames import HOP_SECONDS, RATE, Frames, Samples, dct_matrix

WINDOW_SECONDS = 0.025
N_BANDS = 64

# What turns a band's power into its share of the mean square: undo fbank's window and pre-emphasis.
_CENTRES = 700 * (np.geomspace(1 + 20 / 700, 1 + RATE / 2 / 700, N_BANDS + 2)[1:-1] - 1)
_EMPHASIS = np.abs(1 - 0.97 * np.exp(2j * np.pi * _CENTRES / RATE)) ** 2
TO_MEAN_SQUARE = (1 / (256 * (np.hamming(400) ** 2).sum() * _EMPHASIS)).astype(np.float32)

WINDOW, STEP = 128, 64  # Frames.
N_FEATURES = 273

Starts = NDArray[np.int64]
"""The first frame of each window."""

_RANGE = 1e-5  # 50 dB under a window's loudest frame, a codec's noise and true silence are alike.
_SMOOTHED_FRAMES = 5
_N_CEPSTRA, _N_ENVELOPE_CEPSTRA = 20, 12
_WINDOWS_AT_ONCE = 8  # Few enough to stay in the cache.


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


def windows_over(n_frames: int) -> Starts:
    """Windows from one end of these frames to the other or, if they are few, all around them."""
    first, last = sorted([0, n_frames - WINDOW])
    return np.linspace(first, last, math.ceil((last - first) / STEP) + 1).astype(np.int64)


def in_windows(values: Frames, starts: Starts) -> Frames:
    """(windows, frames), of a value for each frame."""
    return values.take(starts[:, None] + np.arange(WINDOW), mode="clip")


def textures(power: Frames, starts: Starts) -> Frames:
    """(windows, 273). Beyond either end of the recording there is silence."""
    rows = np.empty((len(starts), N_FEATURES), np.float32)
    for first in range(0, len(starts), _WINDOWS_AT_ONCE):
        frames = starts[first : first + _WINDOWS_AT_ONCE, None] + np.arange(WINDOW)
        windows = power.take(frames, axis=0, mode="clip")
        windows[(frames < 0) | (frames >= len(power))] = 0
        with single_threaded_blas():
            parts = [part.reshape(len(windows), -1) for part in _statistics(windows)]
        rows[first : first + _WINDOWS_AT_ONCE] = np.hstack(parts)
    return rows


def _statistics(power: Frames) -> Sequence[Frames]:
    """Of (windows, frames, bands). A constant in a logarithm is about the least that matters."""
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
    waves = rfft(changes * _TAPER, axis=1)[:, 1:]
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
    """Over time. A product is several times quicker than NumPy's mean along a middle axis."""
    return np.full((1, values.shape[1]), 1 / values.shape[1], np.float32) @ values


def _deviation(values: Frames) -> Frames:
    return np.sqrt(_mean(np.square(values - _mean(values))))
