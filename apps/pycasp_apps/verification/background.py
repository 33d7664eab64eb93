"""From unlabelled recordings to the voices that enrolled speakers are told apart from."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage

from pycasp import PyCASPWarning
from pycasp_apps.diarization import diarize
from pycasp_apps.speech import Source
from pycasp_apps.speech.frames import RATE
from pycasp_apps.verification.pieces import (
    MOST_PIECES,
    Piece,
    analyse,
    name_of,
    samples_of,
    seconds_in,
    spread,
)
from pycasp_apps.verification.supervectors import MOST_COMPONENTS, Space, Vectors, unit

N_FOLDS = 4
FEWEST_SECONDS = 30
# With less, a model learns its few voices by heart, and adapting it to one of them moves nothing.
SECONDS_PER_COMPONENT = 10
MOST_PIECES_IN_ALL = 1200  # An hour. It bounds the store's size and the time that enrolling takes.
ONE_VOICE_SECONDS = 20  # A recording with less speech than this is taken to be of one person.
# Between the mean supervectors of two long stretches of speech. Among LibriSpeech readers, with 2
# to 100 in the background, one sitting's came to 0.48 or more, and two people's to 0.37 or less.
SAME_VOICE_COSINE = 0.4

Voice = list[Piece]


@dataclass
class Background:
    voices: list[Voice]
    space: Space
    """Trained on all the voices. Recordings are scored in it."""
    folds: list[Space]
    """Fold f has never heard the voices f, f + len(folds), ..., so they can play strangers."""

    @classmethod
    def train(cls, found: Sequence[Voice]) -> "Background":
        """From the voices of each recording, among which one person may come many times."""
        seconds = sum(map(seconds_in, found))
        if seconds < FEWEST_SECONDS:
            raise ValueError(
                f"The background has {seconds:.0f} s of speech, and needs at least "
                f"{FEWEST_SECONDS} s. Add recordings, of as many people as you can."
            )
        voices = _thinned(_linked(_thinned(found)))
        if len(voices) < 2:
            raise ValueError(
                "The background seems to be all one voice, so there is nobody to tell a speaker "
                "from. Add recordings of other people."
            )
        n_folds, size = min(N_FOLDS, len(voices)), _n_components(voices)
        folds = [
            _space([voice for k, voice in enumerate(voices) if k % n_folds != fold], size)
            for fold in range(n_folds)
        ]
        return cls(voices, _space(voices, size), folds)

    @functools.cached_property
    def owners(self) -> NDArray[np.int64]:
        """Each piece's voice."""
        return np.repeat(np.arange(len(self.voices)), list(map(len, self.voices)))

    @functools.cached_property
    def supervectors(self) -> list[Vectors]:
        """Of all the pieces: in `space`, and then in each fold."""
        pieces = [piece for voice in self.voices for piece in voice]
        return [space.supervectors(pieces) for space in (self.space, *self.folds)]

    def other_than(self, own: Vectors) -> NDArray[np.bool_]:
        """Which pieces are of someone else than the speaker who has these supervectors."""
        rows = self.supervectors[0]
        centres = np.array([rows[self.owners == k].mean(axis=0) for k in range(len(self.voices))])
        cosines = unit(centres) @ unit(own.mean(axis=0))
        if cosines.min() >= SAME_VOICE_COSINE:
            raise ValueError(
                "This speech is like every voice in the background, so there is nobody to tell it "
                "from. Enrol one person's speech, or make a store from more people's recordings."
            )
        return np.asarray(cosines < SAME_VOICE_COSINE)[self.owners]

    def unheard_by(self, fold: int) -> NDArray[np.bool_]:
        return np.asarray(self.owners % len(self.folds) == fold)


def voices_in(source: Source, rate: int | None) -> list[Voice]:
    """The speech of each person in a recording."""
    samples = samples_of(source, rate)
    recording = analyse(samples, RATE)
    if not (whole := recording.pieces()):
        message = f"{name_of(source)} has little or no speech, so it is left out of the background."
        warnings.warn(message, PyCASPWarning, stacklevel=2)
        return []
    if seconds_in(whole) < ONE_VOICE_SECONDS:
        return [whole]
    turns = diarize(samples, rate=RATE, method="hmm")
    labels = dict.fromkeys(turn.speaker for turn in turns)
    return [voice for label in labels if (voice := recording.pieces(recording.alone(turns, label)))]


def _linked(voices: Sequence[Voice]) -> list[Voice]:
    """Joins the voices that are one person's, by average linkage."""
    if len(voices) < 2:
        return list(voices)
    space = _space(voices, _n_components(voices))
    centres = np.array([space.supervectors(voice).mean(axis=0) for voice in voices])
    distances = 1 - unit(centres) @ unit(centres).T
    tree = linkage(distances[np.triu_indices(len(voices), 1)].clip(0), "average")
    owners = fcluster(tree, 1 - SAME_VOICE_COSINE, "distance")
    people: dict[int, Voice] = {}
    for person, voice in zip(owners, voices, strict=True):
        people.setdefault(person, []).extend(voice)
    return list(people.values())


def _thinned(voices: Sequence[Voice]) -> list[Voice]:
    """Takes from those who talk most, since many voices are worth more than much of one."""
    voices, most = spread(voices, MOST_PIECES_IN_ALL), MOST_PIECES
    while sum(min(len(voice), most) for voice in voices) > MOST_PIECES_IN_ALL:
        most -= 1
    return [spread(voice, most) for voice in voices]


def _n_components(voices: Sequence[Voice]) -> int:
    return min(math.ceil(sum(map(seconds_in, voices)) / SECONDS_PER_COMPONENT), MOST_COMPONENTS)


def _space(voices: Sequence[Voice], n_components: int) -> Space:
    return Space.train([piece for voice in voices for piece in voice], n_components)
