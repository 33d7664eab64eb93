"""The filter, written as elementwise functions and a stencil over a spectrogram's power.

It works on blocks of a few seconds, each with the block before and the block after in view. The
noise at a frequency is the mean power of the moments at which little else is there. The gain is
Wiener's, from a signal-to-noise ratio that is estimated in two steps (Plapous, Marro and Scalart,
2006): first from the smoothed power, which does not flicker, and then from the cell's own.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

import pycasp

# JOINED from spectra.py:
# A stream of samples to short-time spectra and back, in bounded memory.

Samples = NDArray[np.float32]
"""(samples, channels)."""
Spectra = NDArray[np.complex64]
"""(channels, frames, frequencies)."""

_HOP_SECONDS = 0.016  # Frames are twice as long.


def filtered(
    blocks: Iterable[Samples],
    rate: int,
    n_frames: int,
    change: Callable[[Iterator[Spectra]], Iterator[Spectra]],
) -> Iterator[Samples]:
    """The sound whose spectra `change` gives, when given those of the blocks, `n_frames` at a time.

    The window is a half sine, applied on the way in and on the way out. Its squares add up to 1, so
    spectra that are not changed give the same samples back.
    """
    hop = fft.next_fast_len(max(round(_HOP_SECONDS * rate), 1), real=True)
    window = np.sin(np.pi * (np.arange(2 * hop, dtype=np.float32) + 0.5) / (2 * hop))
    n_read = 0

    def analysed() -> Iterator[Spectra]:
        nonlocal n_read
        held: list[Samples] = []
        count = hop
        for block in blocks:
            held = held or [np.zeros((hop, block.shape[1]), np.float32)]
            held.append(block)
            n_read, count = n_read + len(block), count + len(block)
            if count >= (n_frames + 1) * hop:
                samples = np.concatenate(held)
                while len(samples) >= (n_frames + 1) * hop:
                    yield _spectra(samples[: (n_frames + 1) * hop], window)
                    samples = samples[n_frames * hop :]
                held, count = [samples], len(samples)
        if n_read:
            yield _spectra(np.pad(np.concatenate(held), [(0, hop + -count % hop), (0, 0)]), window)

    position, tail = -hop, np.float32(0)
    for spectra in change(analysed()):
        frames = fft.irfft(spectra) * window
        halves = frames[..., :hop]
        halves[:, 0] += tail
        halves[:, 1:] += frames[:, :-1, hop:]
        samples, tail = halves.reshape(len(frames), -1).T, frames[:, -1, hop:]
        yield samples[max(-position, 0) : n_read - position]
        position += len(samples)


def _spectra(samples: Samples, window: Samples) -> Spectra:
    frames = np.lib.stride_tricks.sliding_window_view(samples.T, len(window), axis=1)
    return fft.rfft(np.multiply(frames[:, :: len(window) // 2], window, order="C"))  # type: ignore[no-any-return]


# JOINED from wiener.py:
# The filter, written as elementwise functions and a stencil over a spectrogram's power.
#
# It works on blocks of a few seconds, each with the block before and the block after in view. The
# noise at a frequency is the mean power of the moments at which little else is there. The gain is
# Wiener's, from a signal-to-noise ratio that is estimated in two steps (Plapous, Marro and Scalart,
# 2006): first from the smoothed power, which does not flicker, and then from the cell's own.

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
    """As many (samples, channels) as there are in the blocks, with less noise in each channel."""
    floor = 10 ** (-max_decibels / 20)
    return filtered(blocks, rate, _BLOCK_FRAMES, lambda each: _filter(each, floor))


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
    """For some of these (frames, frequencies)."""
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
