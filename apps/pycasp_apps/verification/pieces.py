"""From a recording to pieces of speech, each about three seconds long.

Background, enrolment and test audio are all cut alike, so what one teaches holds for another.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import Turn
from pycasp_apps.common import files
from pycasp_apps.speech import Source, at_16_khz, detect_speech, frames_in, log_spectra
from pycasp_apps.speech.frames import HOP_SECONDS, N_FILTERS, RATE
from pycasp_apps.speech.masks import Mask

PIECE_SECONDS = 3.0
SHORTEST_SECONDS = 0.5  # Two or three syllables.
MOST_PIECES = 60  # Of one voice in one recording. More only repeats what these say.

Piece = NDArray[np.float16]
"""(frames, 2, 40): c0 onwards, from mel and from linear filters, which is both whole spectra."""

Item = TypeVar("Item")


class Recording(NamedTuple):
    frames: Piece
    audible: Mask

    def pieces(self, within: Mask | bool = True) -> list[Piece]:
        """The speech among these frames, or no pieces if there is too little of it."""
        speech = np.flatnonzero(self.audible & within)
        if len(speech) * HOP_SECONDS < SHORTEST_SECONDS:
            return []
        parts = np.array_split(speech, max(1, round(len(speech) * HOP_SECONDS / PIECE_SECONDS)))
        return [self.frames[part] for part in spread(parts, MOST_PIECES)]

    def alone(self, turns: Sequence[Turn], label: str) -> Mask:
        """The frames in which this speaker talks and nobody else does."""
        other = frames_in((turn[:2] for turn in turns if turn.speaker != label), len(self.frames))
        return self._talking(turns, label) & ~other

    def talk_at_once(self, turns: Sequence[Turn], label: str, other: str) -> bool:
        return bool((self._talking(turns, label) & self._talking(turns, other)).any())

    def _talking(self, turns: Sequence[Turn], label: str) -> Mask:
        return frames_in((turn[:2] for turn in turns if turn.speaker == label), len(self.frames))


def samples_of(source: Source, rate: int | None) -> NDArray[np.float32]:
    """Samples at `RATE`, so that a file is decoded only once."""
    audio = at_16_khz(source, rate)
    return audio if isinstance(audio, np.ndarray) else pycasp.load_audio(audio, RATE)


def analyse(source: Source, rate: int | None) -> Recording:
    samples = samples_of(source, rate)
    cepstra = [
        extract(samples, RATE, n_coefficients=N_FILTERS, include_c0=True)
        for extract in (pycasp.mfcc, pycasp.lfcc)
    ]
    speech = detect_speech(log_spectra(samples, RATE))
    return Recording(np.stack(cepstra, axis=1, dtype=np.float16), speech.audible)


def speech_in(
    source: Source, rate: int | None, turns: Sequence[Turn] | None = None, label: str = ""
) -> list[Piece]:
    """All the speech or, with turns, one speaker's. ValueError if it is too little to judge."""
    if turns is not None and label not in (labels := sorted({turn.speaker for turn in turns})):
        raise ValueError(f"No turn is labelled {label!r}. Give one of the labels {labels}.")
    recording = analyse(source, rate)
    within = True if turns is None else recording.alone(turns, label)
    if pieces := recording.pieces(within):
        return pieces

    what = name_of(source) + ("" if turns is None else f", where {label} talks alone,")
    found = np.count_nonzero(recording.audible & within) * HOP_SECONDS
    if found or len(recording.frames) * HOP_SECONDS <= SHORTEST_SECONDS:
        raise ValueError(
            f"{what} is too short: it has {found:.2f} s of speech. "
            f"Give at least {SHORTEST_SECONDS} s, and 3 s or more if you can."
        )
    raise ValueError(f"{what} has no speech. Check that it is the right audio, and is audible.")


def name_of(source: Source) -> str:
    return files.name_of(source) if files.is_file(source) else "The audio"


def seconds_in(pieces: Sequence[Piece]) -> float:
    return round(sum(map(len, pieces)) * HOP_SECONDS, 2)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most this many of the items, at even steps."""
    count = min(most, len(items))
    return [items[k * len(items) // count] for k in range(count)]
