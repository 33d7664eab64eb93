"""The neural method: the cosine between embeddings from the speaker network."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pycasp import Network
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.embeddings import (
    EMBEDDED_FRAMES,
    MAX_EMBEDDED_FRAMES,
    embed_stretches,
    has_digital_silence,
)
from pycasp_apps.speech.frames import Frames
from pycasp_apps.verification.background import Background
from pycasp_apps.verification.cohort import DISTORTIONS, Cohort
from pycasp_apps.verification.pieces import (
    CEPSTRAL,
    NETWORK,
    Voice,
    banks_from,
    seconds_in,
    spread,
)
from pycasp_apps.verification.verifier import (
    Embedded,
    Voiceprint,
    basis,
    corrected_cosine,
    fisher,
    projected,
    trust,
)

COHORT_SIZE = 48  # Excerpts of two seconds.
MAX_VOICES = 128
# By `corrected_cosine`, one reader's clips came to 0.56 or more, and 99% of others' to under 0.42.
SAME_VOICE_COSINE, WORDS_SECONDS = 0.55, 1.0

# The rest were measured on LibriSpeech, as recorded and through a dozen channels. They are in
# Fisher's transform of the cosine.
USUAL_DEVIATION = 0.12
WIDENING = 1.1  # It grows by this share of the squared distance that a channel moves the cohort.
# Some people have like voices and like microphones. At 1.25 the false-accept rate held on average,
# but was up to 9% for those people.
TAIL = 1.5
# What the projection leaves of that squared distance lifts strangers' scores, except for a part
# that comes from copying the speaker's own spectrum.
USUAL_RESIDUE, LIFT_PER_RESIDUE = 0.07, 1.2
# People in one real meeting scored about this much higher against each other than readers do. They
# also stood out from the readers, which is how the need for it is known.
UNFAMILIAR_LIFT = 0.15


class Baseline(NamedTuple):
    """What the network makes of a store's background. It is the same for every speaker."""

    voices: Frames
    """An embedding for each of up to `MAX_VOICES` voices."""
    cohort: Frames
    """One for each excerpt of the cohort, in no channel but its own."""
    distortions: Frames
    """How far each of `DISTORTIONS` moves the cohort, on average."""


class Neural:
    """A store from before format 3 has only cepstra. All its filter banks are estimated from those.

    `baseline` may be set from the store, and is otherwise worked out when it is needed.
    """

    name, baseline_type = "neural", Baseline

    def __init__(
        self,
        network: Network,
        digest: str,
        background: Callable[[], Background],
        *,
        has_banks: bool,
    ) -> None:
        self.model = f"neural-1 {digest}"
        self._network, self._background = network, background
        self._has_banks, self._front_end = has_banks, NETWORK if has_banks else CEPSTRAL

    def embed(self, voices: Sequence[Voice]) -> list[Embedded]:
        rows = self._embed([self._front_end.of_voice(voice) for voice in voices])
        return list(map(Embedded, rows, map(seconds_in, voices)))

    def voiceprint(self, clips: Sequence[Voice], speech: Embedded) -> Voiceprint:
        voices, centre = self.baseline.voices, speech.centre
        cosines = voices @ centre  # The speaker may well be in the background.
        others = voices[cosines <= max(SAME_VOICE_COSINE, cosines.min())]
        # Projecting out the speaker's own channel too would take some of their voice with it.
        nuisance = basis(others.mean(axis=0), self.baseline.distortions)
        deviation, lift = self._strangers(clips, nuisance)
        lift += UNFAMILIAR_LIFT * (1 - _familiarity(centre, others))
        return Voiceprint(
            nuisance,
            direction=unit(projected(speech.vectors, nuisance).mean(axis=0)),
            mean=0.0,  # An estimate for each speaker would add more noise than it took away.
            deviation=deviation,
            margin=lift / deviation,
            centre=centre,
            seconds=speech.seconds,
        )

    def likeness(self, speech: Embedded, other: Embedded) -> float:
        nuisance = basis(self.baseline.voices.mean(axis=0), self.baseline.distortions)
        a, b = (x._replace(vectors=projected(x.vectors, nuisance)) for x in (speech, other))
        return corrected_cosine(a, b, WORDS_SECONDS) / SAME_VOICE_COSINE

    def matcher(self, clips: Sequence[Voice], speech: Embedded) -> Callable[[Embedded], float]:
        return functools.partial(self.likeness, speech)

    def has_digital_silence(self, voice: Voice) -> bool:
        return has_digital_silence(self._front_end.of_voice(voice))

    @functools.cached_property
    def baseline(self) -> Baseline:
        voices = map(self._front_end.of_voice, spread(self._background().voices, MAX_VOICES))
        whole = self._embed([spectra[:MAX_EMBEDDED_FRAMES] for spectra in voices])
        plain, *distorted = (
            np.concatenate(self._embed(spectra))
            for spectra in (self._cohort.synthesised, *map(self._cohort.distorted, DISTORTIONS))
        )
        centres = unit(np.array([rows.mean(axis=0) for rows in whole]))
        return Baseline(centres, plain, (distorted - plain).mean(axis=1))

    @functools.cached_property
    def _cohort(self) -> Cohort:
        return Cohort(self._background().voices, self._front_end, COHORT_SIZE, EMBEDDED_FRAMES)

    def _strangers(self, clips: Sequence[Voice], nuisance: Frames) -> tuple[float, float]:
        """How widely strangers' scores spread in the clips' channels, and how far they rise."""
        cohort = np.concatenate(self._embed(self._cohort.like(clips)))
        shift = (cohort - self.baseline.cohort).mean(axis=0)
        residue = shift @ shift - np.sum((nuisance @ shift) ** 2)
        owners, cohort = self._cohort.owners, projected(cohort, nuisance)
        scores = fisher((cohort @ cohort.T)[owners[:, None] != owners])
        weight, usual = trust(len(set(owners))), USUAL_DEVIATION * (1 + WIDENING * (shift @ shift))
        deviation = math.sqrt(weight * scores.var() + (1 - weight) * usual**2)
        lift = LIFT_PER_RESIDUE * max(residue - USUAL_RESIDUE, 0)
        return TAIL * max(deviation, USUAL_DEVIATION), float(lift)

    def _embed(self, stretches: Sequence[Frames] | Frames) -> list[Frames]:
        banks = stretches if self._has_banks else map(banks_from, stretches)
        return embed_stretches(list(banks), self._network)


def _familiarity(centre: Frames, voices: Frames) -> float:
    """From 0 to 1: how like these voices one is, as a share of how alike they are."""
    if (n := len(voices)) < 2:
        return 0.0
    among = (np.sum(voices.sum(axis=0) ** 2) - n) / (n * (n - 1))
    return trust(n) * float(np.clip((voices @ centre).mean() / max(among, 1e-3), 0, 1))
