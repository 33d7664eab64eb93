"""When the conditions of a recording change, each person may come out as two speakers.

The sign of that is a moment at which speakers seem to give way to others. It may also be a real
change of people, so each method tests the speakers on its two sides in its own way.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.speech.masks import Mask

Pair = tuple[int, int]

MAX_STRAY_SHARE = 0.1  # Of a speaker's speech, which may lie on the wrong side of a change.
MIN_SIDE_SHARE = 0.03  # Of all the speech, that must belong to speakers on each side alone.
MAX_SPEAKERS_EACH_SIDE = 8  # Among more, some would match by chance.


class Turnover(NamedTuple):
    """A moment at which some speakers stop for good, and others begin."""

    time: int
    is_before: Mask
    is_after: Mask
    share: float
    """Of all the speech, that belongs to those speakers."""

    def matches(self, scores: NDArray[Any], threshold: float) -> list[Pair]:
        """(before, after): the speakers on opposite sides who are each other's best match."""
        across = np.outer(self.is_before, self.is_after)
        pairs = mutual_best(np.where(across | across.T, scores, -np.inf), threshold)
        return [(j, k) if self.is_before[j] else (k, j) for j, k in pairs]


def turnover(labels: Labels, times: Labels) -> Turnover | None:
    """The clearest such moment, if any. Each label goes with one of the `times`, in order."""
    sizes = np.bincount(labels)
    if not 2 <= len(sizes) <= 2 * MAX_SPEAKERS_EACH_SIDE:
        return None
    before = (labels[:-1, None] == np.arange(len(sizes))).cumsum(axis=0)
    strays = np.minimum(before, sizes - before)
    is_before, is_after = (n <= MAX_STRAY_SHARE * sizes for n in (sizes - before, before))
    changed = ((is_before | is_after) * (sizes - strays)).sum(axis=1)
    # At either end of a recording, everybody is on one side. So the lesser side counts as well.
    lesser = np.minimum((is_before * before).sum(axis=1), (is_after * (sizes - before)).sum(axis=1))
    merits = changed * (lesser >= MIN_SIDE_SHARE * len(labels))
    if not merits[best := merits.argmax()]:
        return None
    return Turnover(
        int(times[best + 1]), is_before[best], is_after[best], changed[best] / len(labels)
    )


def mutual_best(scores: NDArray[Any], threshold: float) -> list[Pair]:
    """The pairs that score above the threshold, and higher than either does with anyone else."""
    best = scores.argmax(axis=1).tolist()
    return [
        (j, k) for j, k in enumerate(best) if j < k and best[k] == j and scores[j, k] > threshold
    ]


def joined(pairs: Iterable[Pair], n_speakers: int) -> Labels:
    """Each speaker's new number, once the two of each pair are one."""
    labels = np.arange(n_speakers)
    for j, k in pairs:
        labels[labels == labels[k]] = labels[j]
    return np.unique(labels, return_inverse=True)[1]
