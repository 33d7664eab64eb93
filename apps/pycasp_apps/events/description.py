"""All that is kept of a recording: features for each window, and two levels for each frame.

Detection and search work from this alone, so they give the same from an index as from the file.
"""

import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.events.details import details
from pycasp_apps.events.features import (
    N_FEATURES,
    WINDOW,
    WINDOW_SECONDS,
    Starts,
    in_windows,
    levels,
    powers,
    textures,
    windows_over,
)
from pycasp_apps.events.foreground import foreground
from pycasp_apps.speech.frames import HOP, HOP_SECONDS, RATE, Frames, Samples, Source, at_16_khz

MIN_SECONDS, RELIABLE_SECONDS = 0.5, 1.0
SILENCE = -90  # Decibels from full scale. The last of sixteen bits is at -96.

WHOLE, FOREGROUND = slice(N_FEATURES), slice(N_FEATURES, 2 * N_FEATURES)
DETAILS, SHARES = slice(2 * N_FEATURES, -2), slice(-2, None)
"""A row is the texture of the whole sound, that of its foreground and the details, or else a
network's output. It ends with the foreground's share of its power and of its peak, in bels."""


class SilentError(ValueError):
    """There is nothing to hear, or too little of it."""


class Description(NamedTuple):
    rows: NDArray[np.float16]
    levels: NDArray[np.int8]
    """In decibels from full scale."""
    foreground: NDArray[np.int8]
    """The levels without speech and music."""

    @property
    def starts(self) -> Starts:
        return windows_over(len(self.levels))

    @property
    def peaks(self) -> Frames:
        """Of the foreground, in each window."""
        return np.asarray(in_windows(self.foreground.astype(np.float32), self.starts).max(axis=1))


class Features(NamedTuple):
    """Makes descriptions."""

    network: bytes | None = None
    """An ONNX file, to use in place of textures."""

    @classmethod
    def of(cls, path: str | os.PathLike[str] | None) -> "Features":
        """A network is tried at once, so that what is wrong with it is said before any work."""
        if path is None:
            return cls()
        _embed(pycasp.Network(path), np.zeros(RATE, np.float32), np.arange(2), str(path))
        return cls(Path(path).read_bytes())

    def describe(self, samples: Samples) -> Description:
        left = foreground(power := powers(samples))
        starts, whole, own = windows_over(len(power)), levels(power), levels(left)
        if self.network is None:
            parts = [
                textures(power, starts),
                textures(left, starts),
                details(samples, power, starts),
            ]
        else:
            parts = [_embed(_loaded(self.network), samples, starts, "The network")]
        part, every = (10 ** (in_windows(each, starts) / 10) for each in (own, whole))
        shares = [part.sum(axis=1) / every.sum(axis=1), part.max(axis=1) / every.max(axis=1)]
        rows = np.column_stack([*parts, *np.log10(shares)]).astype(np.float16)
        return Description(
            rows, *(each.round().clip(max=127).astype(np.int8) for each in (whole, own))
        )


def foreground_shares(rows: NDArray[np.float16]) -> Frames:
    """From 0 to 1."""
    return np.asarray(10 ** rows[:, SHARES][:, 0].astype(np.float32))


def samples_of(source: Source, rate: int | None) -> Samples:
    """At 16 kHz, and enough to judge."""
    sound = at_16_khz(source, rate)
    samples = sound if isinstance(sound, np.ndarray) else pycasp.load_audio(sound, RATE)
    if (length := round(len(samples) / RATE, 2)) < MIN_SECONDS:
        raise SilentError(
            f"Its sound lasts only {length:g} s, and {MIN_SECONDS} s are needed. Use a longer clip."
        )
    if length < RELIABLE_SECONDS:
        message = f"Its sound lasts only {length:g} s, so the result is unreliable."
        warnings.warn(message, pycasp.PyCASPWarning, stacklevel=2)
    return samples


def check_audible(decibels: Frames | NDArray[np.int8]) -> None:
    if decibels.max() < SILENCE:
        raise SilentError("It is silent.")


@functools.lru_cache(maxsize=1)
def _loaded(content: bytes) -> pycasp.Network:
    with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
        (path := Path(folder, "features.onnx")).write_bytes(content)
        return pycasp.Network(path)


def _embed(network: pycasp.Network, samples: Samples, starts: Starts, name: str) -> Frames:
    """(windows, D). Each window's samples are brought to one peak, so that no level matters."""
    takes, gives = list(network.inputs.values()), list(network.outputs.values())
    if [len(shape) for shape in takes] != [2] or len(gives[0]) not in (2, 3):
        raise ValueError(
            f"{name} takes {network.inputs} and gives {network.outputs}. To make features, it must "
            "take (batch, samples) at 16 kHz, and first give (batch, features) or (batch, frames, "
            "features)."
        )
    length = takes[0][1] or WINDOW * HOP
    middles = (starts + WINDOW // 2) * HOP + round((WINDOW_SECONDS - HOP_SECONDS) * RATE / 2)

    def window(first: int) -> Samples:
        own = np.pad(samples[max(first, 0) : first + length], (max(-first, 0), length))[:length]
        return np.asarray(own * (0.5 / max(abs(own).max(), 1e-9)))

    outputs = network.map_rows(map(window, (middles - length // 2).tolist()))
    firsts = (each[0] if isinstance(each, tuple) else each for each in outputs)
    rows = np.array([np.atleast_2d(each).mean(axis=0) for each in firsts], np.float32)
    if not (abs(rows) <= np.finfo(np.float16).max).all():
        raise ValueError(f"{name} gives NaN, or values beyond 65,504. Put a floor under its logs.")
    return rows
