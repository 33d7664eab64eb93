"""Whether some microphones hold different people, and when each one's own people speak.

Every microphone also hears the others' speakers, but more faintly. That leakage is measured from
the recording itself, so that gains do not matter. Levels are in dB, with a row for each microphone.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.speech.detector import speech_in
from pycasp_apps.speech.frames import FilterBanks
from pycasp_apps.speech.masks import Mask, runs
from pycasp_apps.speech.network import voice_activity

Levels = NDArray[np.float32]

# The separation of two microphones is their two leakages together. Voices that are panned by 6 dB
# in ordinary stereo have 12 dB, and people at one table with a microphone each have 20 dB or more.
MIN_SEPARATION_DB = 14.0
# A sound is a microphone's own if it passes what leaks in by this share of the separation.
MARGIN_SHARE, MAX_MARGIN_DB = 0.35, 12.0
ABOVE_FLOOR_DB = 6.0
LOUD_ABOVE_FLOOR_DB, LOUD_BELOW_PEAK_DB = 12.0, 25.0
ECHO_FRAMES, LEAD_FRAMES, DECAY_DB = 30, 3, 0.4  # Leakage lingers, and falls so much in a frame.
MAX_DELAY_FRAMES = 60
SAME_SOUND = 0.7  # A correlation of spectra.
# Shares of all the speech. People take turns, but a dub goes on whenever its original does.
MAX_SIMULTANEOUS, MAX_SHARED = 0.5, 0.4
MIN_SPEECH_FRAMES = 100

_SMOOTHING_FRAMES = 5
_LOWEST_BAND = 2  # Below it are hum and rumble.


def distinct(levels: Levels, frames_per_second: int, min_separation: float) -> list[int]:
    """The microphones that are not silent, nor much the same as a louder one."""
    leakage, peaks = _leakage(levels, frames_per_second), _peaks(levels, frames_per_second)
    silent, kept = is_silent(levels, frames_per_second), list[int]()
    for k in np.argsort(-peaks, kind="stable").tolist():
        if not silent[k] and all(-leakage[j, k] - leakage[k, j] >= min_separation for j in kept):
            kept.append(k)
    return sorted(kept)


def is_silent(levels: Levels, frames_per_second: int) -> Mask:
    """Or has only steady noise."""
    return _peaks(levels, frames_per_second) < _floors(levels) + LOUD_ABOVE_FLOOR_DB


def are_simultaneous(a: Mask, b: Mask) -> bool:
    return bool((a & b).sum() > MAX_SIMULTANEOUS * (a | b).sum())


class OwnSpeech:
    """From the log spectra of each microphone, which are of one length."""

    def __init__(self, spectra: Sequence[FilterBanks]) -> None:
        levels = np.array([_level(each) for each in spectra])
        self.loudness = levels - _peaks(levels, 100)[:, None]
        masks = []
        for each, is_own in zip(spectra, _above_leakage(levels), strict=True):
            activity = voice_activity(each)
            activity.odds[~is_own] = -np.inf
            masks.append(speech_in(activity).turns)
        self.masks: Mask = np.array(masks)
        """(microphones, frames)."""
        self._n_shared = 0
        for pair in itertools.combinations(range(len(spectra)), 2):
            self._settle_shared(spectra, *pair)
        self.masks[self.masks.sum(axis=1) < MIN_SPEECH_FRAMES] = False

    def is_mostly_shared(self) -> bool:
        """Whether so much speech is on two microphones alike that they are ordinary stereo."""
        return bool(self._n_shared > MAX_SHARED * self.masks.any(axis=0).sum())

    def _settle_shared(self, spectra: Sequence[FilterBanks], j: int, k: int) -> None:
        """Someone who sits between two microphones is loud in both, and is left to one of them."""
        for start, stop in runs(self.masks[j] & self.masks[k]).tolist():
            both = slice(start, stop)
            if _correlation(spectra[j][both], spectra[k][both]) > SAME_SOUND:
                lead = np.median(self.loudness[k, both] - self.loudness[j, both])
                self.masks[j if lead > ABOVE_FLOOR_DB else k, both] = False
                self._n_shared += stop - start


def _above_leakage(levels: Levels) -> Mask:
    bars = np.broadcast_to(_floors(levels)[:, None] + ABOVE_FLOOR_DB, levels.shape).copy()
    for j, k in itertools.permutations(range(len(levels)), 2):
        source = _delayed(levels[j], _delay(levels[j], levels[k]))
        (_, leakage), (back, _) = _leakage(np.array([source, levels[k]]), 100)
        margin = np.clip(MARGIN_SHARE * -(leakage + back), 0, MAX_MARGIN_DB)
        for lag in range(-LEAD_FRAMES, ECHO_FRAMES + 1):
            bar = _delayed(source, lag) + (leakage + margin - DECAY_DB * max(lag, 0))
            np.maximum(bars[k], bar, out=bars[k])
    return levels > bars


def _delay(source: Levels, other: Levels) -> int:
    """The frames by which the source's sounds reach the other later, as over a telephone line."""
    rises, later = np.diff(source).clip(0, 10), np.diff(other).clip(0, 10)
    rises *= (source - source.max() > other - other.max())[1:]
    return max(range(MAX_DELAY_FRAMES + 1), key=lambda lag: np.mean(_delayed(rises, lag) * later))


def _delayed(values: Levels, lag: int) -> Levels:
    return np.pad(values, (max(lag, 0), max(-lag, 0)), "edge")[max(-lag, 0) :][: len(values)]


def _leakage(levels: Levels, frames_per_second: int) -> Levels:
    """[j, k]: how much louder k is than j, when j's own people speak."""
    peaks, floors = _peaks(levels, frames_per_second), _floors(levels)
    is_loud = levels > np.maximum(floors + LOUD_ABOVE_FLOOR_DB, peaks - LOUD_BELOW_PEAK_DB)[:, None]
    leakage = peaks - peaks[:, None]
    for j, k in itertools.permutations(range(len(levels)), 2):
        differences = (levels[k] - levels[j])[is_loud[j]]
        if len(own := differences[differences < leakage[j, k]]) >= frames_per_second / 2:
            leakage[j, k] = np.median(own)
    return leakage


def _peaks(levels: Levels, frames_per_second: int) -> Levels:
    """The level of the loudest second, which even someone who says little can reach."""
    return np.sort(levels, axis=1)[:, -min(frames_per_second, levels.shape[1] // 4 + 1)]


def _floors(levels: Levels) -> Levels:
    return np.asarray(np.quantile(levels, 0.03, axis=-1), np.float32)


def _level(spectra: FilterBanks) -> Levels:
    power = np.exp(spectra[:, _LOWEST_BAND:], dtype=np.float32).sum(axis=1)
    smooth = np.convolve(power, np.ones(_SMOOTHING_FRAMES, np.float32))
    return np.asarray(10 * np.log10(smooth[_SMOOTHING_FRAMES // 2 :][: len(power)]))


def _correlation(a: FilterBanks, b: FilterBanks) -> float:
    """Of how the bands change over time, whatever the microphones' own colours."""
    x, y = (each - each.mean(axis=0, dtype=np.float32) for each in (a, b))
    return float((x * y).sum() / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9))
