"""Whether a voice in one recording, or on one microphone, is a person who was heard in another.

A voice is a speaker's row of the clustering's statistics, and a person is the sum of their voices.
The evidence is the same as within a recording. It has a perceptron of its own, because here one
person's channel may differ, and the candidates are many.
"""

import functools
from pathlib import Path

import numpy as np

from pycasp_apps.common.numerics import Perceptron
from pycasp_apps.speech.clustering import Clusters, evidence
from pycasp_apps.speech.frames import Doubles, Frames

MODEL_FILE = Path(__file__).with_name("linking.npz")
N_STRANGERS = 30  # In training, a voice is compared with the nearest of so many other people.
CAUTION = 1.0  # In log odds. To join two people is worse than to leave one person apart.


def odds_of_one_person(voices: Doubles, people: Doubles, n_known: int = 1) -> Frames:
    """For each pair of rows, log odds that are positive if the two should be joined.

    Among more known people, each one is less likely to be the voice's owner.
    """
    logits = _shipped_perceptron().logits(evidence(Clusters.of(voices), Clusters.of(people)))
    return np.asarray(logits[:, 0] - CAUTION - np.log(max(n_known / N_STRANGERS, 1)))


@functools.cache
def _shipped_perceptron() -> Perceptron:
    with np.load(MODEL_FILE) as arrays:
        return Perceptron(**arrays)
