"""Knowing a recording by its sound, wherever it starts and however it is encoded (Wang, 2003).

A landmark is two peaks of the spectrogram: their frequencies and the time between them. Two files
hold one recording if the shorter has many of the other's, throughout and at one delay. Stored
libraries hold landmarks, so a change to how they are found needs a new version of the format.
"""

import numpy as np
from numpy.typing import NDArray

import pycasp

Landmarks = NDArray[np.uint32]
"""(2, N): their keys, in order, and their frames."""

NONE: Landmarks = np.empty((2, 0), np.uint32)

_WINDOW_SECONDS, _HOP_SECONDS = 0.128, 0.032
_BINS = slice(12, 524)  # From 100 Hz to 4 kHz, which every encoder keeps.
_REACHES = 8, 16  # The frames and bins within which a peak is the highest. Powers of two.
_BLOCK, _PEAKS_IN_A_BLOCK = 31, 6  # A second.
_RANGE = 1e-6
_PARTNERS, _MAX_DELAY = 2, 63
_MAX_SECONDS = 1800

_MIN_SHARED, _MIN_SHARE = 16, 0.1
_N_PARTS, _MIN_PARTS = 5, 4  # Songs that only share a sample, or an introduction, fail here.


def find(samples: NDArray[np.float32], rate: int) -> Landmarks:
    power = np.asarray(
        pycasp.spectrogram(
            samples[: _MAX_SECONDS * rate],
            rate,
            window_seconds=_WINDOW_SECONDS,
            hop_seconds=_HOP_SECONDS,
        )
    )[:, _BINS]
    # How far a bin has risen. That marks the start of a note, whose middle has no clear peak.
    rises = power[3:] - power[:-3]
    is_peak = (rises == _highest_around(rises)) & (rises > _RANGE * power.max())
    frames, bins = np.nonzero(is_peak)
    strengths, times = rises[frames, bins], frames[:, None]
    # The strongest of those nearby. Fixed blocks would depend on where the file starts.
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


def _highest_around(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """By doubling, which is much faster than SciPy's filter."""
    values = np.pad(values, [(reach, reach - 1) for reach in _REACHES])
    for reach in _REACHES:
        for step in 2 ** np.arange(reach.bit_length()):
            values = np.maximum(values[:-step], values[step:])
        values = values.T
    return values


class Recordings:
    """The songs heard so far, for telling whether another repeats one of them."""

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
        counts = np.bincount(self._owners[_equal(song[0], self._keys)[1]])
        others = zip(self._songs, counts.tolist(), strict=False)
        return any(n >= _enough(song, other) and _are_one(song, other) for other, n in others)


def _enough(a: Landmarks, b: Landmarks) -> float:
    return max(_MIN_SHARED, _MIN_SHARE * min(a.shape[1], b.shape[1]))


def _are_one(a: Landmarks, b: Landmarks) -> bool:
    short, long = sorted((a, b), key=lambda song: song.shape[1])
    own, others = _equal(short[0], long[0])
    delays = long[1, others].astype(int) - short[1, own]
    # The frames of two files need not line up, so a delay may be one out.
    counts = np.convolve(np.bincount(delays - delays.min()), np.ones(3, int))
    shared = np.unique(own[abs(delays - delays.min() - counts.argmax() + 1) <= 1])
    edges = np.quantile(short[1], np.arange(1, _N_PARTS) / _N_PARTS)
    n_parts = len(np.unique(edges.searchsorted(short[1, shared])))
    return len(shared) >= _enough(a, b) and n_parts >= _MIN_PARTS


def _equal(keys: Landmarks, sorted_keys: Landmarks) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The places of every pair that are equal, but for a frame between their peaks."""
    firsts = sorted_keys.searchsorted(keys - 1)
    counts = sorted_keys.searchsorted(keys + 1, "right") - firsts
    others = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
    return np.arange(len(keys)).repeat(counts), others
