"""The hmm method's core: cut the speech into too many clusters, and merge those that sound alike.

Score each half-second of two clusters under one's model against the other's. They are one voice if
their scores lie no farther apart than those of any one voice, cut in two, would. That distance, d',
is in units of the scores' own spread, so one limit serves in a studio, in noise and by telephone.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import KMeans
from pycasp_apps.common.numerics import n_distinct, unit
from pycasp_apps.diarization.speaker_models import BLOCK_FRAMES, Blocks, Labels, turn_model
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES
from pycasp_apps.speech.frames import HOP_SECONDS, Frames, Mask

# JOINED from conditions.py:
# When the conditions of a recording change, each person may come out as two speakers.
#
# The sign of that is a moment at which speakers seem to give way to others. It may also be a real
# change of people, so each method tests the speakers on its two sides in its own way.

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


# JOINED from clustering.py:
# The hmm method's core: cut the speech into too many clusters, and merge those that sound alike.
#
# Score each half-second of two clusters under one's model against the other's. They are one voice
# if their scores lie no farther apart than those of any one voice, cut in two, would. That
# distance, d', is in units of the scores' own spread, so one limit serves in a studio, in noise and
# by telephone.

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


# JOINED: `cluster` clashed and was renamed by a tool; name it well, or merge the two.
def cluster_clustering(blocks: Blocks, n_first: int | None, min_speakers: int) -> Labels:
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


# JOINED from agglomeration.py:
# From speaker embeddings to speakers, by agglomerative clustering.
#
# The cosine between two pieces of one voice is 0.4 in a lively meeting and 0.7 in a studio, and by
# telephone two people reach 0.35, so no threshold on cosines serves them all. The similarity of two
# clusters here is their pieces' mean cosine, over the geometric mean of the mean cosines within
# each. That is Spearman's correction for attenuation: it is near 1 for one voice, however noisy the
# pieces.

Doubles = NDArray[np.float64]

# Two people on one telephone line reach 0.7, and at 0.8 some voices are split in noise.
THRESHOLD = 0.77
# Allowances, each over the square root of the smaller cluster's size. The first is for its noise.
# The second is for each factor of e between the sizes, since much speech has more odd moments.
NOISE_ALLOWANCE, IMBALANCE_ALLOWANCE = 0.15, 0.1
# Clipping or a telephone takes a voice down to about 0.65 with itself. So across a change of
# speakers, the first of these will do if the others' embeddings move in the same direction there,
# and the second if there are no others.
THRESHOLD_AFTER_CHANGE, THRESHOLD_FOR_LONE_VOICE = 0.4, 0.6
MIN_SHIFT_COSINE = 0.2  # It was 0.3 to 0.6 for a new channel, and under 0.1 for new people.
# A speaker is halved to make up a count only if the halves could be two people.
MAX_SIMILARITY_OF_HALVES = 0.85
# Speakers are in doubt if they are this alike, or have such halves with this many pieces each.
NEAR_THRESHOLD, MIN_HALF_SIZE = 0.65, 2.0

# Sizes are in pieces of two seconds. A cluster's mean cosine starts from that of so many pairs.
PRIOR_COSINE, PRIOR_PAIRS, MIN_COSINE = 0.55, 2.0, 0.3
HALF_RELIABLE_SIZE = 0.5  # A piece this short has half the cosine that an endless one would.

# A cluster is a speaker if it has this many frames of clear speech, or else is this large.
MIN_CLEAR_FRAMES = 130
MIN_SIZE, MIN_SHARE = 5.0, 0.05
MAX_CLEAR_IN_BLEND = 0.65  # A cluster with a greater share of clear speech is one person's.

SIZE = -3  # The column of a row of statistics that holds the size.

_PIECES_AT_ONCE = 600  # More are clustered in groups first, which keeps time and memory linear.


class Pieces(NamedTuple):
    """Pieces of speech, in order of time."""

    embeddings: Frames
    sizes: Doubles
    """The share of the network's input that each filled."""
    times: Labels
    clear_frames: Labels

    @classmethod
    def of(cls, pieces: list[Labels], embeddings: Frames, clear: Mask) -> "Pieces":
        sizes = np.array([min(len(piece) / EMBEDDED_FRAMES, 1) for piece in pieces])
        times = np.array([piece[len(piece) // 2] for piece in pieces])
        return cls(embeddings, sizes, times, np.array([clear[piece].sum() for piece in pieces]))

    def take(self, chosen: Mask) -> "Pieces":
        return Pieces._make(column[chosen] for column in self)

    def statistics(self) -> Doubles:
        """A row for each piece, such that a cluster's row is the sum of its pieces'.

        With w as the size and x as the embedding, scaled to make up for a short piece, the columns
        are w x, w, w squared and the squared length of w x.
        """
        w = self.sizes
        reliability = w * (1 + HALF_RELIABLE_SIZE) / (w + HALF_RELIABLE_SIZE)
        vectors = self.embeddings * (w / np.sqrt(reliability))[:, None]
        return np.column_stack([vectors, w, w**2, (vectors**2).sum(axis=1)])


def cluster(pieces: Pieces, min_speakers: int, max_speakers: int) -> tuple[Labels, Frames]:
    """Each piece's speaker, and its cosine with each speaker."""
    rows = pieces.statistics()
    labels = _agglomerated(rows, pieces.clear_frames)
    labels = _linked(rows, labels, pieces.times)
    while labels.max() + 1 > max_speakers:
        labels = _without_one(rows, labels)
    labels = np.where(labels < 0, _cosines(pieces, rows, labels).argmax(axis=1), labels)
    while labels.max() + 1 < min_speakers:
        labels = _with_one_more(pieces, rows, labels)
    return labels, _cosines(pieces, rows, labels)


def voices_in_doubt(pieces: Pieces, labels: Labels) -> Labels:
    """For each speaker: 2 if they could be two people, 1 if they could be another, and else 0."""
    rows = pieces.statistics()
    sums = _sums(rows, labels)
    nearest = (similarities(sums, sums) * (1 - np.eye(len(sums)))).max(axis=1)
    counts = np.where(nearest > NEAR_THRESHOLD, 1, 0)
    for k in np.flatnonzero(sums[:, SIZE] >= 2 * MIN_HALF_SIZE):
        halves = _sums_of(rows, _best_cut(pieces, np.flatnonzero(labels == k))[1])
        are_unlike = similarities(halves, halves)[0, 1] < MAX_SIMILARITY_OF_HALVES
        if are_unlike and halves[:, SIZE].min() >= MIN_HALF_SIZE:
            counts[k] = 2
    return counts


def similarities(a: Doubles, b: Doubles) -> Doubles:
    """Between each two clusters, given rows of their statistics."""
    return np.asarray(_voices(a) @ _voices(b).T)


def _voices(rows: Doubles) -> Doubles:
    """The clusters' mean embeddings, each over the root of the mean cosine within it."""
    vectors, (size, squared_sizes, squared_lengths) = rows[:, :SIZE], rows[:, SIZE:].T
    products = (vectors**2).sum(axis=1) - squared_lengths + PRIOR_PAIRS * PRIOR_COSINE
    within = products / (size**2 - squared_sizes + PRIOR_PAIRS)
    return np.asarray(vectors / (size * np.sqrt(within.clip(MIN_COSINE)))[:, None])


def _agglomerated(rows: Doubles, clear_frames: Labels) -> Labels:
    """Speakers are numbered from 0. A piece that is in none of them gets -1."""
    labels = np.empty(0, np.int64)
    for group in np.array_split(rows, -(-len(rows) // _PIECES_AT_ONCE)):
        labels = np.append(labels, _merged(group) + labels.max(initial=-1) + 1)
    if len(rows) > _PIECES_AT_ONCE:
        labels = _merged(_sums(rows, labels))[labels]
    sums, clear = _sums(rows, labels), np.bincount(labels, clear_frames)
    sizes = sums[:, SIZE]
    is_speaker = clear >= MIN_CLEAR_FRAMES
    is_speaker |= sizes >= min(max(MIN_SIZE, MIN_SHARE * sizes.sum()), sizes.max())
    for k in np.flatnonzero(is_speaker & (clear < MAX_CLEAR_IN_BLEND * EMBEDDED_FRAMES * sizes)):
        is_speaker[k] = not _is_blend(sums[[k]], sums[is_speaker & (sizes > sizes[k])])
    return np.where(is_speaker, is_speaker.cumsum() - 1, -1)[labels]


def _is_blend(cluster: Doubles, larger: Doubles) -> bool:
    """Whether it would pass for the mean of two larger speakers, as their mixed voices do."""
    if len(larger) < 2:
        return False
    alike = similarities(cluster, larger)[0]
    j, k = alike.argsort()[-2:]
    length = np.sqrt(max(2 + 2 * similarities(larger, larger)[j, k], 1))  # Of the sum of the two.
    allowance = NOISE_ALLOWANCE / np.sqrt(cluster[0, SIZE])
    return bool((alike[j] + alike[k]) / length + allowance > THRESHOLD)


def _merged(rows: Doubles) -> Labels:
    """Merge the most similar two clusters, of those that pass the threshold, until none do."""
    rows, voices, labels = rows.copy(), _voices(rows), np.arange(len(rows))
    sizes, is_left = rows[:, SIZE].clip(1), np.ones(len(rows), bool)

    def passing(cosines: Doubles, own: Doubles) -> Doubles:
        """The cosines of clusters of these sizes with all the clusters, or -inf if too low."""
        allowance = NOISE_ALLOWANCE + IMBALANCE_ALLOWANCE * abs(np.log(sizes / own))
        passes = cosines + allowance / np.sqrt(np.minimum(sizes, own)) > THRESHOLD
        return np.where(passes & is_left, cosines, -np.inf)

    scores = passing(voices @ voices.T, sizes[:, None])
    np.fill_diagonal(scores, -np.inf)
    bounds = scores.max(axis=1)  # Each pair's score is within the bound of one of its two rows.
    while bounds[first := int(bounds.argmax())] > -np.inf:
        if (best := scores[first, second := int(scores[first].argmax())]) < bounds[first]:
            bounds[first] = best
            continue
        kept, lost = sorted([first, second])
        rows[kept] += rows[lost]
        voices[kept], labels[labels == lost] = _voices(rows[kept : kept + 1]), kept
        sizes[kept], is_left[lost] = max(rows[kept, SIZE], 1), False
        own = passing(voices @ voices[kept], sizes[kept])
        own[kept] = -np.inf
        scores[kept] = scores[:, kept] = own
        scores[lost] = scores[:, lost] = -np.inf
        bounds[kept], bounds[lost] = own.max(), -np.inf
    return np.unique(labels, return_inverse=True)[1]


def _linked(rows: Doubles, labels: Labels, times: Labels) -> Labels:
    """Join the speakers who are one person, heard in two conditions."""
    sums, known = _sums(rows, labels), labels >= 0
    if (change := turnover(labels[known], times[known])) is None:
        return labels
    if len(sums) == 2:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_FOR_LONE_VOICE)
    else:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_AFTER_CHANGE)
        sides = times < change.time, times >= change.time
        pairs = _moving_alike(pairs, *(_sums(rows * side[:, None], labels) for side in sides))
    return np.where(known, joined(pairs, len(sums))[labels], -1)


def _moving_alike(pairs: list[Pair], before: Doubles, after: Doubles) -> list[Pair]:
    """The pairs whose embeddings move as do those of the other pairs, and of anyone who stays."""
    stays = np.minimum(before, after)[:, SIZE] >= MIN_SIZE / 2
    stays[[k for pair in pairs for k in pair]] = False
    everyone = pairs + [(k, k) for k in np.flatnonzero(stays).tolist()]
    shifts = [_voices(after[[k]])[0] - _voices(before[[j]])[0] for j, k in everyone]
    cosines = (_cosine(own, np.sum(shifts, axis=0) - own) for own in shifts)
    return [pair for pair, cosine in zip(pairs, cosines, strict=False) if cosine > MIN_SHIFT_COSINE]


def _without_one(rows: Doubles, labels: Labels) -> Labels:
    """Merge two speakers by Ward's criterion, so that one who says little goes first."""
    sums = _sums(rows, labels)
    costs = (1 - similarities(sums, sums)) / np.add.outer(1 / sums[:, SIZE], 1 / sums[:, SIZE])
    np.fill_diagonal(costs, np.inf)
    pair = divmod(int(costs.argmin()), len(sums))
    return np.where(labels < 0, -1, joined([pair], len(sums))[labels])


def _best_cut(pieces: Pieces, members: Labels) -> tuple[float, list[Labels]]:
    """Across the direction in which they vary most: its gain by Ward's criterion, and halves."""
    w, x = pieces.sizes[members], pieces.embeddings[members]
    centred = (x - w @ x / w.sum()) * w[:, None]
    order = np.argsort(centred @ np.linalg.svd(centred, full_matrices=False)[2][0] / w)
    sums, sizes = centred[order].cumsum(axis=0)[:-1], w[order].cumsum()[:-1]
    gains = (sums**2).sum(axis=1) * (1 / sizes + 1 / (w.sum() - sizes))
    return gains.max(), np.split(members[order], [gains.argmax() + 1])


def _with_one_more(pieces: Pieces, rows: Doubles, labels: Labels) -> Labels:
    """Cut in two the speaker who gains most by it.

    If that only halves one voice, the missing person has said little, and gets the oddest piece.
    """
    everyone = (np.flatnonzero(labels == k) for k in np.flatnonzero(np.bincount(labels) > 1))
    _, (moved, left) = max((_best_cut(pieces, each) for each in everyone), key=lambda cut: cut[0])
    halves = _sums_of(rows, [moved, left])
    if similarities(halves, halves)[0, 1] > MAX_SIMILARITY_OF_HALVES:
        own = _cosines(pieces, rows, labels)[np.arange(len(labels)), labels]
        moved = np.where(np.bincount(labels)[labels] > 1, own, np.inf).argsort()[:1]
    labels = labels.copy()
    labels[moved] = labels.max() + 1
    return labels


def _cosines(pieces: Pieces, rows: Doubles, labels: Labels) -> Frames:
    centroids = _sums(rows, labels)[:, :SIZE]
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-30
    return pieces.embeddings @ centroids.T.astype(np.float32)


def _cosine(a: Doubles, b: Doubles) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))


def _sums(rows: Doubles, labels: Labels) -> Doubles:
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels[labels >= 0], rows[labels >= 0])
    return sums


def _sums_of(rows: Doubles, groups: list[Labels]) -> Doubles:
    return np.array([rows[members].sum(axis=0) for members in groups])
