"""Ways to spoil a recording at 16 kHz, which leave its times as they are."""

from collections.abc import Callable

import numpy as np
from scipy import signal

RATE = 16000
rng = np.random.default_rng(0)


def clean(samples: np.ndarray) -> np.ndarray:
    return samples


def noisy(samples: np.ndarray, decibels: float = 15) -> np.ndarray:
    return samples + rng.standard_normal(len(samples)) * samples.std() * 10 ** (-decibels / 20)


def hissing(samples: np.ndarray) -> np.ndarray:
    return noisy(samples, 10)


def clipped(samples: np.ndarray) -> np.ndarray:
    return samples.clip(-samples.std(), samples.std())


def from_half_way(degrade: Callable) -> Callable:
    return lambda x: np.concatenate([x[: len(x) // 2], degrade(x)[len(x) // 2 :]])


def reverberant(samples: np.ndarray) -> np.ndarray:
    """A new room each time, whose echoes are as strong as the voice and fall 60 dB in 0.5 s."""
    response = rng.standard_normal(RATE // 2) * np.logspace(0, -3, RATE // 2)
    response /= np.linalg.norm(response)
    response[0] = 1
    return signal.fftconvolve(samples, response)[: len(samples)]


def telephone(samples: np.ndarray) -> np.ndarray:
    band = signal.butter(4, [300, 3400], "bandpass", fs=RATE // 2, output="sos")
    return signal.resample_poly(signal.sosfilt(band, signal.resample_poly(samples, 1, 2)), 2, 1)
