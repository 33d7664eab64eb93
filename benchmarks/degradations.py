"""Ways to spoil a recording at 16 kHz, which leave its times as they are.

The models are trained with other rooms, other encoder settings and an ideal telephone filter. Keep
those apart from these, so that the benchmarks test channels that the models have not met.
"""

from collections.abc import Callable

import numpy as np
from scipy import signal

import pycasp
from pycasp_apps.speech.simulation import encode, room_response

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


def room(seconds: float = 0.5) -> Callable:
    """A new room, whose echoes are as strong as the voice and fall 60 dB in this time."""
    response = room_response(rng.standard_normal(round(seconds * RATE)), 1)
    return lambda samples: signal.fftconvolve(samples, response)[: len(samples)]


def reverberant(samples: np.ndarray) -> np.ndarray:
    return room()(samples)


def coded(format: str, codec: str, bit_rate: int) -> Callable:
    return lambda samples: pycasp.load_audio(encode(samples, format, codec, bit_rate))


mp3, opus = coded("mp3", "libmp3lame", 24_000), coded("ogg", "libopus", 8000)


def telephone(samples: np.ndarray) -> np.ndarray:
    band = signal.butter(4, [300, 3400], "bandpass", fs=RATE // 2, output="sos")
    return signal.resample_poly(signal.sosfilt(band, signal.resample_poly(samples, 1, 2)), 2, 1)
