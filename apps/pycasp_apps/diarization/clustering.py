"""The default method: cut the speech into too many clusters, and merge those that sound alike.

Score each half-second of two clusters under one's model against the other's. They are one voice if
their scores lie no farther apart than those of any one voice, cut in two, would. That distance, d',
is in units of the scores' own spread, so one limit serves in a studio, in noise and by telephone.
"""

import numpy as np
from numpy.typing import NDArray

from pycasp import KMeans
from pycasp_apps.diarization.blocks import BLOCK_FRAMES, Blocks, Labels
from pycasp_apps.diarization.resegmentation import likeliest_turns
from pycasp_apps.speech.frames import HOP_SECONDS, Frames

Matrix = NDArray[np.float64]

CLUSTERS_PER_ROOT_SECOND, MOST_CLUSTERS = 2.0, 64
PIECE_BLOCKS, MOST_PIECES = 8, 4000
DIRECTIONS = 19  # As many as there are features, so that k-means needs no new kernel.

SHORTEST_TURN_BLOCKS = 3
CHANGE_COST = 25.0

# A Gaussian cut in half has a d' of 2.65, and more if a tail is cut off. The three figures were
# chosen on other conversations than those that docs/benchmarks.md scores.
SEPARATION = 3.3
UNEVENNESS = 0.45  # Taken off d' for each factor of e between the clusters' sizes.
DOUBT = 1.2  # Added to the variance, over the size: a few blocks may agree by chance.

PLAINLY_ONE_VOICE = 2.5  # Pairs as close as this are merged together, which saves rounds.


def usual_clusters(blocks: Blocks, least: int) -> int:
    """With more speech there are more clusters, and each has more of it."""
    seconds = len(blocks) * BLOCK_FRAMES * HOP_SECONDS
    return max(min(round(CLUSTERS_PER_ROOT_SECOND * seconds**0.5), MOST_CLUSTERS), 2 * least)


def cluster(blocks: Blocks, n_first: int, least: int, most: int) -> Labels:
    """Label the blocks with `least` to `most` speakers, starting from `n_first` clusters."""
    labels, _ = _purified(blocks, _first_clusters(blocks, n_first), least)
    while True:
        labels, scores = _purified(blocks, labels, least)
        if not (pairs := _pairs_to_merge(separations(scores, labels), least, most)):
            return labels
        for kept, lost in pairs:
            labels[labels == lost] = kept
        labels = np.unique(labels, return_inverse=True)[1]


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
    variances += DOUBT * (1 / sizes + 1 / sizes[:, None])
    unevenness = abs(np.log(sizes / sizes[:, None]))
    return np.asarray((gaps + gaps.T) / np.sqrt(variances) - UNEVENNESS * unevenness)


def _first_clusters(blocks: Blocks, count: int) -> Labels:
    """k-means of short pieces, along the directions in which their supervectors vary most."""
    n = len(blocks)
    length = max(min(PIECE_BLOCKS, n // count), 1)
    step = max(length // 2, n // MOST_PIECES, 1)
    rows = _unit(blocks.supervectors(np.arange(0, n - length + 1, step), length))
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], DIRECTIONS), np.float32)
    for _ in range(4):  # Subspace iteration.
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    points = _unit(rows @ basis)
    model = KMeans(min(count, len(np.unique(points, axis=0))))
    model.train(points, max_iters=30)
    nearest = ((np.arange(n) - (length - step) // 2) // step).clip(0, len(points) - 1)
    return np.unique(model.predict(points)[nearest], return_inverse=True)[1]


def _purified(blocks: Blocks, labels: Labels, least: int) -> tuple[Labels, Frames]:
    """Move blocks to the models that suit them, unless that leaves fewer than `least` clusters.

    Also gives the blocks' scores under the models that are left.
    """
    scores = blocks.held_out_scores(labels)
    moved = likeliest_turns(scores, SHORTEST_TURN_BLOCKS, CHANGE_COST)
    left, moved = np.unique(moved, return_inverse=True)
    return (moved, scores[:, left]) if len(left) >= least else (labels, scores)


def _pairs_to_merge(distances: Matrix, least: int, most: int) -> list[tuple[int, int]]:
    """The closest pair if it should merge, and any others that plainly should."""
    K = len(distances)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(axis=1)
    pairs: list[tuple[int, int]] = []
    for j in distances.min(axis=1).argsort(kind="stable"):
        limit = PLAINLY_ONE_VOICE if pairs else np.inf if most < K else SEPARATION
        is_mutual = j < (k := nearest[j]) and nearest[k] == j
        if is_mutual and distances[j, k] < limit and K - len(pairs) > least:
            pairs.append((j, k))
    return pairs


def _unit(rows: Frames) -> Frames:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9))
