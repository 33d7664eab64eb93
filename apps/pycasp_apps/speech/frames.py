"""From a recording to frames, and between frames and seconds."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycasp
from pycasp_apps.speech.masks import Mask

Source = str | os.PathLike[str] | ArrayLike
Frames = NDArray[np.float32]

RATE = 16000
WINDOW_SECONDS, HOP_SECONDS = 0.03, 0.01
N_FILTERS = 40


def cepstra(source: Source, rate: int | None, *, progress: bool = False) -> Frames:
    """(N, 40): c0 onwards. With as many as there are filters, they hold the whole mel spectrum."""
    sound = at_16_khz(source, rate)
    return np.asarray(
        pycasp.mfcc(sound, RATE, n_coefficients=N_FILTERS, include_c0=True, progress=progress)
    )


def log_spectra(cepstra: Frames) -> Frames:
    """(N, 40): the natural logarithm of the power in each mel filter."""
    orders = np.arange(N_FILTERS)
    cosines = np.cos(np.outer(orders, orders + 0.5) * (np.pi / N_FILTERS))
    scales = np.sqrt(np.where(orders == 0, 1, 2) / N_FILTERS)
    return cepstra @ (scales[:, None] * cosines).astype(np.float32)


def at_16_khz(source: Source, rate: int | None) -> str | os.PathLike[str] | NDArray[np.float32]:
    """A path, or samples at `RATE`."""
    if isinstance(source, str | os.PathLike):
        if rate is not None:
            raise ValueError("rate goes with samples. A file gives its own, so leave it out.")
        return source
    samples = np.asarray(source)
    if samples.ndim != 1 or samples.dtype.kind not in "iuf":
        raise ValueError(
            "source must be a path, or mono samples in one dimension, not values of type "
            f"{samples.dtype} and shape {samples.shape}. Average the channels of a recording first."
        )
    if rate is None or not 1000 <= rate <= 768_000:
        raise ValueError(f"Samples need their rate in Hz, as in rate=16000, not rate={rate}.")
    if rate == RATE or not np.isfinite(samples).all():  # mfcc says which sample is not.
        return samples.astype(np.float32, copy=False)
    from scipy.signal import resample_poly  # Slow to import, and needed only here.

    return np.asarray(resample_poly(samples.astype(np.float32), RATE, rate), np.float32)


def frames_in(regions: Iterable[tuple[float, float]], n_frames: int) -> Mask:
    """The frames whose middles lie in any of the regions, which are (start, end) in seconds."""
    middles = np.arange(n_frames) * HOP_SECONDS + WINDOW_SECONDS / 2
    mask = np.zeros(n_frames, bool)
    for start, end in regions:
        mask[middles.searchsorted(start) : middles.searchsorted(end)] = True
    return mask


def seconds(frame: int) -> float:
    """When a frame starts, if it stands for the hop in the middle of its window."""
    return round(frame * HOP_SECONDS + (WINDOW_SECONDS - HOP_SECONDS) / 2, 6)
