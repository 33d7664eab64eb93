"""From speaker embeddings to speakers, by agglomerative clustering.

The cosine between two pieces of one voice is 0.4 in a lively meeting and 0.7 in a studio, and by
telephone two people reach 0.35, so no threshold on cosines serves them all. The similarity of two
clusters here is their pieces' mean cosine, over the geometric mean of the mean cosines within each.
That is Spearman's correction for attenuation: it is near 1 for one voice, however noisy the pieces.

When the channel changes during a recording, each person may come out as two clusters.
`find_channel_change` finds the moment, for this clustering and for that of the `hmm` method.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES
from pycasp_apps.speech.frames import Frames, Labels, Mask

Doubles = NDArray[np.float64]
Pair = tuple[int, int]

# Two people on one telephone line reach 0.7, and at 0.8 some voices are split in noise.
THRESHOLD = 0.77
# These lower the threshold, each divided by the square root of the smaller cluster's size. The
# first allows for that cluster's noise. The second applies for each factor of e between the two
# sizes, since a speaker who says much has more unusual moments.
NOISE_ALLOWANCE, IMBALANCE_ALLOWANCE = 0.15, 0.1
# Clipping or a telephone lowers a voice's similarity with itself to about 0.65. So across a change
# of channel, the first threshold applies if the other speakers' embeddings shift in the same
# direction, and the second if there are no other speakers.
THRESHOLD_AFTER_CHANGE, THRESHOLD_FOR_LONE_VOICE = 0.4, 0.6
MIN_SHIFT_COSINE = 0.2  # It was 0.3 to 0.6 for a new channel, and under 0.1 for new people.
# To reach a stated count, a speaker is split in half only if the halves could be two people.
MAX_SIMILARITY_OF_HALVES = 0.85
# A speaker is uncertain if another is this similar, or if both such halves are this large.
NEAR_THRESHOLD, MIN_HALF_SIZE = 0.65, 2.0

# Sizes are in pieces of two seconds. The mean cosine within a cluster has a prior of so many pairs.
PRIOR_COSINE, PRIOR_PAIRS, MIN_COSINE = 0.55, 2.0, 0.3
HALF_RELIABLE_SIZE = 0.5  # A piece this short has half the cosine that an endless one would.

# A cluster is a speaker if it has this many frames of clear speech, or else is this large.
MIN_CLEAR_FRAMES = 130
MIN_SIZE, MIN_SHARE = 5.0, 0.05
MAX_CLEAR_IN_MIXTURE = 0.65  # A cluster with a greater share of clear speech is one person's.

MAX_WRONG_SIDE_SHARE = 0.1  # Of a speaker's speech, which may lie on the wrong side of a change.
MIN_SIDE_SHARE = 0.03  # Of all the speech, which each side's own speakers must have.
MAX_SPEAKERS_EACH_SIDE = 8  # Among more, some would match by chance.

_SIZE = -3  # The column of a row of statistics that holds the size.
_PIECES_AT_ONCE = 600  # More are clustered in groups first, which keeps time and memory linear.


class Pieces(NamedTuple):
    """Pieces of speech, in order of time."""

    embeddings: Frames
    sizes: Doubles
    """The share of the network's input that each piece filled."""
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
    """Return each piece's speaker, and its cosine with each speaker."""
    rows = pieces.statistics()
    labels = _agglomerate(rows, pieces.clear_frames)
    labels = _link_across_change(rows, labels, pieces.times)
    while labels.max() + 1 > max_speakers:
        labels = _merge_closest(rows, labels)
    labels = np.where(labels < 0, _cosines(pieces, rows, labels).argmax(axis=1), labels)
    while labels.max() + 1 < min_speakers:
        labels = _split_one(pieces, rows, labels)
    return labels, _cosines(pieces, rows, labels)


def uncertainty(pieces: Pieces, labels: Labels) -> Labels:
    """For each speaker: 2 if they may be two people, 1 if they may be another speaker, else 0."""
    rows = pieces.statistics()
    sums = _sums(rows, labels)
    nearest = (similarities(sums, sums) * (1 - np.eye(len(sums)))).max(axis=1)
    counts = np.where(nearest > NEAR_THRESHOLD, 1, 0)
    for k in np.flatnonzero(sums[:, _SIZE] >= 2 * MIN_HALF_SIZE):
        halves = _sums_of(rows, _best_split(pieces, np.flatnonzero(labels == k))[1])
        are_unlike = similarities(halves, halves)[0, 1] < MAX_SIMILARITY_OF_HALVES
        if are_unlike and halves[:, _SIZE].min() >= MIN_HALF_SIZE:
            counts[k] = 2
    return counts


def similarities(a: Doubles, b: Doubles) -> Doubles:
    """The similarity of each cluster in `a` to each in `b`. Both are rows of statistics."""
    return np.asarray(_corrected_means(a) @ _corrected_means(b).T)


def _corrected_means(rows: Doubles) -> Doubles:
    """Each cluster's mean embedding, over the square root of the mean cosine within it."""
    vectors, (size, squared_sizes, squared_lengths) = rows[:, :_SIZE], rows[:, _SIZE:].T
    products = (vectors**2).sum(axis=1) - squared_lengths + PRIOR_PAIRS * PRIOR_COSINE
    within = products / (size**2 - squared_sizes + PRIOR_PAIRS)
    return np.asarray(vectors / (size * np.sqrt(within.clip(MIN_COSINE)))[:, None])


def _agglomerate(rows: Doubles, clear_frames: Labels) -> Labels:
    """Label the pieces from 0. A piece whose cluster does not count as a speaker gets -1."""
    labels = np.empty(0, np.int64)
    for group in np.array_split(rows, -(-len(rows) // _PIECES_AT_ONCE)):
        labels = np.append(labels, _merge_greedily(group) + labels.max(initial=-1) + 1)
    if len(rows) > _PIECES_AT_ONCE:
        labels = _merge_greedily(_sums(rows, labels))[labels]
    sums, clear = _sums(rows, labels), np.bincount(labels, clear_frames)
    sizes = sums[:, _SIZE]
    is_speaker = clear >= MIN_CLEAR_FRAMES
    is_speaker |= sizes >= min(max(MIN_SIZE, MIN_SHARE * sizes.sum()), sizes.max())
    for k in np.flatnonzero(is_speaker & (clear < MAX_CLEAR_IN_MIXTURE * EMBEDDED_FRAMES * sizes)):
        is_speaker[k] = not _is_mixture(sums[[k]], sums[is_speaker & (sizes > sizes[k])])
    return np.where(is_speaker, is_speaker.cumsum() - 1, -1)[labels]


def _merge_greedily(rows: Doubles) -> Labels:
    """Merge the most similar two clusters, of those that pass the threshold, until none do."""
    rows, means, labels = rows.copy(), _corrected_means(rows), np.arange(len(rows))
    sizes, is_left = rows[:, _SIZE].clip(1), np.ones(len(rows), bool)

    def passing(cosines: Doubles, own: Doubles) -> Doubles:
        """The cosines of clusters of these sizes with all the clusters, or -inf if too low."""
        allowance = NOISE_ALLOWANCE + IMBALANCE_ALLOWANCE * abs(np.log(sizes / own))
        passes = cosines + allowance / np.sqrt(np.minimum(sizes, own)) > THRESHOLD
        return np.where(passes & is_left, cosines, -np.inf)

    scores = passing(means @ means.T, sizes[:, None])
    np.fill_diagonal(scores, -np.inf)
    bounds = scores.max(axis=1)  # Each pair's score is within the bound of one of its two rows.
    while bounds[first := int(bounds.argmax())] > -np.inf:
        if (best := scores[first, second := int(scores[first].argmax())]) < bounds[first]:
            bounds[first] = best
            continue
        kept, lost = sorted([first, second])
        rows[kept] += rows[lost]
        means[kept], labels[labels == lost] = _corrected_means(rows[kept : kept + 1]), kept
        sizes[kept], is_left[lost] = max(rows[kept, _SIZE], 1), False
        own = passing(means @ means[kept], sizes[kept])
        own[kept] = -np.inf
        scores[kept] = scores[:, kept] = own
        scores[lost] = scores[:, lost] = -np.inf
        bounds[kept], bounds[lost] = own.max(), -np.inf
    return np.unique(labels, return_inverse=True)[1]


def _is_mixture(cluster: Doubles, larger: Doubles) -> bool:
    """Whether a cluster is close to the mean of two larger ones, as overlapping speech is."""
    if len(larger) < 2:
        return False
    alike = similarities(cluster, larger)[0]
    j, k = alike.argsort()[-2:]
    length = np.sqrt(max(2 + 2 * similarities(larger, larger)[j, k], 1))  # Of the sum of the two.
    allowance = NOISE_ALLOWANCE / np.sqrt(cluster[0, _SIZE])
    return bool((alike[j] + alike[k]) / length + allowance > THRESHOLD)


def _merge_closest(rows: Doubles, labels: Labels) -> Labels:
    """Merge two speakers by Ward's criterion, under which one who says little goes first."""
    sums = _sums(rows, labels)
    costs = (1 - similarities(sums, sums)) / np.add.outer(1 / sums[:, _SIZE], 1 / sums[:, _SIZE])
    np.fill_diagonal(costs, np.inf)
    pair = divmod(int(costs.argmin()), len(sums))
    return np.where(labels < 0, -1, merge_labels([pair], len(sums))[labels])


def _split_one(pieces: Pieces, rows: Doubles, labels: Labels) -> Labels:
    """Split the speaker for whom that gains most.

    If the halves are plainly one voice, the missing person has said little. The new speaker then
    gets only the piece that fits its own speaker worst.
    """
    everyone = (np.flatnonzero(labels == k) for k in np.flatnonzero(np.bincount(labels) > 1))
    _, (moved, left) = max((_best_split(pieces, each) for each in everyone), key=lambda cut: cut[0])
    halves = _sums_of(rows, [moved, left])
    if similarities(halves, halves)[0, 1] > MAX_SIMILARITY_OF_HALVES:
        own = _cosines(pieces, rows, labels)[np.arange(len(labels)), labels]
        moved = np.where(np.bincount(labels)[labels] > 1, own, np.inf).argsort()[:1]
    labels = labels.copy()
    labels[moved] = labels.max() + 1
    return labels


def _best_split(pieces: Pieces, members: Labels) -> tuple[float, list[Labels]]:
    """Split pieces along their principal axis. Returns Ward's gain, and the two halves."""
    w, x = pieces.sizes[members], pieces.embeddings[members]
    centred = (x - w @ x / w.sum()) * w[:, None]
    order = np.argsort(centred @ np.linalg.svd(centred, full_matrices=False)[2][0] / w)
    sums, sizes = centred[order].cumsum(axis=0)[:-1], w[order].cumsum()[:-1]
    gains = (sums**2).sum(axis=1) * (1 / sizes + 1 / (w.sum() - sizes))
    return gains.max(), np.split(members[order], [gains.argmax() + 1])


def _cosines(pieces: Pieces, rows: Doubles, labels: Labels) -> Frames:
    centroids = _sums(rows, labels)[:, :_SIZE]
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-30
    return pieces.embeddings @ centroids.T.astype(np.float32)


def _sums(rows: Doubles, labels: Labels) -> Doubles:
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels[labels >= 0], rows[labels >= 0])
    return sums


def _sums_of(rows: Doubles, groups: list[Labels]) -> Doubles:
    return np.array([rows[members].sum(axis=0) for members in groups])


def mutual_best(scores: NDArray[Any], threshold: float) -> list[Pair]:
    """The pairs that score above the threshold, and higher than either does with anyone else."""
    best = scores.argmax(axis=1).tolist()
    mutual = ((j, k) for j, k in enumerate(best) if j < k and best[k] == j)
    return [pair for pair in mutual if scores[pair] > threshold]


def merge_labels(pairs: Iterable[Pair], n_speakers: int) -> Labels:
    """Each cluster's new number, after the two of each pair are merged."""
    labels = np.arange(n_speakers)
    for j, k in pairs:
        labels[labels == labels[k]] = labels[j]
    return np.unique(labels, return_inverse=True)[1]


# A change of channel during the recording.


class ChannelChange(NamedTuple):
    """A moment at which some speakers stop for good, and others begin.

    It may also be a real change of people, so each method compares the speakers on the two sides in
    its own way.
    """

    time: int
    is_before: Mask
    is_after: Mask
    share: float
    """The share of all the speech that belongs to the speakers who stop or begin."""

    def matches(self, scores: NDArray[Any], threshold: float) -> list[Pair]:
        """(before, after): the speakers on opposite sides who are each other's best match."""
        across = np.outer(self.is_before, self.is_after)
        pairs = mutual_best(np.where(across | across.T, scores, -np.inf), threshold)
        return [(j, k) if self.is_before[j] else (k, j) for j, k in pairs]


def find_channel_change(labels: Labels, times: Labels) -> ChannelChange | None:
    """The clearest such moment, if any. `times` has the time of each label, in order."""
    sizes = np.bincount(labels)
    if not 2 <= len(sizes) <= 2 * MAX_SPEAKERS_EACH_SIDE:
        return None
    before = (labels[:-1, None] == np.arange(len(sizes))).cumsum(axis=0)
    misplaced = np.minimum(before, sizes - before)
    is_before, is_after = (n <= MAX_WRONG_SIDE_SHARE * sizes for n in (sizes - before, before))
    changed = ((is_before | is_after) * (sizes - misplaced)).sum(axis=1)
    # At either end of a recording, everybody is on one side. So the smaller side is checked too.
    lesser = np.minimum((is_before * before).sum(axis=1), (is_after * (sizes - before)).sum(axis=1))
    scores = changed * (lesser >= MIN_SIDE_SHARE * len(labels))
    if not scores[best := scores.argmax()]:
        return None
    share = changed[best] / len(labels)
    return ChannelChange(int(times[best + 1]), is_before[best], is_after[best], share)


def _link_across_change(rows: Doubles, labels: Labels, times: Labels) -> Labels:
    """Merge the speakers who are one person, before and after a change of channel."""
    sums, known = _sums(rows, labels), labels >= 0
    if (change := find_channel_change(labels[known], times[known])) is None:
        return labels
    if len(sums) == 2:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_FOR_LONE_VOICE)
    else:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_AFTER_CHANGE)
        sides = times < change.time, times >= change.time
        pairs = _with_common_shift(pairs, *(_sums(rows * side[:, None], labels) for side in sides))
    return np.where(known, merge_labels(pairs, len(sums))[labels], -1)


def _with_common_shift(pairs: list[Pair], before: Doubles, after: Doubles) -> list[Pair]:
    """The pairs whose embeddings shift as those of the other pairs, and of anyone who stays, do."""
    stays = np.minimum(before, after)[:, _SIZE] >= MIN_SIZE / 2
    stays[[k for pair in pairs for k in pair]] = False
    everyone = pairs + [(k, k) for k in np.flatnonzero(stays).tolist()]
    shifts = [
        _corrected_means(after[[k]])[0] - _corrected_means(before[[j]])[0] for j, k in everyone
    ]
    cosines = (_cosine(own, np.sum(shifts, axis=0) - own) for own in shifts)
    return [pair for pair, cosine in zip(pairs, cosines, strict=False) if cosine > MIN_SHIFT_COSINE]


def _cosine(a: Doubles, b: Doubles) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
