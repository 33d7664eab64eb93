"""Speech detection: a small network scores each frame, and hysteresis makes stretches of speech.

The network is convolutional. It takes one step for every four frames of the mel spectrum, and its
dilated convolutions see 1.3 s to each side. For each frame it gives two logits: that someone is
speaking, and that their voice is the loudest sound in the frame. `forward` defines the network,
`training/` fits its weights, and `detector.onnx` is the export that runs.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pycasp_apps.common.numerics import in_threads
from pycasp_apps.common.pretrained import shipped
from pycasp_apps.speech.frames import (
    FilterBanks,
    Frames,
    Mask,
    Source,
    log_spectra,
    mask_of,
    reduce_runs,
    runs,
    start_seconds,
)

# A sound is a run of frames above the offset logit, and counts as speech if it passes the onset
# logit somewhere. A stretch of such sounds must also have some frames above the confirming logit,
# which music seldom has.
OFFSET_LOGIT, ONSET_LOGIT, CONFIRM_LOGIT = -1.0, 0.0, 3.0
CONFIRM_FRAMES = 10
MAX_PAUSE_FRAMES = 50

# Talk in the next room is speech too, but nobody wants it. So a sound's logits are lowered for each
# dB by which it is more than FAINT_DB below the speech around it. A clear voice still passes.
FAINT_DB, LOGIT_PER_DB = 15.0, 0.3
# The level is a median over this many confirmed frames, so 30 s of quiet talk sets its own level.
LEVEL_WINDOW_FRAMES = 6000

_MIN_AUDIBLE_SHARE = 0.25
_LEVEL_STEP = 20

STEP = 4
DILATIONS = (1, 2, 4, 8, 16, 1)
CONTEXT = sum(DILATIONS)
"""The steps that the network sees on each side."""

_LEVEL_STEPS = 50  # The network's input is relative to the loudest frame within this many steps.
MARGIN = (CONTEXT + _LEVEL_STEPS) * STEP
"""The frames on each side that a frame's logits depend on."""

_RANGE = 18.0  # In natural logarithms of power: 78 dB.
_STEPS_AT_ONCE = 1024  # Few enough to stay in the cache.
_STEPS_IN_ROW = 256  # The network is compiled for one length, and a short clip is padded to it.
_FILE = Path(__file__).with_suffix(".onnx")


class Activity(NamedTuple):
    """The network's two logits for each frame, and the frame's level."""

    logits: Frames
    voice_logits: Frames
    decibels: Frames
    """The level of the loudest filter in the frame's step."""


class Speech(NamedTuple):
    turns: Mask
    """The frames in which someone is talking, short pauses included."""
    audible: Mask
    """The frames of `turns` in which the voice can be heard. Only these describe a speaker."""


def detect_speech(spectra: Frames) -> Speech:
    return speech_in(voice_activity(spectra))


def given_speech(spectra: Frames, turns: Mask) -> Speech:
    """Find the audible frames in speech whose place is already known."""
    return Speech(turns, _audible(turns, voice_activity(spectra).voice_logits > OFFSET_LOGIT))


def speech_in(activity: Activity) -> Speech:
    logits, sounds = speech_logits(activity), runs(activity.logits > OFFSET_LOGIT)
    if not (logits > CONFIRM_LOGIT).any():
        return Speech(*np.zeros((2, len(logits)), bool))
    speaking = mask_of(sounds[reduce_runs(np.maximum, logits, sounds) > ONSET_LOGIT], len(logits))
    pauses = runs(~speaking)
    is_short = (np.diff(pauses)[:, 0] < MAX_PAUSE_FRAMES) & (pauses % len(logits)).all(axis=1)
    stretches = runs(speaking | mask_of(pauses[is_short], len(logits)))
    is_confirmed = reduce_runs(np.add, logits > CONFIRM_LOGIT, stretches) >= CONFIRM_FRAMES
    turns = mask_of(stretches[is_confirmed], len(logits))
    return Speech(turns, _audible(turns, speaking & (activity.voice_logits > OFFSET_LOGIT)))


def speech_logits(activity: Activity) -> Frames:
    """The network's logits, lowered for sounds that are faint beside the speech around them."""
    logits, sounds = activity.logits.copy(), runs(activity.logits > OFFSET_LOGIT)
    levels, lengths = reduce_runs(np.maximum, activity.decibels, sounds), np.diff(sounds)[:, 0]
    if (n_confirmed := reduce_runs(np.add, logits > CONFIRM_LOGIT, sounds)).any():
        faintness = (_median_levels(levels, n_confirmed) - levels - FAINT_DB).clip(0)
        logits[logits > OFFSET_LOGIT] -= (LOGIT_PER_DB * faintness).repeat(lengths)
    return logits


def _median_levels(levels: Frames, n_confirmed: NDArray[np.int64]) -> Frames:
    """For each sound, the median level of the confirmed speech around it."""
    sampled = levels.repeat(n_confirmed)[::_LEVEL_STEP]
    width = min(LEVEL_WINDOW_FRAMES // _LEVEL_STEP, len(sampled))
    middles = (n_confirmed.cumsum() - n_confirmed // 2) // _LEVEL_STEP
    firsts = (middles - width // 2).clip(0, len(sampled) - width)
    return np.asarray(np.median(sliding_window_view(sampled, width)[firsts], axis=1))


def _audible(turns: Mask, clear: Mask) -> Mask:
    """The clear frames of each stretch, or the whole stretch if few of its frames are clear."""
    stretches = runs(turns)
    n_clear = reduce_runs(np.add, clear, stretches)
    is_unclear = n_clear < _MIN_AUDIBLE_SHARE * np.diff(stretches)[:, 0]
    return (turns & clear) | mask_of(stretches[is_unclear], len(turns))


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
    """Call `work` on one stretch of the spectra at a time, so that little memory is used.

    Its arguments are the stretch's frames, the network's input for them with its context, and the
    greatest value in each of the stretch's own steps.
    """
    stretch, margin = _STEPS_AT_ONCE * STEP, MARGIN // STEP

    def one(first: int) -> None:
        count = min(stretch, len(spectra) - first)
        rows = np.arange(first - MARGIN, first + count + -count % STEP + MARGIN)
        rows %= 2 * len(spectra)  # Beyond its ends, the recording is mirrored.
        around = np.asarray(spectra[np.minimum(rows, 2 * len(spectra) - 1 - rows)], np.float32)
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


def detect(source: Source, rate: int | None = None) -> list[tuple[float, float]]:
    """The (start, end) in seconds of the speech in a file, or in mono samples at `rate` Hz."""
    spans = runs(detect_speech(log_spectra(source, rate)).turns).tolist()
    return [(start_seconds(start), start_seconds(stop)) for start, stop in spans]
