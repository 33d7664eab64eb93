"""What a room, a telephone line or a lossy codec does to samples at 16 kHz.

These functions draw no random numbers and fix no settings. Each caller chooses its own rooms and
bit rates, so that a benchmark can test with other channels than a model was trained with.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import fft

from pycasp_apps.speech.frames import RATE, Samples


def room_response(
    noise: Samples, echo_gain: float, norm: Callable[[Samples], Any] = np.linalg.norm
) -> Samples:
    """An impulse response: a direct sound of 1, then echoes whose `norm` is about `echo_gain`.

    The echoes are the white noise, faded by 60 dB, so its length is the reverberation time.
    """
    response = noise * np.logspace(0, -3, len(noise), dtype=noise.dtype)
    response *= echo_gain / norm(response)
    response[0] = 1
    return np.asarray(response)


def telephone_band(samples: Samples) -> Samples:
    """The samples with nothing left outside 300 to 3,400 Hz."""
    n = fft.next_fast_len(len(samples), real=True)
    hertz = fft.rfftfreq(n, 1 / RATE)
    passed = fft.rfft(samples, n) * ((hertz > 300) & (hertz < 3400))
    return np.asarray(fft.irfft(passed, n)[: len(samples)])


def low_pass(samples: Samples, cutoff_hertz: float) -> Samples:
    """The samples with nothing left above the cutoff, as in a recording at a lower rate."""
    n = fft.next_fast_len(len(samples), real=True)
    passed = fft.rfft(samples, n)[: round(n * cutoff_hertz / RATE)]
    return np.asarray(fft.irfft(passed, n)[: len(samples)])


def encode(
    samples: Samples, format: str, codec: str, bit_rate: int, compression_level: int | None = None
) -> io.BytesIO:
    """A file in memory, ready to be read. The format, codec and level are FFmpeg's."""
    import av  # It is slow to import, and some callers never encode.

    frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], "flt", "mono")
    frame.sample_rate = RATE
    options = {} if compression_level is None else {"compression_level": str(compression_level)}
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream: Any = container.add_stream(codec, RATE, options, layout="mono", bit_rate=bit_rate)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    return file
