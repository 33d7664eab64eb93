"""Tracks of speech alone, of music alone and of other sound alone, for the separator to unmix."""

import numpy as np
from corpus import RATE, Samples
from scenes import LENGTH, Scenes
from scipy import fft


class Tracks(Scenes):
    def track(self, kind: str) -> Samples:
        """In a room, perhaps. `kind` is speech, music, effect or yelps."""
        makers = {"speech": self._talk, "music": self._music, "effect": self._effects}
        sound, room = makers.get(kind, self._yelps)(), self._room(0.2 if kind == "music" else 0.45)
        return sound if isinstance(room, float) else self._filtered(sound, room)

    def effect(self) -> Samples:
        """One that was recorded, over and over."""
        event = self._recorded()[: 5 * RATE]
        return np.resize(np.pad(event, (0, self._rng.integers(RATE))), LENGTH)

    def _talk(self) -> Samples:
        sound, place = np.zeros(LENGTH, np.float32), 0
        pause, spread = self._rng.choice([0.03, 0.1, 0.3, 1]), self._rng.choice([2, 6, 14])
        while place < LENGTH:
            clip = self._clip("speech", 0.8, 1.2)[: round(self._rng.uniform(1, 8) * RATE)]
            loud = np.flatnonzero(abs(clip) >= abs(clip).max() / 30)
            clip = clip[max(loud[0] - 800, 0) : loud[-1] + 1600]
            own = sound[place:][: len(clip)]
            own += clip[: len(own)] * (self._gain(-spread, 0) / (clip.std() + 1e-6))
            share = self._rng.uniform(0.3, 1) if self._chance(0.1) else 1
            place += round(len(clip) * share + self._rng.exponential(pause) * RATE) + 1
        return sound

    def _music(self) -> Samples:
        if self._chance(0.05):
            return sum(self._melody() for _ in range(3))
        return np.resize(self._clip("music", 0.7, 1.4), LENGTH)

    def _effects(self) -> Samples:
        """One sound that goes on, or one or two that come again and again."""
        if self._chance(0.2):
            steady = self._noise() * self._envelope(LENGTH, 0.2, 3)
            texture = self._rng.choice([self._engine, self._crackle, self._noise])()
            return steady * self._gain(-25, 0) + texture / texture.std() * self._gain(-15, 5)
        sound = np.zeros(LENGTH, np.float32)
        for _ in range(self._rng.integers(1, 3)):
            event = self._rng.choice([self._recorded, self._call, self._event], p=[0.7, 0.2, 0.1])()
            pause, unevenness = 10 ** self._rng.uniform(-1.5, 0.6), self._rng.choice([0, 0.7, 1])
            place = round(self._rng.random() * pause * RATE)
            while place < LENGTH:
                own = sound[place:][: len(event)]
                own += event[: len(own)] * (self._gain(-6, 0) / (abs(event).max() + 1e-6))
                wait = pause * (1 + unevenness * (self._rng.exponential() - 1))
                place += len(event) + round(wait * RATE)
        return sound

    def _yelps(self) -> Samples:
        """One syllable, far too high or too low and often hoarse, in bursts. Recordings of animals
        are few, and without these the separator takes those that it has not met for people."""
        kind = "speech" if self._chance(0.75) else "effect"
        slowest, fastest = (0.45, 0.65) if self._chance(0.15) else (1.4, 3)
        clip = np.resize(self._clip(kind, 1, 1), 3 * RATE) + self._hiss(3 * RATE) * 1e-6
        length = round(RATE * 10 ** self._rng.uniform(-0.8, -0.2))
        first = max(min(int(abs(clip).argmax()) - length // 3, len(clip) - length), 0)
        syllable = clip[first : first + length] / abs(clip).max()
        speed, drive = self._rng.uniform(slowest, fastest), self._gain(-6, 20)
        rise, fall = 10 ** self._rng.uniform(-1.2, -0.2), self._rng.uniform(0.3, 2)
        pause, roughness = 10 ** self._rng.uniform(-1.3, -0.2), self._gain(-30, 0)
        sound, place = np.zeros(LENGTH, np.float32), 0
        while place < LENGTH:
            n = round(len(syllable) / speed * self._rng.uniform(0.88, 1.12))
            yelp = fft.irfft(fft.rfft(syllable), fft.next_fast_len(n, True)) * n / len(syllable)
            yelp = np.tanh(drive * yelp) * (1 + roughness * self._curve(len(yelp), n // 30 + 2))
            ramp = np.linspace(0, 1, len(yelp), dtype=np.float32)
            own = sound[place:][: len(yelp)]
            own += (yelp * ramp**rise * (1 - ramp) ** fall * self._gain(-5, 0))[: len(own)]
            wait = self._rng.exponential(1.5) if self._chance(0.25) else pause
            place += len(yelp) + round(wait * self._rng.uniform(0.7, 1.4) * RATE)
        return sound

    def _recorded(self) -> Samples:
        return self._clip("effect", 0.6, 1.6)

    def _call(self) -> Samples:
        """Like an animal's or an infant's: higher than talk, with an arch to its pitch."""
        length = round(RATE * 10 ** self._rng.uniform(-0.9, 0.4))
        ramp = np.linspace(0, 1, length, dtype=np.float32)
        arch = ramp**10 ** self._rng.uniform(-1.2, 0) * (1 - ramp) ** self._rng.uniform(0.1, 1.5)
        arch /= arch.max()
        bends = (arch - 1) * self._rng.uniform(0, 0.5)
        bends += self._curve(length, 2 + 6 * length // RATE) * self._rng.uniform(0, 0.12)
        bends += self._curve(length, 2 + 60 * length // RATE) * self._rng.uniform(0, 0.03)
        call = self._buzz(10 ** self._rng.uniform(2.58, 3.05) * np.exp(bends))
        call += self._hiss(length) * self._gain(-35, 0)
        resonances = np.exp(self._curve(length // 2 + 1, self._rng.integers(6, 20)))
        resonances *= np.exp(np.linspace(0, -self._rng.uniform(1, 5), len(resonances), dtype="f4"))
        shape = arch * self._envelope(length, 2, 12)
        return fft.irfft(fft.rfft(call) * resonances, length) * shape

    def _engine(self) -> Samples:
        bends = self._curve(LENGTH, self._rng.integers(2, 20)) * self._rng.uniform(0, 0.3)
        bends += self._curve(LENGTH, 600) * self._rng.uniform(0, 0.03)
        pulses = self._buzz(10 ** self._rng.uniform(0.9, 2.4) * np.exp(bends))
        roar = self._noise() * (1 + abs(pulses)) * self._gain(-20, 3)
        return self._filtered(pulses, self._colour(4)) + roar

    def _crackle(self) -> Samples:
        clicks = np.zeros(LENGTH, np.float32)
        places = self._rng.integers(LENGTH, size=round(10 ** self._rng.uniform(1.3, 3.7)))
        clicks[places] = self._rng.standard_t(2, len(places))
        return self._filtered(clicks, self._colour(6))

    def _buzz(self, hertz: Samples) -> Samples:
        """Every harmonic of this changing pitch, equally strong, up to nearly half the rate."""
        angles = (np.cumsum(hertz, dtype=float) / RATE % 1 * np.pi).astype("f4").clip(1e-4, 3.1415)
        order = 2 * int(0.45 * RATE / hertz.max()) + 1
        buzz = np.sin(order * angles) / np.sin(angles) - 1
        return buzz / buzz.std()
