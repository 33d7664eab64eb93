"""The neural method: the cosine between embeddings from the speaker network."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pycasp import Network
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES, MAX_EMBEDDED_FRAMES, embed_stretches
from pycasp_apps.speech.frames import Frames
from pycasp_apps.verification.background import DISTORTIONS, Background, Cohort
from pycasp_apps.verification.pieces import NETWORK, Voice, seconds_in, subsample
from pycasp_apps.verification.verifier import (
    Embeddings,
    Voiceprint,
    corrected_cosine,
    fisher_z,
    orthonormal_basis,
    project_out,
    shrinkage_weight,
)

COHORT_SIZE = 48  # Excerpts of two seconds.
MAX_VOICES = 128
# By `corrected_cosine`, one reader's clips came to 0.56 or more, and 99% of others' to under 0.42.
SAME_VOICE_COSINE, HALF_RELIABLE_SECONDS = 0.55, 1.0

# The figures below were measured on LibriSpeech, as recorded and through a dozen channels. They are
# in Fisher's transform of the cosine.
PRIOR_DEVIATION = 0.12
WIDENING = 1.1  # The deviation grows by this share of the squared shift that a channel causes.
# Some people have similar voices and similar microphones. With a factor of 1.25 the false-accept
# rate held on average, but was up to 9% for those people.
TAIL_FACTOR = 1.5
# What the projection leaves of that squared shift raises impostors' scores, except for an expected
# part that comes from copying the speaker's own spectrum.
EXPECTED_RESIDUAL, BIAS_PER_RESIDUAL = 0.07, 1.2
# People in one real meeting scored about this much higher against each other than readers do. They
# also stood apart from the readers, and that is how such speakers are recognised.
OUT_OF_DOMAIN_BIAS = 0.15


class Baseline(NamedTuple):
    """The network's embeddings of a store's background, which are the same for every speaker."""

    voices: Frames
    """An embedding for each of up to `MAX_VOICES` voices."""
    cohort: Frames
    """An embedding for each excerpt of the cohort, in its own channel."""
    distortions: Frames
    """How far each of `DISTORTIONS` moves the cohort, on average."""


class Neural:
    """`baseline` may be set from the store, and is otherwise computed when it is needed."""

    name, baseline_type, front_end = "neural", Baseline, NETWORK

    def __init__(self, network: Network, background: Callable[[], Background]) -> None:
        self.model = f"neural-1 {network.sha256}"
        self._network, self._background = network, background

    def embed(self, voices: Sequence[Voice]) -> list[Embeddings]:
        rows = self._embed([self.front_end.of_voice(voice) for voice in voices])
        return list(map(Embeddings, rows, map(seconds_in, voices)))

    def voiceprint(self, clips: Sequence[Voice], speech: Embeddings) -> Voiceprint:
        voices, centre = self.baseline.voices, speech.centre
        cosines = voices @ centre  # The speaker may well be in the background.
        others = voices[cosines <= max(SAME_VOICE_COSINE, cosines.min())]
        # Projecting out the speaker's own channel too would take some of their voice with it.
        nuisance = orthonormal_basis(others.mean(axis=0), self.baseline.distortions)
        deviation, bias = self._impostor_scores(clips, nuisance)
        bias += OUT_OF_DOMAIN_BIAS * (1 - _in_domain_share(centre, others))
        return Voiceprint(
            nuisance,
            direction=unit(project_out(speech.vectors, nuisance).mean(axis=0)),
            mean=0.0,  # An estimate for each speaker would add more noise than it took away.
            deviation=deviation,
            margin=bias / deviation,
            centre=centre,
            seconds=speech.seconds,
        )

    def similarity(self, speech: Embeddings, other: Embeddings) -> float:
        nuisance = orthonormal_basis(self.baseline.voices.mean(axis=0), self.baseline.distortions)
        a, b = (x._replace(vectors=project_out(x.vectors, nuisance)) for x in (speech, other))
        return corrected_cosine(a, b, HALF_RELIABLE_SECONDS) / SAME_VOICE_COSINE

    def matcher(self, clips: Sequence[Voice], speech: Embeddings) -> Callable[[Embeddings], float]:
        return functools.partial(self.similarity, speech)

    @functools.cached_property
    def baseline(self) -> Baseline:
        voices = map(self.front_end.of_voice, subsample(self._background().voices, MAX_VOICES))
        whole = self._embed([spectra[:MAX_EMBEDDED_FRAMES] for spectra in voices])
        plain, *distorted = (
            np.concatenate(self._embed(spectra))
            for spectra in (self._cohort.synthesised, *map(self._cohort.distorted, DISTORTIONS))
        )
        centres = unit(np.array([rows.mean(axis=0) for rows in whole]))
        return Baseline(centres, plain, (distorted - plain).mean(axis=1))

    @functools.cached_property
    def _cohort(self) -> Cohort:
        return Cohort(self._background().voices, self.front_end, COHORT_SIZE, EMBEDDED_FRAMES)

    def _impostor_scores(self, clips: Sequence[Voice], nuisance: Frames) -> tuple[float, float]:
        """How widely impostors' scores spread in the clips' channels, and how far they rise."""
        cohort = np.concatenate(self._embed(self._cohort.in_channels_of(clips)))
        shift = (cohort - self.baseline.cohort).mean(axis=0)
        residual = shift @ shift - np.sum((nuisance @ shift) ** 2)
        owners, cohort = self._cohort.owners, project_out(cohort, nuisance)
        scores = fisher_z((cohort @ cohort.T)[owners[:, None] != owners])
        weight = shrinkage_weight(len(set(owners)))
        prior = PRIOR_DEVIATION * (1 + WIDENING * (shift @ shift))
        deviation = math.sqrt(weight * scores.var() + (1 - weight) * prior**2)
        bias = BIAS_PER_RESIDUAL * max(residual - EXPECTED_RESIDUAL, 0)
        return TAIL_FACTOR * max(deviation, PRIOR_DEVIATION), float(bias)

    def _embed(self, stretches: Iterable[Frames]) -> list[Frames]:
        return embed_stretches(list(stretches), self._network)


def _in_domain_share(centre: Frames, voices: Frames) -> float:
    """From 0 to 1: how similar a voice is to these voices, relative to their own similarity."""
    if (n := len(voices)) < 2:
        return 0.0
    among = (np.sum(voices.sum(axis=0) ** 2) - n) / (n * (n - 1))
    return shrinkage_weight(n) * float(np.clip((voices @ centre).mean() / max(among, 1e-3), 0, 1))
