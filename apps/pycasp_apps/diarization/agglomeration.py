"""From speaker embeddings to speakers, by agglomerative clustering.

The cosine between two pieces of one voice is 0.4 in a lively meeting and 0.7 in a studio, and by
telephone two people reach 0.35, so no threshold on cosines serves them all. The similarity of two
clusters here is their pieces' mean cosine, over the geometric mean of the mean cosines within each.
That is Spearman's correction for attenuation: it is near 1 for one voice, however noisy the pieces.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.diarization import conditions
from pycasp_apps.diarization.blocks import Labels
from pycasp_apps.diarization.conditions import Pair
from pycasp_apps.speech.embeddings import EMBEDDED_FRAMES
from pycasp_apps.speech.frames import Frames
from pycasp_apps.speech.masks import Mask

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
    if (change := conditions.turnover(labels[known], times[known])) is None:
        return labels
    if len(sums) == 2:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_FOR_LONE_VOICE)
    else:
        pairs = change.matches(similarities(sums, sums), THRESHOLD_AFTER_CHANGE)
        sides = times < change.time, times >= change.time
        pairs = _moving_alike(pairs, *(_sums(rows * side[:, None], labels) for side in sides))
    return np.where(known, conditions.joined(pairs, len(sums))[labels], -1)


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
    return np.where(labels < 0, -1, conditions.joined([pair], len(sums))[labels])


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
