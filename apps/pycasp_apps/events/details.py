"""What mel bands of 25 ms are too coarse to show: steady pitches, crackle, and a regular beat.

The first tell music from machines, the second rain from hiss, and the third a rotor from either.
Stored indexes and models hold these numbers, as they do textures.
"""

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

import pycasp
from pycasp_apps.events.features import N_BANDS, WINDOW, Starts, in_windows
from pycasp_apps.speech.frames import HOP, RATE, Frames, Samples

N_DETAILS = 42

_LENGTH, _STRIDE = 2048, 8  # A long frame's samples, and the short frames from one to the next.
_EDGES = np.array([4, 32, 90, 230, 480])  # Of regions, in bins of 7.8 Hz.
_ENVELOPE_BINS, _PEAK, _RANGE = 17, 1.0, 1e-5
_LAGS = 1, 2, 4, 8
_SEMITONES = np.exp(24j * np.pi * np.log2(np.arange(_EDGES[-1]).clip(1))).astype(np.complex64)
_BLOCK = 16  # Samples.
_BEATS = slice(3, 14), slice(14, 64)  # Lags in frames: a rotor's, and those of steps or barks.
_BEAT_BANDS = np.eye(4, dtype=np.float32).repeat(N_BANDS // 4, axis=0)[:, :3]
_WINDOWS_AT_ONCE = 48  # Few enough to stay in the cache.


def details(samples: Samples, power: Frames, starts: Starts) -> Frames:
    """(windows, 42). `power` is that of the samples' mel bands."""
    rows = []
    for own in np.split(starts, range(_WINDOWS_AT_ONCE, len(starts), _WINDOWS_AT_ONCE)):
        first, stop = max(own[0] // _STRIDE - 2 * _LAGS[-1], 0) * _STRIDE, own[-1] + 2 * WINDOW
        rows.append(_details(samples[first * HOP : stop * HOP], power[first:stop], own - first))
    return np.vstack(rows)


def _details(samples: Samples, power: Frames, starts: Starts) -> Frames:
    length = (len(power) + _STRIDE) * HOP
    padded = np.pad(samples, (_LENGTH // 2, length - len(samples) + _LENGTH))
    parts = [_pitches(padded, starts), _crackle(padded[_LENGTH // 2 :][: length + 1], starts)]
    return np.hstack([*parts, _beat(power, starts)], dtype=np.float32)


def _pitches(padded: Samples, starts: Starts) -> Frames:
    """For each region: how peaked it is, how long the peaks stay, and how well they fit a scale."""
    window, hop = _LENGTH / RATE, _STRIDE * HOP / RATE
    power = pycasp.spectrogram(padded, RATE, window_seconds=window, hop_seconds=hop)[
        :, : _EDGES[-1]
    ]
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
    return np.vstack(
        [products[..., lags].max(axis=2) / (products[..., 0] + 1) for lags in _BEATS]
    ).T
