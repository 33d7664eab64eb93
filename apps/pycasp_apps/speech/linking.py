"""Whether a voice in one recording, or on one microphone, is a person who was heard in another.

A voice is a speaker's row of the clustering's statistics, and a person is the sum of their voices.
The evidence is the same as within a recording. It has a perceptron of its own, because here one
person's channel may differ, and the candidates are many.
"""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from pycasp_apps.common.numerics import Perceptron, unit
from pycasp_apps.speech.clustering import N_CANDIDATES, Clusters, evidence
from pycasp_apps.speech.frames import Doubles, Frames

MODEL_FILE = Path(__file__).with_name("linking.npz")
N_STRANGERS = 30  # In training, a voice is compared with the nearest of so many other people.
CAUTION = 1.0  # In log odds. To join two people is worse than to leave one person apart.

_Name = TypeVar("_Name")
_Label = TypeVar("_Label")


def odds_of_one_person(voices: Doubles, people: Doubles, n_known: int = 1) -> Frames:
    """For each pair of rows, log odds that are positive if the two should be joined.

    Among more known people, each one is less likely to be the voice's owner.
    """
    logits = _shipped_perceptron().logits(evidence(Clusters.of(voices), Clusters.of(people)))
    return np.asarray(logits[:, 0] - CAUTION - np.log(max(n_known / N_STRANGERS, 1)))


class People(Generic[_Name]):
    """Everyone who has been heard so far, by name."""

    def __init__(self) -> None:
        self._places: dict[_Name, int] = {}
        self._rows: list[Doubles] = []
        self._directions = np.empty((0, 0), np.float32)  # It has room to grow.

    def add(self, voices: Mapping[_Name, Doubles]) -> None:
        """Add each voice to the person with its name, who may be new."""
        for name, voice in voices.items():
            if (place := self._places.setdefault(name, len(self._rows))) == len(self._rows):
                self._rows.append(np.zeros_like(voice))
            self._rows[place] += voice
            direction = _directions(self._rows[place][None])[0]
            if place == len(self._directions):
                self._directions = np.resize(self._directions, (2 * place + 1, len(direction)))
            self._directions[place] = direction

    def owners(
        self, voices: Mapping[_Label, Doubles], taken: Iterable[_Name] = ()
    ) -> dict[_Label, _Name]:
        """The known people among one recording's voices. Those who are `taken` are left out."""
        if not voices or not self._rows:
            return {}
        rows, n_known = np.array([*voices.values()]), len(self._rows)
        cosines = _directions(rows) @ self._directions[:n_known].T
        count = min(N_CANDIDATES, n_known)
        nearest = np.argpartition(-cosines, count - 1)[:, :count].ravel().tolist()
        people = np.array([self._rows[place] for place in nearest])
        odds = odds_of_one_person(rows.repeat(count, axis=0), people, n_known)
        labels, names, found, used = [*voices], [*self._places], dict[_Label, _Name](), {*taken}
        for k in np.argsort(-odds, kind="stable")[: np.count_nonzero(odds > 0)].tolist():
            if (label := labels[k // count]) not in found and names[nearest[k]] not in used:
                used.add(found.setdefault(label, names[nearest[k]]))
        return found


def _directions(rows: Doubles) -> Frames:
    return unit(Clusters.of(rows).voice)


@functools.cache
def _shipped_perceptron() -> Perceptron:
    with np.load(MODEL_FILE) as arrays:
        return Perceptron(**arrays)
