"""From unlabelled recordings to the voices that enrolled speakers are told apart from."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from pycasp import GMM, Pipeline, PyCASPWarning, single_threaded_blas
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech import hmm
from pycasp_apps.speech.embeddings import Utterance, without_empty_bands
from pycasp_apps.speech.frames import N_FILTERS, RATE, Frames, Source, dct_matrix
from pycasp_apps.speech.methods import Options
from pycasp_apps.verification.pieces import (
    CEPSTRAL,
    MAX_PIECES,
    Features,
    Piece,
    Voice,
    seconds_in,
    spread,
)

# JOINED from supervectors.py:
# Universal background models, and the supervector that they make of a piece of speech.
#
# A piece is seen in three views, which fail in different ways. Each has its own model.

MAX_COMPONENTS = 64  # A piece has 300 frames, which would leave most of a larger model unseen.
EM_STEPS = 15
VARIANCE_FLOOR = 1e-3  # About a tenth of the variance of the steadiest feature.
TELEPHONE_FILTERS = slice(4, 28)  # The mel filters from about 300 to 3,400 Hz.
LOUDNESS_SLOPE = N_FILTERS - 1  # Its column in the first view.

Views = tuple[Frames, Frames, Frames]


class Space(NamedTuple):
    """A background model for each view."""

    models: tuple[GMM, ...]

    @classmethod
    def train(cls, pieces: Iterable[Piece], n_components: int) -> "Space":
        models = []
        for view in zip(*views_of(pieces), strict=True):
            frames = np.concatenate(view)
            model = GMM(n_components, frames.shape[1], variance_floor=VARIANCE_FLOOR)
            model.train(frames, max_em_iters=EM_STEPS)
            models.append(model)
        return cls(tuple(models))

    @property
    def n_components(self) -> int:
        return self.models[0].n_components

    def supervectors(self, pieces: Iterable[Views]) -> Frames:
        """A row of length 1 for each piece, in which the views have equal shares.

        It says how far MAP adaptation moves each mean, times sqrt(weight / variance), so that the
        distance between two rows bounds the divergence of their models (Campbell et al., 2006).
        """
        parts = []
        for view, model in zip(zip(*pieces, strict=True), self.models, strict=True):
            weights, means, variances = model.get_parameters()
            adapted = np.concatenate([model.supervector(frames) for frames in view])
            scale = np.sqrt(weights[:, None] / variances)
            parts.append(unit((adapted - means.ravel()) * scale.ravel()))
        return unit(np.hstack(parts))


def views_of(pieces: Iterable[Piece]) -> Iterator[Views]:
    return map(Pipeline(CEPSTRAL.of_piece, views), pieces)


def views(spectra: Frames) -> Views:
    """The three views of one piece's spectra.

    1. MFCCs as they are. The mean spectrum says much about a voice, and about its microphone.
    2. LFCCs less their mean, which takes away any fixed filter.
    3. MFCCs of the band that a telephone passes, where speech also stands highest above hiss.
    """
    mel, linear = np.split(without_empty_bands(spectra, CEPSTRAL.hertz), 2, axis=1)
    return (
        _cepstra_and_slopes(mel),
        _cepstra_and_slopes(linear - linear.mean(axis=0)),
        _cepstra_and_slopes(mel[:, TELEPHONE_FILTERS]),
    )


def _cepstra_and_slopes(spectra: Frames) -> Frames:
    """Slopes are over five frames. Of c0, which is the loudness, only the slope is kept."""
    cepstra = spectra @ dct_matrix(spectra.shape[1])
    padded = np.pad(cepstra, ((2, 2), (0, 0)), "edge")
    slopes = (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
    return np.hstack([cepstra[:, 1:], slopes])


# JOINED from background.py:
# From unlabelled recordings to the voices that enrolled speakers are told apart from.

N_FOLDS = 4
MIN_SECONDS = 30
# With less, a model learns its few voices by heart, and adapting it to one of them moves nothing.
SECONDS_PER_COMPONENT = 10
MAX_PIECES_IN_ALL = 1200  # An hour. It bounds the store's size and the time that enrolling takes.
ONE_VOICE_SECONDS = 20  # A recording with less speech than this is taken to be of one person.
# Between the mean supervectors of two long stretches of speech. Among LibriSpeech readers, with 2
# to 100 in the background, one sitting's came to 0.48 or more, and two people's to 0.37 or less.
SAME_VOICE_COSINE = 0.4


class Background(NamedTuple):
    voices: list[Voice]
    space: Space
    """Trained on all the voices. Recordings are scored in it."""
    folds: list[Space]
    """Fold f has never heard the voices f, f + len(folds), ..., so they can play strangers."""

    @classmethod
    def train(cls, found: Sequence[Voice]) -> "Background":
        """From the voices of each recording, among which one person may come many times."""
        seconds = sum(map(seconds_in, found))
        if seconds < MIN_SECONDS:
            raise ValueError(
                f"The background has {seconds:.0f} s of speech, and needs at least "
                f"{MIN_SECONDS} s. Add recordings, of as many people as you can."
            )
        with single_threaded_blas():
            return cls._of_people(_thinned(_linked(_thinned(found))))

    @classmethod
    def _of_people(cls, voices: list[Voice]) -> "Background":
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


def voices_in(source: Source, rate: int | None) -> list[Voice]:
    """The speech of each person in a recording."""
    utterance = Utterance.of(source, rate)
    features = Features.of(utterance.samples)
    if not (whole := features.cut(utterance)):
        message = f"{utterance.name} has little or no speech, so it is left out of the background."
        warnings.warn(message, PyCASPWarning, stacklevel=2)
        return []
    if seconds_in(whole) < ONE_VOICE_SECONDS:
        return [whole]
    turns = hmm.diarize(utterance.samples, RATE, Options())
    labels = dict.fromkeys(turn.speaker for turn in turns)
    return [voice for label in labels if (voice := features.cut(utterance.part_of(label, turns)))]


def _linked(voices: Sequence[Voice]) -> list[Voice]:
    """Joins the voices that are one person's, by average linkage."""
    if len(voices) < 2:
        return list(voices)
    space = _space(voices, _n_components(voices))
    centres = np.array([space.supervectors(views_of(voice)).mean(axis=0) for voice in voices])
    distances = 1 - unit(centres) @ unit(centres).T
    tree = linkage(distances[np.triu_indices(len(voices), 1)].clip(0), "average")
    owners = fcluster(tree, 1 - SAME_VOICE_COSINE, "distance")
    people: dict[int, Voice] = {}
    for person, voice in zip(owners, voices, strict=True):
        people.setdefault(person, []).extend(voice)
    return list(people.values())


def _thinned(voices: Sequence[Voice]) -> list[Voice]:
    """Takes from those who talk most, since many voices are worth more than much of one."""
    voices, limit = spread(voices, MAX_PIECES_IN_ALL), MAX_PIECES
    while sum(min(len(voice), limit) for voice in voices) > MAX_PIECES_IN_ALL:
        limit -= 1
    return [spread(voice, limit) for voice in voices]


def _n_components(voices: Sequence[Voice]) -> int:
    return min(math.ceil(sum(map(seconds_in, voices)) / SECONDS_PER_COMPONENT), MAX_COMPONENTS)


def _space(voices: Sequence[Voice], n_components: int) -> Space:
    return Space.train([piece for voice in voices for piece in voice], n_components)
