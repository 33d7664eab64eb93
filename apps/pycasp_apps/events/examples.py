"""A labelled clip as rows to train on, with a noisy copy that teaches it to ignore steady noise."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp_apps.events.spectra import N_BANDS, SILENT, audible, powers
from pycasp_apps.events.texture import WINDOW, salient_windows, textures
from pycasp_apps.speech.frames import RATE, Frames
from pycasp_apps.speech.masks import Mask

MAX_WINDOWS = 64  # Of one clip, so that a long one cannot outweigh the others.

NOISE_DECIBELS = 20, 50  # Under the clip's loudest frame.
NOISE_TILTS = -2, 9  # The logarithm of the highest band's power over the lowest's: brown to white.
MARGIN = WINDOW // 4  # Of noise at each end, so that some windows show the event begin and end.


class Example(NamedTuple):
    rows: Frames
    noisy_rows: Frames


def example(path: Path) -> Example:
    power = powers(path, None)
    heard = audible(power)
    if not heard.any():
        raise ValueError(SILENT)
    return Example(_rows(power, heard, 1), _rows(_noisy(power), np.pad(heard, MARGIN), 2))


def _rows(power: Frames, heard: Mask, stride: int) -> Frames:
    starts = salient_windows(power, heard, 0, len(power))
    return textures(power, starts[:: stride * -(-len(starts) // MAX_WINDOWS)])


def _noisy(power: Frames) -> Frames:
    loudness = power.sum(axis=1)
    # Seeded by the clip itself, so neither its name nor its place in the list changes the model.
    rng = np.random.default_rng([len(power), int(loudness.argmax())])
    frames = rng.integers(len(_noise())) + np.arange(len(power) + 2 * MARGIN)
    tilt = np.exp(np.linspace(0, rng.uniform(*NOISE_TILTS), N_BANDS))
    gains = tilt / tilt.sum() * loudness.max() / 10 ** (rng.uniform(*NOISE_DECIBELS) / 10)
    noisy = _noise().take(frames, axis=0, mode="wrap") * gains.astype(np.float32)
    noisy[MARGIN:-MARGIN] += power
    return np.asarray(noisy)


@functools.cache
def _noise() -> Frames:
    """The band powers of Gaussian noise, each with a mean of 1."""
    power = powers(np.random.default_rng(0).standard_normal(10 * RATE, np.float32), RATE)
    return np.asarray(power / power.mean(axis=0))
