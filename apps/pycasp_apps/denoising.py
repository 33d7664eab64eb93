"""A Wiener filter for steady noise, written as elementwise functions and a stencil.

It works on blocks of a few seconds, each with the block before and the block after in view. The
noise at a frequency is the mean power of the frames in which little else is there. The gain comes
from a signal-to-noise ratio that is estimated in two steps (Plapous, Marro and Scalart, 2006):
first from the smoothed power, which does not flicker, and then from the power of the bin itself.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.speech.spectra import Spectra, filter_spectra

_BLOCK_FRAMES = 128  # 2 s.

# Smoothed noise seldom rises to this many times its mean, so whatever does is more than noise.
_NOISE_CEILING = 2.5
_ROUNDS = 4  # From the least power, the estimate has all but settled by then.
_SILENCE = 1e-20

_IN_TIME, _IN_FREQUENCY = (1, 2, 3, 2, 1), (1, 2, 1)
_TOTAL_WEIGHT = sum(_IN_TIME) * sum(_IN_FREQUENCY)


@pycasp.stencil(boundary="mirror")
def _smooth(power: Any) -> Any:
    total = 0.0
    for t in range(-2, 3):
        for f in range(-1, 2):
            total += _IN_TIME[t + 2] * _IN_FREQUENCY[f + 1] / _TOTAL_WEIGHT * power[t, f]
    return total


@pycasp.elementwise
def _if_noise(value: float, smoothed: float, noise: float) -> float:
    return value if smoothed <= _NOISE_CEILING * noise else 0


@pycasp.elementwise
def _gain(power: float, smoothed: float, noise: float, floor: float) -> float:
    if smoothed <= noise:
        return floor
    rough = 1 - noise / smoothed
    speech = rough * rough * power
    return max(speech / (speech + noise), floor)


def denoise(
    blocks: Iterable[NDArray[np.float32]], rate: int, max_decibels: float
) -> Iterator[NDArray[np.float32]]:
    """Reduce the noise in each channel of (samples, channels) blocks. The length stays the same."""
    floor = 10 ** (-max_decibels / 20)
    return filter_spectra(blocks, rate, _BLOCK_FRAMES, lambda each: _filter(each, floor))


def _filter(blocks: Iterator[Spectra], floor: float) -> Iterator[Spectra]:
    measured = ((block, block.real**2 + block.imag**2) for block in blocks)
    before = now = None
    for after in itertools.chain(measured, [None]):
        if now is not None:
            in_view = np.concatenate([each[1] for each in (before, now, after) if each], axis=1)
            start = before[0].shape[1] if before else 0
            own = slice(start, start + now[0].shape[1])
            yield now[0] * np.array([_gains(power, own, floor) for power in in_view])
        before, now = now, after


def _gains(power: NDArray[np.float32], own: slice, floor: float) -> Any:
    """The gains of the frames `own`, given the (frames, frequencies) power around them."""
    smoothed = _smooth(power)
    # Digital silence says nothing of the noise, and nor do the frames that it is smoothed into.
    is_silent = power.max(axis=1) < _SILENCE
    is_near = np.convolve(is_silent, np.ones(7))[3:-3] > 0
    return _gain(power[own], smoothed[own], _noise(smoothed[~is_near]), floor)


def _noise(smoothed: NDArray[np.float32]) -> Any:
    if not len(smoothed):
        return _SILENCE
    noise = smoothed.min(axis=0)
    for _ in range(_ROUNDS):
        total, count = (_if_noise.sum(v, smoothed, noise, axis=0) for v in (smoothed, 1))
        noise = (total / count).astype(np.float32)
    return np.maximum(noise, _SILENCE)
