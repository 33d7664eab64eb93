"""Channels to mono: their average, with any that would cancel another turned over.

Each window of the sound is judged by itself, so that neither a long silence nor a loud opening
outweighs what follows. A window that shows nothing clear leaves the channels as they were.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Block = tuple[Samples, int]
"""Samples and their rate, which can change within a file."""

_WINDOW_SECONDS = 2
_MAX_WINDOW_VALUES = 1 << 22
_MIN_JUDGED = 1 / 8  # Of a window. In less, any two channels may oppose by chance.
_SAMPLES_JUDGED = 8192
_FADE_SECONDS = 0.02

# Correlations. Speech at two simulated microphones, 0.25 to 2.5 ms apart, came below -0.7 in one
# of 1,100 windows, and never below -0.8. The wide gap between the two keeps a channel from
# turning to and fro.
_OPPOSED, _AGREED = -0.8, 0.3


def window_length(rate: int, n_channels: int) -> int:
    """The samples that are mixed at once. Blocks of this length need not be joined."""
    return max(min(_WINDOW_SECONDS * rate, _MAX_WINDOW_VALUES // n_channels), 1)


def mix_down(blocks: Iterable[Block]) -> Iterator[Block]:
    """Mono blocks, from blocks of (samples, channels). What is not finite stays so."""
    for (rate, n_channels), run in itertools.groupby(blocks, lambda b: (b[1], b[0].shape[1])):
        length = window_length(rate, n_channels)
        windows = _joined((channels for channels, _ in run), length)
        if n_channels == 1:
            yield from ((window[:, 0], rate) for window in windows)
        else:
            yield from ((mono, rate) for mono in _mixed(windows, length, rate))


def in_windows(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same (samples, channels), in blocks that are long enough to be worked on quickly."""
    for (rate, n_channels), run in itertools.groupby(blocks, lambda b: (b[1], b[0].shape[1])):
        for window in _joined((channels for channels, _ in run), window_length(rate, n_channels)):
            yield window, rate


def _joined(blocks: Iterable[Samples], length: int) -> Iterator[Samples]:
    """Blocks of `length` or more, but for the last. A codec's are far shorter."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        if count >= length:
            yield block if len(held) == 1 else np.concatenate(held)
            held, count = [], 0
    if count:
        yield np.concatenate(held)


def _mixed(windows: Iterator[Samples], length: int, rate: int) -> Iterator[Samples]:
    """A change of sign fades in at the end of the window before, so that no onset is lost."""
    if (window := next(windows, None)) is None:
        return
    signs = _judge(window, np.ones(window.shape[1]), length)
    for following in windows:
        mono, next_signs = _average(window, signs), _judge(following, signs, length)
        if (next_signs != signs).any():
            n = min(int(_FADE_SECONDS * rate) + 1, len(mono))
            share = np.linspace(0, 1, n)
            with np.errstate(all="ignore"):
                mono[-n:] = (1 - share) * mono[-n:] + share * _average(window[-n:], next_signs)
        yield mono
        window, signs = following, next_signs
    yield _average(window, signs)


def _judge(window: Samples, signs: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    """The signs for this window. Each channel follows the earlier one that it most resembles."""
    if len(window) < _MIN_JUDGED * length:
        return signs
    some = np.array(window[:: len(window) // _SAMPLES_JUDGED + 1].T, np.float64, order="C")
    some[~np.isfinite(some)] = 0
    some -= some.mean(axis=1, keepdims=True)  # An offset is no sound.
    products = some @ some.T
    norms = np.sqrt(products.diagonal()).clip(min=1e-30)  # A silent channel resembles none.
    correlations, signs = products / np.outer(norms, norms), signs.copy()
    for channel in range(1, len(signs)):
        earlier = correlations[channel, :channel] * signs[:channel]
        nearest = earlier[abs(earlier).argmax()]
        if not _OPPOSED < nearest < _AGREED:
            signs[channel] = np.sign(nearest)
    return signs


def _average(window: Samples, signs: NDArray[np.float64]) -> Samples:
    mono = window[:, 0].copy()  # The first channel is never turned.
    with np.errstate(all="ignore"):
        for channel, sign in zip(window.T[1:], signs[1:], strict=True):
            (np.add if sign > 0 else np.subtract)(mono, channel, out=mono)
        mono /= len(signs)
    return mono
