"""From a recording to pieces of speech, each about three seconds long, and their spectra.

Background, enrolment and test audio are all cut alike, so what one teaches holds for another.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp_apps.speech import embeddings
from pycasp_apps.speech.embeddings import MIN_SECONDS, Utterance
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
MAX_PIECES = 60  # Of one voice in one recording. More only repeats what these say.

Item = TypeVar("Item")


class Piece(NamedTuple):
    cepstra: NDArray[np.float16]
    """(frames, 2, 40) where the voice is heard: c0 onwards, from mel and from linear filters."""
    banks: FilterBanks | None
    """The speaker network's input, pauses included. Stores before format 3 did not keep it."""


Voice = list[Piece]
"""What one person says in one recording, or in all of the background."""


class Features(NamedTuple):
    """Of a whole recording."""

    cepstra: NDArray[np.float16]
    banks: FilterBanks

    @classmethod
    def of(cls, samples: Samples) -> "Features":
        return cls(_cepstra(samples).astype(np.float16), embeddings.filter_banks(samples))

    def cut(self, utterance: Utterance) -> Voice:
        """No pieces, if it has too little speech."""
        if (seconds := utterance.seconds()) < MIN_SECONDS:
            return []
        n_pieces = max(1, round(seconds / PIECE_SECONDS))
        audible = np.array_split(np.flatnonzero(utterance.audible()), n_pieces)
        around = np.flatnonzero(utterance.around_speech())
        starts = around.searchsorted([rows[0] for rows in audible[1:]])
        parts = spread(list(zip(audible, np.split(around, starts), strict=True)), MAX_PIECES)
        return [Piece(self.cepstra[rows], self.banks[more]) for rows, more in parts]


class FrontEnd(NamedTuple):
    """A bank of filters, whose log powers can be had from samples or from a stored piece."""

    of_samples: Callable[[Samples], Frames]
    of_piece: Callable[[Piece], Frames]
    hertz: Frames
    """The filters' centres."""
    window: int

    def of_voice(self, voice: Voice) -> Frames:
        return np.concatenate([self.of_piece(piece) for piece in voice])


def pieces_of(utterance: Utterance) -> Voice:
    """Raises ValueError if there is too little speech."""
    return Features.of(utterance.checked().samples).cut(utterance)


def seconds_in(pieces: Sequence[Piece]) -> float:
    return round(sum(len(piece.cepstra) for piece in pieces) * HOP_SECONDS, 2)


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most this many of the items, at even steps."""
    count = min(limit, len(items))
    return [items[k * len(items) // count] for k in range(count)]


def _cepstra(samples: Samples) -> Frames:
    extractors = pycasp.mfcc, pycasp.lfcc
    return np.stack(
        [each(samples, RATE, n_coefficients=N_FILTERS, include_c0=True) for each in extractors], 1
    )


def _spectra(cepstra: NDArray[np.floating]) -> Frames:
    """All of the coefficients are kept, so nothing is lost."""
    spectra = cepstra.reshape(-1, N_FILTERS).astype(np.float32) @ dct_matrix(N_FILTERS).T
    return spectra.reshape(-1, 2 * N_FILTERS)


def banks_from(spectra: Frames) -> Frames:
    """The network's filter banks, estimated from `CEPSTRAL`'s spectra."""
    weights, offsets = _kriging()
    return np.asarray(spectra @ weights + offsets, np.float32)


@functools.cache
def _kriging() -> tuple[Frames, Frames]:
    """The best linear estimate, if log power is alike at nearby frequencies."""
    hertz = np.fft.rfftfreq(512, 1 / RATE)

    def triangles(centres: Frames) -> Frames:
        edges = np.concatenate([[20], centres, [RATE / 2]])
        return np.array([np.interp(hertz, edges, row) for row in np.eye(len(edges))[1:-1]])

    filters = np.vstack([*map(triangles, np.split(CEPSTRAL.hertz, 2)), triangles(NETWORK.hertz)])
    areas, n_known = filters.sum(axis=1), len(CEPSTRAL.hertz)
    known, wanted = np.split(filters / areas[:, None], [n_known])
    covariances = known @ np.exp(-abs(hertz[:, None] - hertz) / 250)
    weights = np.linalg.solve(covariances @ known.T + np.eye(n_known) / 100, covariances @ wanted.T)
    weights /= weights.sum(axis=0)  # So that loudness only adds a constant.
    return weights, np.log(areas[n_known:]) - np.log(areas[:n_known]) @ weights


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
