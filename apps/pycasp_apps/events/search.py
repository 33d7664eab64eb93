"""Search by example: how like a query each video is, and where."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.common.vectors import unit
from pycasp_apps.events import timeline
from pycasp_apps.events.classifier import Doubles
from pycasp_apps.events.description import FOREGROUND, SHARES, WHOLE, Description, Features
from pycasp_apps.events.features import seconds
from pycasp_apps.events.negatives import negatives
from pycasp_apps.events.words import Sounds, Vocabulary
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Intervals, bridged, runs

NEARLY_BEST = 0.75  # A part of a video matches if it has this share of the best part's merit.
SALIENT_DB = 17  # A query's windows that are further under its loudest are pauses.
MAX_PASSAGE = 12  # Windows.
SAME_SOUND = 0.4  # The least cosine between a passage and its next window.
BY_CHANCE = 0.995  # A match is good if it beats this share of the pieces that are no event.
SHARED_WORDS = 0.5  # Or, in the thesis's way, if the cosine is this.

Times = list[tuple[float, float]]


class Passages(NamedTuple):
    """What formats 1 and 2 of the index kept in place of a description."""

    spans: Intervals
    textures: NDArray[np.float16]


class Soundtrack(NamedTuple):
    sounds: Sounds
    heard: Description | Passages


class _Match(NamedTuple):
    path: str
    score: float
    """From 0 to 1. Higher is closer."""
    times: Times
    """The start and the end of each part of the video that matches, in order."""


class Match(_Match):
    """It unpacks into three, and `is_good` says whether the likeness is more than chance."""

    is_good: bool = True


class Comparison(NamedTuple):
    of: Callable[[Soundtrack], tuple[float, Callable[[], Times]]]
    """A video's score, and a function that gives the times. Few videos need those."""
    good: float
    """The least score that is."""


def by_texture(queries: Sequence[Soundtrack], features: Features, _: Vocabulary) -> Comparison:
    """Each passage of each query finds its closest window, and the score is their cosines' root
    mean square. That rewards one shared event above a faint likeness throughout."""
    against = negatives(features.network)

    def placed(rows: NDArray[np.float16]) -> Frames:
        centred, projection = rows - against.centre, against.projection
        return unit(centred @ projection if projection.ndim == 2 else centred * projection)

    each = [np.array(list(_passages(placed, query.heard))) for query in queries]
    wanted = unit(np.vstack(each))
    weights = np.concatenate([np.full(len(own), 1 / len(own) / len(each)) for own in each])

    def score(cosines: Frames) -> float:
        return float(np.sqrt(np.square(cosines.max(axis=0)) @ weights))

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        if isinstance(heard := video.heard, Passages):  # They are taken to be all foreground.
            rows = np.tile(against.centre.astype(np.float16), (len(heard.textures), 1))
            rows[:, WHOLE], rows[:, FOREGROUND], rows[:, SHARES] = heard.textures, heard.textures, 0
            cosines = (placed(rows) @ wanted.T).clip(0, 1)
            return score(cosines), lambda: _joined(heard.spans, cosines.max(axis=1))
        directions = _steadied(placed(heard.rows), heard.peaks)
        cosines = (directions @ wanted.T).clip(0, 1) * np.exp(-timeline.faintness(heard) / 4)[
            :, None
        ]
        return score(cosines), lambda: _moments(heard, cosines)

    pieces = _steadied(placed(against.pieces), np.zeros(against.pieces.shape[:2], np.float32))
    chance = np.quantile((pieces @ wanted.T).max(axis=1), BY_CHANCE, axis=0)
    return Comparison(compare, score(chance[None].clip(0)))


def _passages(
    placed: Callable[[NDArray[np.float16]], Frames], heard: Description | Passages
) -> Iterator[Frames]:
    """The mean direction of each few seconds of one sound, where the query's foreground is loud."""
    assert isinstance(heard, Description)
    is_salient, directions = heard.peaks >= heard.peaks.max() - SALIENT_DB, placed(heard.rows)
    steady = _steadied(directions, heard.peaks)
    passage: list[int] = []
    for k in np.flatnonzero(is_salient).tolist():
        is_other = passage and unit(directions[passage].mean(axis=0)) @ steady[k] < SAME_SOUND
        if is_other or len(passage) == MAX_PASSAGE:
            yield directions[passage].mean(axis=0)
            passage = []
        passage.append(k)
    yield directions[passage].mean(axis=0)


def _steadied(directions: Frames, decibels: Frames) -> Frames:
    """Each window's with its neighbours', as far as their foreground is as loud."""
    totals = directions.copy()
    for lag in (1, 2):
        share = np.exp(-abs(decibels[..., lag:, None] - decibels[..., :-lag, None]) / 10)
        totals[..., lag:, :] += share * directions[..., :-lag, :]
        totals[..., :-lag, :] += share * directions[..., lag:, :]
    return unit(totals)


def _moments(heard: Description, cosines: Frames) -> Times:
    best = cosines.max(axis=0)
    fits = (cosines >= NEARLY_BEST * best)[:, best >= NEARLY_BEST * best.max()].any(axis=1)
    return [timeline.edges(heard, *run) for run in bridged(runs(fits), timeline.MAX_PAUSE).tolist()]


def by_words(queries: Sequence[Soundtrack], _: Features, vocabulary: Vocabulary) -> Comparison:
    """The thesis's way: the cosine between the TF-IDF weights of their words."""
    wanted = sum(vocabulary.tf_idf(sounds, vocabulary.words(sounds)) for sounds, _ in queries)
    wanted /= np.linalg.norm(wanted)

    def compare(video: Soundtrack) -> tuple[float, Callable[[], Times]]:
        words = vocabulary.words(video.sounds)
        shared = wanted * vocabulary.tf_idf(video.sounds, words)
        return float(shared.sum()), lambda: _joined(video.sounds.turns, shared[words])

    return Comparison(compare, SHARED_WORDS)


METHODS = {"texture": by_texture, "thesis": by_words}


def _joined(spans: Intervals, merits: Doubles | Frames) -> Times:
    """The best of them in seconds, with those that touch joined."""
    edges, counts = np.unique(spans[merits > NEARLY_BEST * merits.max()], return_counts=True)
    return [(seconds(a), seconds(b)) for a, b in edges[counts == 1].reshape(-1, 2).tolist()]
