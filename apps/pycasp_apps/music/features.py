"""From samples to a song's features: timbre for the supervector, and a summary of the rest.

Only some passages are analysed. That bounds the work, and makes a clip comparable with a song.
"""

from functools import partial
from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray

import pycasp
from pycasp_apps.music import landmarks
from pycasp_apps.music.sound import Floats, Sound, evenly

RATE = 16000  # Above 8 kHz, encoders differ more than songs do.

_PASSAGE_SECONDS, _MAX_PASSAGES, _MIN_SECONDS = 10, 10, 1
_SILENCE = 0.01  # A passage 40 dB under the loudest is left out.
_LEVEL = 0.1  # The rest are brought to this, so that only the "dynamics" know the volume.
_WINDOW, _HOP = 1024, 512
_N_CEPSTRA, _N_CEPSTRA_IN_FRAMES = 20, 14
_FRAMING: dict[str, Any] = {"window_seconds": _WINDOW / RATE, "hop_seconds": _HOP / RATE}
_CEPSTRA: dict[str, Any] = _FRAMING | {
    "n_coefficients": _N_CEPSTRA,
    "include_c0": True,
    "deltas": 1,
}
_PERCENTILES = [10, 50, 90]

# The edges of bands, in bins of 15.6 Hz.
_FINE = np.unique(np.geomspace(1, 500, 48).astype(int))
_COARSE = np.array([2, 8, 16, 32, 51, 76, 115, 172, 256, 352, 480])
_OCTAVES = np.array([1, 8, 16, 32, 64, 128, 256, 500])
# A passage's envelopes are padded to this many frames. Their spectrum's octaves start at 0.24 Hz.
_PADDED, _MODULATIONS = 512, np.array([4, 8, 16, 32, 64, 128, 256])
_BEAT_LAGS, _BAR_LAGS = slice(6, 32), slice(32, 128)  # 0.2 to 1 s, and 1 to 4 s.

# About the deviations of cepstra, their deltas and peakiness in music.
_CEPSTRAL = 10 / (np.arange(_N_CEPSTRA) + 0.5)
_DEVIATIONS = np.concatenate([_CEPSTRAL, _CEPSTRAL / 5, np.full(len(_COARSE) - 1, 0.2)])
_LOWER = np.tril_indices(len(_DEVIATIONS))

SUMMARY = {
    "covariance": len(_LOWER[0]),
    "spectrum": 3 * (len(_FINE) - 1),
    "onsets": 4 * (len(_OCTAVES) - 1),
    "modulation": (len(_MODULATIONS) - 1) * (len(_OCTAVES) - 1),
    "pulse": 4 * (len(_OCTAVES) - 1),
    "dynamics": 9,
}
"""The parts of a summary in order, and their lengths."""


def analyse(samples: Floats, name: str) -> Sound:
    """Of mono samples at RATE. Errors call them `name`."""
    passages = _passages(samples, name)
    level = float(np.sqrt(np.mean(np.square(passages), dtype=np.float64)))
    frames, summaries = zip(
        *(_describe(p * (_LEVEL / level), level) for p in passages), strict=True
    )
    n_early = (len(summaries) + 1) // 2
    drift = np.mean(summaries[:n_early], axis=0) - np.mean(summaries[-n_early:], axis=0)
    sound = Sound.of(len(samples) / RATE, np.concatenate(frames), np.mean(summaries, axis=0), drift)
    return sound._replace(landmarks=landmarks.find(samples, RATE))


def _passages(samples: Floats, name: str) -> Floats:
    """(passages, samples), spread over the part of the song that is not silent."""
    if len(samples) < _MIN_SECONDS * RATE:
        raise ValueError(f"{name} lasts under {_MIN_SECONDS} s, which is too short for a song.")
    count = max(round(len(samples) / (_PASSAGE_SECONDS * RATE)), 2)
    passages = samples[: len(samples) // count * count].reshape(count, -1)
    passages = passages[:, : _PASSAGE_SECONDS * RATE]
    levels = np.ptp(passages, axis=1)
    if levels.max() < 2**-14:
        raise ValueError(f"{name} is silent, so there is nothing to compare.")
    passages = evenly(passages[levels > _SILENCE * levels.max()], _MAX_PASSAGES)
    return np.asarray(passages - passages.mean(axis=1, keepdims=True))


def _describe(passage: Floats, level: float) -> tuple[Floats, Floats]:
    """Its frames, and its summary."""
    cepstra = np.asarray(pycasp.mfcc(passage, RATE, **_CEPSTRA))
    magnitudes = pycasp.Pipeline(partial(pycasp.spectrogram, rate=RATE, **_FRAMING), np.sqrt)
    spectra = magnitudes(passage) + 1e-3
    logs = np.log(spectra)
    # The log of a band's arithmetic mean over its geometric mean: low for noise, high for notes.
    peakiness = np.log(_bands(spectra, _COARSE)) - _bands(logs, _COARSE)
    onsets = _bands(np.diff(logs, axis=0).clip(min=0), _OCTAVES)
    parts = {
        "covariance": _log_covariance(np.hstack([cepstra, peakiness]) / _DEVIATIONS),
        "spectrum": _percentiles(np.log(_bands(spectra, _FINE)), _PERCENTILES),
        "onsets": np.log(_percentiles(onsets, [*_PERCENTILES, 98]) + 1e-2),
        "modulation": np.log(
            _bands(_power(np.log(_bands(spectra, _OCTAVES))), _MODULATIONS) + 1e-4
        ),
        "pulse": _pulse(onsets),
        "dynamics": _dynamics(passage[: len(spectra) * _HOP].reshape(-1, _HOP), level),
    }
    summary = np.concatenate([parts[name].ravel() for name in SUMMARY], dtype=np.float32)
    return np.hstack([cepstra[:, :_N_CEPSTRA_IN_FRAMES], peakiness], dtype=np.float32), summary


def _bands(rows: Floats, edges: NDArray[np.int64]) -> Floats:
    """Each row's means between the edges."""
    sums = np.add.reduceat(rows[:, : edges[-1]], edges[:-1], axis=1)
    return np.asarray(sums / np.diff(edges), np.float32)


def _percentiles(rows: Floats, percents: list[int]) -> Floats:
    """Of each column. np.percentile would take ten times as long."""
    return np.asarray(np.sort(rows, axis=0)[np.array(percents) * len(rows) // 100])


def _log_covariance(rows: Floats) -> Floats:
    """The matrix logarithm's lower triangle, in which covariances can be compared as vectors."""
    values, vectors = np.linalg.eigh(np.cov(rows.T))
    logarithm = (vectors * np.log(values + 1e-2)) @ vectors.T
    return np.asarray(logarithm[_LOWER] * np.where(_LOWER[0] == _LOWER[1], 1, np.sqrt(2)))


def _power(envelopes: Floats) -> Floats:
    """(bands, rates): the power spectrum of each column."""
    spectra = scipy.fft.rfft((envelopes - envelopes.mean(axis=0)).T, _PADDED)
    return np.asarray(np.abs(spectra) ** 2 / len(envelopes))


def _pulse(onsets: Floats) -> Floats:
    """How nearly each band's onsets repeat after a beat, after a bar, and after a frame or two."""
    products = scipy.fft.irfft(_power(onsets)).T
    alike = products / (products[0] + 1e-6)
    return np.array([alike[_BEAT_LAGS].max(axis=0), alike[_BAR_LAGS].max(axis=0), *alike[1:3]])


def _dynamics(blocks: Floats, level: float) -> Floats:
    """Loudness, its spread, and how far the peaks stand above it."""
    loudness = np.log(np.einsum("ij,ij->i", blocks, blocks) / blocks.shape[1] + 1e-8) / 2
    peaks, gain = np.log(np.abs(blocks).max(axis=1) + 1e-4), np.log(level / _LEVEL)
    spreads = _percentiles(np.column_stack([loudness + gain, peaks - loudness]), _PERCENTILES)
    others = np.log(loudness.std() + 1e-2), peaks.max() + gain, peaks.max() - loudness.mean()
    return np.append(spreads, others)
