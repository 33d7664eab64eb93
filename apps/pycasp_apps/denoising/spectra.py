"""A stream of samples to short-time spectra and back, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft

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
