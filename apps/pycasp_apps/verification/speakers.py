"""The public class, which joins the audio, the models and the store."""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pycasp import Turn
from pycasp_apps.files import media_files
from pycasp_apps.speech import Source
from pycasp_apps.verification import names, store
from pycasp_apps.verification.background import Background, voices_in
from pycasp_apps.verification.pieces import Piece, analyse, seconds_in, speech_in
from pycasp_apps.verification.voiceprint import Voiceprint, threshold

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
        store.check_vacant(Path(store_path))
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
        """How many people the background seems to hold. Thresholds rest on them."""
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
        return self._scores(self._store.voiceprints(), speech_in(source, rate))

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
        return self._decide({name: voiceprints[name]}, speech_in(source, rate), false_accept)

    def identify(
        self, source: Source, *, rate: int | None = None, false_accept: float = FALSE_ACCEPT
    ) -> Decision:
        """Which enrolled speaker, if any, a recording of one person is of."""
        return self._decide(self._everyone(), speech_in(source, rate), false_accept)

    def name_turns(
        self,
        source: Source,
        turns: Iterable[Turn],
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> list[Turn]:
        """The turns, with each speaker identified, or else called unknown_1, unknown_2, ..."""
        turns, voiceprints = list(turns), self._everyone()
        recording = analyse(source, rate)
        found: dict[str, str] = {}
        n_unknown = 0
        for label in dict.fromkeys(turn.speaker for turn in sorted(turns)):
            pieces = recording.pieces(recording.alone(turns, label))
            name = self._decide(voiceprints, pieces, false_accept).speaker if pieces else None
            n_unknown += name is None
            found[label] = name or names.unknown(n_unknown)
        return [turn._replace(speaker=found[turn.speaker]) for turn in turns]

    @functools.cached_property
    def _background(self) -> Background:
        return self._store.background()

    def _everyone(self) -> dict[str, Voiceprint]:
        if voiceprints := self._store.voiceprints():
            return voiceprints
        raise ValueError(f"Nobody is enrolled in {self._store.path}. Use `pycasp verify enroll`.")

    def _scores(
        self, voiceprints: Mapping[str, Voiceprint], pieces: list[Piece]
    ) -> dict[str, float]:
        supervectors = self._store.space.supervectors(pieces)
        return {name: voiceprint.score(supervectors) for name, voiceprint in voiceprints.items()}

    def _decide(
        self, voiceprints: Mapping[str, Voiceprint], pieces: list[Piece], false_accept: float
    ) -> Decision:
        bar = threshold(false_accept, len(voiceprints))
        name, score = max(self._scores(voiceprints, pieces).items(), key=lambda item: item[1])
        return Decision(name if score > bar else None, score, bar)
