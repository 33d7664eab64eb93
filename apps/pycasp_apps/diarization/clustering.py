"""The hmm method's core: cut the speech into too many clusters, and merge those that sound alike.

Score each half-second of two clusters under one's model against the other's. They are one voice if
their scores lie no farther apart than those of any one voice, cut in two, would. That distance, d',
is in units of the scores' own spread, so one limit serves in a studio, in noise and by telephone.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import KMeans
from pycasp_apps.common.vectors import n_distinct, unit
from pycasp_apps.diarization.blocks import BLOCK_FRAMES, Blocks, Labels
from pycasp_apps.diarization.conditions import joined, mutual_best
from pycasp_apps.diarization.resegmentation import turn_model
from pycasp_apps.speech.frames import HOP_SECONDS, Frames

Matrix = NDArray[np.float64]

CLUSTERS_PER_ROOT_SECOND, MAX_CLUSTERS = 2.0, 64
PIECE_BLOCKS, MAX_PIECES = 8, 4000
DIRECTIONS = 19  # As many as there are features, so that k-means needs no new kernel.

MIN_TURN_BLOCKS = 3
CHANGE_COST = 25.0

# A Gaussian cut in half has a d' of 2.65, and more if a tail is cut off. The three figures were
# chosen on other conversations than those that docs/benchmarks.md scores.
SEPARATION = 3.3
UNEVENNESS = 0.45  # Taken off d' for each factor of e between the clusters' sizes.
SMALL_SAMPLE_VARIANCE = (
    1.2  # Added to the variance, over the size: a few blocks may agree by chance.
)

# The tail of a voice is scattered over the recording. A cluster that is one short turn is no tail.
GUEST_BLOCKS, GUEST_UNEVENNESS = range(12, 21), 0.4

PLAINLY_ONE_VOICE = 2.5  # Pairs as close as this are merged together, which saves rounds.

MIN_CROWD_SECONDS, MAX_SURVIVING_SHARE = 200, 0.7
MAX_IMPURITY = (
    0.1  # In cosine. It was under 0.05 with up to 8 voices, and over 0.2 with 85 or more.
)
PROBE_BLOCKS, CROWD_BLOCKS, MAX_CROWD_CLUSTERS = 4, 16, 600
CROWD_THRESHOLD = 0.8


def cluster(blocks: Blocks, n_first: int | None, min_speakers: int) -> Labels:
    """Label the blocks with `min_speakers` or more speakers, starting from `n_first` clusters."""
    # With more speech there are more clusters, and each has more of it.
    seconds = len(blocks) * BLOCK_FRAMES * HOP_SECONDS
    usual = max(min(round(CLUSTERS_PER_ROOT_SECOND * seconds**0.5), MAX_CLUSTERS), 2 * min_speakers)
    labels, _ = _purified(
        blocks, _first_clusters(blocks, min(n_first or usual, len(blocks))), min_speakers
    )
    labels = merged(blocks, labels, min_speakers, len(blocks))
    if n_first or seconds < MIN_CROWD_SECONDS:
        return labels
    # The clusters were too few if hardly any merged, or if each holds several voices.
    probes = Probes.of(blocks)
    is_full = labels.max() + 1 > MAX_SURVIVING_SHARE * usual
    if is_full or probes.neighbours - probes.within(labels) > MAX_IMPURITY:
        return _crowd(blocks, probes, min_speakers)
    return labels


def merged(blocks: Blocks, labels: Labels, min_speakers: int, max_speakers: int) -> Labels:
    """Merge clusters until no two are one voice, within these bounds on their number."""
    while True:
        labels, scores = _purified(blocks, labels, min_speakers)
        if not (pairs := _pairs_to_merge(separations(scores, labels), min_speakers, max_speakers)):
            return labels
        labels = joined(pairs, scores.shape[1])[labels]


def separations(scores: Frames, labels: Labels) -> Matrix:
    """(K, K): for each two clusters, d' of the difference between their models' scores."""
    sizes = np.bincount(labels)
    gaps, squares = np.empty((2, len(sizes), len(sizes)))
    for k, size in enumerate(sizes):
        own = scores[labels == k] / BLOCK_FRAMES
        margins = own[:, [k]] - own
        half_seconds = (margins[1:] + margins[:-1]) / 2 if size > 1 else margins
        gaps[k] = margins.mean(axis=0)
        squares[k] = ((half_seconds - gaps[k]) ** 2).mean(axis=0) * size
    variances = (squares + squares.T) / (sizes + sizes[:, None])
    variances += SMALL_SAMPLE_VARIANCE * (1 / sizes + 1 / sizes[:, None])
    unevenness = abs(np.log(sizes / sizes[:, None]))
    is_guest = _is_one_short_turn(labels)
    unevenness[np.where(sizes[:, None] < sizes, is_guest[:, None], is_guest)] *= GUEST_UNEVENNESS
    return np.asarray((gaps + gaps.T) / np.sqrt(variances) - UNEVENNESS * unevenness)


def _is_one_short_turn(labels: Labels) -> NDArray[np.bool_]:
    starts, sizes = np.flatnonzero(np.diff(labels, prepend=-1)), np.bincount(labels)
    longest = np.zeros_like(sizes)
    np.maximum.at(longest, labels[starts], np.diff(starts, append=len(labels)))
    return np.isin(longest, GUEST_BLOCKS) & (longest >= 0.8 * sizes)


class Probes(NamedTuple):
    """Unit supervectors of single seconds, from all over the speech."""

    starts: Labels
    vectors: Frames
    neighbours: float
    """The mean cosine of each with the next second, which is mostly in the same voice."""

    @classmethod
    def of(cls, blocks: Blocks) -> "Probes":
        starts = np.arange(0, len(blocks) - 2 * PROBE_BLOCKS, max(len(blocks) // MAX_PIECES, 2))
        own, later = (
            unit(blocks.supervectors(starts + n, PROBE_BLOCKS)) for n in (0, PROBE_BLOCKS)
        )
        return cls(starts, own, float(np.einsum("ij,ij", own, later)) / len(starts))

    def cosines(self, labels: Labels) -> Frames:
        """(K, K): the mean cosine between the probes of each two clusters."""
        members = np.eye(labels.max() + 1, dtype=np.float32)[
            labels[self.starts + PROBE_BLOCKS // 2]
        ]
        means = members.T @ self.vectors / members.sum(axis=0).clip(1)[:, None]
        return np.asarray(means @ means.T)

    def within(self, labels: Labels) -> float:
        return float(self.cosines(labels).diagonal()[labels].mean())


def _crowd(blocks: Blocks, probes: Probes, min_speakers: int) -> Labels:
    """Among dozens of voices, merging by d' snowballs, since a mixed cluster has a wide spread.

    So this starts from short runs, and merges those that are nearly as alike as neighbours are.
    """
    length = min(max(CROWD_BLOCKS, len(blocks) // MAX_CROWD_CLUSTERS), len(blocks) // min_speakers)
    labels = np.arange(len(blocks)) // length
    while True:
        labels, _ = _purified(blocks, labels, min_speakers)
        cosines = probes.cosines(labels)
        np.fill_diagonal(cosines, -np.inf)
        pairs = mutual_best(cosines, CROWD_THRESHOLD * probes.neighbours)[
            : len(cosines) - min_speakers
        ]
        if not pairs:
            return labels
        labels = joined(pairs, len(cosines))[labels]


def _first_clusters(blocks: Blocks, count: int) -> Labels:
    """k-means of short pieces, along the directions in which their supervectors vary most."""
    n = len(blocks)
    length = max(min(PIECE_BLOCKS, n // count), 1)
    step = max(length // 2, n // MAX_PIECES, 1)
    rows = unit(blocks.supervectors(np.arange(0, n - length + 1, step), length))
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], DIRECTIONS), np.float32)
    for _ in range(4):  # Subspace iteration.
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    points = unit(rows @ basis)
    model = KMeans(n_distinct(points, count))
    model.train(points, max_iters=30)
    nearest = ((np.arange(n) - (length - step) // 2) // step).clip(0, len(points) - 1)
    return np.unique(model.predict(points)[nearest], return_inverse=True)[1]


def _purified(blocks: Blocks, labels: Labels, min_speakers: int) -> tuple[Labels, Frames]:
    """Move blocks to the models that suit them, unless that leaves too few clusters.

    Also gives the blocks' scores under the models that are left.
    """
    scores = blocks.held_out_scores(labels)
    moved = turn_model(scores.shape[1], MIN_TURN_BLOCKS, CHANGE_COST).decode(scores)
    left, moved = np.unique(moved, return_inverse=True)
    return (moved, scores[:, left]) if len(left) >= min_speakers else (labels, scores)


def _pairs_to_merge(
    distances: Matrix, min_speakers: int, max_speakers: int
) -> list[tuple[int, int]]:
    """The closest pair if it should merge, and any others that plainly should."""
    K = len(distances)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(axis=1)
    pairs: list[tuple[int, int]] = []
    for j in distances.min(axis=1).argsort(kind="stable"):
        limit = PLAINLY_ONE_VOICE if pairs else np.inf if max_speakers < K else SEPARATION
        is_mutual = j < (k := nearest[j]) and nearest[k] == j
        if is_mutual and distances[j, k] < limit and K - len(pairs) > min_speakers:
            pairs.append((j, k))
    return pairs
