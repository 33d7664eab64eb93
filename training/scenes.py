"""Random mixtures of speech, music and noise, in random rooms and through random microphones."""

import numpy as np
from corpus import RATE, Corpus, Samples
from numpy.typing import NDArray
from scipy import fft, ndimage

from pycasp_apps.speech.detector import relative_steps
from pycasp_apps.speech.frames import Frames, log_spectra
from pycasp_apps.speech.simulation import room_response

HOP, WINDOW = 160, 480
N_FRAMES = 1200
LENGTH = (N_FRAMES - 1) * HOP + WINDOW
_N_FFT = 204_800  # Leaves room for an echo.
_HERTZ = fft.rfftfreq(_N_FFT, 1 / RATE).astype(np.float32)
_PLACES = np.log1p(_HERTZ / 100) / np.log1p(RATE / 200)  # From 0 to 1, much as the ear hears.


class RandomSounds:
    """What scenes and meetings both draw at random."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._corpus, self._rng = corpus, np.random.default_rng(seed)

    def _recording(self, kind: str) -> Samples:
        weights = np.array([weight for weight, _ in self._corpus[kind]])
        _, clips = self._corpus[kind][self._rng.choice(len(weights), p=weights / weights.sum())]
        return clips[self._rng.integers(len(clips))]

    def _colour(self, decibels: float) -> Samples:
        """A gain for each frequency: a slope, with hills and dips of about this size."""
        knots = np.linspace(0, 1, self._rng.integers(3, 14))
        gains = self._rng.normal(size=len(knots)) * self._rng.random()
        gains += knots * self._rng.normal(-1.5, 2)
        return np.exp(
            np.interp(_PLACES, knots, (gains - gains.mean()) * decibels / 8.686), dtype="f4"
        )

    def _microphone(self) -> Samples:
        gains = self._colour(5)
        if self._chance(0.35):
            gains /= 1 + (self._rng.uniform(80, 350) / (_HERTZ + 1)) ** 4
        if self._chance(0.3):
            edge = self._rng.choice([3400, 3800, 4000, 5500, 7000]).item()
            gains /= 1 + np.exp(((_HERTZ - edge) / self._rng.uniform(20, 150)).clip(-20, 20))
        return gains

    def _gain(self, least_decibels: float, most_decibels: float) -> float:
        return 10 ** (self._rng.uniform(least_decibels, most_decibels) / 20)

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability


class Scenes(RandomSounds):
    def __init__(self, corpus: Corpus, seed: int) -> None:
        super().__init__(corpus, seed)
        self._white = self._rng.standard_normal(50 * LENGTH, np.float32)
        self._noises = [self._filtered(self._hiss(LENGTH), self._colour(12)) for _ in range(300)]

    def draw(self) -> tuple[Frames, NDArray[np.bool_]]:
        """The network's input, and (frames, 2): whether there is speech, and it is the loudest."""
        voices, speaking = self._voices()
        microphone = self._microphone()
        voices = self._filtered(voices, microphone * self._room(0.5))
        rest = self._filtered(self._background(), microphone * self._room(0.3))
        # What a recorder adds after the microphone: hiss, or the rounding of a telephone's samples.
        if self._chance(0.7):
            rest += self._hiss(LENGTH) * (voices + rest).std() * self._gain(-75, -30)
        if self._chance(0.04):  # As after editing or a noise gate.
            rest[:] = 0
        mixture, speech, other = (log_spectra(x, RATE) for x in (voices + rest, voices, rest))
        is_loudest = np.exp(speech).sum(axis=1) > np.exp(other).sum(axis=1)
        is_loudest &= (speech > other).mean(axis=1) > 0.25
        return relative_steps(mixture)[0], np.column_stack([speaking, speaking & is_loudest])

    def _voices(self) -> tuple[Samples, NDArray[np.bool_]]:
        """Utterances with a level of about 1, some overlapping, and the frames that they fill."""
        voices, speaking = np.zeros(LENGTH, np.float32), np.zeros(N_FRAMES, bool)
        if self._chance(0.27):
            return voices, speaking
        pause, spread = self._rng.choice([30, 100, 300, 600]), self._rng.choice([3, 10, 22])
        first = int(self._rng.exponential(pause)) - 50
        while (first := max(first, 0)) < N_FRAMES - 10:
            clip = self._clip("speech", 0.82, 1.15)
            clip = clip[: min(round(self._rng.uniform(0.4, 9) * RATE), LENGTH - first * HOP)]
            if len(clip) < 2 * WINDOW:
                continue
            level, mask = speech_in(clip)
            voices[first * HOP :][: len(clip)] += clip * (self._gain(-spread, 0) / level)
            speaking[first:][: len(mask)] |= mask
            overlap = self._rng.uniform(0, 0.8) if self._chance(0.15) else 0
            first += (
                int(len(mask) * (1 - overlap) + (not overlap) * self._rng.exponential(pause)) + 1
            )
        return voices, speaking

    def _background(self) -> Samples:
        sound = self._noise() * self._gain(-60, -10)
        if self._chance(0.15):
            sound += self._noise() * self._envelope(LENGTH, 0.3, 8) * self._gain(-40, -8)
        if self._chance(0.1):
            sound += self._tone(LENGTH, 45, 130, 0) * self._gain(-50, -15)
        for _ in range(self._rng.choice(3, p=[0.55, 0.35, 0.1])):
            music = np.resize(self._clip("music", 0.6, 1.6), LENGTH)
            if self._chance(0.2):
                music = self._melody()
            start, stop = np.sort(self._rng.uniform(-1, 2, 2).clip(0, 1) * LENGTH).astype(int)
            span = slice(start, stop) if self._chance(0.4) else slice(None)
            sound[span] += music[span] * (self._gain(-32, -5) / (music.std() + 1e-6))
        for _ in range(self._rng.poisson(self._rng.choice([0, 2, 5, 12]))):
            event = self._event()
            place = sound[self._rng.integers(LENGTH) :][: len(event)]
            place += event[: len(place)] * (self._gain(-32, 8) / (np.abs(event).max() + 1e-6) * 3)
        return sound

    def _event(self) -> Samples:
        """A recorded effect, or something like a breath, a rustle, a knock or a cry."""
        if self._chance(0.55):
            return self._clip("effect", 0.5, 1.8)
        length = round(RATE * 10 ** self._rng.uniform(-1.4, 0.3))
        rise, fall = 10 ** self._rng.uniform(-1.3, 0.3), self._rng.uniform(0.5, 6)
        ramp = np.linspace(0, 1, length, dtype=np.float32)
        shape = ramp**rise * (1 - ramp) ** fall
        if self._chance(0.2):
            return self._tone(length, 330, 1500, 0.15) * shape
        return self._noise()[:length] * shape * self._envelope(length, 3, 80)

    def _melody(self) -> Samples:
        """Notes of one made-up instrument, which have a voice's harmonics but hold their pitch."""
        beat = round(RATE * 10 ** self._rng.uniform(-1, -0.3))
        lengths = beat * self._rng.choice([1, 1, 1, 2, 2, 3, 4], LENGTH // beat + 1)
        lengths = lengths[: lengths.cumsum().searchsorted(LENGTH) + 1]
        semitones = self._rng.integers(-7, 8, len(lengths)) + self._rng.uniform(0, 36)
        gains = self._rng.uniform(0.4, 1, len(lengths)) * (self._rng.random(len(lengths)) > 0.15)
        hertz, gains, onsets = (
            each.astype("f4").repeat(lengths)[:LENGTH]
            for each in (90 * 2 ** (semitones / 12), gains, lengths.cumsum() - lengths)
        )
        age = (np.arange(LENGTH, dtype="f4") - onsets) / RATE
        hertz *= 1 + np.sin(age * self._rng.uniform(25, 45)) * self._gain(-60, -32)
        places = (np.cumsum(hertz, dtype=float) * (4096 / RATE)).astype(int) % 4096
        harmonics = self._rng.normal(size=min(int(RATE / 2 / hertz.max()), 40))
        harmonics /= np.arange(1, len(harmonics) + 1) ** self._rng.uniform(0.3, 1.5)
        wave = fft.irfft(np.append(0, harmonics), 4096).astype("f4")
        attack, decay = 10 ** self._rng.uniform(1, 2.7), 10 ** self._rng.uniform(-0.5, 1.3)
        notes = wave[places] * gains * (age * attack).clip(max=1) * np.exp(-age * decay)
        return self._filtered(notes, self._colour(10))

    def _clip(self, kind: str, slowest: float, fastest: float) -> Samples:
        """Part of a recording, at another speed and so at another pitch."""
        clip = self._recording(kind)
        spare = len(clip) - (4 * RATE if kind == "speech" else LENGTH)
        clip = clip[self._rng.integers(max(spare, 1)) :][:LENGTH]
        if self._chance(0.3):
            return clip
        speed = np.exp(self._rng.uniform(np.log(slowest), np.log(fastest)))
        before = fft.next_fast_len(len(clip), True)
        return fft.irfft(fft.rfft(clip, before), fft.next_fast_len(int(before / speed), True))

    def _noise(self) -> Samples:
        noise = self._noises[self._rng.integers(len(self._noises))]
        return np.roll(noise, self._rng.integers(LENGTH)) / noise.std()

    def _hiss(self, length: int) -> Samples:
        return self._white[self._rng.integers(len(self._white) - length) :][:length]

    def _tone(self, length: int, lowest: float, highest: float, waver: float) -> Samples:
        bends = self._curve(length, 2 + 5 * length // RATE) * waver * self._rng.random()
        cycles = np.cumsum(self._rng.uniform(lowest, highest) * np.exp(bends), dtype=float) / RATE
        angles = (cycles % 1 * 2 * np.pi).astype(np.float32)
        return sum(np.sin(k * angles) * self._gain(-25, 0) for k in range(1, 8))

    def _envelope(self, length: int, slowest: float, fastest: float) -> Samples:
        n_points = 2 + int(self._rng.uniform(slowest, fastest) * length / RATE)
        envelope = np.exp(self._curve(length, n_points) * self._rng.uniform(0, 1.3))
        return envelope / np.sqrt(np.mean(envelope**2))

    def _curve(self, length: int, n_points: int) -> Samples:
        places = np.linspace(0, n_points - 1, length)
        return np.interp(places, range(n_points), self._rng.normal(size=n_points)).astype("f4")

    def _room(self, chance: float) -> NDArray[np.complex64] | float:
        if not self._chance(chance):
            return 1.0
        noise = self._hiss(round(self._rng.uniform(0.15, 0.9) * RATE))
        echo = room_response(noise, self._gain(-15, 8))
        return fft.rfft(echo / np.linalg.norm(echo), _N_FFT)

    def _filtered(self, samples: Samples, gains: NDArray[np.inexact]) -> Samples:
        return fft.irfft(fft.rfft(samples, _N_FFT) * gains)[:LENGTH]


def speech_in(clip: Samples) -> tuple[float, NDArray[np.bool_]]:
    """The level of a clean utterance, and its frames of speech, judged by loudness.

    A weak sound counts only beside a strong one, which leaves out breaths. Short gaps count too.
    """
    hops = clip[: len(clip) // HOP * HOP].reshape(-1, HOP)
    power = np.convolve(hops.var(axis=1), np.full(3, 1 / 3), "valid") + 1e-12
    quiet, loud = np.percentile(power, [5, 95])
    near_strong = ndimage.maximum_filter1d(power > loud / 100, 31)
    mask = near_strong & (power > max(loud / 3000, min(3 * quiet, loud / 100)))
    return float(np.sqrt(loud / 3)), ndimage.binary_closing(np.pad(mask, 25), np.ones(25))[25:-25]
