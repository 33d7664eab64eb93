"""Whether some microphones hold different people, and when each one's own people speak.

Every microphone also hears the others' speakers, but more faintly. That leakage is measured from
the recording itself, so that gains do not matter. Levels are in dB, with a row for each microphone.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.speech.detector import MAX_PAUSE_FRAMES, speech_in
from pycasp_apps.speech.frames import FilterBanks
from pycasp_apps.speech.masks import Mask, runs, widened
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

# Different speech at once, as a share of two microphones' speech. Unrelated recordings came to 0.45
# or more. In three hours of labelled meetings, debates and calls, no stretch with over a third had
# more than 22 s of it, whoever shared a microphone, and even a second out of step.
MAX_CLASHING_SHARE, MAX_CLASHING_FRAMES = 0.4, 2500
DOUBTFUL_CLASHING_FRAMES = 500  # Less is one interruption.
FOREGROUND_DB = 20.0  # Below a microphone's loudest second. Fainter talk is in the background.
# The peak of `_coherence`. It was at most 5.4 in 467 half-minutes of unrelated recordings, and 23
# or more for two microphones in one simulated room, with noise 10 dB down.
SAME_SOUND_DEVIATIONS = 7.0
COMPARED_FRAMES, MAX_OFFSET_FRAMES = 3000, 1000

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


class Talk(NamedTuple):
    """What one microphone hears, up to the end of its file."""

    spectra: FilterBanks
    foreground: Mask
    """Its speech, without any that is faint."""

    @classmethod
    def of(cls, spectra: FilterBanks) -> "Talk":
        """The digital silence that pads a shorter file is left out."""
        spectra = spectra[: np.flatnonzero(np.ptp(spectra, axis=1)).max(initial=0) + 1]
        activity = voice_activity(spectra)
        if (speech := speech_in(activity).turns).any():
            (peak,) = _peaks(activity.decibels[None, speech], 100)
            speech = speech & widened(activity.decibels > peak - FOREGROUND_DB, MAX_PAUSE_FRAMES)
        return cls(spectra, speech)


def clashing_frames(a: Talk, b: Talk) -> tuple[int, int]:
    """In how many frames two microphones have different speech at once, and in how many any."""
    n_frames = min(len(a.spectra), len(b.spectra))
    x, y = a.foreground[:n_frames], b.foreground[:n_frames]
    edges = np.linspace(0, n_frames, max(n_frames // COMPARED_FRAMES, 1) + 1, dtype=int)
    n_clashing = sum(
        int(count)
        for part in map(slice, edges, edges[1:])
        if (count := (x[part] & y[part]).sum()) >= MIN_SPEECH_FRAMES
        and _coherence(a.spectra[part], b.spectra[part]) < SAME_SOUND_DEVIATIONS
    )
    return n_clashing, int((x | y).sum())


def _coherence(a: FilterBanks, b: FilterBanks) -> float:
    """How far the likeness of two sounds at their best offset stands out from that at others.

    It compares how the spectrum's shape changes, which survives another gain, colour or room.
    """
    transforms = []
    for spectra in (a, b):
        changes = spectra[_SMOOTHING_FRAMES:].astype(np.float32) - spectra[:-_SMOOTHING_FRAMES]
        signs = np.sign(changes - changes.mean(axis=1, keepdims=True))
        transforms.append(np.fft.rfft(signs.T, 2 * COMPARED_FRAMES))
    sums = np.fft.irfft((transforms[0] * transforms[1].conj()).sum(axis=0))
    reach = min(MAX_OFFSET_FRAMES, len(a) // 2)
    sums = sums[np.arange(-reach, reach + 1)]
    deviation = 1.48 * np.median(abs(sums))  # That of a Gaussian, whatever the peak's height.
    return float(sums.max() / max(deviation, 1))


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
