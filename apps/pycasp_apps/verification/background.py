"""The impostors: the voices in some unlabelled recordings, and a cohort that is drawn from them.

A speaker's scores are normalised by those of the cohort, after it has been made to sound as if it
came through the speaker's own channel. A store keeps no audio, so the cohort's samples are first
synthesised from its spectra.
"""

import functools
import io
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft
from scipy.cluster.hierarchy import fcluster, linkage

import pycasp
from pycasp import PyCASPWarning, single_threaded_blas
from pycasp.io import Diarization
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech import hmm, neural, simulation
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.speech.frames import HOP, RATE, Doubles, Frames, Samples, Source
from pycasp_apps.speech.linking import People
from pycasp_apps.speech.methods import Models, Options
from pycasp_apps.speech.spectra import overlap_add
from pycasp_apps.verification.pieces import (
    MAX_PIECES,
    Features,
    FrontEnd,
    UBMs,
    Voice,
    seconds_in,
    subsample,
    views_of,
)

N_FOLDS = 4
MIN_SECONDS = 30
MAX_COMPONENTS = 64  # A piece has 300 frames, which would leave most of a larger UBM unseen.
# With less, a UBM overfits its few voices, and adapting it to one of them moves nothing.
SECONDS_PER_COMPONENT = 10
MAX_PIECES_IN_ALL = 1200  # An hour. It bounds the store's size and the time that enrolling takes.
ONE_VOICE_SECONDS = 20  # A recording with less speech than this is taken to be of one person.
# Between the mean supervectors of two long stretches of speech. Among LibriSpeech readers, with 2
# to 100 in the background, one session's came to 0.48 or more, and two people's to 0.37 or less.
SAME_VOICE_COSINE = 0.4
MAX_CHANNELS = 4  # Of one speaker. Each is simulated on a share of the cohort.


class Background(NamedTuple):
    voices: list[Voice]
    ubms: UBMs
    """Trained on all the voices. Recordings are scored with these."""
    folds: list[UBMs]
    """Fold f is trained without the voices f, f + len(folds), ..., which are its impostors."""

    @classmethod
    def train(cls, recordings: Sequence[Sequence["Found"]]) -> "Background":
        """Train from the voices of each recording, among which one person may come many times."""
        found = [each for own in recordings for each in own]
        seconds = sum(seconds_in(each.voice) for each in found)
        if seconds < MIN_SECONDS:
            raise ValueError(
                f"The background has {seconds:.0f} s of speech, and needs at least "
                f"{MIN_SECONDS} s. Add recordings, of as many people as you can."
            )
        with single_threaded_blas():
            if any(each.statistics is not None for each in found):
                voices = _thinned(_linked(recordings))
            else:
                voices = _thinned(_merge_same_people(_thinned([each.voice for each in found])))
            if len(voices) < 2:
                raise ValueError(
                    "The background seems to be all one voice, so there is nobody to tell a "
                    "speaker from. Add recordings of other people."
                )
            n_folds, size = min(N_FOLDS, len(voices)), _n_components(voices)
            folds = [
                UBMs.train([voice for k, voice in enumerate(voices) if k % n_folds != fold], size)
                for fold in range(n_folds)
            ]
            return cls(voices, UBMs.train(voices, size), folds)


class Found(NamedTuple):
    """One speaker of one recording."""

    voice: Voice
    statistics: Doubles | None
    """What the fitted model of diarization knows of them, if it has run."""


def voices_in(source: Source, rate: int | None, models: Models) -> list[Found]:
    """The speech of each person in a recording."""
    utterance = Utterance.of(source, rate)
    features = Features.of(utterance.samples)
    if not (whole := features.cut(utterance)):
        message = f"{utterance.name} has little or no speech, so it is left out of the background."
        warnings.warn(message, PyCASPWarning, stacklevel=2)
        return []
    is_one = seconds_in(whole) < ONE_VOICE_SECONDS
    if None in models:
        turns = Diarization([] if is_one else hmm.diarize(utterance.samples, RATE, Options()))
    else:
        options = Options(max_speakers=1 if is_one else sys.maxsize, models=models)
        turns = neural.diarize(utterance.samples, RATE, options)
    if is_one:
        return [Found(whole, next(iter(turns.voices.values()), None))]
    return [Found(x, turns.voices.get(k)) for k, x in features.cut_by_speaker(utterance, turns)]


def _linked(recordings: Sequence[Sequence[Found]]) -> list[Voice]:
    """Join the voices that are one person's, as `link` does."""
    people, voices = People[int](), list[Voice]()
    for found in recordings:
        rows = {k: each.statistics for k, each in enumerate(found) if each.statistics is not None}
        owners = people.owners(rows)
        for k, each in enumerate(found):
            if owners.setdefault(k, len(voices)) == len(voices):
                voices.append([])
            voices[owners[k]] += each.voice
        people.add({owners[k]: row for k, row in rows.items()})
    return voices


def _merge_same_people(voices: Sequence[Voice]) -> list[Voice]:
    """Join the voices that are one person's, without the networks, by average linkage."""
    if len(voices) < 2:
        return list(voices)
    ubms = UBMs.train(voices, _n_components(voices))
    centres = np.array([ubms.supervectors(views_of(voice)).mean(axis=0) for voice in voices])
    distances = 1 - unit(centres) @ unit(centres).T
    tree = linkage(distances[np.triu_indices(len(voices), 1)].clip(0), "average")
    owners = fcluster(tree, 1 - SAME_VOICE_COSINE, "distance")
    people: dict[int, Voice] = {}
    for person, voice in zip(owners, voices, strict=True):
        people.setdefault(person, []).extend(voice)
    return list(people.values())


def _thinned(voices: Sequence[Voice]) -> list[Voice]:
    """Drop pieces from those who talk most, since many voices are worth more than much of one."""
    voices, limit = subsample(voices, MAX_PIECES_IN_ALL), MAX_PIECES
    while sum(min(len(voice), limit) for voice in voices) > MAX_PIECES_IN_ALL:
        limit -= 1
    return [subsample(voice, limit) for voice in voices]


def _n_components(voices: Sequence[Voice]) -> int:
    return min(math.ceil(sum(map(seconds_in, voices)) / SECONDS_PER_COMPONENT), MAX_COMPONENTS)


class Cohort:
    """Up to `size` excerpts of `n_frames` each, from as many of the voices as possible.

    Its methods give log spectra, of shape (excerpts, frames, filters).
    """

    def __init__(
        self, voices: Sequence[Voice], front_end: FrontEnd, size: int, n_frames: int
    ) -> None:
        self._front_end, self._n_frames = front_end, n_frames
        chosen = subsample(range(len(voices)), size)
        excerpts = [
            (owner, excerpt)
            for owner in chosen
            for excerpt in self._excerpts(voices[owner], size // len(chosen))
        ]
        # Each share of the cohort should have a mixture of voices.
        order = np.random.default_rng(0).permutation(len(excerpts))
        self.owners = np.array([excerpts[k][0] for k in order])
        """The voice of each excerpt."""
        self.stored = np.array([excerpts[k][1] for k in order])

    @functools.cached_property
    def synthesised(self) -> Frames:
        """The excerpts after synthesis alone. Compare the distorted ones with these."""
        return self.distorted(lambda samples: samples)

    def distorted(self, distortion: Callable[[Samples], Samples]) -> Frames:
        return self._front_end.of_samples(distortion(self._samples)).reshape(self.stored.shape)

    def in_channels_of(self, clips: Sequence[Voice]) -> Frames:
        """The excerpts in the channels of these clips. A longer clip gets more of them."""
        ends = np.cumsum([seconds_in(clip) for clip in clips])
        chosen = ends.searchsorted((np.arange(MAX_CHANNELS) + 0.5) / MAX_CHANNELS * ends[-1])
        clip_of_excerpt = chosen[np.arange(len(self.owners)) * MAX_CHANNELS // len(self.owners)]
        step = self._n_frames * HOP
        rows = sliding_window_view(self._samples, step + self._front_end.window - HOP)[::step]
        parts = []
        for k in np.unique(clip_of_excerpt):
            target = self._front_end.of_voice(clips[k])
            parts.append(simulate_channel(rows[clip_of_excerpt == k], target, self._front_end))
        return np.concatenate(parts)

    @functools.cached_property
    def _samples(self) -> Samples:
        return synthesise(np.concatenate(self.stored), self._front_end)

    def _excerpts(self, voice: Voice, limit: int) -> list[Frames]:
        """Up to `limit` excerpts of a voice. A voice that says too little is repeated."""
        spectra, n = self._front_end.of_voice(voice), self._n_frames
        first, count = len(spectra) % n // 2, max(len(spectra) // n, 1)
        starts = subsample(range(first * (len(spectra) > n), len(spectra), n)[:count], limit)
        return [levelled(np.resize(spectra[k:], (n, spectra.shape[1]))) for k in starts]


# Putting the cohort through a speaker's channel.

SYNTHESIS_STEPS = 10  # The spectra are then within about 1 dB.
FITTING_STEPS = 5
QUIET_SHARE = 0.1  # This share of the frames is taken to show the noise.
MIN_SPEECH_SHARE = 0.03  # Of a band's power, however much of it seems to be noise.
MAX_REVERBERATION_SECONDS = 1.2
SECONDS_PER_ASYMMETRY = 1.2  # Roughly the slope of reverberation time against `_asymmetry`.

_N_FFT = 512
_DECAY_FRAMES = 5
_OCTAVES = ((300, 700), (700, 1300), (1300, 2200), (2200, 3400))  # Every channel passes these.


def synthesise(spectra: Frames, front_end: FrontEnd) -> Samples:
    """Samples that have nearly these log spectra, after Griffin and Lim (1984)."""
    n_frames, width = len(spectra), front_end.window
    taper = np.hanning(width).astype(np.float32)
    taper /= np.sqrt((taper**2).sum() / HOP)
    to_bins = _interpolation(front_end.hertz, fft.rfftfreq(_N_FFT, 1 / RATE))
    samples = _white_noise((n_frames - 1) * HOP + width)
    for _ in range(SYNTHESIS_STEPS):
        gains = np.exp((spectra - front_end.of_samples(samples)) / 2 @ to_bins)
        frames = sliding_window_view(samples, width)[::HOP] * taper
        frames = fft.irfft(fft.rfft(frames, _N_FFT) * gains)[:, :width] * taper
        samples = overlap_add(frames, HOP)
    return samples


def simulate_channel(excerpts: Samples, target: Frames, front_end: FrontEnd) -> Frames:
    """The log spectra that each row of samples would have in the channel of the `target` spectra.

    A channel is modelled as a room, then a filter, then steady noise. It is fitted by analysis by
    synthesis: apply it to the samples, take their spectra, and correct it by how those differ from
    the target. Working on spectra alone would miss what a steep filter does to a windowed frame, to
    which the speaker network is sensitive. A voice's own average spectrum cannot be told from its
    microphone's, so it is copied too.
    """
    n_frames = (excerpts.shape[1] - front_end.window) // HOP + 1
    n = HOP * fft.next_fast_len(-(-excerpts.shape[1] // HOP), real=True)

    def analyse(rows: Samples) -> Frames:
        """All the rows in one call. Frames that lie across two rows are left out."""
        spectra = front_end.of_samples(np.pad(rows.ravel(), (0, front_end.window - HOP)))
        return np.concatenate(spectra.reshape(len(rows), n // HOP, -1)[:, :n_frames])

    target = levelled(target)
    wanted_speech, wanted_noise = _speech_and_noise(target)
    weights = _octave_weights(target, front_end.hertz)
    to_grid = _interpolation(front_end.hertz, np.linspace(0, RATE / 2, 2 * _N_FFT + 1))
    on_grid = np.linspace(0, 2 * _N_FFT, n // 2 + 1).round().astype(int)
    white = _white_noise(len(excerpts) * n).reshape(-1, n)
    white_power = np.exp(analyse(white[:4])).mean(axis=0)
    dry, hiss = fft.rfft(excerpts, n), fft.rfft(white)

    spectra = analyse(fft.irfft(dry, n))
    log_gains, noise, reverberation = *np.zeros((2, len(wanted_noise)), np.float32), 0.0
    for step in range(FITTING_STEPS):
        speech, all_noise = _speech_and_noise(spectra)
        change = wanted_speech / speech
        log_gains += np.log(change)
        noise = (wanted_noise - change * (all_noise - noise).clip(0)).clip(0)
        if step:  # Noise changes the asymmetry too, so it is fitted first.
            excess = _asymmetry(spectra, weights) - _asymmetry(target, weights)
            reverberation += SECONDS_PER_ASYMMETRY * excess
            reverberation = min(max(reverberation, 0), MAX_REVERBERATION_SECONDS)
        mixed = dry * (fft.rfft(_room(reverberation), n) * np.exp(log_gains @ to_grid / 2)[on_grid])
        mixed += hiss * np.sqrt(noise / white_power @ to_grid)[on_grid]
        spectra = analyse(fft.irfft(mixed, n))
    return spectra.reshape(len(excerpts), n_frames, -1)


def levelled(spectra: Frames) -> Frames:
    """Shift log spectra to a mean power of 1."""
    spectra = spectra - spectra.max()
    return np.asarray(spectra - np.log(np.exp(spectra).mean()))


def _interpolation(centres: Frames, hertz: NDArray[np.floating]) -> Frames:
    """The matrix that takes a value for each filter to one for each of these frequencies.

    Where the filters are of several banks, the one with the finest steps counts most.
    """
    banks = np.split(centres, np.flatnonzero(np.diff(centres) < 0) + 1)
    weights = np.array(
        [
            np.interp(hertz, bank, row) / step**2
            for bank in banks
            for row, step in zip(np.eye(len(bank)), np.gradient(bank), strict=True)
        ]
    )
    return np.asarray(weights / weights.sum(axis=0), np.float32)


def _speech_and_noise(spectra: Frames) -> tuple[Frames, Frames]:
    """The mean power of the speech, and of the noise, in each filter."""
    power, loudness = np.exp(spectra), spectra.mean(axis=1)
    total, noise = power.mean(axis=0), power[loudness <= np.quantile(loudness, QUIET_SHARE)].mean(0)
    return np.maximum(total - noise, MIN_SPEECH_SHARE * total), noise


def _octave_weights(spectra: Frames, hertz: Frames) -> Frames:
    """(filters, octaves): weights that sum each octave, with equal shares for its filters."""
    inside = np.column_stack([(low < hertz) & (hertz <= high) for low, high in _OCTAVES])
    return np.asarray(inside / np.exp(spectra).mean(axis=0)[:, None])


def _asymmetry(spectra: Frames, weights: Frames) -> float:
    """How fast the level falls at its fastest, against how fast it rises. A room slows the fall."""
    levels = np.log(np.exp(spectra) @ weights)
    fall, rise = np.quantile(levels[_DECAY_FRAMES:] - levels[:-_DECAY_FRAMES], [0.05, 0.95])
    return float(-fall / max(rise, 1e-3))


def _room(seconds: float) -> Samples:
    """A response of energy 1 that falls 60 dB in this time. At 0.5 s, half of it is echoes."""
    noise = _white_noise(round(seconds * RATE) + 2)
    response = simulation.room_response(noise, (seconds / 0.5) ** 0.75)
    return np.asarray(response / np.linalg.norm(response))


def _white_noise(length: int) -> Samples:
    return np.random.default_rng(0).standard_normal(length, np.float32)


def _clipped(samples: Samples) -> Samples:
    return samples.clip(-samples.std(), samples.std())


def _through_libsndfile(samples: Samples, format: str, subtype: str) -> Samples:
    """Encode at about the codec's lowest bit rate, and decode."""
    file, scaled = io.BytesIO(), samples / abs(samples).max()
    soundfile.write(file, scaled, RATE, subtype, format=format, compression_level=0.99)
    file.seek(0)
    return np.resize(pycasp.load_audio(file, RATE), len(samples))


def _through_ffmpeg(
    samples: Samples, format: str, codec: str, bit_rate: int, delay: int = 0
) -> Samples:
    """FFmpeg has AAC, and a quick Opus. The codec puts `delay` samples in front."""
    scaled = samples / abs(samples).max()
    file = simulation.encode(scaled, format, codec, bit_rate, compression_level=2)
    return np.resize(pycasp.load_audio(file, RATE)[delay:], len(samples))


_mp3 = functools.partial(_through_libsndfile, format="MP3", subtype="MPEG_LAYER_III")
DISTORTIONS: tuple[Callable[[Samples], Samples], ...] = (
    _clipped,
    simulation.telephone_band,
    _mp3,
    functools.partial(_through_libsndfile, format="OGG", subtype="OPUS"),
)
"""The common distortions that move a speaker network's embeddings most."""
NONLINEAR: tuple[Callable[[Samples], Samples], ...] = (
    _clipped,
    _mp3,
    functools.partial(_through_ffmpeg, format="ogg", codec="libopus", bit_rate=7000),
    functools.partial(_through_ffmpeg, format="adts", codec="aac", bit_rate=12_000, delay=1024),
)
"""The common distortions that `simulate_channel` cannot copy."""
