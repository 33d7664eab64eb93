"""Where the speech is: from the network's odds for each frame to stretches of speech."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask, filled, in_runs, runs
from pycasp_apps.speech.network import Activity, voice_activity

# Log-odds. A sound lasts as far as it might be speech, but counts only if it is likelier than not
# somewhere. A stretch of such sounds must be nearly certain for a while, which music seldom is.
POSSIBLE, LIKELY, CERTAIN = -1.0, 0.0, 3.0
CERTAIN_FRAMES = 10
MAX_PAUSE_FRAMES = 50

# Talk in the next room is speech too, but nobody wants it. So beyond this far below the
# speech around it, a sound loses log-odds for each dB. A clear voice can spare them.
FAINT_DB, ODDS_PER_DB = 15.0, 0.3
AROUND_FRAMES = 6000  # Of certain speech. Quiet talk that lasts half as long sets its own level.

_MIN_AUDIBLE_SHARE = 0.25
_LEVEL_STEP = 20


class Speech(NamedTuple):
    turns: Mask
    """The frames in which someone has the floor, short pauses included."""
    audible: Mask
    """Those of them in which a voice can be heard. The rest tell nothing about it."""


def detect_speech(spectra: Frames) -> Speech:
    return speech_in(voice_activity(spectra))


def speech_odds(activity: Activity) -> Frames:
    """The network's odds, less what faint sounds lose."""
    odds, sounds = activity.odds.copy(), runs(activity.odds > POSSIBLE)
    levels, lengths = in_runs(np.maximum, activity.decibels, sounds), np.diff(sounds)[:, 0]
    if (n_certain := in_runs(np.add, odds > CERTAIN, sounds)).any():
        faintness = (_usual_levels(levels, n_certain) - levels - FAINT_DB).clip(0)
        odds[odds > POSSIBLE] -= (ODDS_PER_DB * faintness).repeat(lengths)
    return odds


def speech_in(activity: Activity) -> Speech:
    odds, sounds = speech_odds(activity), runs(activity.odds > POSSIBLE)
    if not (odds > CERTAIN).any():
        return Speech(*np.zeros((2, len(odds)), bool))
    speaking = filled(sounds[in_runs(np.maximum, odds, sounds) > LIKELY], len(odds))
    pauses = runs(~speaking)
    is_short = (np.diff(pauses)[:, 0] < MAX_PAUSE_FRAMES) & (pauses % len(odds)).all(axis=1)
    stretches = runs(speaking | filled(pauses[is_short], len(odds)))
    is_certain = in_runs(np.add, odds > CERTAIN, stretches) >= CERTAIN_FRAMES
    turns = filled(stretches[is_certain], len(odds))
    return Speech(turns, _audible(turns, speaking & (activity.voice_odds > POSSIBLE)))


def given_speech(spectra: Frames, turns: Mask) -> Speech:
    """For speech whose place is known."""
    return Speech(turns, _audible(turns, voice_activity(spectra).voice_odds > POSSIBLE))


def _usual_levels(levels: Frames, n_certain: NDArray[np.int64]) -> Frames:
    """For each sound, the median level of the certain speech around it."""
    sampled = levels.repeat(n_certain)[::_LEVEL_STEP]
    width = min(AROUND_FRAMES // _LEVEL_STEP, len(sampled))
    firsts = ((n_certain.cumsum() - n_certain // 2) // _LEVEL_STEP - width // 2).clip(
        0, len(sampled) - width
    )
    return np.asarray(np.median(sliding_window_view(sampled, width)[firsts], axis=1))


def _audible(turns: Mask, clear: Mask) -> Mask:
    """The clear frames of each stretch, or all of them if it has few."""
    stretches = runs(turns)
    is_murky = in_runs(np.add, clear, stretches) < _MIN_AUDIBLE_SHARE * np.diff(stretches)[:, 0]
    return (turns & clear) | filled(stretches[is_murky], len(turns))
