"""A speaker's model, the score that it gives a recording, and the threshold for that score.

Both of the classic back ends are linear in a piece's supervector x. An SVM gives w . x. The
log-likelihood ratio of the speaker's adapted model to the background model is, on average over
frames like the piece's, m . x less a constant, where m is the speaker's own supervector. So the
two fuse into one direction. Scores along it are then normalised by those of strangers (Z-norm).
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from pycasp import SVM
from pycasp_apps.verification.background import SAME_VOICE_COSINE, Background
from pycasp_apps.verification.pieces import Piece
from pycasp_apps.verification.supervectors import Vectors, unit

# A few voices say little about strangers' scores, so what they show is drawn towards what is usual,
# which counts for this many voices.
USUAL_VOICES = 10
# Measured on LibriSpeech for 4 to 64 components: this, over the cube root of their number.
USUAL_DEVIATION = 0.18
# Some strangers do sound like the speaker, so the tail is heavier than a Gaussian's.
TAIL_DEGREES_OF_FREEDOM = 20
# In one piece's supervector, the variance due to what is said over that due to who says it.
WORDS_TO_VOICE = 3


class Voiceprint(NamedTuple):
    direction: Vectors
    mean: float
    deviation: float
    """These two are of the scores that strangers' pieces get along `direction`."""
    centre: Vectors
    n_pieces: int
    """The speaker's mean supervector at length 1, and how many it is the mean of."""

    @classmethod
    def train(cls, pieces: Sequence[Piece], background: Background) -> "Voiceprint":
        own = background.space.supervectors(pieces)
        rows, *rows_in_folds = background.supervectors
        others = background.other_than(own)  # The speaker may well be in the background.

        # A voice that the models were trained on scores lower than a stranger would. So enrol the
        # speaker in each fold as well, and try the voices that it has never heard.
        scores = np.empty(len(rows))
        for number, (fold, seen) in enumerate(zip(background.folds, rows_in_folds, strict=True)):
            unheard = background.unheard_by(number)
            direction = _direction(fold.supervectors(pieces), seen[others & ~unheard])
            scores[unheard] = seen[unheard] @ direction

        mean, deviation = _normalisation(scores, others, background)
        return cls(_direction(own, rows[others]), mean, deviation, unit(own.mean(axis=0)), len(own))

    def score(self, supervectors: Vectors) -> float:
        """How many deviations above a stranger's the pieces score, on average.

        An average spreads no more widely than its terms do. So a threshold that is set on single
        pieces holds for a recording of any length.
        """
        return (float((supervectors @ self.direction).mean()) - self.mean) / self.deviation

    def is_borne_out(self, supervectors: Vectors) -> bool:
        """Whether the pieces, taken together, are as like the speaker as one voice is like itself.

        Over much speech the words average out. That shows up a stranger who is only the nearest
        thing to the speaker that the background has heard.
        """
        n_pieces = min(len(supervectors), self.n_pieces)
        least = SAME_VOICE_COSINE * math.sqrt(n_pieces / (n_pieces + WORDS_TO_VOICE))
        return bool(unit(supervectors.mean(axis=0)) @ self.centre >= least)


def score_all(voiceprints: Mapping[str, Voiceprint], supervectors: Vectors) -> dict[str, float]:
    """Each speaker's score, less what the other speakers get too (T-norm).

    A room or a microphone that the background lacks makes everyone in it sound alike. This only
    lowers scores, so thresholds still hold. It takes two others, as one may be the same person.
    """
    scores = {name: voiceprint.score(supervectors) for name, voiceprint in voiceprints.items()}
    if len(scores) < 3:
        return scores
    ranked, middle = sorted(scores.values()), (len(scores) - 2) // 2
    # The lower median of the others is one place higher for those who are in the lower half.
    return {
        name: score - max(0, ranked[middle + (score <= ranked[middle])])
        for name, score in scores.items()
    }


def threshold(false_accept: float, n_speakers: int = 1) -> float:
    """The score that a stranger reaches at this rate, with any one of so many voiceprints."""
    if not 0 < false_accept <= 0.5:
        raise ValueError(
            f"The false-accept rate must be over 0 and at most 0.5, not {false_accept}. "
            "It is a fraction: 0.01 lets in one stranger in 100."
        )
    return -float(stdtrit(TAIL_DEGREES_OF_FREEDOM, false_accept / n_speakers))


def _direction(own: Vectors, impostors: Vectors) -> Vectors:
    likelihood_ratio = unit(own.mean(axis=0))
    if len(impostors) == 0:  # A fold that has heard only the speaker.
        return likelihood_ratio
    is_own = np.arange(len(own) + len(impostors)) < len(own)
    svm = SVM()
    svm.train(np.vstack([own, impostors]), is_own, "linear", class_weight="balanced")
    return unit(likelihood_ratio + unit(svm.weights[0]))


def _normalisation(
    scores: NDArray[np.float64], others: NDArray[np.bool_], background: Background
) -> tuple[float, float]:
    """The mean and the deviation of strangers' scores, from those of the `others`."""
    n_voices = len(set(background.owners[others]))
    trust = n_voices / (n_voices + USUAL_VOICES)
    mean = float(scores[others].mean())
    usual = USUAL_DEVIATION / background.space.n_components ** (1 / 3)
    if others.all():
        # Strangers resemble a speaker who is not in the background just by not being in it either.
        # That lifts their scores, some much more than others.
        usual = math.hypot(usual, mean / 2)
    else:
        mean *= trust
    return mean, math.sqrt(trust * scores[others].var() + (1 - trust) * usual**2)
