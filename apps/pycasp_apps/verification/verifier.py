"""From voiceprints to decisions: scores, thresholds, their calibration, and naming speakers.

Each method makes a unit vector of each piece of speech, and scores it in three steps:

1. The directions in which channels move every voice are projected out (NAP).
2. Its cosine with the speaker's direction goes through Fisher's transform, which removes the
   ceiling of 1, and is averaged over the pieces.
3. That is normalised by the scores of a cohort in the speaker's own channel (Z-norm).

An impostor gains most by sharing the speaker's channel, so a threshold that holds there holds in
any other. The channel of the recording under test is therefore never needed.
"""

import difflib
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import stdtrit

from pycasp import PyCASPWarning, Turn, single_threaded_blas
from pycasp.io import Diarization, rttm_ids
from pycasp_apps.common.files import files_in
from pycasp_apps.common.numerics import unit
from pycasp_apps.common.turns import NOBODY
from pycasp_apps.speech import microphones
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.speech.frames import RATE, Frames, Samples, Source, frames_in
from pycasp_apps.verification.pieces import Features, Voice, pieces_of

FALSE_ACCEPT = 0.01
BRIEF_SECONDS = 2  # With less speech than this, the true speaker is often missed.
# A few voices say little about impostors' scores, so estimates from them are shrunk towards a
# prior, which counts for this many voices.
PRIOR_VOICES = 10
# Some impostors do sound like the speaker, so the tail is Student's, and heavier than a Gaussian's.
TAIL_DEGREES_OF_FREEDOM = 20


class Embeddings(NamedTuple):
    """A method's unit vectors for some speech, and how many seconds of speech they stand for."""

    vectors: Frames
    seconds: float

    @property
    def centre(self) -> Frames:
        return unit(self.vectors.mean(axis=0))

    @classmethod
    def joined(cls, parts: Sequence["Embeddings"]) -> "Embeddings":
        vectors, seconds = zip(*parts, strict=True)
        return cls(np.concatenate(vectors), sum(seconds))


class Voiceprint(NamedTuple):
    """A speaker's model."""

    nuisance: Frames
    """Orthonormal rows, which are projected out of every vector."""
    direction: Frames
    mean: float
    deviation: float
    """`mean` and `deviation` describe impostors' scores in the speaker's channel."""
    margin: float
    """What the threshold adds, in deviations, for effects that the cohort could not show."""
    centre: Frames
    seconds: float
    """`centre` is the speaker's mean vector, over this much speech."""

    def score(self, speech: Embeddings) -> float:
        """How many deviations above an impostor's the pieces score, on average.

        An average spreads no more widely than its terms do. So a threshold that is set on single
        pieces holds for a recording of any length.
        """
        cosines = project_out(speech.vectors, self.nuisance) @ self.direction
        return (float(fisher_z(cosines).mean()) - self.mean) / self.deviation

    @property
    def speech(self) -> Embeddings:
        return Embeddings(self.centre[None], self.seconds)


class Method(Protocol):
    name: str
    model: str
    """The name of what makes the vectors. Vectors of two models are never compared."""

    def embed(self, voices: Sequence[Voice]) -> list[Embeddings]: ...

    def voiceprint(self, clips: Sequence[Voice], speech: Embeddings) -> Voiceprint:
        """Train a speaker's model. `speech` is what `embed` made of the clips."""

    def similarity(self, speech: Embeddings, other: Embeddings) -> float:
        """Above 1 if the two seem to be of one person. It has no stated error rate."""

    def matcher(self, clips: Sequence[Voice], speech: Embeddings) -> Callable[[Embeddings], float]:
        """A slower and more careful `similarity` to `speech`, which may use the clips too."""


class Decision(NamedTuple):
    speaker: str | None
    """Who was accepted, or None."""
    score: float
    """In deviations above the score of an impostor."""
    threshold: float

    @property
    def accepted(self) -> bool:
        return self.speaker is not None

    def __bool__(self) -> bool:
        """Whether it is accepted. As a plain tuple, a rejection would be true."""
        return self.accepted


class Score(NamedTuple):
    value: float
    margin: float
    """What its threshold must add, for a channel that the cohort may not have shown."""


class Calibration(NamedTuple):
    """What labelled trials have shown. The default changes no threshold."""

    offset: float = 0.0
    """It is added to every threshold."""
    margin: float = 0.0
    """The widest margin in the trials, which the offset already allows for."""

    @classmethod
    def fit(cls, impostors: Sequence[Score], false_accept: float) -> "Calibration":
        values = sorted(score.value for score in impostors)
        limit = values[-cls.rank(len(values), false_accept)]
        widest = max(score.margin for score in impostors)
        return cls(limit - impostor_quantile(false_accept), widest)

    @staticmethod
    def rank(n_impostors: int, false_accept: float) -> int:
        """The k for which a new impostor beats the k-th highest of n at this rate, k / (n + 1)."""
        impostor_quantile(false_accept)
        if (rank := math.floor(false_accept * (n_impostors + 1) + 1e-9)) < 1:
            raise ValueError(
                f"{n_impostors} nontarget trials cannot show a false-accept rate of "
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

    def score_speech(self, speech: Embeddings) -> dict[str, Score]:
        """Each speaker's score, and the margin that its threshold needs.

        A channel that the cohort lacks makes everyone in it sound alike. So the other speakers'
        median score widens the margin (T-norm). That takes two others, since one may be the same
        person.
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
        margin = max(score.margin - known_margin, 0)
        return impostor_quantile(false_accept, n_speakers) + offset + margin

    def decide(
        self,
        source: Source,
        name: str | None = None,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> Decision:
        """Test the speaker of this name, or else everyone. A doubtful rejection gets a warning."""
        if threshold is not None and not math.isfinite(threshold):
            raise ValueError(f"threshold must be a finite number, not {threshold}.")
        names = self.voiceprints
        candidates = [*names] if name is None else [enrolled_name(name, names)]
        plain_threshold = impostor_quantile(false_accept, len(candidates))
        speech = self._embed(source, rate)
        name, decision = self.best(speech, candidates, false_accept, threshold)
        if not decision and threshold is None:
            self._explain(name, decision, speech, plain_threshold)
        return decision

    def best(
        self,
        speech: Embeddings,
        candidates: Sequence[str],
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> tuple[str, Decision]:
        """The highest scorer among the candidates who pass, or among them all if none does."""
        scores, decisions = self.score_speech(speech), {}
        for name in candidates:
            limit = self.threshold(scores[name], false_accept, len(candidates))
            value, limit = scores[name].value, limit if threshold is None else threshold
            decisions[name] = Decision(name if value > limit else None, value, limit)
        return max(decisions.items(), key=lambda item: (item[1].accepted, item[1].score))

    def name_turns(
        self,
        source: Source,
        turns: Iterable[Turn],
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> Diarization:
        """The turns, with each speaker identified, or else called unknown_1, unknown_2, ..."""
        impostor_quantile(false_accept)  # This checks the rate, even if nobody speaks.
        turns = Diarization.of(turns)
        if (used := turns.microphones) and (files := files_in(source)):
            source = microphones.mean(microphones.read(files, used, warn=microphones.ignore))
            rate = RATE
        found = self._identify_labels(Utterance.of(source, rate), turns, false_accept)
        labels = dict.fromkeys(turn.speaker for turn in sorted(turns) if turn.speaker not in found)
        found |= {label: f"unknown_{n}" for n, label in enumerate(labels, 1)}
        return turns.renamed(found)

    def _identify_labels(
        self, recording: Utterance, turns: Sequence[Turn], false_accept: float
    ) -> dict[str, str]:
        """The enrolled name for each label that has one."""
        matches, talking, found = [], {}, dict[str, str]()
        for label, pieces in Features.of(recording.samples).cut_by_speaker(recording, turns):
            (speech,) = self.method.embed([pieces])
            name, decision = self.best(speech, [*self.voiceprints], false_accept)
            # Long speech exposes an impostor who resembles the speaker only piece by piece.
            if decision and self.method.similarity(speech, self.voiceprints[name].speech) > 1:
                matches.append((decision.score, label, name))
                own = (turn for turn in turns if turn.speaker == label)
                talking[label] = frames_in(own, len(recording.allowed))
        for _, label, name in sorted(matches, reverse=True):  # Nobody talks over themselves.
            if not any((talking[label] & talking[k]).any() for k in found if found[k] == name):
                found[label] = name
        return found

    def _embed(self, source: Source, rate: int | None) -> Embeddings:
        with single_threaded_blas():
            return self.method.embed([pieces_of(Utterance.of(source, rate))])[0]

    def _explain(
        self, name: str, decision: Decision, speech: Embeddings, plain_threshold: float
    ) -> None:
        if speech.seconds < BRIEF_SECONDS and decision.score > decision.threshold / 2:
            advice = f"{speech.seconds:.1f} s of speech is too little to be sure. Give 3 s or more."
        elif decision.score > plain_threshold + self.calibration.offset:
            advice = (
                "a stranger on the same line or microphone might score as high. Enrol more or "
                "clearer speech, make a store from recordings that sound like these, or run "
                "`pycasp verify calibrate`."
            )
        else:
            return
        message = f"This may be {name}, but it is rejected: {advice}"
        warnings.warn(message, PyCASPWarning, stacklevel=4)


def impostor_quantile(false_accept: float, n_speakers: int = 1) -> float:
    """The score that an impostor reaches at this rate, against any of so many voiceprints."""
    if not 0 < false_accept <= 0.5:
        raise ValueError(
            f"The false-accept rate must be over 0 and at most 0.5, not {false_accept}. "
            "It is a fraction: 0.01 lets in one stranger in 100."
        )
    return -float(stdtrit(TAIL_DEGREES_OF_FREEDOM, false_accept / n_speakers))


# The arithmetic that the methods share.


def corrected_cosine(speech: Embeddings, other: Embeddings, half_reliable_seconds: float) -> float:
    """The cosine that two voices would have with endless speech, in which words average out.

    With `half_reliable_seconds` of speech, what is said moves a vector as far as who says it.
    """
    shares = [each.seconds / (each.seconds + half_reliable_seconds) for each in (speech, other)]
    return float(speech.centre @ other.centre) / math.sqrt(math.prod(shares))


def orthonormal_basis(*directions: Frames) -> Frames:
    return np.asarray(np.linalg.qr(np.vstack(directions).T)[0].T, np.float32)


def project_out(vectors: Frames, nuisance: Frames) -> Frames:
    return unit(vectors - vectors @ nuisance.T @ nuisance)


def fisher_z(cosines: Frames) -> Frames:
    return np.arctanh(np.clip(cosines, -0.999, 0.999))


def shrinkage_weight(n_voices: int) -> float:
    """The weight of an estimate from so many voices, against its prior."""
    return n_voices / (n_voices + PRIOR_VOICES)


# Naming the voices of a stream, as their speech comes in.

# A voice is tested at most once for each of these amounts of its speech. Every test is another
# chance for an impostor, so the tests share the false-accept rate.
TRIAL_SECONDS = (1, 4, 10, 20)
MAX_UNDECIDED = 32  # Voices whose samples are kept. The one that spoke longest ago goes first.


@dataclass
class _Undecided:
    blocks: list[Samples] = field(default_factory=list)
    n_tried: int = 0

    def n_due(self) -> int:
        return sum(sum(map(len, self.blocks)) >= seconds * RATE for seconds in TRIAL_SECONDS)


class OnlineIdentifier:
    """Names the labels of a stream. A label that has been given an enrolled name keeps it."""

    def __init__(self, verifier: Verifier, false_accept: float) -> None:
        impostor_quantile(false_accept)
        self._verifier = verifier
        self._false_accept = false_accept / len(TRIAL_SECONDS)
        self._undecided: dict[int, _Undecided] = {}
        self._decided: dict[int, str | None] = {}
        self._numbers: dict[int, int] = {}

    def update(self, label: int, samples: Samples) -> None:
        """Add samples in which only this label's speaker talks."""
        if label not in self._decided:
            voice = self._undecided[label] = self._undecided.pop(label, _Undecided())
            if len(samples) and voice.n_due() < len(TRIAL_SECONDS):
                voice.blocks.append(samples)
        if len(self._undecided) > MAX_UNDECIDED:
            del self._undecided[next(iter(self._undecided))]

    def name(self, label: int) -> str:
        if (voice := self._undecided.get(label)) and voice.n_due() > voice.n_tried:
            samples, voice.n_tried = np.concatenate(voice.blocks), voice.n_due()
            whole = [Turn(0, len(samples) / RATE, "")]
            ((*_, name),) = self._verifier.name_turns(samples, whole, RATE, self._false_accept)
            is_known = name in self._verifier.voiceprints
            if is_known or voice.n_tried == len(TRIAL_SECONDS):
                self._decided[label] = name if is_known else None
                del self._undecided[label]
        if known := self._decided.get(label):
            return known
        return f"unknown_{self._numbers.setdefault(label, len(self._numbers) + 1)}"


# What a speaker may be called.


def checked_name(name: str) -> str:
    """A valid name in the form that is stored, where an accent is the same however it was typed."""
    is_line = isinstance(name, str) and all(
        unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp") for character in name
    )
    if not is_line or not name.strip():
        raise ValueError(f"A speaker's name must be one line of text, not {name!r}.")
    if re.fullmatch(rf"{NOBODY}|unknown[_\s]\d+", name.strip()):
        raise ValueError(f"{name!r} is kept for voices that are not enrolled. Choose another name.")
    return composed(name.strip())


def enrolled_name(name: str, enrolled: Collection[str]) -> str:
    """Like `checked_name`, for someone who must be enrolled."""
    name = checked_name(name)
    if name in enrolled:
        return name
    nearest = difflib.get_close_matches(name, enrolled, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else "`pycasp verify list` shows who is."
    raise ValueError(f"{name!r} is not enrolled. {advice}")


def name_for_label(label: str, enrolled: Collection[str]) -> str:
    """The enrolled name that a label stands for, or else the label as a new name."""
    return names_by_rttm_id(enrolled).get(checked_name(label), checked_name(label))


def names_by_rttm_id(enrolled: Collection[str]) -> dict[str, str]:
    """The names, by the single word that stands for each in RTTM, such as `Ann_Lee`."""
    return {word: name for name, word in rttm_ids(enrolled).items()}


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
