"""From a song's samples to all that the library keeps of its sound.

Songs are compared by their features: frames of timbre for the supervector, and a summary of the
rest. Only some passages are analysed, which bounds the work and makes a clip comparable with a
song. Duplicates are recognised by two audio fingerprints: a coarse outline, and landmarks.
Libraries store all three, so a change to any of them needs a new version of the format.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

import pycasp

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Landmarks = NDArray[np.uint32]
"""(2, N): the landmarks' keys, sorted, and their frames."""

NO_LANDMARKS: Landmarks = np.empty((2, 0), np.uint32)

_MAX_FRAMES = 1024  # Sixteen for each component of the background model.

_SLICES, _COLUMNS = 33, slice(1, 9)  # These make an outline of 256 bits.
# Unrelated songs differ in 128 bits, give or take 10, and two encodings of one in far fewer.
_MAX_DIFFERENT_BITS = 56
_PADDING_SECONDS = 2.0


class Features(NamedTuple):
    """All that a model needs, so that it can be learned again without the files."""

    frames: Floats
    """(frames, D), for the supervector."""
    summary: Floats
    """(S,): what describes the song as a whole. The Million Song Dataset has none."""
    drift: Floats
    """(S,): the summary of its first half, less that of its second."""


class Outline(NamedTuple):
    """A 256-bit fingerprint of a whole recording. Every song has one, even without landmarks."""

    seconds: float
    bits: bytes

    def matches(self, other: "Outline") -> bool:
        if abs(self.seconds - other.seconds) > _PADDING_SECONDS:
            return False
        different = int.from_bytes(self.bits, "big") ^ int.from_bytes(other.bits, "big")
        return different.bit_count() <= _MAX_DIFFERENT_BITS


class Sound(NamedTuple):
    features: Features
    outline: Outline
    landmarks: Landmarks = NO_LANDMARKS

    @classmethod
    def of(cls, seconds: float, frames: Floats, summary: Floats, drift: Floats) -> "Sound":
        """`frames` are in order of time, and their first columns are cepstra."""
        # After Haitsma and Kalker (2002): whether each coefficient rises, from slice to slice.
        some = np.resize(frames, (max(len(frames), _SLICES), frames.shape[1]))[:, _COLUMNS]
        means = [part.mean(axis=0) for part in np.array_split(some, _SLICES)]
        bits = np.packbits(np.diff(means, axis=0) > 0).tobytes()
        features = Features(evenly(frames, _MAX_FRAMES), summary, drift)
        return cls(features, Outline(seconds, bits))


def evenly(rows: Floats, max_rows: int) -> Floats:
    """At most so many of the rows, spread over them all."""
    places = np.linspace(0, len(rows) - 1, min(len(rows), max_rows))
    return rows.take(places.round().astype(int), axis=0)


# The features.

RATE = 16000  # Above 8 kHz, encoders differ more than songs do.

_PASSAGE_SECONDS, _MAX_PASSAGES, _MIN_SECONDS = 10, 10, 1
_SILENCE = 0.01  # A passage 40 dB under the loudest is left out.
_LEVEL = 0.1  # The rest are scaled to this level, so only the "dynamics" depend on the volume.
_WINDOW, _HOP = 1024, 512
_N_CEPSTRA, _N_CEPSTRA_IN_FRAMES = 20, 14
_FRAMING: dict[str, Any] = {"window_seconds": _WINDOW / RATE, "hop_seconds": _HOP / RATE}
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
    """The samples are mono, at RATE. Error messages call them `name`."""
    passages = _passages(samples, name)
    level = float(np.sqrt(np.mean(np.square(passages), dtype=np.float64)))
    described = (_describe(passage * (_LEVEL / level), level) for passage in passages)
    frames, summaries = zip(*described, strict=True)
    n_early = (len(summaries) + 1) // 2
    drift = np.mean(summaries[:n_early], axis=0) - np.mean(summaries[-n_early:], axis=0)
    sound = Sound.of(len(samples) / RATE, np.concatenate(frames), np.mean(summaries, axis=0), drift)
    return sound._replace(landmarks=find_landmarks(samples, RATE))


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
    """The passage's frames and its summary."""
    options = {"n_coefficients": _N_CEPSTRA, "include_c0": True, "deltas": 1, **_FRAMING}
    cepstra = np.asarray(pycasp.mfcc(passage, RATE, **options))
    magnitudes = pycasp.Pipeline(partial(pycasp.spectrogram, rate=RATE, **_FRAMING), np.sqrt)
    spectra = magnitudes(passage) + 1e-3
    logs = np.log(spectra)
    # The log of a band's arithmetic mean over its geometric mean: low for noise, high for notes.
    peakiness = np.log(_bands(spectra, _COARSE)) - _bands(logs, _COARSE)
    onsets = _bands(np.diff(logs, axis=0).clip(min=0), _OCTAVES)
    modulation = _bands(_power(np.log(_bands(spectra, _OCTAVES))), _MODULATIONS)
    parts = {
        "covariance": _log_covariance(np.hstack([cepstra, peakiness]) / _DEVIATIONS),
        "spectrum": _percentiles(np.log(_bands(spectra, _FINE)), _PERCENTILES),
        "onsets": np.log(_percentiles(onsets, [*_PERCENTILES, 98]) + 1e-2),
        "modulation": np.log(modulation + 1e-4),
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
    """The percentiles of each column. np.percentile would take ten times as long."""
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


# Landmarks identify a recording wherever it starts and however it is encoded (Wang, 2003). Each is
# two peaks of the spectrogram: their frequencies and the time between them. Two files hold one
# recording if the shorter has many of the other's landmarks, throughout and at one delay.

_LANDMARK_FRAMING: dict[str, Any] = {"window_seconds": 0.128, "hop_seconds": 0.032}
_BINS = slice(12, 524)  # From 100 Hz to 4 kHz, which every encoder keeps.
_REACHES = 8, 16  # The frames and bins within which a peak is the highest. Powers of two.
_BLOCK, _PEAKS_IN_A_BLOCK = 31, 6  # A second.
_RANGE = 1e-6
_PARTNERS, _MAX_DELAY = 2, 63
_MAX_SECONDS = 1800

_MIN_SHARED, _MIN_SHARE = 16, 0.1
_N_PARTS, _MIN_PARTS = 5, 4  # Songs that only share a sample, or an introduction, fail here.


def find_landmarks(samples: Floats, rate: int) -> Landmarks:
    spectra = pycasp.spectrogram(samples[: _MAX_SECONDS * rate], rate, **_LANDMARK_FRAMING)
    power = np.asarray(spectra)[:, _BINS]
    # How far a bin has risen. That marks the start of a note, whose middle has no clear peak.
    rises = power[3:] - power[:-3]
    is_peak = (rises == _highest_around(rises)) & (rises > _RANGE * power.max())
    frames, bins = np.nonzero(is_peak)
    strengths, times = rises[frames, bins], frames[:, None]
    # Keep the strongest peaks of each second. Fixed blocks would depend on where the file starts.
    near = (np.arange(len(frames))[:, None] + np.arange(-40, 41)).clip(0, len(frames) - 1)
    is_stronger = (abs(frames[near] - times) <= _BLOCK // 2) & (strengths < strengths[near].T).T
    is_kept = is_stronger.sum(axis=1) < _PEAKS_IN_A_BLOCK
    frames, bins = frames[is_kept], bins[is_kept]

    firsts = np.arange(len(frames)).repeat(_PARTNERS)
    seconds = frames.searchsorted(frames[firsts] + 3) + np.resize(range(_PARTNERS), len(firsts))
    firsts, seconds = firsts[seconds < len(frames)], seconds[seconds < len(frames)]
    delays = frames[seconds] - frames[firsts]
    keys = bins[firsts] << 15 | bins[seconds] << 6 | delays
    found = np.array([keys, frames[firsts]], np.uint32)[:, delays <= _MAX_DELAY]
    return found[:, found[0].argsort(kind="stable")]


def _highest_around(values: Floats) -> Floats:
    """A maximum filter. Doubling its span at each step is much faster than SciPy's filter."""
    values = np.pad(values, [(reach, reach - 1) for reach in _REACHES])
    for reach in _REACHES:
        for step in 2 ** np.arange(reach.bit_length()):
            values = np.maximum(values[:-step], values[step:])
        values = values.T
    return values


class Recordings:
    """A set of songs' landmarks. `in` says whether a song is a copy of one of them."""

    def __init__(self) -> None:
        self._songs: list[Landmarks] = []
        self._keys, self._owners = np.empty((2, 0), np.uint32)

    def add(self, song: Landmarks) -> None:
        if song.size:
            places = self._keys.searchsorted(keys := np.unique(song[0]))
            self._keys = np.insert(self._keys, places, keys)
            self._owners = np.insert(self._owners, places, len(self._songs))
            self._songs.append(song)

    def __contains__(self, song: Landmarks) -> bool:
        if not song.size:
            return False
        counts = np.bincount(self._owners[_matching_keys(song[0], self._keys)[1]])
        others = zip(self._songs, counts.tolist(), strict=False)
        likely = (other for other, count in others if count >= _min_shared(song, other))
        return any(_are_one_recording(song, other) for other in likely)


def _min_shared(a: Landmarks, b: Landmarks) -> float:
    return max(_MIN_SHARED, _MIN_SHARE * min(a.shape[1], b.shape[1]))


def _are_one_recording(a: Landmarks, b: Landmarks) -> bool:
    short, long = sorted((a, b), key=lambda song: song.shape[1])
    own, others = _matching_keys(short[0], long[0])
    delays = long[1, others].astype(int) - short[1, own]
    # The frames of two files need not line up, so a delay may be one out.
    counts = np.convolve(np.bincount(delays - delays.min()), np.ones(3, int))
    shared = np.unique(own[abs(delays - delays.min() - counts.argmax() + 1) <= 1])
    edges = np.quantile(short[1], np.arange(1, _N_PARTS) / _N_PARTS)
    n_parts = len(np.unique(edges.searchsorted(short[1, shared])))
    return len(shared) >= _min_shared(a, b) and n_parts >= _MIN_PARTS


def _matching_keys(keys: Landmarks, sorted_keys: Landmarks) -> tuple[Ids, Ids]:
    """The places of every pair of keys that are equal, give or take a frame between the peaks."""
    firsts = sorted_keys.searchsorted(keys - 1)
    counts = sorted_keys.searchsorted(keys + 1, "right") - firsts
    others = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
    return np.arange(len(keys)).repeat(counts), others
