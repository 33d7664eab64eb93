"""What is kept of a song's sound, whichever kind of file it came from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.music.landmarks import NONE, Landmarks

Floats = NDArray[np.float32]

MAX_FRAMES = 1024  # Sixteen for each component of the background model.

_SLICES, _COLUMNS = 33, slice(1, 9)  # These make an outline of 256 bits.
# Unrelated songs differ in 128 bits, give or take 10, and two encodings of one in far fewer.
_MAX_DIFFERENT_BITS = 56
_PADDING_SECONDS = 2.0


class Features(NamedTuple):
    """All that a model needs, so that it can be learned again without the files."""

    frames: Floats
    """(frames, D), for the supervector."""
    summary: Floats
    """(S,): what describes the song as a whole. The Million Song Dataset has none."""
    drift: Floats
    """(S,): the summary of its first half, less that of its second."""


class Outline(NamedTuple):
    """Tells a whole recording from all others, even where there are no landmarks."""

    seconds: float
    bits: bytes

    def matches(self, other: "Outline") -> bool:
        if abs(self.seconds - other.seconds) > _PADDING_SECONDS:
            return False
        different = int.from_bytes(self.bits, "big") ^ int.from_bytes(other.bits, "big")
        return different.bit_count() <= _MAX_DIFFERENT_BITS


class Sound(NamedTuple):
    features: Features
    outline: Outline
    landmarks: Landmarks = NONE

    @classmethod
    def of(cls, seconds: float, frames: Floats, summary: Floats, drift: Floats) -> "Sound":
        """`frames` are in order of time, and their first columns are cepstra."""
        # After Haitsma and Kalker (2002): whether each coefficient rises, from slice to slice.
        some = np.resize(frames, (max(len(frames), _SLICES), frames.shape[1]))[:, _COLUMNS]
        means = [part.mean(axis=0) for part in np.array_split(some, _SLICES)]
        bits = np.packbits(np.diff(means, axis=0) > 0).tobytes()
        features = Features(evenly(frames, MAX_FRAMES), summary, drift)
        return cls(features, Outline(seconds, bits))


def evenly(rows: Floats, max_rows: int) -> Floats:
    """At most so many of the rows, spread over them all."""
    return rows.take(
        np.linspace(0, len(rows) - 1, min(len(rows), max_rows)).round().astype(int), axis=0
    )
