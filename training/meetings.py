"""Simulated meetings: who talks when, in which voice and mood, and how they were recorded."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import parselmouth
from corpus import RATE, Samples
from parselmouth.praat import call
from scenes import HOP, RandomSounds, speech_in
from scipy import fft, signal

import pycasp
from pycasp import Turn
from pycasp_apps.speech.frames import Mask
from pycasp_apps.speech.simulation import encode, room_response, telephone_band

CONDITIONS = {
    "room": 0.6,
    "moving about": 0.3,
    "telephone": 0.2,
    "codec": 0.3,
    "change of channel": 0.25,
    "echo": 0.1,
    "music": 0.12,
    "laughs and knocks": 0.3,
    "whispering": 0.12,
    "raised voices": 0.35,
}
"""The share of the training meetings that has each."""
CHANNELS = ("room", "microphone", "telephone", "codec", "hiss", "hum", "clipping")


class Voice(NamedTuple):
    """One person's speech, with a level of about 1 and no long pauses."""

    samples: Samples
    speaking: Mask
    """For each hop of the samples."""

    @classmethod
    def of(cls, clips: Sequence[Samples]) -> "Voice":
        parts, masks = [], []
        for clip in clips:
            level, mask = speech_in(np.pad(clip, 2 * HOP))
            if mask.any():
                first, last = np.flatnonzero(mask)[[0, -1]]
                hops = slice(max(first - 3, 0), min(last + 4, len(clip) // HOP))
                parts.append(clip[hops.start * HOP : hops.stop * HOP] / level)
                masks.append(mask[hops])
        return cls(np.concatenate(parts), np.concatenate(masks))

    def at_speed(self, percent: int) -> "Voice":
        """A few percent make the same person livelier or calmer. More make someone else."""
        samples = signal.resample_poly(self.samples, 100, percent)
        hops = np.arange(len(samples) // HOP)
        return Voice(samples[: len(hops) * HOP], self.speaking[hops * percent // 100])

    def excerpt(self, start: int, n_frames: int) -> "Voice":
        """It starts again from the beginning if it runs out."""
        hops = np.arange(start, start + n_frames) % len(self.speaking)
        return Voice(self.samples.reshape(-1, HOP)[hops].ravel(), self.speaking[hops])


class Meeting(NamedTuple):
    samples: Samples
    speaking: Mask
    """(people, frames)."""


class Meetings(RandomSounds):
    def turns(self) -> list[Turn]:
        """Made-up turn-taking, from a monologue to an argument, with guests who speak once."""
        rng = self._rng
        n_people = rng.choice(
            np.arange(1, 11), p=np.array([10, 28, 16, 16, 9, 7, 5, 4, 3, 2]) / 100
        )
        seconds = min(np.exp(rng.uniform(np.log(25), np.log(200))) * n_people**0.35, 420)
        shares = rng.dirichlet(np.full(n_people, rng.choice([0.7, 2, 6])))
        usual, pause = np.exp(rng.uniform(np.log(1.5), np.log(10))), rng.choice([0.15, 0.4, 1])
        interruptions, guests = rng.choice([0, 0.15, 0.35, 0.6]), rng.choice([0, 0, 0, 0.05, 0.3])
        answers = rng.choice([0, 0, 0.15, 0.5])  # The share of the turns that are a single word.

        turns, time, person, n_guests = [], rng.uniform(0, 2), -1, 0
        while time < seconds:
            others = shares * np.where(np.arange(n_people) == person, 0.05, 1) + 1e-9
            person = rng.choice(n_people, p=others / others.sum())
            name, length = str(person), np.clip(usual * rng.lognormal(0, 0.9), 0.4, 30)
            length = rng.uniform(0.45, 0.9) if person % 2 and self._chance(answers) else length
            if turns and n_guests < 7 and self._chance(guests):
                name, length, n_guests = f"guest {n_guests}", rng.uniform(2, 8), n_guests + 1
            turns.append(Turn(time, time + length, name))
            for _ in range(rng.poisson(interruptions * length / 5) * (n_people > 1)):
                start, who = rng.uniform(time, time + length), rng.choice(n_people, p=shares)
                if str(who) != name:
                    turns.append(Turn(start, start + min(rng.lognormal(0, 0.8) + 0.1, 8), str(who)))
            overlap = min(rng.exponential(1.2), length / 2) * self._chance(interruptions)
            time += length - overlap + (not overlap) * rng.exponential(pause)
        return sorted(turns)

    def conditions(self) -> set[str]:
        return {name for name, share in CONDITIONS.items() if self._chance(share)}

    def simulate(
        self, turns: Sequence[Turn], voices: dict[str, Voice], conditions: Collection[str]
    ) -> Meeting:
        """`voices` has a voice for each speaker in the turns. `conditions` are of `CONDITIONS`."""
        rng, n_frames = self._rng, round(100 * max(turn.end for turn in turns)) + 100
        reverberation = rng.uniform(0.15, 0.8) if "room" in conditions else None
        echoed = turns[rng.integers(len(turns))].speaker if "echo" in conditions else None
        mix = np.zeros(n_frames * HOP, np.float32)
        speaking = np.zeros((len(voices), n_frames), bool)
        for row, (name, voice) in zip(speaking, voices.items(), strict=True):
            own = [turn for turn in turns if turn.speaker == name]
            track = self._track(own, voice, row, reverberation, conditions)
            mix += track
            if name == echoed:
                delay = round(rng.uniform(0.08, 0.5) * RATE)
                returned = self._through(track, self._equaliser()) if self._chance(0.5) else track
                mix[delay:] += returned[:-delay] * self._gain(-12, -1)

        level = float(np.sqrt(np.mean(mix.reshape(-1, HOP)[speaking.any(axis=0)] ** 2)))
        mix += self._background(len(mix), conditions) * level
        if "change of channel" in conditions:
            start, stop = np.sort(rng.uniform(-0.5, 1.5, 2).clip(0, 1) * len(mix)).astype(int)
            part = slice(start, stop) if 0.1 < (stop - start) / len(mix) < 0.9 else None
            part = part or slice(round(rng.uniform(0.25, 0.75) * len(mix)), None)
            mix[part] = self.spoiled(mix[part], rng.choice(CHANNELS))
        for channel in ("telephone", "codec"):
            mix = self.spoiled(mix, channel) if channel in conditions else mix
        return Meeting((0.9 / abs(mix).max() * mix).astype(np.float32), speaking)

    def spoiled(self, samples: Samples, channel: str) -> Samples:
        """The samples after one of the `CHANNELS`."""
        rng, level = self._rng, samples.std()
        if channel == "room":
            return self._through(samples, self._seat(rng.uniform(0.2, 0.8)))
        if channel == "microphone":
            return self._through(samples, self._equaliser())
        if channel == "telephone":
            return telephone_band(samples)
        if channel == "hiss":
            return samples + self._noise(len(samples), 3) * level * self._gain(-22, -6)
        if channel == "hum":
            angles = 2 * np.pi * np.arange(RATE // 10) / RATE * rng.choice([50, 60])
            hum = sum(np.sin(k * angles) * self._gain(-15, 0) / k for k in range(1, 12))
            return samples + np.resize(hum / hum.std(), len(samples)) * level * self._gain(-15, 0)
        if channel == "clipping":
            return samples.clip(-(limit := level * rng.uniform(0.5, 2.5)), limit)
        peak, bit_rate = abs(samples).max() / 0.9, int(rng.choice([8000, 16_000, 32_000]))
        format, codec = ("ogg", "libopus") if self._chance(0.5) else ("mp3", "libmp3lame")
        decoded = pycasp.load_audio(encode(samples / peak, format, codec, bit_rate, 2), RATE)
        return np.resize(decoded, len(samples)) * peak

    def whispered(self, samples: Samples) -> Samples:
        """The vocal tract's filter, by linear prediction, with noise in place of the voice."""
        sound, order = parselmouth.Sound(samples, RATE), int(self._rng.integers(12, 23))
        tract = call(sound, "To LPC (autocorrelation)", order, 0.025, 0.01, 50)
        breath = parselmouth.Sound(self._rng.standard_normal(len(samples)), RATE)
        whisper = call([breath, tract], "Filter", "yes").values[0]
        whisper = signal.lfilter([1], [1, -self._rng.uniform(0, 0.95)], np.nan_to_num(whisper))
        return _as_loud_as(samples, whisper) * self._gain(-12, 0)

    def raised(self, samples: Samples, effort: float) -> Samples:
        """With an effort of 1, the pitch is an octave higher, and the formants and treble rise."""
        sound = parselmouth.Sound(samples, RATE)
        pitch = sound.to_pitch(0.01, 60, 500)
        if np.isnan(hertz := call(pitch, "Get quantile", 0, 0, 0.5, "Hertz")):
            return samples
        formants = 1 + effort * self._rng.uniform(0, 0.1)
        # Praat may never return if the range of the pitch, the next to last figure, is widened.
        higher = call([sound, pitch], "Change gender", formants, hertz * 2**effort, 1, 1)
        brighter = signal.lfilter([1, -effort * self._rng.uniform(0.3, 0.95)], 1, higher.values[0])
        return _as_loud_as(samples, np.resize(brighter, len(samples))) * 2**effort

    def _track(
        self,
        turns: list[Turn],
        voice: Voice,
        speaking: Mask,
        reverberation: float | None,
        conditions: Collection[str],
    ) -> Samples:
        """One person, as the microphone hears them. This also fills in `speaking`."""
        rng, track = self._rng, np.zeros(len(speaking) * HOP, np.float32)
        seats = [self._equaliser() if reverberation is None else self._seat(reverberation)]
        if "moving about" in conditions:
            seats += [self._seat(reverberation or 0.2) for _ in range(2)]
        moods = [
            x for x in ("whispering", "raised voices") if x in conditions and self._chance(0.5)
        ]
        share, effort, liveliness = rng.uniform(0.1, 0.5), rng.uniform(0.15, 1), rng.integers(5)
        place, gain = rng.integers(len(voice.speaking)), self._gain(-10, 0)
        word, habit = rng.choice(np.flatnonzero(voice.speaking)), rng.choice([0, 0.9])
        for start, end, _ in turns:
            first, n_frames = round(100 * start), max(round(100 * (end - start)), 2)
            speed = 100 + rng.integers(-liveliness, liveliness + 1)
            is_habit = n_frames < 90 and self._chance(habit)  # Such as "yes", again and again.
            said = voice.excerpt(word if is_habit else place, n_frames * speed // 100 + 2)
            said = said.at_speed(speed)
            samples, place = said.samples[: n_frames * HOP], place + len(said.speaking)
            if moods and n_frames > 30 and self._chance(share):
                is_whisper = rng.choice(moods) == "whispering"
                samples = self.whispered(samples) if is_whisper else self.raised(samples, effort)
            faded = samples * signal.windows.tukey(len(samples), 2 * HOP / len(samples))
            heard = signal.fftconvolve(faded.astype(np.float32), seats[rng.integers(len(seats))])
            heard = heard[: len(track) - first * HOP] * gain * self._gain(-liveliness, liveliness)
            track[first * HOP :][: len(heard)] += heard
            speaking[first:][:n_frames] |= said.speaking[:n_frames]
        return track

    def _background(self, length: int, conditions: Collection[str]) -> Samples:
        """Noise, music and other sounds, for speech with a level of 1."""
        sound = self._noise(length, 8) * self._gain(-45, -10)
        if "music" in conditions:
            music = np.resize(self._recording("music"), length)
            start, stop = np.sort(self._rng.uniform(-1, 2, 2).clip(0, 1) * length).astype(int)
            span = slice(start, stop) if self._chance(0.5) else slice(None)
            sound[span] += music[span] * (self._gain(-22, -6) / music.std())
        for _ in range(self._rng.poisson(length / RATE / 20) * ("laughs and knocks" in conditions)):
            event = self._recording("effect")[: 4 * RATE]
            event = signal.resample_poly(event, 20, self._rng.integers(16, 25))
            place = sound[self._rng.integers(length) :][: len(event)]
            place += event[: len(place)] * (self._gain(-12, 3) / event.std())
        return sound

    def _seat(self, reverberation: float) -> Samples:
        """The impulse response of a place in a room, near the microphone or far from it."""
        noise = self._rng.standard_normal(round(reverberation * RATE), np.float32)
        dull = signal.lfilter([1], [1, -self._rng.uniform(0, 0.8)], noise).astype(np.float32)
        response = room_response(dull, self._gain(-14, 5))
        return response / np.linalg.norm(response)

    def _equaliser(self) -> Samples:
        return _response(self._microphone())

    def _noise(self, length: int, decibels: float) -> Samples:
        white = self._rng.standard_normal(length, np.float32)
        return self._through(white, _response(self._colour(decibels)))

    @staticmethod
    def _through(samples: Samples, response: Samples) -> Samples:
        return _as_loud_as(samples, signal.oaconvolve(samples, response)[: len(samples)])


def _response(gains: Samples) -> Samples:
    """A short filter with these gains, which `RandomSounds` gives at many frequencies."""
    response = np.roll(fft.irfft(gains[:: len(gains) // 128]), 128) * np.hanning(256)
    return (response / np.linalg.norm(response)).astype(np.float32)


def _as_loud_as(model: Samples, samples: Samples) -> Samples:
    return (samples * (model.std() / (samples.std() + 1e-9))).astype(np.float32)
