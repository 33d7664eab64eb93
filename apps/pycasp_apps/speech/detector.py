"""Where the speech is, judged by loudness against the recording's own background."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.speech.frames import HOP_SECONDS, N_FILTERS, Frames
from pycasp_apps.speech.masks import Mask, runs

BAND = slice(3, 30)  # 200 to 4,000 Hz. Rumble and hum lie below it, and most hiss above.
DIGITAL_SILENCE_DB = -100.0
BACKGROUND_PERCENTILE = 5
SPEECH_PERCENTILE = 90
ABOVE_BACKGROUND_DB = 6.0  # Steady noise wavers by less than this from frame to frame.
BELOW_SPEECH_DB = 35.0  # Roughly from a loud vowel down to a weak consonant.
LONGEST_PAUSE_SECONDS = 0.5  # A shorter pause is part of the turn.
SHORTEST_SPEECH_SECONDS = 0.15  # A shorter sound is a click or a knock.


class Speech(NamedTuple):
    turns: Mask
    """The frames in which someone has the floor, short pauses included."""
    audible: Mask
    """Those of them that rise above the background. The rest tell nothing about a voice."""


def detect_speech(cepstra: Frames) -> Speech:
    decibels = _loudness(cepstra)
    sounds = decibels[decibels > DIGITAL_SILENCE_DB]
    audible = decibels > _percentile(sounds, BACKGROUND_PERCENTILE) + ABOVE_BACKGROUND_DB
    # The level of speech comes from the audible frames alone, since they may be very few.
    speech_level = _percentile(decibels[audible], SPEECH_PERCENTILE)
    loud = audible & (decibels > speech_level - BELOW_SPEECH_DB)

    mask = loud.copy()
    for start, stop in runs(~mask):
        if stop - start < LONGEST_PAUSE_SECONDS / HOP_SECONDS and start > 0 and stop < len(mask):
            mask[start:stop] = True
    for start, stop in runs(mask):
        if loud[start:stop].sum() < SHORTEST_SPEECH_SECONDS / HOP_SECONDS:
            mask[start:stop] = False
    return Speech(mask, mask & audible)


def _loudness(cepstra: Frames) -> NDArray[np.float64]:
    orders = np.arange(N_FILTERS)
    angles = np.outer(orders, orders[BAND] + 0.5) * np.pi / N_FILTERS
    inverse = np.cos(angles) * np.sqrt(np.where(orders, 2, 1) / N_FILTERS)[:, None]
    return np.asarray(10 * np.log10(np.exp(cepstra @ inverse).sum(axis=1)))


def _percentile(decibels: NDArray[np.float64], percent: float) -> float:
    return float(np.percentile(decibels, percent)) if len(decibels) else np.inf
