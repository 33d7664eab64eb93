"""Universal background models, and the supervector that they make of a piece of speech.

A piece is seen in three views, which fail in different ways. Each has its own model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct, idct

from pycasp import GMM
from pycasp_apps.verification.pieces import Piece

MOST_COMPONENTS = 64  # A piece has 300 frames, which would leave most of a larger model unseen.
EM_STEPS = 15
VARIANCE_FLOOR = 1e-3  # About a tenth of the variance of the steadiest feature.
TELEPHONE_FILTERS = slice(4, 28)  # The mel filters from about 300 to 3,400 Hz.

Vectors = NDArray[np.float32]


class Space(NamedTuple):
    """A background model for each view."""

    models: tuple[GMM, ...]

    @classmethod
    def train(cls, pieces: Sequence[Piece], n_components: int) -> "Space":
        models = []
        for view in _VIEWS:
            frames = np.concatenate([view(piece) for piece in pieces])
            model = GMM(n_components, frames.shape[1], variance_floor=VARIANCE_FLOOR)
            model.train(frames, max_em_iters=EM_STEPS)
            models.append(model)
        return cls(tuple(models))

    @property
    def n_components(self) -> int:
        return self.models[0].n_components

    def supervectors(self, pieces: Sequence[Piece]) -> Vectors:
        """A row of length 1 for each piece, in which the views have equal shares.

        It says how far MAP adaptation moves each mean, times sqrt(weight / variance), so that the
        distance between two rows bounds the divergence of their models (Campbell et al., 2006).
        """
        parts = []
        for view, model in zip(_VIEWS, self.models, strict=True):
            weights, means, variances = model.get_parameters()
            adapted = np.concatenate([model.supervector(view(piece)) for piece in pieces])
            scale = np.sqrt(weights[:, None] / variances)
            parts.append(unit((adapted - means.ravel()) * scale.ravel()))
        return unit(np.hstack(parts))


def unit(vectors: NDArray[np.floating]) -> Vectors:
    """Each vector at length 1, unless it is 0."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), np.float32)


def _whole(piece: Piece) -> Vectors:
    """MFCCs as they are. The mean spectrum says much about a voice, and about its microphone."""
    return _with_slopes(piece[:, 0].astype(np.float32))


def _without_channel(piece: Piece) -> Vectors:
    """LFCCs less their mean, which takes away any fixed filter."""
    cepstra = piece[:, 1].astype(np.float32)
    return _with_slopes(cepstra - cepstra.mean(axis=0))


def _telephone_band(piece: Piece) -> Vectors:
    """MFCCs of the band that a telephone passes, and where speech stands highest above hiss.

    A store keeps cepstra and no audio, so the band has to be taken from them.
    """
    spectra = idct(piece[:, 0].astype(np.float32), norm="ortho")
    return _with_slopes(dct(spectra[:, TELEPHONE_FILTERS], norm="ortho"))


def _with_slopes(cepstra: Vectors) -> Vectors:
    """Adds slopes over five frames. Of c0, which is the loudness, only the slope is kept."""
    padded = np.pad(cepstra, ((2, 2), (0, 0)), "edge")
    slopes = (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
    return np.hstack([cepstra[:, 1:], slopes])


_VIEWS = (_whole, _without_channel, _telephone_band)
