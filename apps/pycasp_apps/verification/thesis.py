"""The thesis's method: GMM supervectors, and a linear SVM for each speaker.

Both of the classic back ends are linear in a piece's supervector x. An SVM gives w . x. The
log-likelihood ratio of the speaker's adapted model to the background model is, on average over
frames like the piece's, m . x less a constant, where m is the speaker's own supervector. So the
two fuse into one direction.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pycasp import SVM
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.embeddings import without_empty_bands
from pycasp_apps.speech.frames import Frames, Mask
from pycasp_apps.verification.background import (
    LOUDNESS_SLOPE,
    SAME_VOICE_COSINE,
    Background,
    Space,
    Views,
    views,
    views_of,
)
from pycasp_apps.verification.cohort import NONLINEAR, Cohort, levelled
from pycasp_apps.verification.pieces import CEPSTRAL, Voice, seconds_in
from pycasp_apps.verification.verifier import (
    Embedded,
    Voiceprint,
    basis,
    corrected_cosine,
    fisher,
    projected,
    trust,
)

COHORT_SIZE, EXCERPT_FRAMES = 100, 300
WORDS_SECONDS = 9.0
MIN_SCORE = 1.5  # For a new clip. It is low, since a true speaker's often lie under the threshold.
# Measured on LibriSpeech for 4 to 64 components: this, over the cube root of their number.
USUAL_DEVIATION = 0.18
# The imitation of a channel leaves some of it out. That lifts strangers' scores by up to the
# squared distance that the cohort moved, less what it moves for any microphone. The latter was
# measured as this, times the number of components to the power of -0.45.
USUAL_SHIFT = 0.8
MAX_MARGIN = 2.0  # Enough for a telephone, noise or a room, with 4 to 100 voices.
# An imitation cannot take noise or echoes out of the background, put back a band, or copy the holes
# that MP3 leaves. Where it fell short so, up to 9 strangers in 10 got in. Each sign of that adds to
# the margin: past its bound, at its slope.
CRISPNESS = 0.4, 35.0
GAIN_DB = 15.0, 0.3
MISFIT = 15.0, 0.12
# Nor can it copy clipping or a codec. A speaker who was enrolled through one has a direction that
# rewards it. Strangers gain that reward, and spread more widely, so the margin has this many times
# the reward. It was chosen on 16 such channels. With few voices, some reward is mere chance.
DISTORTION_WEIGHT, CHANCE_REWARD = 2.2, 0.5
DISTORTED_EXCERPTS = 20


class Distortions(NamedTuple):
    """The same for every speaker."""

    shifts: Frames
    """How far each of `NONLINEAR` moves a supervector, on average."""


class Thesis:
    """`baseline` may be set from the store, and is otherwise worked out when it is needed."""

    name, model = "thesis", "thesis-2"
    baseline_type = Distortions

    def __init__(self, space: Space, background: Callable[[], Background]) -> None:
        self._space, self._background = space, background

    def embed(self, voices: Sequence[Voice]) -> list[Embedded]:
        return [Embedded(self._space.supervectors(views_of(v)), seconds_in(v)) for v in voices]

    def voiceprint(self, clips: Sequence[Voice], speech: Embedded) -> Voiceprint:
        owners, folds = self._cohort.owners, self._background().folds
        others = self._others(speech)  # The speaker may well be in the background.
        own, cohort = [x for clip in clips for x in views_of(clip)], self._imitation(clips)

        # A voice that the models were trained on scores lower than a stranger would. So enrol the
        # speaker in each fold as well, and try the voices that it has never heard.
        scores = np.empty(len(owners))
        for number, fold in enumerate(folds):
            rows, held_out = fold.supervectors(cohort), owners % len(folds) == number
            nuisance = basis(rows[others].mean(axis=0))
            rows = projected(rows, nuisance)
            mine = projected(fold.supervectors(own), nuisance)
            scores[held_out] = fisher(rows[held_out] @ _direction(mine, rows[others & ~held_out]))

        rows = self._space.supervectors(cohort)[others]
        nuisance = basis(rows.mean(axis=0))
        mine = projected(speech.vectors, nuisance)
        shift = float(np.sum((rows - self._as_stored[others]).mean(axis=0) ** 2))
        weight, size = trust(len(set(owners[others]))), self._space.n_components
        usual = USUAL_DEVIATION / size ** (1 / 3)
        deviation = math.sqrt(weight * scores[others].var() + (1 - weight) * usual**2)
        margin = min(max(shift - USUAL_SHIFT * size**-0.45, 0) / usual, MAX_MARGIN)
        if others.all():  # Strangers resemble this speaker just by not being in the background.
            margin += 1 - weight
        margin += self._shortfall(clips, own, cohort)
        direction = _direction(mine, projected(rows, nuisance))
        reward = float((self.baseline.shifts @ direction).max()) / deviation
        margin += DISTORTION_WEIGHT * max(reward - CHANCE_REWARD * (1 - weight), 0)
        return Voiceprint(
            nuisance,
            direction,
            mean=weight * float(scores[others].mean()),
            deviation=deviation,
            margin=margin,
            centre=speech.centre,
            seconds=speech.seconds,
        )

    def likeness(self, speech: Embedded, other: Embedded) -> float:
        return corrected_cosine(speech, other, WORDS_SECONDS) / SAME_VOICE_COSINE

    def matcher(self, clips: Sequence[Voice], speech: Embedded) -> Callable[[Embedded], float]:
        """In a channel that the background lacks, the cosine takes everyone for one person."""
        voiceprint = self.voiceprint(clips, speech)
        return lambda other: min(self.likeness(speech, other), voiceprint.score(other) / MIN_SCORE)

    @functools.cached_property
    def baseline(self) -> Distortions:
        few = Cohort(self._background().voices, CEPSTRAL, DISTORTED_EXCERPTS, EXCERPT_FRAMES)
        mean = _canonical(np.concatenate(few.synthesised)).mean(axis=0)
        plain, *distorted = (
            self._space.supervectors(_views_about(mean, spectra)).mean(axis=0)
            for spectra in (few.synthesised, *map(few.distorted, NONLINEAR))
        )
        return Distortions(distorted - plain)

    @functools.cached_property
    def _cohort(self) -> Cohort:
        return Cohort(self._background().voices, CEPSTRAL, COHORT_SIZE, EXCERPT_FRAMES)

    @functools.cached_property
    def _as_stored(self) -> Frames:
        return self._space.supervectors(map(views, self._cohort.stored))

    def _others(self, speech: Embedded) -> Mask:
        """Which of the cohort's excerpts are of someone else."""
        owners = self._cohort.owners
        centres = unit((owners[:, None] == owners).astype(np.float32) @ self._as_stored)
        others = centres @ speech.centre < SAME_VOICE_COSINE
        return np.asarray(others if others.any() else ~others)

    def _shortfall(self, clips: Sequence[Voice], own: list[Views], cohort: list[Views]) -> float:
        """The margin for what the imitation, `cohort`, visibly lacks of the clips' channel."""
        (ours, our_detail, _), (theirs, their_detail, _) = (
            map(np.concatenate, zip(*pieces, strict=True)) for pieces in (own, cohort)
        )
        # How much faster the loudness changes, as a logarithm.
        crispness = math.log(ours[:, LOUDNESS_SLOPE].std() / theirs[:, LOUDNESS_SLOPE].std())
        # How much stronger a tenth of the filters are than in the background.
        power = np.exp(np.concatenate([levelled(CEPSTRAL.of_voice(clip)) for clip in clips]))
        gains = power.mean(axis=0) / np.exp(self._cohort.stored).mean(axis=(0, 1))
        gain_db = 10 * math.log10(np.quantile(gains, 0.9))
        # How much lower a frame's log-likelihood is, in the view that has no fixed filter.
        model = self._space.models[1]
        misfit = float(model.score(their_detail).mean() - model.score(our_detail).mean())
        signs = (crispness, CRISPNESS), (gain_db, GAIN_DB), (misfit, MISFIT)
        return sum(slope * max(value - bound, 0) for value, (bound, slope) in signs)

    def _imitation(self, clips: Sequence[Voice]) -> list[Views]:
        """Supervectors notice small things, so what synthesis and fitting got wrong is undone."""
        cohort = self._cohort
        own = np.concatenate([_canonical(CEPSTRAL.of_piece(p)) for clip in clips for p in clip])
        return _views_about(
            own.mean(axis=0), cohort.like(clips) + cohort.stored - cohort.synthesised
        )


def _views_about(mean: Frames, excerpts: Frames) -> list[Views]:
    """Of excerpts that are filtered to have this mean spectrum."""
    spectra = np.array(list(map(_canonical, excerpts)))
    return list(map(views, spectra + (mean - spectra.mean(axis=(0, 1)))))


def _canonical(spectra: Frames) -> Frames:
    return levelled(without_empty_bands(spectra, CEPSTRAL.hertz))


def _direction(own: Frames, impostors: Frames) -> Frames:
    likelihood_ratio = unit(own.mean(axis=0))
    if len(impostors) == 0:  # A fold that has heard only the speaker.
        return likelihood_ratio
    is_own = np.arange(len(own) + len(impostors)) < len(own)
    svm = SVM()
    svm.train(np.vstack([own, impostors]), is_own, "linear", class_weight="balanced")
    return unit(likelihood_ratio + unit(svm.weights[0]))
