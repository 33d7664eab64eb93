"""Sound that is no event: three minutes each of speech, music and effects, and made-up noise.

`training/` makes the recordings, and CREDITS.txt says from what.
"""

import functools
import io
from importlib import resources

import numpy as np
from scipy import fft

import pycasp
from pycasp_apps.speech.frames import RATE, Samples

PIECE_SECONDS = 5
KINDS = "speech", "music", "effects", "noise"

_N_NOISES = 36


@functools.cache
def pieces(kind: str) -> Samples:
    """A row for each. Neighbours may share a source."""
    length = PIECE_SECONDS * RATE
    if kind == "noise":
        rng = np.random.default_rng(0)
        return np.array([noise(length, rng) for _ in range(_N_NOISES)], np.float32)
    content = resources.files(__name__).joinpath(f"{kind}.opus").read_bytes()
    samples = pycasp.load_audio(io.BytesIO(content), RATE)
    return np.resize(samples, (round(len(samples) / length), length))


def noise(length: int, rng: np.random.Generator) -> Samples:
    """A recorder's hiss, from white to brown, perhaps with the hum of the mains."""
    hertz = fft.rfftfreq(length, 1 / RATE)
    gains = hertz.clip(rng.uniform(20, 200)) ** rng.choice([0, -0.5, rng.uniform(-1.2, 0.2)])
    hiss = fft.irfft(fft.rfft(rng.standard_normal(length)) * gains)
    if rng.random() < 0.25:
        angles = np.arange(length) * (2 * np.pi * rng.choice([50, 60]) / RATE)
        hiss += 3 * hiss.std() * sum(rng.random() / k * np.sin(k * angles) for k in range(1, 8))
    return np.asarray(0.1 * hiss / hiss.std(), np.float32)
