"""A recording, or one speaker's part of it, that is to be taken as one voice."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

import pycasp
from pycasp import Turn
from pycasp.io import is_file, name_of
from pycasp_apps.speech.detector import LIKELY, Speech, speech_in
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    RATE,
    Samples,
    Source,
    at_16_khz,
    frames_in,
    log_spectra,
)
from pycasp_apps.speech.masks import Mask
from pycasp_apps.speech.network import voice_activity

MIN_SECONDS = 0.5  # Of speech: two or three syllables.
MARGIN_FRAMES = 30  # The speaker network was trained on speech with its pauses.
BRIEF_FRAMES = 300  # In less, the detector has too little context to be certain.


class Utterance(NamedTuple):
    name: str
    """For messages."""
    samples: Samples
    speech: Speech
    allowed: Mask
    """The frames that may be used."""

    @classmethod
    def of(cls, source: Source, rate: int | None) -> "Utterance":
        audio = at_16_khz(source, rate)
        samples = audio if isinstance(audio, np.ndarray) else pycasp.load_audio(audio, RATE)
        activity = voice_activity(log_spectra(samples, RATE))
        speech = speech_in(activity)
        if len(activity.odds) < BRIEF_FRAMES and speech.audible.sum() * HOP_SECONDS < MIN_SECONDS:
            speech = Speech(activity.odds > LIKELY, activity.odds > LIKELY)
        name = name_of(source) if is_file(source) else "The audio"
        return cls(name, samples, speech, np.ones(len(activity.odds), bool))

    def part_of(self, label: str, turns: Sequence[Turn]) -> "Utterance":
        """Where this speaker talks and nobody else does."""
        own = self.frames_of(turn for turn in turns if turn.speaker == label)
        others = self.frames_of(turn for turn in turns if turn.speaker != label)
        name = f"{self.name}, where {label} talks alone,"
        return self._replace(name=name, allowed=own & ~others)

    def frames_of(self, turns: Iterable[Turn]) -> Mask:
        return frames_in((turn[:2] for turn in turns), len(self.allowed))

    def audible(self) -> Mask:
        """The frames in which the voice can be heard."""
        return self.speech.audible & self.allowed

    def around_speech(self) -> Mask:
        """The speech, with its short pauses and a margin."""
        near = np.convolve(self.speech.turns, np.ones(2 * MARGIN_FRAMES + 1, bool))
        return np.asarray(near[MARGIN_FRAMES:-MARGIN_FRAMES] & self.allowed)

    def seconds(self) -> float:
        return round(np.count_nonzero(self.audible()) * HOP_SECONDS, 2)

    def checked(self) -> "Utterance":
        """Raises ValueError if there is too little speech to tell a voice by."""
        if (seconds := self.seconds()) >= MIN_SECONDS:
            return self
        if seconds or len(self.allowed) * HOP_SECONDS <= MIN_SECONDS:
            raise ValueError(
                f"{self.name} is too short: it has {seconds:.2f} s of speech. "
                f"Give at least {MIN_SECONDS} s, and 3 s or more if you can."
            )
        raise ValueError(
            f"{self.name} has no speech. Check that it is the right audio, and is audible."
        )
