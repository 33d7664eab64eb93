"""From samples to short-time spectra, and back again by overlap-add."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft

Samples = NDArray[np.float32]
"""(samples, channels)."""
Spectra = NDArray[np.complex64]
"""(channels, frames, frequencies)."""

_HOP_SECONDS = 0.016  # Frames are twice as long.


def overlap_add(frames: NDArray[np.float32], hop: int) -> NDArray[np.float32]:
    """Sum (..., frames, width) into (..., samples), with each frame `hop` after the one before."""
    *shape, n_frames, width = frames.shape
    hops = np.zeros((*shape, n_frames + width // hop, hop), np.float32)
    for k, start in enumerate(range(0, width, hop)):
        hops[..., k : k + n_frames, : width - start] += frames[..., start : start + hop]
    return hops.reshape(*shape, -1)[..., : (n_frames - 1) * hop + width]


def filter_spectra(
    blocks: Iterable[Samples],
    rate: int,
    n_frames: int,
    change: Callable[[Iterator[Spectra]], Iterator[Spectra]],
) -> Iterator[Samples]:
    """Filter a stream of samples in the frequency domain, in bounded memory.

    `change` is given the spectra, `n_frames` at a time, and yields the spectra to use instead.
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

    position, tail = -hop, np.zeros(hop, np.float32)
    for spectra in change(analysed()):
        added = overlap_add(fft.irfft(spectra) * window, hop)
        added[:, :hop] += tail
        samples, tail = added[:, :-hop].T, added[:, -hop:]
        yield samples[max(-position, 0) : n_read - position]
        position += len(samples)


def _spectra(samples: Samples, window: Samples) -> Spectra:
    frames = np.lib.stride_tricks.sliding_window_view(samples.T, len(window), axis=1)
    return fft.rfft(np.multiply(frames[:, :: len(window) // 2], window, order="C"))  # type: ignore[no-any-return]
