"""From scores to decisions: thresholds, their calibration, and naming the voices in a recording."""

import difflib
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import stdtrit

from pycasp import PyCASPWarning, Turn, single_threaded_blas
from pycasp.io import rttm_ids
from pycasp_apps.common.files import files_in
from pycasp_apps.common.numerics import unit
from pycasp_apps.common.turns import clock_of, microphones_of, with_clock
from pycasp_apps.speech import microphones
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.speech.frames import RATE, Frames, Source
from pycasp_apps.verification.pieces import Features, Voice, pieces_of

# JOINED from names.py:
# What a speaker may be called, and what those who are not enrolled are called.

NOBODY = "nobody"


def unknown(number: int) -> str:
    return f"unknown_{number}"


def is_anonymous(label: str) -> bool:
    """Whether it is a label that a diarizer gives, ours or another, and so nobody's name."""
    return bool(re.fullmatch(rf"{NOBODY}|(speaker|spk|unknown|s)?[-_\s]?\d+|<na>", label.lower()))


def by_word(enrolled: Collection[str]) -> dict[str, str]:
    """The names by the one word that each is in RTTM, such as `Ann_Lee`."""
    return {word: name for name, word in rttm_ids(enrolled).items()}


def written_as(label: str, enrolled: Collection[str]) -> str:
    """The enrolled name that a label stands for, or else the label as a new name."""
    return by_word(enrolled).get(checked(label), checked(label))


def checked(name: str) -> str:
    """The name as it is stored, in which an accent is the same however it was typed."""
    is_line = isinstance(name, str) and all(
        unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp") for character in name
    )
    if not is_line or not name.strip():
        raise ValueError(f"A speaker's name must be one line of text, not {name!r}.")
    if re.fullmatch(rf"{NOBODY}|unknown[_\s]\d+", name.strip()):
        raise ValueError(f"{name!r} is kept for voices that are not enrolled. Choose another name.")
    return composed(name.strip())


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def among(name: str, enrolled: Collection[str]) -> str:
    """The same, of someone who must be enrolled."""
    name = checked(name)
    if name in enrolled:
        return name
    nearest = difflib.get_close_matches(name, enrolled, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else "`pycasp verify list` shows who is."
    raise ValueError(f"{name!r} is not enrolled. {advice}")


# JOINED from voiceprint.py:
# A speaker's model, the score that it gives a recording, and the threshold for that score.
#
# Either method makes a unit vector of each piece of speech, and scores it in three steps:
#
# 1. The directions in which channels move every voice are projected out (NAP). 2. The cosine with
# the speaker's direction is taken, through Fisher's transform so that it has no    ceiling, and is
# averaged over the pieces. 3. It is normalised by the scores of a cohort that was made to sound
# like the speaker (Z-norm).
#
# A stranger gains most by sharing the speaker's channel, so a threshold that holds there holds in
# any other. The channel of the recording under test is therefore never needed.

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


# JOINED from verifier.py:
# From scores to decisions: thresholds, their calibration, and naming the voices in a recording.

FALSE_ACCEPT = 0.01
BRIEF_SECONDS = 2  # With less speech than this, the true speaker is often missed.


class Decision(NamedTuple):
    speaker: str | None
    """Who was accepted, or None."""
    score: float
    """In deviations above the score of a stranger."""
    threshold: float

    @property
    def accepted(self) -> bool:
        return self.speaker is not None

    def __bool__(self) -> bool:
        """`accepted`. As a plain tuple, a rejection would be true."""
        return self.accepted


class Score(NamedTuple):
    value: float
    margin: float
    """What its threshold must add, for a channel that the cohort may not have shown."""


class Calibration(NamedTuple):
    """What labelled trials have shown. The default is to know nothing."""

    offset: float = 0.0
    """It is added to every threshold."""
    margin: float = 0.0
    """The widest in the trials. The offset already allows for so much."""

    @classmethod
    def fit(cls, strangers: Sequence[Score], false_accept: float) -> "Calibration":
        values = sorted(score.value for score in strangers)
        bar = values[-cls.rank(len(values), false_accept)]
        return cls(bar - quantile(false_accept), max(score.margin for score in strangers))

    @staticmethod
    def rank(n_strangers: int, false_accept: float) -> int:
        """The next stranger beats the k-th highest of n with a chance of k / (n + 1). This is k."""
        quantile(false_accept)
        if (rank := math.floor(false_accept * (n_strangers + 1) + 1e-9)) < 1:
            raise ValueError(
                f"{n_strangers} nontarget trials cannot show a false-accept rate of "
                f"{false_accept:g}. Give {math.ceil(1 / false_accept)} or more, or a higher rate."
            )
        return rank


class Verifier:
    """Everyone who was enrolled at one moment. It needs no store, so it can go to any node."""

    def __init__(
        self, method: Method, voiceprints: Mapping[str, Voiceprint], calibration: Calibration
    ) -> None:
        self.method, self.voiceprints, self.calibration = method, voiceprints, calibration

    def score(self, source: Source, rate: int | None = None) -> dict[str, Score]:
        return self.score_speech(self._embed(source, rate))

    def score_speech(self, speech: Embedded) -> dict[str, Score]:
        """A channel that the cohort lacks makes everyone in it sound alike.

        So what the other speakers score too widens the margin (T-norm). That takes two others, as
        one may be the same person.
        """
        values = {name: voiceprint.score(speech) for name, voiceprint in self.voiceprints.items()}
        ranked, middle = sorted(values.values()), (len(values) - 2) // 2
        scores = {}
        for name, value in values.items():
            # The lower median of the others is one place higher for those in the lower half.
            shared = ranked[middle + (value <= ranked[middle])] if len(values) > 2 else 0
            scores[name] = Score(value, max(self.voiceprints[name].margin, shared))
        return scores

    def threshold(self, score: Score, false_accept: float, n_speakers: int = 1) -> float:
        offset, known_margin = self.calibration
        return quantile(false_accept, n_speakers) + offset + max(score.margin - known_margin, 0)

    def decide(
        self,
        source: Source,
        name: str | None = None,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> Decision:
        """On the speaker of this name, or else on everyone. A doubtful rejection is explained."""
        if threshold is not None and not math.isfinite(threshold):
            raise ValueError(f"threshold must be a finite number, not {threshold}.")
        candidates = [*self.voiceprints] if name is None else [among(name, self.voiceprints)]
        usual = quantile(false_accept, len(candidates))
        speech = self._embed(source, rate)
        name, decision = self.best(speech, candidates, false_accept, threshold)
        if not decision and threshold is None:
            self._explain(name, decision, speech, usual)
        return decision

    def best(
        self,
        speech: Embedded,
        candidates: Sequence[str],
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> tuple[str, Decision]:
        """The candidate with the best claim, who is the highest scorer among any who pass."""
        scores, decisions = self.score_speech(speech), {}
        for name in candidates:
            bar = self.threshold(scores[name], false_accept, len(candidates))
            value, bar = scores[name].value, bar if threshold is None else threshold
            decisions[name] = Decision(name if value > bar else None, value, bar)
        return max(decisions.items(), key=lambda item: (item[1].accepted, item[1].score))

    def name_turns(
        self,
        source: Source,
        turns: Iterable[Turn],
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> list[Turn]:
        """The turns, with each speaker identified, or else called unknown_1, unknown_2, ..."""
        quantile(false_accept)  # It is checked even if nobody speaks.
        clock, heard, turns = clock_of(turns), microphones_of(turns), list(turns)
        if heard and (files := files_in(source)):
            source = microphones.mean(microphones.read(files, heard, warn=microphones.ignore))
            rate = RATE
        recording = Utterance.of(source, rate)
        features = Features.of(recording.samples)
        labels = list(dict.fromkeys(turn.speaker for turn in sorted(turns)))
        claims = []
        for label in labels:
            if pieces := features.cut(recording.part_of(label, turns)):
                (speech,) = self.method.embed([pieces])
                name, decision = self.best(speech, [*self.voiceprints], false_accept)
                # Much speech shows up a stranger who only resembles the speaker piece by piece.
                if decision and self.method.likeness(speech, self.voiceprints[name].speech) > 1:
                    claims.append((decision.score, label, name))

        talking = {k: recording.frames_of(t for t in turns if t.speaker == k) for _, k, _ in claims}
        found: dict[str, str] = {}
        for _, label, name in sorted(claims, reverse=True):  # Nobody talks over themselves.
            others = [other for other in found if found[other] == name]
            if not any((talking[label] & talking[other]).any() for other in others):
                found[label] = name
        others = [label for label in labels if label not in found]
        found |= {label: unknown(n) for n, label in enumerate(others, 1)}
        named = [turn._replace(speaker=found[turn.speaker]) for turn in turns]
        return with_clock(named, clock, heard)

    def _embed(self, source: Source, rate: int | None) -> Embedded:
        with single_threaded_blas():
            return self.method.embed([pieces_of(Utterance.of(source, rate))])[0]

    def _explain(self, name: str, decision: Decision, speech: Embedded, usual: float) -> None:
        if speech.seconds < BRIEF_SECONDS and decision.score > decision.threshold / 2:
            advice = f"{speech.seconds:.1f} s of speech is too little to be sure. Give 3 s or more."
        elif decision.score > usual + self.calibration.offset:
            advice = (
                "a stranger on the same line or microphone might score as high. Enrol more or "
                "clearer speech, make a store from recordings that sound like these, or run "
                "`pycasp verify calibrate`."
            )
        else:
            return
        message = f"This may be {name}, but it is rejected: {advice}"
        warnings.warn(message, PyCASPWarning, stacklevel=4)
