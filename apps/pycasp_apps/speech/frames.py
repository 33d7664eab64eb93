"""Frames of 10 ms: the spectra of a recording, and masks and intervals over its frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycasp
from pycasp import io, single_threaded_blas  # `io` imports its slow decoders at first use.
from pycasp.io import File, is_path_or_file

Frames = NDArray[np.float32]
Samples = NDArray[np.float32]
Doubles = NDArray[np.float64]
FilterBanks = NDArray[np.float16]
"""Log spectra that are kept for a long time. Half precision is ample for logarithms."""
Labels = NDArray[np.int64]
"""The number of a cluster, from 0, for each frame, block or piece."""
Mask = NDArray[np.bool_]
Intervals = NDArray[np.int64]
"""(K, 2): the frames [start, stop) of each interval."""


@dataclass
class Decoding:
    """Samples at `RATE` that are still being decoded, and so can be read only once."""

    blocks: Iterator[Samples]


Source = File | ArrayLike | Decoding

RATE = 16000
WINDOW_SECONDS, HOP_SECONDS = 0.03, 0.01
WINDOW, HOP = round(WINDOW_SECONDS * RATE), round(HOP_SECONDS * RATE)
N_FILTERS = 40

_SAMPLES_AT_ONCE = 1 << 20


def log_spectra(source: Source, rate: int | None, *, progress: io.Progress = False) -> Frames:
    """(N, 40): the natural logarithm of the power in each mel filter."""
    if callable(progress):
        source = Decoding(sample_blocks(source, rate, progress))
    if isinstance(source, Decoding):
        step = _SAMPLES_AT_ONCE // HOP * HOP
        parts = [log_spectra(x, RATE) for x in stretches(source.blocks, step + WINDOW - HOP, step)]
        return np.concatenate([np.empty((0, N_FILTERS), np.float32), *parts])
    return pycasp.fbank(
        at_16_khz(source, rate),
        RATE,
        n_filters=N_FILTERS,
        window_seconds=WINDOW_SECONDS,
        window="hamming",
        progress=bool(progress),
    )


def cepstra_of(spectra: Frames | FilterBanks, n_coefficients: int) -> Frames:
    """The cepstra from c1 on. Without c0 they do not depend on loudness."""
    with single_threaded_blas():
        return np.asarray(spectra, np.float32) @ dct_matrix(N_FILTERS)[:, 1 : 1 + n_coefficients]


def dct_matrix(n_filters: int) -> Frames:
    """The orthonormal DCT-II. Log spectra times this matrix are their cepstra, from c0."""
    orders = np.arange(n_filters)
    cosines = np.cos(np.outer(orders + 0.5, orders) * (np.pi / n_filters))
    return np.asarray(cosines * np.sqrt(np.where(orders == 0, 1, 2) / n_filters), np.float32)


def filter_centres(n_filters: int, scale: str = "mel") -> Frames:
    """In Hz, for filters from 20 Hz to half the rate that are evenly spaced on this scale."""
    if scale == "linear":
        return np.linspace(20, RATE / 2, n_filters + 2, dtype=np.float32)[1:-1]
    return np.geomspace(720, RATE / 2 + 700, n_filters + 2, dtype=np.float32)[1:-1] - 700


def at_16_khz(source: Source, rate: int | None) -> File | Samples:
    """Resample samples to `RATE`. A file is returned as it is."""
    sound = checked_source(source, rate)
    if not isinstance(sound, np.ndarray) or rate == RATE:
        return sound
    return np.concatenate([sound[:0], *sample_blocks(sound, rate, progress=False)])


def sample_blocks(source: Source, rate: int | None, progress: io.Progress) -> Iterator[Samples]:
    """The samples at `RATE`, a block at a time."""
    if isinstance(source, Decoding):
        return source.blocks
    sound = checked_source(source, rate)
    if not isinstance(sound, np.ndarray):
        return io.stream_audio(sound, RATE, progress=progress)

    def blocks() -> Iterator[Samples]:
        for start in range(0, len(sound), _SAMPLES_AT_ONCE):
            yield sound[start : start + _SAMPLES_AT_ONCE]
            if callable(progress):
                progress("reading", min((start + _SAMPLES_AT_ONCE) / len(sound), 1))

    return blocks() if rate in (RATE, None) else io.resample(blocks(), round(rate), RATE)


def checked_source(source: Source, rate: int | None) -> File | Samples:
    """Return a file as it is, and anything else as finite, mono, float32 samples."""
    if is_path_or_file(source):
        if rate is not None:
            raise ValueError("rate goes with samples. A file gives its own, so leave it out.")
        return source
    if isinstance(source, bytes | bytearray):
        raise ValueError("source is bytes. Wrap a file's content in io.BytesIO, or give an array.")
    samples = np.asarray(source)
    samples = samples.ravel() if samples.ndim == 2 and 1 in samples.shape else samples
    if samples.ndim != 1 or samples.dtype.kind not in "iuf":
        raise ValueError(
            "source must be a file, or mono samples in one dimension, not values of type "
            f"{samples.dtype} and shape {samples.shape}. Average the channels of a recording first."
        )
    if rate is None or not 1000 <= rate <= 768_000:
        raise ValueError(f"Samples need their rate in Hz, as in rate=16000, not rate={rate}.")
    samples = np.ascontiguousarray(samples, np.float32)
    if not np.isfinite([samples.min(initial=0), samples.max(initial=0)]).all():
        raise ValueError(
            f"Sample {np.isfinite(samples).argmin()} is NaN or infinite. Replace such samples, as "
            "with np.nan_to_num(samples, posinf=0, neginf=0)."
        )
    return samples


def stretches(blocks: Iterable[Samples], length: int, step: int) -> Iterator[Samples]:
    """Cut a stream into `length` samples every `step`. The last stretch may be shorter."""
    held, count, n_covered = [np.empty(0, np.float32)], 0, 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) >= length:
            samples = np.concatenate(held)
            while len(samples) >= length:
                yield samples[:length]
                samples, n_covered = samples[step:], length - step
            held, count = [samples], len(samples)
    if count > n_covered:
        yield np.concatenate(held)


def start_seconds(frame: int) -> float:
    """The time at which a frame starts. A frame stands for the middle hop of its window."""
    return round(frame * HOP_SECONDS + (WINDOW_SECONDS - HOP_SECONDS) / 2, 6)


def frames_in(regions: Iterable[tuple[float, float] | pycasp.Turn], n_frames: int) -> Mask:
    """The frames whose middles lie in any of the regions, which are in seconds."""
    middles = np.arange(n_frames) * HOP_SECONDS + WINDOW_SECONDS / 2
    mask = np.zeros(n_frames, bool)
    for start, end, *_ in regions:
        mask[middles.searchsorted(start) : middles.searchsorted(end)] = True
    return mask


def runs(mask: Mask) -> Intervals:
    """The intervals in which `mask` is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def mask_of(intervals: Intervals, n_frames: int) -> Mask:
    """The inverse of `runs`. The intervals must be in order and must not overlap."""
    edges = np.concatenate([[0], intervals.ravel(), [n_frames]])
    return np.resize([False, True], len(edges) - 1).repeat(np.diff(edges))


def bridged(intervals: Intervals, max_gap: int) -> Intervals:
    """Join the intervals that are at most `max_gap` frames apart."""
    edges = intervals.ravel()
    is_kept = np.ones(len(edges), bool)
    is_kept[1:-1] = (np.diff(edges)[1::2] > max_gap).repeat(2)
    return edges[is_kept].reshape(-1, 2)


def dilated(mask: Mask, reach: int) -> Mask:
    """The frames within `reach` of one where `mask` is true."""
    totals = np.pad(mask, (reach + 1, reach)).cumsum()
    return totals[2 * reach + 1 :] > totals[: len(mask)]


def reduce_runs(function: np.ufunc, values: NDArray[Any], intervals: Intervals) -> NDArray[Any]:
    """Reduce the values in each interval with a function such as `np.add` or `np.maximum`."""
    return function.reduceat(np.append(values, [0]), intervals.ravel())[::2]


def find_peaks(values: NDArray[Any], threshold: float, reach: int) -> list[int]:
    """The places where the values reach the threshold and none within `reach` is higher."""
    candidates, found = np.flatnonzero(values >= threshold), []
    is_free = np.ones(len(values), bool)
    for place in candidates[np.argsort(-values[candidates], kind="stable")].tolist():
        if is_free[place]:
            found.append(place)
        is_free[max(place - reach, 0) : place + reach + 1] = False
    return sorted(found)
