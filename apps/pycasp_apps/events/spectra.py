"""From a recording to log spectra, and which of its frames hold a sound worth describing."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d, uniform_filter1d

import pycasp
from pycasp_apps.speech.frames import HOP_SECONDS, RATE, Frames, Source, at_16_khz
from pycasp_apps.speech.masks import Intervals, Mask, bridged, filled, in_runs, runs

WINDOW_SECONDS = 0.025
N_BANDS = 64

SHORTEST_SECONDS, RELIABLE_SECONDS = 0.5, 1.0
SILENT = "It is silent, or holds only faint noise."
LONGEST_PAUSE = 120  # Frames. A clock that ticks once a second is one sound.

# In decibels. The noise floor is the steady sound that lies under a recording and fills its pauses.
SILENCE = -75.0  # From full scale.
FAINT_NOISE = -55.0  # From full scale.
NOISE_UNDER_LOUDEST = 25.0
ABOVE_NOISE = 6.0  # A sound lasts while it is this far above that, and must reach twice as far.
UNDER_NEIGHBOURS = 40.0  # What is this far under a sound within 5 s of it is that sound's room.
_NOISE_PERCENTILE, _SMOOTHED_FRAMES, _NEIGHBOURS = 5, 5, 1001

# What turns a band's power into its share of the mean square: undo fbank's window and pre-emphasis.
_CENTRES = 700 * (np.geomspace(1 + 20 / 700, 1 + RATE / 2 / 700, N_BANDS + 2)[1:-1] - 1)
_EMPHASIS = np.abs(1 - 0.97 * np.exp(2j * np.pi * _CENTRES / RATE)) ** 2
_TO_MEAN_SQUARE = (1 / (256 * (np.hamming(400) ** 2).sum() * _EMPHASIS)).astype(np.float32)


def powers(source: Source, rate: int | None) -> Frames:
    """(N, 64): the power in each mel band. ValueError if there is too little to judge."""
    spectra = pycasp.fbank(
        at_16_khz(source, rate),
        RATE,
        n_filters=N_BANDS,
        window_seconds=WINDOW_SECONDS,
        window="hamming",
    )
    length = round(len(spectra) * HOP_SECONDS + WINDOW_SECONDS - HOP_SECONDS / 2, 2)
    if length < SHORTEST_SECONDS:
        raise ValueError(
            f"Its sound lasts only {length * bool(len(spectra)):g} s, and {SHORTEST_SECONDS} s are "
            "needed. Use a longer clip."
        )
    if length < RELIABLE_SECONDS:
        message = f"Its sound lasts only {length:g} s, so the result is unreliable."
        warnings.warn(message, pycasp.PyCASPWarning, stacklevel=2)
    np.exp(spectra, out=spectra)
    return spectra


def levels(power: Frames, weights: Frames = _TO_MEAN_SQUARE) -> NDArray[np.float64]:
    """(N,): decibels over the 50 ms around each frame, by default from full scale."""
    smooth = uniform_filter1d(np.einsum("nb,b->n", power, weights).astype(float), _SMOOTHED_FRAMES)
    return np.asarray(10 * np.log10(smooth.clip(1e-12)))


def audible(power: Frames) -> Mask:
    """The frames that are neither silence nor noise that is faint, or far under the rest."""
    level = levels(power)
    heard: Mask = level > (maximum_filter1d(level, _NEIGHBOURS) - UNDER_NEIGHBOURS).clip(SILENCE)
    noise_floor = np.percentile(level, _NOISE_PERCENTILE)
    if noise_floor >= max(
        FAINT_NOISE, level.max() - NOISE_UNDER_LOUDEST
    ):  # Like rain, it is the event.
        return heard
    # Band by band, so that a rumble does not hide a crackle.
    excess = levels(power, 1 / (N_BANDS * power[level <= noise_floor].mean(axis=0)))
    sounds = runs(heard & (excess > ABOVE_NOISE))
    return filled(sounds[in_runs(np.maximum, excess, sounds) > 2 * ABOVE_NOISE], len(level))


def stretches(heard: Mask) -> Intervals:
    """The runs of these frames, joined across short pauses."""
    return bridged(runs(heard), LONGEST_PAUSE)


def seconds(frame: int) -> float:
    return round(frame * HOP_SECONDS, 2)
