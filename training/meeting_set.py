"""The training set of the clustering model: simulated meetings, as the networks hear them."""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import corpus
import numpy as np
from corpus import RATE
from meetings import Meetings, Voice

from pycasp_apps.common.numerics import unit
from pycasp_apps.speech import embeddings, neural
from pycasp_apps.speech.frames import Frames, Mask
from pycasp_apps.speech.methods import Options, load_models

SPEEDS = (88, 94, 100, 106, 112)  # In percent. Each gives a person another voice.
MAX_VOICE_FRAMES = 60_000


class Role(NamedTuple):
    """Who plays a speaker in a meeting, and with which frames of their speech."""

    person: int
    speed: int
    start: int
    n_frames: int


class Heard(NamedTuple):
    audio: neural.Analysis
    speaking: Mask
    """(people, frames): the truth."""
    conditions: set[str]


class MeetingSet:
    """Each number gives the same meeting every time. What is slow to make is kept in `packages`."""

    def __init__(self, packages: Path, readers: Path) -> None:
        self._packages, self._readers = packages, readers
        self.models = load_models(required=True)

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self._packages / "meetings" / f"{name}.pickle").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(".partial")).write_bytes(pickle.dumps(make()))
            partial.rename(path)
        return pickle.loads(path.read_bytes())

    @functools.cached_property
    def people(self) -> list[Voice]:
        def make() -> list[Voice]:
            paths = [self._readers.parent / line for line in self._readers.read_text().split()]
            folders = sorted({path.parent for path in paths})
            files = [[path for path in paths if path.parent == folder] for folder in folders]
            files += [corpus.files(self._packages, part)[:400] for part in corpus.PEOPLE]
            voices = (Voice.of(corpus.clips(own)) for own in files)
            return [x.excerpt(0, min(len(x.speaking), MAX_VOICE_FRAMES)) for x in voices]

        return self.kept("people", make)

    @functools.cached_property
    def sounds(self) -> corpus.Corpus:
        return self.kept("sounds", lambda: corpus.load(self._packages, corpus.MEETING_SOUNDS))

    @functools.cached_property
    def voiceprints(self) -> Frames:
        """(people, speeds, dimensions)."""

        def voiceprint(voice: Voice) -> Frames:
            return unit(self.embedded(voice.samples).sum(axis=0))

        excerpts = (person.excerpt(0, 1000) for person in self.people)
        rows = ([voiceprint(each.at_speed(speed)) for speed in SPEEDS] for each in excerpts)
        return self.kept("voiceprints", lambda: np.array(list(rows)))

    def embedded(self, samples: corpus.Samples) -> Frames:
        """An embedding of every two seconds."""
        banks = embeddings.filter_banks(samples.astype(np.float32))
        pieces = np.array_split(np.arange(len(banks)), round(len(banks) / 200))
        return embeddings.embed_pieces(banks, pieces, self.models.speaker)

    def heard(self, number: int) -> Heard:
        def make() -> Heard:
            meetings = Meetings(self.sounds, number)
            turns, conditions = meetings.turns(), meetings.conditions()
            voices = {name: self._voice(role) for name, role in self.cast(number).items()}
            samples, speaking = meetings.simulate(turns, voices, conditions)
            audio = neural.analyse(samples, RATE, Options(models=self.models))
            return Heard(audio, speaking[:, 1 : 1 + len(audio)], conditions)

        return self.kept(str(number), make)

    def pieces(self, number: int) -> neural.Pieces:
        def make() -> neural.Pieces:
            # These meetings are short, and must also teach the long pieces of long recordings.
            longest = np.random.default_rng([number, 2]).uniform(100, 400)
            longest = int(np.clip(longest, *neural.MAX_PIECE))
            return neural.embedded_pieces(self.heard(number).audio, self.models.speaker, longest)

        return self.kept(f"{number} pieces", make)

    def cast(self, number: int) -> dict[str, Role]:
        """Voices that seldom run out. In most meetings, they are chosen to be alike."""
        turns, rng = Meetings({}, number).turns(), np.random.default_rng([number, 1])
        needs = dict.fromkeys((turn.speaker for turn in turns), 0)
        for start, end, speaker in turns:
            needs[speaker] += round(100 * (end - start))
        lengths = np.array([len(person.speaking) for person in self.people])
        is_free, alike = np.ones(len(lengths), bool), np.ones(self.voiceprints.shape[:2])
        roles, sharpness = {}, rng.choice([0, 6, 12])
        for speaker, need in sorted(needs.items(), key=lambda item: -item[1]):
            odds = alike * (is_free * (lengths / need).clip(max=1) ** 6)[:, None]
            person, speed = divmod(rng.choice(odds.size, p=odds.ravel() / odds.sum()), len(SPEEDS))
            n_frames = min(need * 5 // 4 + 200, lengths[person])
            roles[speaker] = Role(person, SPEEDS[speed], rng.integers(lengths[person]), n_frames)
            is_free[person] = False
            cosines = self.voiceprints @ self.voiceprints[person, speed]
            alike = np.maximum(alike, np.exp(sharpness * cosines))
        return roles

    def _voice(self, role: Role) -> Voice:
        return self.people[role.person].excerpt(role.start, role.n_frames).at_speed(role.speed)
