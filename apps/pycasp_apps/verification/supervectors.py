"""Universal background models, and the supervector that they make of a piece of speech.

A piece is seen in three views, which fail in different ways. Each has its own model.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pycasp import GMM, Pipeline
from pycasp_apps.common.vectors import unit
from pycasp_apps.speech.embeddings import without_empty_bands
from pycasp_apps.speech.frames import N_FILTERS, Frames, dct_matrix
from pycasp_apps.verification.pieces import CEPSTRAL, Piece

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
