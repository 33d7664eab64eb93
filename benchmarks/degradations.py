"""Ways to spoil a recording at 16 kHz, which leave its times as they are."""

import io
from collections.abc import Callable

import av
import numpy as np
from scipy import signal

import pycasp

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
    length = round(seconds * RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response /= np.linalg.norm(response)
    response[0] = 1
    return lambda samples: signal.fftconvolve(samples, response)[: len(samples)]


def reverberant(samples: np.ndarray) -> np.ndarray:
    return room()(samples)


def coded(format: str, codec: str, bit_rate: int, rate: int = RATE) -> Callable:
    def degrade(samples: np.ndarray) -> np.ndarray:
        file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(np.float32([samples]), "flt", "mono")
        frame.sample_rate = RATE
        with av.open(file, "w", format=format) as container:
            stream = container.add_stream(codec, rate=rate, layout="mono", bit_rate=bit_rate)
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return pycasp.load_audio(file)

    return degrade


mp3, opus = coded("mp3", "libmp3lame", 24_000), coded("ogg", "libopus", 8000)


def telephone(samples: np.ndarray) -> np.ndarray:
    band = signal.butter(4, [300, 3400], "bandpass", fs=RATE // 2, output="sos")
    return signal.resample_poly(signal.sosfilt(band, signal.resample_poly(samples, 1, 2)), 2, 1)
