"""Where the speech is: from the network's odds for each frame to stretches of speech."""

import functools
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pycasp_apps.common.numerics import in_threads
from pycasp_apps.common.pretrained import shipped
from pycasp_apps.speech.frames import FilterBanks, Frames, Mask, filled, in_runs, runs

# JOINED from network.py:
# A small convolutional network that tells speech from other sounds. `training/` makes its weights.
#
# It takes a step for every four frames of the mel spectrum, and sees 1.3 s to either side through
# dilated convolutions. For each frame it gives two log-odds: that someone is speaking, and that
# their voice is the loudest thing in it. `forward` defines it, and `detector.onnx` is what runs.

STEP = 4
DILATIONS = (1, 2, 4, 8, 16, 1)
CONTEXT = sum(DILATIONS)
"""Steps on each side."""

_LEVEL_STEPS = 50  # Levels are relative to the loudest frame within this many steps.
MARGIN = (CONTEXT + _LEVEL_STEPS) * STEP
"""The frames on each side that a frame's odds depend on."""

_RANGE = 18.0  # In natural logarithms of power: 78 dB.
_STEPS_AT_ONCE = 1024  # Few enough to stay in the cache.
_STEPS_IN_ROW = 256  # The network is compiled for one length, and a short clip is padded to it.
_FILE = Path(__file__).with_suffix(".onnx")


class Activity(NamedTuple):
    """For each frame."""

    odds: Frames
    voice_odds: Frames
    decibels: Frames
    """In the loudest filter of its step."""


def voice_activity(spectra: Frames | FilterBanks) -> Activity:
    result, network = np.empty((3, len(spectra)), np.float32), shipped(_FILE)
    network.prepare((1, _STEPS_IN_ROW + 2 * CONTEXT, STEP * spectra.shape[1]))

    def fill(frames: slice, steps: Frames, peaks: Frames) -> None:
        own = result[:, frames]
        padded = np.pad(steps, [(0, -len(peaks) % _STEPS_IN_ROW), (0, 0)])
        rows = sliding_window_view(padded, (_STEPS_IN_ROW + 2 * CONTEXT, steps.shape[1]))
        own[:2] = network(rows[::_STEPS_IN_ROW, 0]).reshape(-1, 2)[: own.shape[1]].T
        own[2] = peaks.repeat(STEP)[: own.shape[1]] * (10 / np.log(10))

    in_stretches(spectra, fill)
    return Activity(*result)


def in_stretches(
    spectra: Frames | FilterBanks, work: Callable[[slice, Frames, Frames], None]
) -> None:
    """A stretch at a time, so that little memory is used. `work` is given its frames, its steps
    with their context, and its own steps' greatest values."""
    stretch, margin = _STEPS_AT_ONCE * STEP, MARGIN // STEP

    def one(first: int) -> None:
        count = min(stretch, len(spectra) - first)
        rows = np.arange(first - MARGIN, first + count + -count % STEP + MARGIN)
        around = np.asarray(spectra[_reflected(rows, len(spectra))], np.float32)
        steps, peaks = relative_steps(around)
        work(slice(first, first + count), steps[_LEVEL_STEPS:-_LEVEL_STEPS], peaks[margin:-margin])

    in_threads(one, range(0, len(spectra), stretch))


def relative_steps(spectra: Frames) -> tuple[Frames, Frames]:
    """The network's input, which does not depend on loudness, and each step's greatest value."""
    steps = spectra.reshape(-1, STEP * spectra.shape[1])
    peaks = steps.max(axis=1)
    around = sliding_window_view(np.pad(peaks, _LEVEL_STEPS, "edge"), 2 * _LEVEL_STEPS + 1)
    return (steps - around.max(axis=1, keepdims=True)).clip(-_RANGE) * (4 / _RANGE) + 2, peaks


def forward(weights: Mapping[str, Any], steps: Any) -> Any:
    """(..., S, inputs) -> (..., S - 2 CONTEXT, outputs). Training calls it with its own arrays."""
    x = (steps @ weights["first"] + weights["first_bias"]).clip(0)
    for d, taps, bias in zip(DILATIONS, weights["taps"], weights["biases"], strict=True):
        before, here, after = x[..., : -2 * d, :], x[..., d:-d, :], x[..., 2 * d :, :]
        sums = before @ taps[0]
        sums += here @ taps[1]
        sums += after @ taps[2]
        sums += bias
        x = sums.clip(0)
        x += here
    return x @ weights["last"] + weights["last_bias"]


def _reflected(rows: Any, n_rows: int) -> Any:
    """Beyond its ends, a recording is taken to go on as its mirror image."""
    rows = rows % (2 * n_rows)
    return np.minimum(rows, 2 * n_rows - 1 - rows)


@functools.cache
def weights_in(module: str) -> dict[str, Frames]:
    """Those that are shipped beside this module, under its name."""
    package, _, name = module.rpartition(".")
    with resources.files(package).joinpath(f"{name}.npz").open("rb") as file:
        return {name: array.astype(np.float32) for name, array in np.load(file).items()}


# JOINED from detector.py:
# Where the speech is: from the network's odds for each frame to stretches of speech.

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
