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

_RESAMPLED_AT_ONCE = 1 << 20


def log_spectra(source: Source, rate: int | None, *, progress: bool = False) -> Frames:
    """(N, 40): the natural logarithm of the power in each mel filter."""
    return pycasp.fbank(
        at_16_khz(source, rate),
        RATE,
        n_filters=N_FILTERS,
        window_seconds=WINDOW_SECONDS,
        window="hamming",
        progress=progress,
    )


def dct_matrix(n_filters: int) -> Frames:
    """Log spectra times this are their cepstra, from c0. It is the orthonormal DCT-II."""
    orders = np.arange(n_filters)
    cosines = np.cos(np.outer(orders + 0.5, orders) * (np.pi / n_filters))
    return np.asarray(cosines * np.sqrt(np.where(orders == 0, 1, 2) / n_filters), np.float32)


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
    samples = np.ascontiguousarray(samples, np.float32)
    if rate == RATE or not np.isfinite(samples).all():  # fbank says which sample is not.
        return samples
    from pycasp_apps.media import resample  # Its decoders are slow to import.

    blocks = (
        samples[n : n + _RESAMPLED_AT_ONCE] for n in range(0, len(samples), _RESAMPLED_AT_ONCE)
    )
    return np.concatenate(list(resample(blocks, round(rate), RATE)))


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
