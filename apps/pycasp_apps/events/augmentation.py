"""Copies of a clip as a real video might have it: under talk or music, in a room, badly encoded."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from scipy import fft

from pycasp_apps.events import backgrounds
from pycasp_apps.speech.frames import RATE, Samples

Generator = np.random.Generator


class Recipe(NamedTuple):
    under: str = ""
    """A kind of background, or "event" for a clip of another label."""
    channel: str = ""
    """"narrow", or a codec."""


RECIPES = (
    Recipe("speech"),
    Recipe(channel="narrow"),
    Recipe("music"),
    Recipe(),
    Recipe("speech"),
    Recipe(channel="libmp3lame"),
    Recipe("event"),
    Recipe("speech", "narrow"),
    Recipe(channel="libopus"),
    Recipe("music"),
    Recipe("speech"),
    Recipe(),
    Recipe("speech"),
    Recipe("event"),
    Recipe("music", "narrow"),
    Recipe("speech"),
)
"""Any run of them is a fair sample."""

_SPEED = 0.25  # Its natural logarithm, either way.
_COLOUR_DECIBELS = 4.0
_UNDER_DECIBELS, _NOISE_DECIBELS = (-10, 4), (-45, -15)
_BIT_RATES = {"libmp3lame": (8000, 16000, 24000), "libopus": (6000, 8000, 12000)}
_LEVEL, _BLOCK = 0.05, 800


class Copy(NamedTuple):
    samples: Samples
    event: Samples
    """Its part that is the clip."""
    under: Samples


def copy(clip: Samples, recipe: Recipe, rng: Generator, other: Samples | None = None) -> Copy:
    """`other` is the clip to use if the recipe is under an event."""
    event = _levelled(
        np.pad(_elsewhere(_rearranged(clip, rng), rng), rng.integers(RATE // 2, size=2))
    )
    under = np.zeros_like(event)
    if recipe.under:
        sound = _piece(recipe.under, rng) if other is None else other
        under = _filling(_elsewhere(sound, rng), len(event), rng)
        under *= _gain(*_UNDER_DECIBELS, rng)
    samples = event + under
    if rng.random() < 0.5:
        samples += _filling(_piece("noise", rng), len(event), rng) * _gain(*_NOISE_DECIBELS, rng)
    if recipe.channel == "narrow":
        length = fft.next_fast_len(len(samples), True)
        n_kept = round(length * rng.uniform(3400, 4400) / RATE)
        samples = fft.irfft(fft.rfft(samples, length)[:n_kept], length)
    elif recipe.channel in av.codecs_available:
        blocks = _encoded(samples, recipe.channel, int(rng.choice(_BIT_RATES[recipe.channel])))
        samples = np.concatenate([*blocks, np.zeros(RATE, np.float32)])
    return Copy(samples[: len(event)], event, under)


def _rearranged(clip: Samples, rng: Generator) -> Samples:
    """A short sound in a long silence is repeated, at another pace each time."""
    (loud,) = np.nonzero(abs(clip) >= abs(clip).max() / 30)
    sound = clip[max(loud[0] - _BLOCK, 0) : loud[-1] + 4 * _BLOCK]
    if 2 * len(sound) > len(clip) or rng.random() < 0.3:
        return clip
    pause, count = rng.uniform(0, 1.2) * RATE, len(clip) // len(sound) + 1
    parts = [np.pad(sound, (0, round(pause * rng.uniform(0.5, 1.5)))) for _ in range(count)]
    return np.concatenate(parts)[: len(clip)]


def _piece(kind: str, rng: Generator) -> Samples:
    pieces = backgrounds.pieces(kind)
    return np.asarray(pieces[rng.integers(len(pieces))])


def _filling(sound: Samples, length: int, rng: Generator) -> Samples:
    return np.resize(np.roll(_levelled(sound), rng.integers(len(sound))), length)


def _levelled(sound: Samples) -> Samples:
    """To one level while it sounds, however long its pauses."""
    squares = np.square(sound[: len(sound) // _BLOCK * _BLOCK]).reshape(-1, _BLOCK).mean(axis=1)
    return np.asarray(
        sound * (_LEVEL / np.sqrt(squares[squares >= squares.max() / 100].mean() + 1e-20))
    )


def _elsewhere(sound: Samples, rng: Generator) -> Samples:
    """At another speed and so another pitch, through another microphone, and perhaps in a room."""
    before = fft.next_fast_len(len(sound) + RATE // 2, True)
    after = fft.next_fast_len(round(before * np.exp(rng.uniform(-_SPEED, _SPEED))), True)
    spectrum = fft.rfft(sound, before)[: after // 2 + 1]
    places = np.log1p(np.arange(len(spectrum), dtype=np.float32) * (RATE / after / 200))
    colour = np.interp(places, np.linspace(0, places[-1], 6), rng.normal(0, _COLOUR_DECIBELS, 6))
    spectrum *= np.exp(colour.astype(np.float32) * (np.log(10) / 20))
    if rng.random() < 0.35:
        length = round(rng.uniform(0.2, 1) * RATE)  # In which the echo falls by 60 dB.
        echo = rng.standard_normal(length, np.float32) * np.logspace(0, -3, length, dtype="f4")
        echo *= _gain(-8, 12, rng) / np.sqrt(np.square(echo).sum())
        echo[0] = 1
        spectrum *= fft.rfft(echo, after)[: len(spectrum)]
    return np.asarray(fft.irfft(spectrum, after)[: len(sound) * after // before], np.float32)


def _encoded(samples: Samples, codec: str, bit_rate: int) -> Iterator[Samples]:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        quickly = {"compression_level": "0" if codec == "libopus" else "7"}
        stream = container.add_stream(codec, RATE, quickly, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        container.mux(stream.encode(frame) + stream.encode(None))
    resampler = av.AudioResampler("flt", "mono", RATE, 4 * RATE)
    with av.open(io.BytesIO(file.getvalue()), "r") as decoder:
        for decoded in [*decoder.decode(audio=0), None]:
            for each in resampler.resample(decoded):
                yield each.to_ndarray()[0]


def _gain(least_decibels: float, most_decibels: float, rng: Generator) -> float:
    return float(10 ** (rng.uniform(least_decibels, most_decibels) / 20))
