"""The public class, which joins the audio, the models and the store."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pycasp import PyCASPWarning, Turn
from pycasp_apps.common.clock import clock_of, with_clock
from pycasp_apps.common.files import media_files
from pycasp_apps.speech import Source
from pycasp_apps.verification import names, store
from pycasp_apps.verification.background import Background, voices_in
from pycasp_apps.verification.pieces import Piece, analyse, seconds_in, speech_in
from pycasp_apps.verification.supervectors import Vectors
from pycasp_apps.verification.voiceprint import Voiceprint, score_all, threshold

FALSE_ACCEPT = 0.01
FEWEST_SECONDS_TO_ENROLL = 2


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


class Speakers:
    """The people enrolled in a store.

    A source is the path of an audio or video file, or mono samples at `rate` Hz. `false_accept` is
    the share of strangers that may be taken for someone enrolled.
    """

    def __init__(self, store_path: str | os.PathLike[str]) -> None:
        self._store = store.Store(Path(store_path))

    @classmethod
    def create(
        cls, store_path: str | os.PathLike[str], *sources: Source, rate: int | None = None
    ) -> "Speakers":
        """Make a store from unlabelled recordings, or folders of them, of two or more people."""
        store.FORMAT.check_vacant(Path(store_path))
        voices = []
        for source in sources:
            recordings = (
                media_files([source]) if isinstance(source, str | os.PathLike) else [source]
            )
            voices += [voice for recording in recordings for voice in voices_in(recording, rate)]
        store.create(Path(store_path), Background.train(voices))
        return cls(store_path)

    @property
    def background_voices(self) -> int:
        """How many voices the background seems to hold. Thresholds rest on them."""
        return int(self._store.n_voices)

    def enrolled(self) -> dict[str, float]:
        """The seconds of speech that are kept for each name, in order of name."""
        return self._store.seconds()

    def enroll(
        self,
        name: str,
        *sources: Source,
        rate: int | None = None,
        turns: Iterable[Turn] | None = None,
        label: str | None = None,
    ) -> None:
        """Add speech to a new or enrolled speaker: all of it or, after an error, none.

        With the `turns` of one recording, take only where `label` (or else `name`) talks alone.
        """
        name = names.checked(name)
        if not sources:
            raise ValueError(f"Give at least one recording of {name}.")
        if turns is not None:
            if len(sources) > 1:
                raise ValueError("Turns belong to one recording. Enrol from each in its turn.")
            clips = [speech_in(sources[0], rate, list(turns), label or name)]
        elif label is not None:
            raise ValueError("label picks a speaker's turns, so give turns as well.")
        else:
            clips = [speech_in(source, rate) for source in sources]
        background = self._background
        self._warn_of_doubles(name, [piece for clip in clips for piece in clip])

        def train(pieces: list[Piece]) -> Voiceprint:
            if seconds_in(pieces) < FEWEST_SECONDS_TO_ENROLL:
                raise ValueError(
                    f"{seconds_in(pieces)} s of speech is too short to enrol {name}. "
                    f"Give at least {FEWEST_SECONDS_TO_ENROLL} s, and 30 s if you can."
                )
            return Voiceprint.train(pieces, background)

        self._store.add(name, clips, train)

    def remove(self, name: str) -> None:
        """Forget a speaker, and wipe the speech that they were enrolled from."""
        self._store.remove(names.among(name, self.enrolled()))

    def scores(self, source: Source, *, rate: int | None = None) -> dict[str, float]:
        """Each enrolled speaker's score for a recording of one person."""
        return score_all(self._store.voiceprints(), self._supervectors(source, rate))

    def test(
        self,
        name: str,
        source: Source,
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> Decision:
        """Whether a recording of one person is of this one."""
        voiceprints = self._store.voiceprints()
        name = names.among(name, voiceprints)
        scores = score_all(voiceprints, self._supervectors(source, rate))
        return _decide({name: scores[name]}, false_accept)

    def identify(
        self, source: Source, *, rate: int | None = None, false_accept: float = FALSE_ACCEPT
    ) -> Decision:
        """Which enrolled speaker, if any, a recording of one person is of."""
        return _decide(score_all(self._everyone(), self._supervectors(source, rate)), false_accept)

    def name_turns(
        self,
        source: Source,
        turns: Iterable[Turn],
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> list[Turn]:
        """The turns, with each speaker identified, or else called unknown_1, unknown_2, ..."""
        clock, turns, voiceprints = clock_of(turns), list(turns), self._everyone()
        recording = analyse(source, rate)
        labels, claims = dict.fromkeys(turn.speaker for turn in sorted(turns)), []
        for label in labels:
            if pieces := recording.pieces(recording.alone(turns, label)):
                supervectors = self._store.space.supervectors(pieces)
                name, score, _ = _decide(score_all(voiceprints, supervectors), false_accept)
                if name and voiceprints[name].is_borne_out(supervectors):
                    claims.append((score, label, name))
        found: dict[str, str] = {}
        for _, label, name in sorted(claims, reverse=True):  # Nobody talks over themselves.
            others = [other for other in found if found[other] == name]
            if not any(recording.talk_at_once(turns, label, other) for other in others):
                found[label] = name
        unknown = [label for label in labels if label not in found]
        found |= {label: names.unknown(n) for n, label in enumerate(unknown, 1)}
        return with_clock([turn._replace(speaker=found[turn.speaker]) for turn in turns], clock)

    @functools.cached_property
    def _background(self) -> Background:
        return self._store.background()

    def _everyone(self) -> dict[str, Voiceprint]:
        if voiceprints := self._store.voiceprints():
            return voiceprints
        raise ValueError(f"Nobody is enrolled in {self._store.path}. Use `pycasp verify enroll`.")

    def _supervectors(self, source: Source, rate: int | None) -> Vectors:
        return self._store.space.supervectors(speech_in(source, rate))

    def _warn_of_doubles(self, name: str, pieces: list[Piece]) -> None:
        supervectors = self._store.space.supervectors(pieces)
        others = self._store.voiceprints()
        scores = {other: others[other].score(supervectors) for other in others.keys() - {name}}
        if scores and (double := _decide(scores, FALSE_ACCEPT).speaker):
            warnings.warn(
                f"This speech of {name} passes for {double}. Unless they are one person, strangers "
                "may too. Make a store whose background has people in the same room, or on the "
                "same kind of microphone.",
                PyCASPWarning,
                stacklevel=3,
            )


def _decide(scores: Mapping[str, float], false_accept: float) -> Decision:
    best, bar = max(scores, key=scores.__getitem__), threshold(false_accept, len(scores))
    return Decision(best if scores[best] > bar else None, scores[best], bar)
