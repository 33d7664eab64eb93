"""From scores to decisions: thresholds, their calibration, and naming the voices in a recording."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pycasp import PyCASPWarning, Turn, single_threaded_blas
from pycasp_apps.common.clock import clock_of, microphones_of, with_clock
from pycasp_apps.common.files import files_in
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import RATE, Source
from pycasp_apps.speech.utterance import Utterance
from pycasp_apps.verification import names
from pycasp_apps.verification.pieces import Features, pieces_of
from pycasp_apps.verification.voiceprint import Embedded, Method, Voiceprint, quantile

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
        candidates = [*self.voiceprints] if name is None else [names.among(name, self.voiceprints)]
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
        unknown = [label for label in labels if label not in found]
        found |= {label: names.unknown(n) for n, label in enumerate(unknown, 1)}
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
