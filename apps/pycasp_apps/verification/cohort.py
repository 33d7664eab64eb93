"""The cohort: excerpts of the background that stand for strangers, in any channel."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

import pycasp
from pycasp_apps.speech.frames import HOP, RATE, Frames, Samples
from pycasp_apps.verification.pieces import FrontEnd, Voice, seconds_in, spread

# JOINED from channel.py:
# Making other people's speech sound as if it came through the channel of a given recording.
#
# A channel is modelled as a room, then a filter, then steady noise. It is fitted by analysis by
# synthesis: apply it to the samples, take their spectra, and correct it by how those differ from
# the recording's. Working on spectra alone would miss what a steep filter does to a windowed frame,
# which the speaker network hears well. A store keeps no audio, so samples are first made from its
# spectra.

SYNTHESIS_STEPS = 10  # The spectra are then within about 1 dB.
FITTING_STEPS = 5
QUIET_SHARE = 0.1  # So many of the frames are taken to show the noise.
MIN_SPEECH_SHARE = 0.03  # Of a band's power, however much of it seems to be noise.
MAX_REVERBERATION_SECONDS = 1.2
SECONDS_PER_ASYMMETRY = 1.2  # Roughly the slope of reverberation time against `_asymmetry`.

Distortion = Callable[[Samples], Samples]

_N_FFT = 512
_DECAY_FRAMES = 5
_OCTAVES = ((300, 700), (700, 1300), (1300, 2200), (2200, 3400))  # Every channel passes these.


def levelled(spectra: Frames) -> Frames:
    """With a mean power of 1."""
    spectra = spectra - spectra.max()
    return np.asarray(spectra - np.log(np.exp(spectra).mean()))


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
        hops = np.zeros((n_frames + width // HOP, HOP), np.float32)
        for k, start in enumerate(range(0, width, HOP)):  # Overlap and add.
            hops[k : k + n_frames, : width - start] += frames[:, start : start + HOP]
        samples = hops.ravel()[: len(samples)]
    return samples


def imitate(excerpts: Samples, target: Frames, front_end: FrontEnd) -> Frames:
    """The log spectra that each row of samples would have in the channel of the `target` spectra.

    A voice's own average spectrum cannot be told from its microphone's, so it is copied too.
    """
    n_frames = (excerpts.shape[1] - front_end.window) // HOP + 1
    n = HOP * fft.next_fast_len(-(-excerpts.shape[1] // HOP), real=True)

    def analyse(rows: Samples) -> Frames:
        """In one call, which leaves out the frames that lie across two rows."""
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


def _clipped(samples: Samples) -> Samples:
    return samples.clip(-samples.std(), samples.std())


def _telephone_band(samples: Samples) -> Samples:
    hertz = fft.rfftfreq(n := fft.next_fast_len(len(samples), real=True), 1 / RATE)
    passed = fft.rfft(samples, n) * ((hertz > 300) & (hertz < 3400))
    return np.asarray(fft.irfft(passed, n)[: len(samples)])


def _coded(samples: Samples, format: str, subtype: str) -> Samples:
    """At about the codec's lowest bit rate."""
    file, scaled = io.BytesIO(), samples / abs(samples).max()
    soundfile.write(file, scaled, RATE, subtype, format=format, compression_level=0.99)
    file.seek(0)
    return np.resize(pycasp.load_audio(file, RATE), len(samples))


def _encoded(samples: Samples, format: str, codec: str, bit_rate: int, delay: int = 0) -> Samples:
    """By FFmpeg, which has AAC and a quick Opus. The codec puts `delay` samples in front."""
    import av

    file = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(samples[None] / abs(samples).max(), "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file, "w", format=format) as container:
        options = {"compression_level": "2"}
        stream: Any = container.add_stream(codec, RATE, options, layout="mono", bit_rate=bit_rate)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return np.resize(pycasp.load_audio(file, RATE)[delay:], len(samples))


_mp3 = functools.partial(_coded, format="MP3", subtype="MPEG_LAYER_III")
DISTORTIONS: tuple[Distortion, ...] = (
    _clipped,
    _telephone_band,
    _mp3,
    functools.partial(_coded, format="OGG", subtype="OPUS"),
)
"""The common harms that move a speaker network's embeddings most."""
NONLINEAR: tuple[Distortion, ...] = (
    _clipped,
    _mp3,
    functools.partial(_encoded, format="ogg", codec="libopus", bit_rate=7000),
    functools.partial(_encoded, format="adts", codec="aac", bit_rate=12_000, delay=1024),
)
"""The common ones that `imitate` cannot copy."""


def _speech_and_noise(spectra: Frames) -> tuple[Frames, Frames]:
    """The mean power of each in every filter."""
    power, loudness = np.exp(spectra), spectra.mean(axis=1)
    total, noise = power.mean(axis=0), power[loudness <= np.quantile(loudness, QUIET_SHARE)].mean(0)
    return np.maximum(total - noise, MIN_SPEECH_SHARE * total), noise


def _octave_weights(spectra: Frames, hertz: Frames) -> Frames:
    """(filters, octaves): sums in which the filters have equal shares."""
    inside = np.column_stack([(low < hertz) & (hertz <= high) for low, high in _OCTAVES])
    return np.asarray(inside / np.exp(spectra).mean(axis=0)[:, None])


def _asymmetry(spectra: Frames, weights: Frames) -> float:
    """How fast the level falls at its fastest, against how fast it rises. A room slows the fall."""
    levels = np.log(np.exp(spectra) @ weights)
    fall, rise = np.quantile(levels[_DECAY_FRAMES:] - levels[:-_DECAY_FRAMES], [0.05, 0.95])
    return float(-fall / max(rise, 1e-3))


def _room(seconds: float) -> Samples:
    """A response of energy 1 that falls 60 dB in this time. At 0.5 s, half of it is echoes."""
    length = round(seconds * RATE) + 2
    response = _white_noise(length) * np.logspace(0, -3, length, dtype=np.float32)
    response *= (seconds / 0.5) ** 0.75 / np.linalg.norm(response)
    response[0] = 1
    return np.asarray(response / np.linalg.norm(response))


def _white_noise(length: int) -> Samples:
    return np.random.default_rng(0).standard_normal(length, np.float32)


# JOINED from cohort.py:
# The cohort: excerpts of the background that stand for strangers, in any channel.

MAX_CHANNELS = 4  # Of one speaker. Each is fitted on a share of the cohort.


class Cohort:
    """Up to `size` excerpts of `n_frames` each, from as many of the voices as possible.

    Its methods give log spectra, of shape (excerpts, frames, filters).
    """

    def __init__(
        self, voices: Sequence[Voice], front_end: FrontEnd, size: int, n_frames: int
    ) -> None:
        self._front_end, self._n_frames = front_end, n_frames
        chosen = spread(range(len(voices)), size)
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
        """What `stored` becomes on its way through samples. Compare the others with this."""
        return self.distorted(lambda samples: samples)

    def distorted(self, distortion: Callable[[Samples], Samples]) -> Frames:
        return self._front_end.of_samples(distortion(self._samples)).reshape(self.stored.shape)

    def like(self, clips: Sequence[Voice]) -> Frames:
        """In the channels of these clips, each with about its share of the excerpts."""
        ends = np.cumsum([seconds_in(clip) for clip in clips])
        chosen = ends.searchsorted((np.arange(MAX_CHANNELS) + 0.5) / MAX_CHANNELS * ends[-1])
        clip_of_excerpt = chosen[np.arange(len(self.owners)) * MAX_CHANNELS // len(self.owners)]
        step = self._n_frames * HOP
        rows = sliding_window_view(self._samples, step + self._front_end.window - HOP)[::step]
        parts = [
            imitate(rows[clip_of_excerpt == k], self._front_end.of_voice(clips[k]), self._front_end)
            for k in np.unique(clip_of_excerpt)
        ]
        return np.concatenate(parts)

    @functools.cached_property
    def _samples(self) -> Samples:
        return synthesise(np.concatenate(self.stored), self._front_end)

    def _excerpts(self, voice: Voice, limit: int) -> list[Frames]:
        """A voice that says too little is repeated."""
        spectra, n = self._front_end.of_voice(voice), self._n_frames
        first, count = len(spectra) % n // 2, max(len(spectra) // n, 1)
        starts = spread(range(first * (len(spectra) > n), len(spectra), n)[:count], limit)
        return [levelled(np.resize(spectra[k:], (n, spectra.shape[1]))) for k in starts]
