"""The NumPy twins of `spectra.c.mako` and `trajectories.c.mako`, whose headers give the maths."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[Any]

PRE_EMPHASIS = 0.97
# Kaldi's floor, for samples whose full scale is 1 and not 32768.
ENERGY_FLOOR = float(np.finfo(np.float32).eps) / 32768**2

_VALUES_AT_ONCE = 1 << 17  # Few enough to stay in the cache.


def spectra(
    samples: Array, hop: int, taper: Array, twiddles: Array, order: Array, starts: Array,
    bins: Array, gains: Array, dct: Array, out: Array,
) -> None:  # fmt: skip
    window, n_fft = len(taper), len(twiddles)
    filters = np.zeros((n_fft // 2 + 1, len(dct)), samples.dtype)
    filters[bins, np.arange(len(dct)).repeat(np.diff(starts))] = gains
    frames, step = sliding_window_view(samples, window)[::hop], _VALUES_AT_ONCE // n_fft + 1
    padded = np.zeros((step, n_fft), samples.dtype)
    for first in range(0, len(out), step):
        block = frames[first : first + step]
        if filters.size:
            block = block - block.mean(axis=1, keepdims=True)
            block[:, 1:] -= PRE_EMPHASIS * block[:, :-1]
            block[:, 0] *= 1 - PRE_EMPHASIS
        np.multiply(block, taper, out=padded[: len(block), :window])
        transforms = np.fft.rfft(padded[: len(block)])
        values = transforms.real**2 + transforms.imag**2
        if filters.size:
            values = np.log(np.maximum(values @ filters, ENERGY_FLOOR))
        out[first : first + step] = values @ dct if dct.size else values


def warp_features(x: Array, quantiles: Array, out: Array) -> None:
    W = len(quantiles) // 2
    windows, step = sliding_window_view(x, W, axis=0), 8 * _VALUES_AT_ONCE // (W * x.shape[1]) + 1
    for first in range(0, len(x), step):
        values = x[first : first + step, :, None]
        around = windows[(first + np.arange(len(values)) - W // 2).clip(0, len(x) - W)]
        balance = (around < values).sum(axis=2) - (around > values).sum(axis=2)
        out[first : first + step] = quantiles[W + balance]


def add_deltas(x: Array, taps: Array, out: Array) -> None:
    padded = np.pad(x, [(taps.shape[1] // 2,) * 2, (0, 0)], "edge")
    for columns, own in zip(np.split(out, len(taps), axis=1), taps, strict=True):
        columns[:] = sum(tap * padded[k : k + len(x)] for k, tap in enumerate(own) if tap)
