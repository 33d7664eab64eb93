"""The sound that training adds to a user's clips: degraded copies of them, and negative examples.

A copy is the clip as a real video might have it: under talk or music, in a room, or badly encoded.
Negatives are the features of sound that is no event. Every model learns from them, and every search
is compared with them. Both draw on the folder `backgrounds`, which has three minutes each of
speech, music and effects. `training/` makes those recordings, and CREDITS.txt names their sources.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft

import pycasp
from pycasp_apps.common.numerics import in_threads, unit
from pycasp_apps.events.features import Features, Rows
from pycasp_apps.speech import simulation
from pycasp_apps.speech.frames import RATE, Frames, Mask, Samples

BACKGROUNDS = Path(__file__).with_name("backgrounds")
KINDS = "speech", "music", "effects", "noise"
PIECE_SECONDS = 5
_N_NOISES = 36


@functools.cache
def background_pieces(kind: str) -> Samples:
    """A row for each piece of background. Neighbouring rows may share a source."""
    length = PIECE_SECONDS * RATE
    if kind == "noise":
        rng = np.random.default_rng(0)
        return np.array([recorder_noise(length, rng) for _ in range(_N_NOISES)], np.float32)
    samples = pycasp.load_audio(BACKGROUNDS / f"{kind}.opus", RATE)
    return np.resize(samples, (round(len(samples) / length), length))


def recorder_noise(length: int, rng: Generator) -> Samples:
    """A recorder's hiss, from white to brown, perhaps with the hum of the mains."""
    hertz = fft.rfftfreq(length, 1 / RATE)
    gains = hertz.clip(rng.uniform(20, 200)) ** rng.choice([0, -0.5, rng.uniform(-1.2, 0.2)])
    hiss = fft.irfft(fft.rfft(rng.standard_normal(length)) * gains)
    if rng.random() < 0.25:
        angles = np.arange(length) * (2 * np.pi * rng.choice([50, 60]) / RATE)
        hiss += 3 * hiss.std() * sum(rng.random() / k * np.sin(k * angles) for k in range(1, 8))
    return np.asarray(0.1 * hiss / hiss.std(), np.float32)


# Degraded copies.


class Recipe(NamedTuple):
    under: str = ""
    """What the clip is mixed with: a kind of background, or "event" for another label's clip."""
    channel: str = ""
    """A codec's name, or "narrow" for a low-pass filter."""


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
"""They are ordered so that any few in a row are a fair sample."""

_MAX_LOG_SPEED = 0.25
_COLOUR_DECIBELS = 4.0
_UNDER_DECIBELS, _NOISE_DECIBELS = (-10, 4), (-45, -15)
_BIT_RATES = {"libmp3lame": (8000, 16000, 24000), "libopus": (6000, 8000, 12000)}
_LEVEL, _BLOCK = 0.05, 800


class Copy(NamedTuple):
    samples: Samples
    event: Samples
    """The clip's part of the mixture, and then the background's."""
    under: Samples


def degrade(clip: Samples, recipe: Recipe, rng: Generator, other: Samples | None = None) -> Copy:
    """`other` is the clip to mix in if the recipe asks for another event."""
    event = _perturbed(_repeated(clip, rng), rng)
    event = _normalised(np.pad(event, rng.integers(RATE // 2, size=2)))
    under = np.zeros_like(event)
    if recipe.under:
        sound = _random_piece(recipe.under, rng) if other is None else other
        under = _looped(_perturbed(sound, rng), len(event), rng)
        under *= _gain(*_UNDER_DECIBELS, rng)
    samples = event + under
    if rng.random() < 0.5:
        noise = _looped(_random_piece("noise", rng), len(event), rng)
        samples += noise * _gain(*_NOISE_DECIBELS, rng)
    if recipe.channel == "narrow":
        samples = simulation.low_pass(samples, rng.uniform(3400, 4400))
    elif recipe.channel in av.codecs_available:
        blocks = _encoded(samples, recipe.channel, int(rng.choice(_BIT_RATES[recipe.channel])))
        samples = np.concatenate([*blocks, np.zeros(RATE, np.float32)])
    return Copy(samples[: len(event)], event, under)


def _repeated(clip: Samples, rng: Generator) -> Samples:
    """A short sound in a long silence is repeated, at another pace each time."""
    (loud,) = np.nonzero(abs(clip) >= abs(clip).max() / 30)
    sound = clip[max(loud[0] - _BLOCK, 0) : loud[-1] + 4 * _BLOCK]
    if 2 * len(sound) > len(clip) or rng.random() < 0.3:
        return clip
    pause, count = rng.uniform(0, 1.2) * RATE, len(clip) // len(sound) + 1
    parts = [np.pad(sound, (0, round(pause * rng.uniform(0.5, 1.5)))) for _ in range(count)]
    return np.concatenate(parts)[: len(clip)]


def _random_piece(kind: str, rng: Generator) -> Samples:
    pieces = background_pieces(kind)
    return np.asarray(pieces[rng.integers(len(pieces))])


def _looped(sound: Samples, length: int, rng: Generator) -> Samples:
    return np.resize(np.roll(_normalised(sound), rng.integers(len(sound))), length)


def _normalised(sound: Samples) -> Samples:
    """The sound at a standard level, which is measured without its pauses."""
    squares = np.square(sound[: len(sound) // _BLOCK * _BLOCK]).reshape(-1, _BLOCK).mean(axis=1)
    level = np.sqrt(squares[squares >= squares.max() / 100].mean() + 1e-20)
    return np.asarray(sound * (_LEVEL / level))


def _perturbed(sound: Samples, rng: Generator) -> Samples:
    """The sound at a random speed and pitch, with a random equaliser, and sometimes in a room."""
    before = fft.next_fast_len(len(sound) + RATE // 2, True)
    stretch = np.exp(rng.uniform(-_MAX_LOG_SPEED, _MAX_LOG_SPEED))
    after = fft.next_fast_len(round(before * stretch), True)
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


# Negative examples. Their textures are shipped, and come from hours of speech, music and effects.
# A user's network needs features of its own, which are computed from the background pieces.

NEGATIVES_FILE = Path(__file__).with_name("negatives.npz")  # training/make_negatives.py makes it.
N_WINDOWS = 6

# A label is itself speech or music if its mean is this near theirs, as a share of its variance.
# Talk and music that were not trained on are at 0.15, and the nearest of ESC-10's kinds at 0.47.
_SAME_KIND = 0.3

LabelsOfKind = dict[str, Mask]
"""For speech and for music, the labels that are themselves of that kind."""


class Negatives(NamedTuple):
    pieces: NDArray[np.float16]
    """(pieces, windows, features). Neighbours may come from one recording."""
    kinds: NDArray[np.str_]
    centre: Frames
    projection: Frames
    """Rows are compared after centring them and multiplying by this matrix, or this diagonal."""

    def labels_of_kind(self, rows_by_label: Sequence[Sequence[Rows]]) -> LabelsOfKind:
        deviations, found = self.pieces.std(axis=(0, 1), dtype=np.float32) + 1e-6, {}
        for kind in ("speech", "music"):
            centre = self.pieces[self.kinds == kind].mean(axis=(0, 1), dtype=np.float32)
            each = (
                (np.vstack(own or [centre + deviations]) - centre) / deviations
                for own in rows_by_label
            )
            found[kind] = np.array(
                [(z.mean(axis=0) ** 2).sum() < _SAME_KIND * z.var(axis=0).sum() for z in each]
            )
        return found

    def rows_and_targets(self, of_kind: LabelsOfKind) -> tuple[Rows, Frames]:
        """A target is 0, or NaN for a label that is of the negative's own kind."""
        targets = np.zeros((len(self.kinds), len(of_kind["speech"])), np.float32)
        for kind, labels in of_kind.items():
            targets[np.ix_(self.kinds == kind, labels)] = np.nan
        return np.concatenate(self.pieces), targets.repeat(N_WINDOWS, axis=0)


def projected(rows: Rows, centre: Frames, projection: Frames) -> Frames:
    """Unit vectors, in the space where sounds are compared."""
    centred = rows - centre
    return unit(centred @ projection if projection.ndim == 2 else centred * projection)


@functools.lru_cache(maxsize=2)
def negatives_for(network: bytes | None) -> Negatives:
    if network is None:
        with np.load(NEGATIVES_FILE) as file:
            shipped = {name: array.astype(np.float32) for name, array in file.items()}
        pieces = (shipped["codes"] * shipped["steps"] + shipped["centre"]).astype(np.float16)
        kinds = np.array(KINDS).repeat(shipped["counts"].astype(int))
        return Negatives(pieces, kinds, shipped["centre"], shipped["projection"])
    sounds = [piece for kind in KINDS for piece in background_pieces(kind)]
    kinds = np.array([kind for kind in KINDS for _ in background_pieces(kind)])
    features, seeds = Features(network), range(len(sounds))
    pieces = np.array(in_threads(lambda k: negative_rows(sounds[k], features, k), seeds))
    rows = np.concatenate(pieces, dtype=np.float32)
    scales = 1 / (rows.std(axis=0) + rows.std(axis=0).mean() + 1e-12)
    return Negatives(pieces, kinds, rows.mean(axis=0), scales)


def negative_rows(sound: Samples, features: Features, seed: int) -> Rows:
    """A few rows of the sound, degraded as the clips are. Some pieces begin or end in silence."""
    rng = np.random.default_rng(seed)
    channel = rng.choice(["", "narrow", "libopus", "libmp3lame"], p=[0.7, 0.16, 0.07, 0.07])
    recipe = Recipe(str(rng.choice(["", "speech"], p=[0.8, 0.2])), str(channel))
    if rng.random() < 0.2:
        sound = np.pad(sound, rng.permutation([len(sound) // 4, 0]))
    rows = features.describe(degrade(sound, recipe, rng).samples).rows
    return rows[rng.integers(len(rows) - N_WINDOWS + 1) :][:N_WINDOWS]
