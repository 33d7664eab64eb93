"""A speaker's model, the score that it gives a recording, and the threshold for that score.

Either method makes a unit vector of each piece of speech, and scores it in three steps:

1. The directions in which channels move every voice are projected out (NAP).
2. The cosine with the speaker's direction is taken, through Fisher's transform so that it has no
   ceiling, and is averaged over the pieces.
3. It is normalised by the scores of a cohort that was made to sound like the speaker (Z-norm).

A stranger gains most by sharing the speaker's channel, so a threshold that holds there holds in any
other. The channel of the recording under test is therefore never needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import stdtrit

from pycasp_apps.common.vectors import unit
from pycasp_apps.speech.frames import Frames
from pycasp_apps.verification.pieces import Voice

# A few voices say little about strangers' scores, so what they show is drawn towards what is usual,
# which counts for this many voices.
USUAL_VOICES = 10
# Some strangers do sound like the speaker, so the tail is heavier than a Gaussian's.
TAIL_DEGREES_OF_FREEDOM = 20


class Embedded(NamedTuple):
    """Speech as a method sees it."""

    vectors: Frames
    seconds: float

    @property
    def centre(self) -> Frames:
        return unit(self.vectors.mean(axis=0))

    @classmethod
    def joined(cls, parts: Sequence["Embedded"]) -> "Embedded":
        vectors, seconds = zip(*parts, strict=True)
        return cls(np.concatenate(vectors), sum(seconds))


class Voiceprint(NamedTuple):
    nuisance: Frames
    """Orthonormal rows, which are projected out of every vector."""
    direction: Frames
    mean: float
    deviation: float
    """These two are of the scores that strangers get in the speaker's channel."""
    margin: float
    """In deviations: what the threshold must allow for, since the cohort could not show it."""
    centre: Frames
    seconds: float
    """The speaker's mean vector, and how much speech it is the mean of."""

    def score(self, speech: Embedded) -> float:
        """How many deviations above a stranger's the pieces score, on average.

        An average spreads no more widely than its terms do. So a threshold that is set on single
        pieces holds for a recording of any length.
        """
        cosines = projected(speech.vectors, self.nuisance) @ self.direction
        return (float(fisher(cosines).mean()) - self.mean) / self.deviation

    @property
    def speech(self) -> Embedded:
        return Embedded(self.centre[None], self.seconds)


class Method(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def model(self) -> str:
        """Names what makes the vectors. Those of two models are never compared."""

    def embed(self, voices: Sequence[Voice]) -> list[Embedded]: ...

    def voiceprint(self, clips: Sequence[Voice], speech: Embedded) -> Voiceprint:
        """`speech` is what `embed` makes of the clips."""

    def likeness(self, speech: Embedded, other: Embedded) -> float:
        """Above 1 if the two seem to be of one person. It has no stated error rate."""

    def matcher(self, clips: Sequence[Voice], speech: Embedded) -> Callable[[Embedded], float]:
        """The same with `speech` fixed, as well as it can be done with more time and the clips."""


def corrected_cosine(speech: Embedded, other: Embedded, words_seconds: float) -> float:
    """The cosine that two voices would have if they spoke for ever, and the words averaged out.

    With `words_seconds` of speech, what is said moves a vector as far as who says it.
    """
    shares = [each.seconds / (each.seconds + words_seconds) for each in (speech, other)]
    return float(speech.centre @ other.centre) / math.sqrt(math.prod(shares))


def basis(*directions: Frames) -> Frames:
    return np.asarray(np.linalg.qr(np.vstack(directions).T)[0].T, np.float32)


def projected(vectors: Frames, nuisance: Frames) -> Frames:
    return unit(vectors - vectors @ nuisance.T @ nuisance)


def fisher(cosines: Frames) -> Frames:
    return np.arctanh(np.clip(cosines, -0.999, 0.999))


def trust(n_voices: int) -> float:
    """The weight of what so many voices show, against what is usual."""
    return n_voices / (n_voices + USUAL_VOICES)


def quantile(false_accept: float, n_speakers: int = 1) -> float:
    """The score that a stranger reaches at this rate, with any one of so many voiceprints."""
    if not 0 < false_accept <= 0.5:
        raise ValueError(
            f"The false-accept rate must be over 0 and at most 0.5, not {false_accept}. "
            "It is a fraction: 0.01 lets in one stranger in 100."
        )
    return -float(stdtrit(TAIL_DEGREES_OF_FREEDOM, false_accept / n_speakers))
