"""Copies of a clip as a real video might have it: under talk or music, in a room, badly encoded."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from scipy import fft

from pycasp_apps.common.numerics import in_threads
from pycasp_apps.events import backgrounds
from pycasp_apps.events.features import Features
from pycasp_apps.speech import simulation
from pycasp_apps.speech.detector import weights_in
from pycasp_apps.speech.frames import RATE, Frames, Samples

# JOINED from augmentation.py:
# Copies of a clip as a real video might have it: under talk or music, in a room, badly encoded.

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
        samples = simulation.low_pass(samples, rng.uniform(3400, 4400))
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
        noise = rng.standard_normal(round(rng.uniform(0.2, 1) * RATE), np.float32)
        # A codec magnifies any change in the last bit, so the norm does not come from BLAS.
        echo = simulation.room_response(noise, _gain(-8, 12, rng), lambda x: np.sqrt(np.sum(x * x)))
        spectrum *= fft.rfft(echo, after)[: len(spectrum)]
    return np.asarray(fft.irfft(spectrum, after)[: len(sound) * after // before], np.float32)


def _encoded(samples: Samples, codec: str, bit_rate: int) -> Iterator[Samples]:
    fast_level = 0 if codec == "libopus" else 7
    file = simulation.encode(samples, "matroska", codec, bit_rate, fast_level)
    resampler = av.AudioResampler("flt", "mono", RATE, 4 * RATE)
    with av.open(file, "r") as decoder:
        for decoded in [*decoder.decode(audio=0), None]:
            for each in resampler.resample(decoded):
                yield each.to_ndarray()[0]


def _gain(least_decibels: float, most_decibels: float, rng: Generator) -> float:
    return float(10 ** (rng.uniform(least_decibels, most_decibels) / 20))


# JOINED from negatives.py:
# The features of sound that is no event, which every model and every search is held against.
#
# For textures they are shipped, and come from hours of speech, music and effects. `training/` makes
# them. For a user's network they are worked out from the few minutes in `backgrounds`.

N_WINDOWS = 6


class Negatives(NamedTuple):
    pieces: NDArray[np.float16]
    """(pieces, windows, features). Neighbours may come from one recording."""
    kinds: NDArray[np.str_]
    centre: Frames
    projection: Frames
    """Rows less the centre, times this, are where search compares them. It may be a diagonal."""


@functools.lru_cache(maxsize=2)
def negatives(network: bytes | None) -> Negatives:
    if network is None:
        shipped = weights_in("pycasp_apps.events.negatives")
        pieces = (shipped["codes"] * shipped["steps"] + shipped["centre"]).astype(np.float16)
        kinds = np.array(backgrounds.KINDS).repeat(shipped["counts"].astype(int))
        return Negatives(pieces, kinds, shipped["centre"], shipped["projection"])
    sounds = [(kind, piece) for kind in backgrounds.KINDS for piece in backgrounds.pieces(kind)]
    features = Features(network)
    pieces = np.array(in_threads(lambda k: piece_of(sounds[k][1], features, k), range(len(sounds))))
    rows = np.concatenate(pieces, dtype=np.float32)
    scales = 1 / (rows.std(axis=0) + rows.std(axis=0).mean() + 1e-12)
    return Negatives(pieces, np.array([kind for kind, _ in sounds]), rows.mean(axis=0), scales)


def piece_of(sound: Samples, features: Features, seed: int) -> NDArray[np.float16]:
    """The rows of a copy that is degraded as a clip's are. Some begin or end in silence."""
    rng = np.random.default_rng(seed)
    channel = rng.choice(["", "narrow", "libopus", "libmp3lame"], p=[0.7, 0.16, 0.07, 0.07])
    recipe = Recipe(str(rng.choice(["", "speech"], p=[0.8, 0.2])), str(channel))
    if rng.random() < 0.2:
        sound = np.pad(sound, rng.permutation([len(sound) // 4, 0]))
    rows = features.describe(copy(sound, recipe, rng).samples).rows
    return rows[rng.integers(len(rows) - N_WINDOWS + 1) :][:N_WINDOWS]
