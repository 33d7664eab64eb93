"""The features of verification: pieces of speech of about three seconds, and their supervectors.

Background, enrolment and test audio are all cut alike, so what one teaches holds for another.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import GMM, Pipeline, Turn
from pycasp_apps.common import numerics
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech import embeddings
from pycasp_apps.speech.embeddings import MIN_SECONDS, Utterance, without_empty_bands
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    N_FILTERS,
    RATE,
    WINDOW,
    FilterBanks,
    Frames,
    Samples,
    dct_matrix,
    filter_centres,
)

PIECE_SECONDS = 3.0
MAX_PIECES = 60  # Of one voice in one recording. More would add nothing new.

_Item = TypeVar("_Item")


class Piece(NamedTuple):
    cepstra: NDArray[np.float16]
    """(frames, 2, 40) where the voice is heard: c0 onwards, from mel and from linear filters."""
    banks: FilterBanks | None
    """The speaker network's input, pauses included. Stores before format 3 did not keep it."""


Voice = list[Piece]
"""What one person says in one recording, or in all of the background."""


class Features(NamedTuple):
    """The features of a whole recording."""

    cepstra: NDArray[np.float16]
    banks: FilterBanks

    @classmethod
    def of(cls, samples: Samples) -> "Features":
        return cls(_cepstra(samples).astype(np.float16), embeddings.filter_banks(samples))

    def cut(self, utterance: Utterance) -> Voice:
        """Cut the utterance's speech into pieces. Too little speech gives none."""
        if (seconds := utterance.seconds()) < MIN_SECONDS:
            return []
        n_pieces = max(1, round(seconds / PIECE_SECONDS))
        audible = np.array_split(np.flatnonzero(utterance.audible()), n_pieces)
        around = np.flatnonzero(utterance.around_speech())
        starts = around.searchsorted([rows[0] for rows in audible[1:]])
        parts = subsample(list(zip(audible, np.split(around, starts), strict=True)), MAX_PIECES)
        return [Piece(self.cepstra[rows], self.banks[more]) for rows, more in parts]

    def cut_by_speaker(self, whole: Utterance, turns: Sequence[Turn]) -> list[tuple[str, Voice]]:
        """Each label of the turns and its pieces, for those that talk alone for long enough."""
        labels = dict.fromkeys(turn.speaker for turn in turns)
        return [(k, voice) for k in labels if (voice := self.cut(whole.part_of(k, turns)))]


def pieces_of(utterance: Utterance) -> Voice:
    """Cut an utterance into pieces. Raises ValueError if it has too little speech."""
    return Features.of(utterance.checked().samples).cut(utterance)


def seconds_in(pieces: Sequence[Piece]) -> float:
    return round(sum(len(piece.cepstra) for piece in pieces) * HOP_SECONDS, 2)


def subsample(items: Sequence[_Item], limit: int) -> list[_Item]:
    """At most `limit` of the items, evenly spaced."""
    count = min(limit, len(items))
    return [items[k * len(items) // count] for k in range(count)]


class FrontEnd(NamedTuple):
    """A bank of filters, whose log powers can be computed from samples or from a stored piece."""

    of_samples: Callable[[Samples], Frames]
    of_piece: Callable[[Piece], Frames]
    hertz: Frames
    """The filters' centres."""
    window: int

    def of_voice(self, voice: Voice) -> Frames:
        return np.concatenate([self.of_piece(piece) for piece in voice])


def _cepstra(samples: Samples) -> Frames:
    extractors = pycasp.mfcc, pycasp.lfcc
    return np.stack(
        [each(samples, RATE, n_coefficients=N_FILTERS, include_c0=True) for each in extractors], 1
    )


def _spectra(cepstra: NDArray[np.floating]) -> Frames:
    """Invert the DCT. All of the coefficients are kept, so nothing is lost."""
    spectra = cepstra.reshape(-1, N_FILTERS).astype(np.float32) @ dct_matrix(N_FILTERS).T
    return spectra.reshape(-1, 2 * N_FILTERS)


CEPSTRAL = FrontEnd(
    of_samples=lambda samples: _spectra(_cepstra(samples)),
    of_piece=lambda piece: _spectra(piece.cepstra),
    hertz=np.append(filter_centres(N_FILTERS), filter_centres(N_FILTERS, "linear")),
    window=WINDOW,
)
NETWORK = FrontEnd(
    of_samples=lambda samples: embeddings.filter_banks(samples).astype(np.float32),
    of_piece=lambda piece: np.asarray(piece.banks, np.float32),
    hertz=filter_centres(embeddings.N_FILTERS),
    window=400,
)

# Universal background models (UBMs). A piece has three views, which fail in different ways.

EM_STEPS = 15
VARIANCE_FLOOR = 1e-3  # About a tenth of the variance of the steadiest feature.
TELEPHONE_FILTERS = slice(4, 28)  # The mel filters from about 300 to 3,400 Hz.
LOUDNESS_SLOPE = N_FILTERS - 1  # The column of the first view that holds the slope of c0.

Views = tuple[Frames, Frames, Frames]


class UBMs(NamedTuple):
    """A UBM for each view."""

    models: tuple[GMM, ...]

    @classmethod
    def train(cls, voices: Iterable[Voice], n_components: int) -> "UBMs":
        models = []
        for view in zip(*views_of(itertools.chain(*voices)), strict=True):
            frames = np.concatenate(view)
            model = GMM(n_components, frames.shape[1], variance_floor=VARIANCE_FLOOR)
            model.train(frames, max_em_iters=EM_STEPS)
            models.append(model)
        return cls(tuple(models))

    def supervectors(self, pieces: Iterable[Views]) -> Frames:
        """A supervector of length 1 for each piece, in which the views have equal shares."""
        pairs = zip(self.models, zip(*pieces, strict=True), strict=True)
        return unit(np.hstack([unit(numerics.supervectors(*pair)) for pair in pairs]))


def views_of(pieces: Iterable[Piece]) -> Iterator[Views]:
    return map(Pipeline(CEPSTRAL.of_piece, views), pieces)


def views(spectra: Frames) -> Views:
    """The three views of one piece's spectra.

    1. MFCCs as they are. The mean spectrum says much about a voice, and about its microphone.
    2. LFCCs minus their mean, which removes any fixed filter.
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
