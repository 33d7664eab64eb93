"""How closely a video matches a query, and where."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycasp_apps.events.classifier import Doubles
from pycasp_apps.events.soundtrack import Soundtrack
from pycasp_apps.events.spectra import seconds
from pycasp_apps.events.vocabulary import Vocabulary
from pycasp_apps.speech.masks import Intervals

NEARLY_BEST = 0.75  # A part of a video matches if it has this share of the best part's merit.

Comparison = Callable[[Soundtrack], tuple[float, Intervals]]
"""From a video to its score, and the frames that match."""


class Match(NamedTuple):
    path: str
    score: float
    """From 0 to 1. Higher is closer."""
    times: list[tuple[float, float]]
    """The start and the end of each part of the video that matches, in order."""


def by_texture(query: Soundtrack, vocabulary: Vocabulary) -> Comparison:
    """Each of the query's passages finds its closest, and their cosines' root mean square is the
    score. That rewards one shared event above a faint likeness throughout."""
    wanted = vocabulary.directions(query.passages)

    def compare(video: Soundtrack) -> tuple[float, Intervals]:
        cosines = (wanted @ vocabulary.directions(video.passages).T).clip(0, 1)
        score = np.sqrt(np.square(cosines.max(axis=1)).mean())
        return float(score), _best(video.passages.spans, cosines.max(axis=0))

    return compare


def by_words(query: Soundtrack, vocabulary: Vocabulary) -> Comparison:
    """The thesis's way: the cosine between the TF-IDF weights of their words."""
    wanted = vocabulary.tf_idf(query.sounds, vocabulary.words(query.sounds))

    def compare(video: Soundtrack) -> tuple[float, Intervals]:
        words = vocabulary.words(video.sounds)
        shared = wanted * vocabulary.tf_idf(video.sounds, words)
        return float(shared.sum()), _best(video.sounds.turns, shared[words])

    return compare


METHODS = {"texture": by_texture, "thesis": by_words}


def times(spans: Intervals) -> list[tuple[float, float]]:
    """In seconds, with those that touch joined."""
    edges, counts = np.unique(spans, return_counts=True)
    return [(seconds(a), seconds(b)) for a, b in edges[counts == 1].reshape(-1, 2).tolist()]


def _best(spans: Intervals, merits: Doubles) -> Intervals:
    return np.asarray(spans[merits > NEARLY_BEST * merits.max()])
