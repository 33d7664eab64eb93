"""Naming the voices of a stream, as their speech comes in."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pycasp import Turn
from pycasp_apps.speech.frames import RATE, Samples
from pycasp_apps.verification import names
from pycasp_apps.verification.gallery import Gallery
from pycasp_apps.verification.voiceprint import quantile

# A voice is tried at most once for each of these amounts of its speech. Every try is another chance
# for a stranger, so they share the false-accept rate.
TRIAL_SECONDS = (1, 4, 10, 20)
MAX_UNDECIDED = 32  # Voices whose sound is kept. The one that was heard longest ago goes first.


@dataclass
class _Voice:
    blocks: list[Samples] = field(default_factory=list)
    n_tried: int = 0

    def n_due(self) -> int:
        return sum(sum(map(len, self.blocks)) >= seconds * RATE for seconds in TRIAL_SECONDS)


class LiveNames:
    """A voice that has been given an enrolled name keeps it."""

    def __init__(self, store: str | os.PathLike[str], false_accept: float) -> None:
        quantile(false_accept)
        self._verifier = Gallery(Path(store), None).everyone()
        self._false_accept = false_accept / len(TRIAL_SECONDS)
        self._undecided: dict[int, _Voice] = {}
        self._decided: dict[int, str | None] = {}
        self._numbers: dict[int, int] = {}

    def hear(self, label: int, samples: Samples) -> None:
        """More of one voice alone."""
        if label not in self._decided:
            voice = self._undecided[label] = self._undecided.pop(label, _Voice())
            if len(samples) and voice.n_due() < len(TRIAL_SECONDS):
                voice.blocks.append(samples)
        if len(self._undecided) > MAX_UNDECIDED:
            del self._undecided[next(iter(self._undecided))]

    def name(self, label: int) -> str:
        if (voice := self._undecided.get(label)) and voice.n_due() > voice.n_tried:
            samples, voice.n_tried = np.concatenate(voice.blocks), voice.n_due()
            whole = [Turn(0, len(samples) / RATE, "")]
            ((*_, name),) = self._verifier.name_turns(samples, whole, RATE, self._false_accept)
            if (is_known := name in self._verifier.voiceprints) or voice.n_tried == len(
                TRIAL_SECONDS
            ):
                self._decided[label] = name if is_known else None
                del self._undecided[label]
        return self._decided.get(label) or names.unknown(
            self._numbers.setdefault(label, len(self._numbers) + 1)
        )
