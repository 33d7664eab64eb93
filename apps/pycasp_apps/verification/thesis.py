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
    NONLINEAR,
    SAME_VOICE_COSINE,
    Background,
    Cohort,
    levelled,
)
from pycasp_apps.verification.pieces import (
    CEPSTRAL,
    LOUDNESS_SLOPE,
    UBMs,
    Views,
    Voice,
    seconds_in,
    views,
    views_of,
)
from pycasp_apps.verification.verifier import (
    Embeddings,
    Voiceprint,
    corrected_cosine,
    fisher_z,
    orthonormal_basis,
    project_out,
    shrinkage_weight,
)

COHORT_SIZE, EXCERPT_FRAMES = 100, 300
HALF_RELIABLE_SECONDS = 9.0
MIN_SCORE = 1.5  # For a new clip. It is low, since a true speaker often scores under the threshold.
# Impostors' deviation on LibriSpeech, with 4 to 64 components, was this over their cube root.
PRIOR_DEVIATION = 0.18
# The simulation of a channel is incomplete. That raises impostors' scores by up to the squared
# shift of the cohort, minus the shift that any microphone causes. The latter was measured as this,
# times the number of components to the power of -0.45.
EXPECTED_SHIFT = 0.8
MAX_MARGIN = 2.0  # Enough for a telephone, noise or a room, with 4 to 100 voices.
# The simulation cannot take noise or echoes out of the background, put back a band, or copy the
# holes that MP3 leaves. In such cases up to 9 impostors in 10 were accepted. So each of three signs
# of them adds to the margin. Each pair is the value at which a sign counts, and its weight.
LOUDNESS_SLOPE_RATIO = 0.4, 35.0
GAIN_DB = 15.0, 0.3
LIKELIHOOD_DROP = 15.0, 0.12
# Nor can it copy clipping or a codec. A speaker who was enrolled through one has a direction that
# is biased towards it. Impostors gain that bias and spread more widely, so the margin grows by this
# many times the bias, as chosen on 16 such channels. With few voices, some bias is mere chance.
DISTORTION_WEIGHT, CHANCE_BIAS = 2.2, 0.5
DISTORTED_EXCERPTS = 20


class Distortions(NamedTuple):
    """How distortions affect a store's background, which is the same for every speaker."""

    shifts: Frames
    """How far each of `NONLINEAR` moves a supervector, on average."""


class Thesis:
    """`baseline` may be set from the store, and is otherwise computed when it is needed."""

    name, model = "thesis", "thesis-2"
    baseline_type = Distortions

    def __init__(self, ubms: UBMs, background: Callable[[], Background]) -> None:
        self._ubms, self._background = ubms, background

    def embed(self, voices: Sequence[Voice]) -> list[Embeddings]:
        return [Embeddings(self._ubms.supervectors(views_of(v)), seconds_in(v)) for v in voices]

    def voiceprint(self, clips: Sequence[Voice], speech: Embeddings) -> Voiceprint:
        owners, folds = self._cohort.owners, self._background().folds
        others = self._others(speech)  # The speaker may well be in the background.
        own, cohort = [x for clip in clips for x in views_of(clip)], self._simulated_cohort(clips)

        # A voice that the UBMs were trained on scores lower than a new impostor would. So enrol the
        # speaker in each fold as well, and score the voices that the fold left out.
        scores = np.empty(len(owners))
        for number, fold in enumerate(folds):
            rows, held_out = fold.supervectors(cohort), owners % len(folds) == number
            nuisance = orthonormal_basis(rows[others].mean(axis=0))
            rows = project_out(rows, nuisance)
            mine = project_out(fold.supervectors(own), nuisance)
            scores[held_out] = fisher_z(rows[held_out] @ _direction(mine, rows[others & ~held_out]))

        rows = self._ubms.supervectors(cohort)[others]
        nuisance = orthonormal_basis(rows.mean(axis=0))
        mine = project_out(speech.vectors, nuisance)
        shift = float(np.sum((rows - self._as_stored[others]).mean(axis=0) ** 2))
        weight = shrinkage_weight(len(set(owners[others])))
        size = self._ubms.models[0].n_components
        prior = PRIOR_DEVIATION / size ** (1 / 3)
        deviation = math.sqrt(weight * scores[others].var() + (1 - weight) * prior**2)
        margin = min(max(shift - EXPECTED_SHIFT * size**-0.45, 0) / prior, MAX_MARGIN)
        if others.all():  # Impostors resemble this speaker just by not being in the background.
            margin += 1 - weight
        margin += self._mismatch_margin(clips, own, cohort)
        direction = _direction(mine, project_out(rows, nuisance))
        bias = float((self.baseline.shifts @ direction).max()) / deviation
        margin += DISTORTION_WEIGHT * max(bias - CHANCE_BIAS * (1 - weight), 0)
        return Voiceprint(
            nuisance,
            direction,
            mean=weight * float(scores[others].mean()),
            deviation=deviation,
            margin=margin,
            centre=speech.centre,
            seconds=speech.seconds,
        )

    def similarity(self, speech: Embeddings, other: Embeddings) -> float:
        return corrected_cosine(speech, other, HALF_RELIABLE_SECONDS) / SAME_VOICE_COSINE

    def matcher(self, clips: Sequence[Voice], speech: Embeddings) -> Callable[[Embeddings], float]:
        """In a channel that the background lacks, the cosine takes everyone for one person."""
        voiceprint = self.voiceprint(clips, speech)
        return lambda other: min(
            self.similarity(speech, other), voiceprint.score(other) / MIN_SCORE
        )

    @functools.cached_property
    def baseline(self) -> Distortions:
        few = Cohort(self._background().voices, CEPSTRAL, DISTORTED_EXCERPTS, EXCERPT_FRAMES)
        mean = _normalised(np.concatenate(few.synthesised)).mean(axis=0)
        plain, *distorted = (
            self._ubms.supervectors(_views_with_mean(mean, spectra)).mean(axis=0)
            for spectra in (few.synthesised, *map(few.distorted, NONLINEAR))
        )
        return Distortions(distorted - plain)

    @functools.cached_property
    def _cohort(self) -> Cohort:
        return Cohort(self._background().voices, CEPSTRAL, COHORT_SIZE, EXCERPT_FRAMES)

    @functools.cached_property
    def _as_stored(self) -> Frames:
        return self._ubms.supervectors(map(views, self._cohort.stored))

    def _others(self, speech: Embeddings) -> Mask:
        """Which of the cohort's excerpts are of someone else."""
        owners = self._cohort.owners
        centres = unit((owners[:, None] == owners).astype(np.float32) @ self._as_stored)
        others = centres @ speech.centre < SAME_VOICE_COSINE
        return np.asarray(others if others.any() else ~others)

    def _mismatch_margin(
        self, clips: Sequence[Voice], own: list[Views], cohort: list[Views]
    ) -> float:
        """The margin for what the simulated `cohort` visibly lacks of the clips' channel."""
        (ours, our_detail, _), (theirs, their_detail, _) = (
            map(np.concatenate, zip(*pieces, strict=True)) for pieces in (own, cohort)
        )
        # How much faster the loudness changes, as a logarithm.
        ratio = math.log(ours[:, LOUDNESS_SLOPE].std() / theirs[:, LOUDNESS_SLOPE].std())
        # How much stronger a tenth of the filters are than in the background.
        power = np.exp(np.concatenate([levelled(CEPSTRAL.of_voice(clip)) for clip in clips]))
        gains = power.mean(axis=0) / np.exp(self._cohort.stored).mean(axis=(0, 1))
        gain_db = 10 * math.log10(np.quantile(gains, 0.9))
        # How much lower a frame's log-likelihood is, in the view that has no fixed filter.
        model = self._ubms.models[1]
        drop = float(model.score(their_detail).mean() - model.score(our_detail).mean())
        signs = (ratio, LOUDNESS_SLOPE_RATIO), (gain_db, GAIN_DB), (drop, LIKELIHOOD_DROP)
        return sum(slope * max(value - bound, 0) for value, (bound, slope) in signs)

    def _simulated_cohort(self, clips: Sequence[Voice]) -> list[Views]:
        """The cohort in the clips' channels, with the errors of synthesis taken out again."""
        cohort = self._cohort
        own = np.concatenate([_normalised(CEPSTRAL.of_piece(p)) for clip in clips for p in clip])
        excerpts = cohort.in_channels_of(clips) + cohort.stored - cohort.synthesised
        return _views_with_mean(own.mean(axis=0), excerpts)


def _views_with_mean(mean: Frames, excerpts: Frames) -> list[Views]:
    """The views of excerpts, after a filter that gives them this mean spectrum."""
    spectra = np.array(list(map(_normalised, excerpts)))
    return list(map(views, spectra + (mean - spectra.mean(axis=(0, 1)))))


def _normalised(spectra: Frames) -> Frames:
    return levelled(without_empty_bands(spectra, CEPSTRAL.hertz))


def _direction(own: Frames, impostors: Frames) -> Frames:
    likelihood_ratio = unit(own.mean(axis=0))
    if len(impostors) == 0:  # A fold that was trained on the speaker alone.
        return likelihood_ratio
    is_own = np.arange(len(own) + len(impostors)) < len(own)
    svm = SVM()
    svm.train(np.vstack([own, impostors]), is_own, "linear", class_weight="balanced")
    return unit(likelihood_ratio + unit(svm.weights[0]))
