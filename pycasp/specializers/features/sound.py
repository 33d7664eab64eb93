"""A user's samples or file, cut into pieces of whole frames."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import DeviceArray
from pycasp.composition import arrays, memory
from pycasp.io.files import File, is_file
from pycasp.specializers.arguments import real_array, whole_number
from pycasp.specializers.sources import max_bytes_copied, precision

Given = ArrayLike | File

_FILE_RATE = 16000
_DECODED_AT_ONCE = 1 << 19  # Samples: few enough to be still in the cache.


class Sound:
    def __init__(self, given: Any, rate: int | None, progress: bool) -> None:
        self._progress = progress
        self._path = given if is_file(given) else None
        self._samples = samples = _as_samples(
            np.empty(0, np.float32) if self._path is not None else given
        )
        self.dtype = precision(samples.dtype)
        self.device = samples.device if isinstance(samples, DeviceArray) else None
        if rate is None and self._path is None:
            raise ValueError("Samples need their rate in Hz, as in rate=16000.")
        self.rate = _FILE_RATE if rate is None else whole_number("rate", rate, 1000)

    def pieces(
        self, backend: Backend, window: int, hop: int, work: int
    ) -> Iterator[tuple[Buffer, int]]:
        """Samples on the device, and the number of frames in them, each of which costs `work`."""
        if isinstance(self._samples, DeviceArray) and not backend.holds(self._samples):
            self._samples = self._samples.read()
        room = max_bytes_copied(backend) // (self.dtype.itemsize * hop)
        limit = max(min(backend.work_per_launch // work, room), 1)
        stretches = (
            [self._samples] if self._path is None else _overlapping(self._blocks(), window, hop)
        )
        for samples in stretches:
            n_frames = _count_frames(len(samples), window, hop)
            for first in range(0, n_frames, limit):
                count = min(limit, n_frames - first)
                piece = samples
                if count < n_frames:
                    piece = samples[first * hop : (first + count - 1) * hop + window]
                yield self._upload(backend, piece), count

    def check_from(self, backend: Backend, first: int) -> None:
        """Raises ValueError unless the samples from `first` on are finite. A file's always are."""
        samples = self._samples[first:]
        if isinstance(samples, DeviceArray):
            if not len(samples) or arrays.is_finite(backend, samples):
                return
            samples = samples.read()
        if len(samples) and not np.isfinite([samples.min(), samples.max()]).all():
            raise ValueError(
                f"Sample {first + np.isfinite(samples).argmin()} is NaN or infinite. Replace such "
                "samples, as with np.nan_to_num(samples, posinf=0, neginf=0)."
            )

    def _upload(self, backend: Backend, piece: NDArray[Any] | DeviceArray) -> Buffer:
        if isinstance(piece, DeviceArray):
            return Buffer(piece)
        piece = np.require(piece, self.dtype, ["C", "ALIGNED"])
        return memory.share(backend, piece) if self._path is None else backend.upload(piece)

    def _blocks(self) -> Iterator[NDArray[np.float32]]:
        from pycasp.io.audio import stream_audio  # Its decoders are slow to import.

        assert self._path is not None
        return stream_audio(self._path, self.rate, progress=self._progress)


def _as_samples(given: Any) -> NDArray[Any] | DeviceArray:
    samples: NDArray[Any] | DeviceArray = arrays.adopt(given)
    if not isinstance(samples, DeviceArray):
        samples = real_array("samples", samples)
    if len(samples.shape) != 1:
        raise ValueError(
            f"samples must be mono, with one dimension, not of shape {samples.shape}. Average the "
            "channels, as in samples.mean(axis=1)."
        )
    return samples


def _count_frames(n_samples: int, window: int, hop: int) -> int:
    return max((n_samples - window) // hop + 1, 0)


def _overlapping(blocks: Iterable[NDArray[Any]], window: int, hop: int) -> Iterator[NDArray[Any]]:
    """Stretches of the blocks, each of which starts at the first frame that the last one lacked."""
    held: list[NDArray[Any]] = []
    length = 0  # Below 0 while the samples between two frames are being passed over.
    for block in blocks:
        held.append(block[max(-length, 0) :])
        length += len(block)
        if length >= max(_DECODED_AT_ONCE, window):
            yield (stretch := np.concatenate(held))
            used = _count_frames(length, window, hop) * hop
            held, length = [stretch[used:]], length - used
    if held:
        yield np.concatenate(held)
