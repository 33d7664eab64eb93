"""The `hmm` method of diarization, which needs no pretrained network.

1. The cepstra are whitened, and any replay of earlier sound is set aside.
2. A universal background model (UBM) reduces them to statistics of quarter-second blocks.
3. The blocks are cut into too many clusters, and clusters that are one voice are merged.
4. A GMM is trained for each speaker, and Viterbi resegmentation places the changes between them.

To compare two clusters, each half-second of them is scored under one's MAP-adapted model against
the other's. They are one voice if their scores lie no farther apart than those of any one voice,
cut in two, would. That distance, d', is in units of the scores' own spread, so one limit serves in
a studio, in noise and by telephone.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import GMM, HMM, KMeans, Pipeline, Turn, gmm
from pycasp.gmm import n_distinct
from pycasp_apps.common.numerics import in_threads, mean_shifts, moving_sums, unit
from pycasp_apps.speech.frames import (
    HOP_SECONDS,
    Doubles,
    FilterBanks,
    Frames,
    Labels,
    Mask,
    Source,
    cepstra_of,
    dilated,
)
from pycasp_apps.speech.methods import (
    DIM,
    MIN_FRAMES_PER_SPEAKER,
    Options,
    SpeechFeatures,
    diarize_by,
)

Pair = tuple[int, int]

MIN_REPORTED_FRAMES = 30  # A change is placed only to within about this.


def diarize(source: Source, rate: int | None, options: Options) -> list[Turn]:
    return diarize_by(label_frames, source, rate, options, MIN_REPORTED_FRAMES)


def label_frames(recording: SpeechFeatures, options: Options) -> Labels:
    """A speaker for each audible frame."""
    min_speakers, max_speakers = options.min_speakers, options.max_speakers
    if min(len(recording.frames) // MIN_FRAMES_PER_SPEAKER, max_speakers) <= 1:
        return np.zeros(len(recording.frames), np.int64)
    options.report("modelling", 0)
    frames = whitened(recording.frames)
    rows = np.flatnonzero(~replayed(frames))
    if len(rows) < (needed := max(min_speakers, 2) * MIN_FRAMES_PER_SPEAKER):
        rows = np.arange(len(frames))[:needed]
    original = frames[rows]
    blocks = Blocks(original, ubm_for(original, is_mfcc=recording.spectra is not None))

    options.report("merging", 0)
    labels = cluster_blocks(blocks, options.clusters, min_speakers)
    people = _merge_labels(_pairs_across_change(recording, rows, blocks, labels), labels.max() + 1)
    if people.max() + 1 > max_speakers:
        labels = merge_clusters(blocks, people[labels], min_speakers, max_speakers)
    if not min_speakers <= people.max() + 1 <= max_speakers:
        people = np.arange(labels.max() + 1)

    options.report("placing the changes", 0)
    by_frame = labels.repeat(BLOCK_FRAMES)[: len(original)]
    models = train_speaker_gmms(original, by_frame, options.components)
    return people[resegment_frames(frames, models, min_speakers)]


# Features and the UBM.

LOCAL_FRAMES = 200  # Long enough to average the sounds out, and mostly within one turn.
OWN_UBM_COMPONENTS = 16  # With more, each Gaussian would learn one voice.

_MAX_FRAMES_SAMPLED = 50_000


def whitened(frames: Frames) -> Frames:
    """Scale the frames so that they vary by 1 in every direction about their local mean.

    That is the variation within one voice, so the differences between voices are not shrunk.
    """
    frames = frames - frames.mean(axis=0, dtype=float).astype(np.float32)
    sample = _local_sample(frames).astype(float)
    covariance = sample.T @ sample / len(sample)
    # Columns may repeat, or be constant.
    covariance += np.diag(1e-3 * covariance.diagonal() + 1e-20)
    return np.asarray(frames @ np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32))


def minus_local_mean(frames: Frames, rows: slice) -> Frames:
    """These rows of the frames, each minus the mean of the frames around it."""
    start, stop, _ = rows.indices(len(frames))
    width = min(LOCAL_FRAMES, len(frames))
    firsts = (np.arange(start, stop) - width // 2).clip(0, len(frames) - width)
    around = frames[firsts[0] : firsts[-1] + width]
    return np.asarray(frames[rows] - moving_sums(around, width)[firsts - firsts[0]] / width)


def _local_sample(frames: Frames) -> Frames:
    """Stretches from all over the recording, minus their local means."""
    length = 5 * LOCAL_FRAMES
    starts = range(0, len(frames), length * (len(frames) // _MAX_FRAMES_SAMPLED + 1))
    return np.concatenate([minus_local_mean(frames, slice(s, s + length)) for s in starts])


def ubm_for(frames: Frames, *, is_mfcc: bool = True) -> GMM:
    """The shipped UBM if it suits these whitened frames, or else one that is trained on them."""
    if is_mfcc and frames.shape[1] == _shipped_ubm().n_features:
        return _shipped_ubm()
    sample = _local_sample(frames)
    model = GMM(n_distinct(sample, OWN_UBM_COMPONENTS), frames.shape[1], variance_floor=0.01)
    model.train(sample)
    return model


@functools.cache
def _shipped_ubm() -> GMM:
    """`training/train_background.py` makes it."""
    return GMM.load(Path(__file__).with_name("background.npz"))


# Replays.

SLOPE_FRAMES = 8  # A slope is the difference of two sums of this many frames, to even out noise.
COMPARED_COLUMNS, SIGN_COLUMNS = 16, 10  # The features that are compared, and in a fingerprint.
SIGN_GAP = 12  # A fingerprint has the signs of two frames that are this far apart.
COMPARED_OFFSETS = np.arange(-16, 41, 8)
MIN_CORRELATION = 0.7  # A word that is said again seldom reaches this.
REPLAY_REACH = 50  # A match marks so many frames on each side, as most fingerprints have an error.

_MATCHES_AT_ONCE = 1000


def replayed(frames: Frames) -> Mask:
    """Which whitened frames replay earlier ones, as in an advert, a prompt or a loop.

    A replay is no new evidence about a voice, and would make a few words look like a speaker of
    their own. Each frame gets a fingerprint, the signs of its slopes (after Haitsma and Kalker,
    2002), and is compared in full with the last frame that had the same fingerprint.
    """
    slopes = frames[SLOPE_FRAMES:, :COMPARED_COLUMNS] - frames[:-SLOPE_FRAMES, :COMPARED_COLUMNS]
    for width in (1, 2, 4):
        slopes = slopes[width:] + slopes[:-width]
    signs = slopes[:, :SIGN_COLUMNS] > 0
    halves = (signs @ 2 ** np.arange(signs.shape[1], dtype=np.float32)).astype(np.int64)
    places = np.arange(-COMPARED_OFFSETS[0], len(slopes) - COMPARED_OFFSETS[-1])
    prints = halves[places] << SIGN_COLUMNS | halves[places + SIGN_GAP]
    prints, places = np.divmod(np.sort(prints * len(frames) + places), len(frames))
    matches = 1 + np.flatnonzero((np.diff(prints) == 0) & (np.diff(places) > 2 * REPLAY_REACH))

    found = np.zeros(len(frames), bool)
    for some in np.array_split(matches, len(matches) // _MATCHES_AT_ONCE + 1):
        now = slopes.take(places[some, None] + COMPARED_OFFSETS, 0)
        then = slopes.take(places[some - 1, None] + COMPARED_OFFSETS, 0)
        agreement, power = _dots(now, then), (_dots(now, now) + _dots(then, then)) / 2
        found[places[some[agreement > MIN_CORRELATION * power]] + SLOPE_FRAMES] = True
    return dilated(found, REPLAY_REACH)


def _dots(a: Frames, b: Frames) -> Frames:
    return np.asarray(np.einsum("nij,nij->n", a, b))


# Block statistics.

BLOCK_FRAMES = 25
MEAN_RELEVANCE, WEIGHT_RELEVANCE = 8.0, 4.0  # The relevance factors of MAP adaptation, in frames.
# Blocks go into the folds in runs of two seconds, since neighbouring blocks share their sounds.
N_FOLDS, FOLD_RUN_BLOCKS = 10, 8

_BLOCKS_AT_ONCE = 200  # Few enough to stay in the cache.
_MIN_THREADED_BLOCKS = 2000


class Blocks:
    """The Baum-Welch statistics of each quarter-second block of speech.

    The UBM aligns each frame minus its local mean, so the alignment depends little on the voice or
    the microphone. The statistics are of the frames as they are, and so keep both. With the
    alignment fixed, adapting a model to some blocks and scoring others need only sums and products.

    A block is a row of (D + 1, M) sums, with a column for each Gaussian. The first D are the
    first-order statistics, in deviations from the recording's own mean for that Gaussian. The last
    is the count. The rows are stored fold by fold.
    """

    def __init__(self, frames: Frames, ubm: GMM) -> None:
        n, M, D = -(-len(frames) // BLOCK_FRAMES), ubm.n_components, frames.shape[1]
        folds = np.arange(n) // FOLD_RUN_BLOCKS % N_FOLDS
        self._blocks = folds.argsort(kind="stable")  # The block in each row,
        self._rows = self._blocks.argsort()  # and the row of each block.
        self._cuts = np.bincount(folds, minlength=N_FOLDS).cumsum()[:-1]
        self._sums = sums = np.empty((n, D + 1, M), np.float32)

        for first in range(0, n, _BLOCKS_AT_ONCE):
            part = slice(first * BLOCK_FRAMES, (first + _BLOCKS_AT_ONCE) * BLOCK_FRAMES)
            posteriors = np.asarray(ubm.aposteriori(minus_local_mean(frames, part)))
            terms = np.pad(frames[part], [(0, 0), (0, 1)], constant_values=1)
            rows = self._rows[first : first + _BLOCKS_AT_ONCE]
            sums[rows] = _by_block(terms).transpose(0, 2, 1) @ _by_block(posteriors)

        totals = sums.sum(axis=0, dtype=float)
        counts = totals[D] + 1e-3
        self._weights = (counts / counts.sum()).astype(np.float32)
        means = (totals[:D] / counts).astype(np.float32)
        deviations = np.sqrt(ubm.get_parameters().covars.T).astype(np.float32)
        for part_sums in np.array_split(sums, n // _BLOCKS_AT_ONCE + 1):
            part_sums[:, :D] = (part_sums[:, :D] - part_sums[:, D:] * means) / deviations

    def __len__(self) -> int:
        return len(self._sums)

    def held_out_scores(self, labels: Labels) -> Frames:
        """(n, K): the log-likelihood ratio of each block, under each cluster's MAP-adapted model.

        A block is scored by models that were adapted without its fold. A model that had seen the
        block would hold on to it, right or wrong.
        """
        K, M = labels.max() + 1, len(self._weights)
        folds = np.split(self._sums.reshape(len(self), -1), self._cuts)
        members = np.split(_one_hot(labels[self._blocks]), self._cuts)
        own = np.array(self._for_each_fold(lambda k: members[k].T @ folds[k]))
        others = (own.sum(axis=0) - own).reshape(N_FOLDS, K, -1, M)

        counts = others[:, :, -1:].clip(0)
        shifts = mean_shifts(others[:, :, :-1], counts, MEAN_RELEVANCE)
        weights = counts + self._weights * (WEIGHT_RELEVANCE * M)
        weights /= weights.sum(axis=3, keepdims=True)
        constants = np.log(weights / self._weights) - (shifts**2).sum(axis=2, keepdims=True) / 2
        models = np.concatenate([shifts, constants], axis=2).reshape(N_FOLDS, K, -1)
        scores = self._for_each_fold(lambda k: folds[k] @ models[k].T)
        return np.asarray(np.concatenate(scores)[self._rows])

    def cluster_supervectors(self, labels: Labels) -> Frames:
        """A row for each cluster: how far adapting to it moves the means, as a supervector."""
        sums = np.tensordot(_one_hot(labels[self._blocks]).T, self._sums, axes=1)
        shifts = mean_shifts(sums[:, :-1], sums[:, -1:], MEAN_RELEVANCE) * np.sqrt(self._weights)
        return np.asarray(shifts.reshape(len(sums), -1))

    def supervectors(self, starts: NDArray[np.int64], length: int) -> Frames:
        """A row for the `length` blocks from each start, minus the mean of all the rows."""
        sums = self._sums[self._rows[starts]]
        for k in range(1, length):
            sums += self._sums[self._rows[starts + k]]
        rows = (sums[:, :-1] / np.sqrt(sums[:, -1:] + 1)).reshape(len(starts), -1)
        return np.asarray(rows - rows.mean(axis=0))

    def _for_each_fold(self, product: Callable[[int], Frames]) -> list[Frames]:
        if len(self) < _MIN_THREADED_BLOCKS:
            return list(map(product, range(N_FOLDS)))
        return in_threads(product, range(N_FOLDS))


def _one_hot(labels: Labels) -> Frames:
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def _by_block(rows: Frames) -> Frames:
    """(blocks, frames, columns), with zeros to fill the last block."""
    missing = -len(rows) % BLOCK_FRAMES
    filled = np.pad(rows, [(0, missing), (0, 0)]) if missing else rows
    return filled.reshape(-1, BLOCK_FRAMES, rows.shape[1])


# Clustering the blocks.

CLUSTERS_PER_ROOT_SECOND, MAX_CLUSTERS = 2.0, 64
PIECE_BLOCKS, MAX_PIECES = 8, 4000
DIRECTIONS = 19  # As many as there are features, so that k-means needs no new kernel.
MIN_TURN_BLOCKS, BLOCK_CHANGE_COST = 3, 25.0

# A Gaussian cut in half has a d' of 2.65, and more if a tail is cut off. The three figures were
# chosen on other conversations than those that docs/benchmarks.md scores.
MIN_D_PRIME = 3.3
IMBALANCE_PENALTY = 0.45  # Taken off d' for each factor of e between the clusters' sizes.
SMALL_SAMPLE_VARIANCE = 1.2  # Added to the variance, over the size: few blocks may agree by chance.
# The tail of a voice's distribution is scattered over the recording. A cluster that is one short
# turn is no such tail, so it pays only this share of the penalty.
SHORT_TURN_BLOCKS, SHORT_TURN_DISCOUNT = range(12, 21), 0.4
SAFE_MERGE_D_PRIME = 2.5  # All pairs this close are merged in one round, which saves time.

# The signs of dozens of speakers. Impurity is a difference of cosines, which was under 0.05 with up
# to 8 voices, and over 0.2 with 85 or more.
MANY_SPEAKERS_SECONDS, MAX_SURVIVING_SHARE, MAX_IMPURITY = 200, 0.7, 0.1
SUPERVECTOR_BLOCKS, RUN_BLOCKS, MAX_RUNS, RUN_THRESHOLD = 4, 16, 600, 0.8


def cluster_blocks(blocks: Blocks, n_first: int | None, min_speakers: int) -> Labels:
    """Label the blocks with `min_speakers` or more speakers, starting from `n_first` clusters."""
    # With more speech there are more clusters, and each has more of it.
    seconds = len(blocks) * BLOCK_FRAMES * HOP_SECONDS
    usual = max(min(round(CLUSTERS_PER_ROOT_SECOND * seconds**0.5), MAX_CLUSTERS), 2 * min_speakers)
    initial = _initial_clusters(blocks, min(n_first or usual, len(blocks)))
    labels, _ = _purified(blocks, initial, min_speakers)
    labels = merge_clusters(blocks, labels, min_speakers, len(blocks))
    if n_first or seconds < MANY_SPEAKERS_SECONDS:
        return labels
    # The clusters were too few if hardly any merged, or if each holds several voices.
    sample = _Supervectors.of(blocks)
    is_full = labels.max() + 1 > MAX_SURVIVING_SHARE * usual
    if is_full or sample.neighbours - sample.within(labels) > MAX_IMPURITY:
        return _cluster_many_speakers(blocks, sample, min_speakers)
    return labels


def merge_clusters(blocks: Blocks, labels: Labels, min_speakers: int, max_speakers: int) -> Labels:
    """Merge clusters until no two are one voice, within these bounds on their number."""
    while True:
        labels, scores = _purified(blocks, labels, min_speakers)
        if not (pairs := _pairs_to_merge(d_primes(scores, labels), min_speakers, max_speakers)):
            return labels
        labels = _merge_labels(pairs, scores.shape[1])[labels]


def d_primes(scores: Frames, labels: Labels) -> Doubles:
    """(K, K): for each two clusters, d' of the difference between their models' scores."""
    sizes, order = np.bincount(labels), labels.argsort(kind="stable")
    own, members = labels[order], _one_hot(labels[order]).T
    margins = (scores[order, own][:, None] - scores[order]) / BLOCK_FRAMES
    gaps = members @ margins / sizes[:, None]
    # Each block with its cluster's next makes half a second. A lone block has no spread.
    deviations = (margins[1:] + margins[:-1]) / 2 - gaps[own[1:]].astype(np.float32)
    squares = (
        (members[:, 1:] * members[:, :-1]) @ deviations**2 * (sizes / (sizes - 1).clip(1))[:, None]
    )
    variances = (squares + squares.T) / (sizes + sizes[:, None])
    variances += SMALL_SAMPLE_VARIANCE * (1 / sizes + 1 / sizes[:, None])
    imbalance = abs(np.log(sizes / sizes[:, None]))
    is_short = _is_one_short_turn(labels)
    imbalance[np.where(sizes[:, None] < sizes, is_short[:, None], is_short)] *= SHORT_TURN_DISCOUNT
    return np.asarray((gaps + gaps.T) / np.sqrt(variances) - IMBALANCE_PENALTY * imbalance)


def _is_one_short_turn(labels: Labels) -> NDArray[np.bool_]:
    starts, sizes = np.flatnonzero(np.diff(labels, prepend=-1)), np.bincount(labels)
    longest = np.zeros_like(sizes)
    np.maximum.at(longest, labels[starts], np.diff(starts, append=len(labels)))
    return np.isin(longest, SHORT_TURN_BLOCKS) & (longest >= 0.8 * sizes)


def _initial_clusters(blocks: Blocks, count: int) -> Labels:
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
    """Move each block to the model that suits it best, unless that leaves too few clusters.

    Also returns the blocks' scores under the models that are left.
    """
    scores = blocks.held_out_scores(labels)
    moved = turn_hmm(scores.shape[1], MIN_TURN_BLOCKS, BLOCK_CHANGE_COST).decode(scores)
    left, moved = np.unique(moved, return_inverse=True)
    return (moved, scores[:, left]) if len(left) >= min_speakers else (labels, scores)


def _pairs_to_merge(distances: Doubles, min_speakers: int, max_speakers: int) -> list[Pair]:
    """The closest pair if it should merge, and any others that plainly should."""
    K = len(distances)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(axis=1)
    pairs: list[Pair] = []
    for j in distances.min(axis=1).argsort(kind="stable"):
        limit = SAFE_MERGE_D_PRIME if pairs else np.inf if max_speakers < K else MIN_D_PRIME
        is_mutual = j < (k := nearest[j]) and nearest[k] == j
        if is_mutual and distances[j, k] < limit and K - len(pairs) > min_speakers:
            pairs.append((j, k))
    return pairs


def _mutual_best(scores: NDArray[Any], threshold: float) -> list[Pair]:
    """The pairs that score above the threshold, and higher than either does with anyone else."""
    best = scores.argmax(axis=1).tolist()
    mutual = ((j, k) for j, k in enumerate(best) if j < k and best[k] == j)
    return [pair for pair in mutual if scores[pair] > threshold]


def _merge_labels(pairs: Iterable[Pair], n_speakers: int) -> Labels:
    """Each cluster's new number, after the two of each pair are merged."""
    labels = np.arange(n_speakers)
    for j, k in pairs:
        labels[labels == labels[k]] = labels[j]
    return np.unique(labels, return_inverse=True)[1]


class _Supervectors(NamedTuple):
    """Unit supervectors of single seconds, from all over the speech."""

    starts: Labels
    vectors: Frames
    neighbours: float
    """The mean cosine of each second with the next, which is mostly in the same voice."""

    @classmethod
    def of(cls, blocks: Blocks) -> "_Supervectors":
        step = max(len(blocks) // MAX_PIECES, 2)
        starts = np.arange(0, len(blocks) - 2 * SUPERVECTOR_BLOCKS, step)
        own = unit(blocks.supervectors(starts, SUPERVECTOR_BLOCKS))
        later = unit(blocks.supervectors(starts + SUPERVECTOR_BLOCKS, SUPERVECTOR_BLOCKS))
        return cls(starts, own, float(np.einsum("ij,ij", own, later)) / len(starts))

    def cosines(self, labels: Labels) -> Frames:
        """(K, K): the mean cosine between the supervectors of each two clusters."""
        members = _one_hot(labels)[self.starts + SUPERVECTOR_BLOCKS // 2]
        means = members.T @ self.vectors / members.sum(axis=0).clip(1)[:, None]
        return np.asarray(means @ means.T)

    def within(self, labels: Labels) -> float:
        return float(self.cosines(labels).diagonal()[labels].mean())


def _cluster_many_speakers(blocks: Blocks, sample: _Supervectors, min_speakers: int) -> Labels:
    """Start from short runs, and merge those that are nearly as alike as neighbours are.

    Among dozens of voices d' merges too much, since a mixed cluster has a wide spread.
    """
    length = min(max(RUN_BLOCKS, len(blocks) // MAX_RUNS), len(blocks) // min_speakers)
    labels = np.arange(len(blocks)) // length
    while True:
        labels, _ = _purified(blocks, labels, min_speakers)
        cosines = sample.cosines(labels)
        np.fill_diagonal(cosines, -np.inf)
        pairs = _mutual_best(cosines, RUN_THRESHOLD * sample.neighbours)
        if not (pairs := pairs[: len(cosines) - min_speakers]):
            return labels
        labels = _merge_labels(pairs, len(cosines))[labels]


# A change of channel during the recording.

MAX_WRONG_SIDE_SHARE = 0.1  # Of a speaker's speech, which may lie on the wrong side of a change.
MIN_SIDE_SHARE = 0.03  # Of all the speech, which each side's own speakers must have.
MAX_SPEAKERS_EACH_SIDE = 8  # Among more, some would match by chance.
MIN_CHANGED_SHARE = 0.6  # Of the speech, since a change of channel affects everyone.
NOISE_QUANTILE = 0.1  # Of a band's power over time.
MIN_NOISE_CHANGE = 2.3  # In the natural logarithm of that power, in some band: 10 dB.
MIN_CONTRAST = 0.65  # A cosine. At 0.5, 2 of 15 pairs of different conversations were joined.


class _ChannelChange(NamedTuple):
    """A moment at which some speakers stop for good, and others begin.

    It may also be a real change of people, so the speakers on the two sides are compared.
    """

    time: int
    is_before: Mask
    is_after: Mask
    share: float
    """The share of all the speech that belongs to the speakers who stop or begin."""

    def matches(self, scores: NDArray[Any], threshold: float) -> list[Pair]:
        """(before, after): the speakers on opposite sides who are each other's best match."""
        across = np.outer(self.is_before, self.is_after)
        pairs = _mutual_best(np.where(across | across.T, scores, -np.inf), threshold)
        return [(j, k) if self.is_before[j] else (k, j) for j, k in pairs]


def _find_channel_change(labels: Labels, times: Labels) -> _ChannelChange | None:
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
    return _ChannelChange(int(times[best + 1]), is_before[best], is_after[best], share)


def _pairs_across_change(
    recording: SpeechFeatures, rows: Labels, blocks: Blocks, labels: Labels
) -> list[Pair]:
    """The pairs of clusters that are one person, before and after a change of channel.

    `rows` are the recording's frames that make up the blocks.
    """
    times = np.flatnonzero(recording.speech.audible)[rows]
    change = _find_channel_change(labels, times[::BLOCK_FRAMES])
    if change is None or change.share < MIN_CHANGED_SHARE:
        return []
    pairs = _pairs_by_contrast(blocks.cluster_supervectors(labels), change)
    spectra = recording.spectra
    if spectra is None or (masked := _noise_masked(spectra, times, change.time)) is None:
        return pairs
    frames = whitened(cepstra_of(masked, DIM))
    distances = d_primes(Blocks(frames, ubm_for(frames)).held_out_scores(labels), labels)
    return max(change.matches(-distances, -MIN_D_PRIME), pairs, key=len)


def _pairs_by_contrast(shifts: Frames, change: _ChannelChange) -> list[Pair]:
    """Two or more pairs, if the voices on both sides differ from each other in the same way."""
    for side in (change.is_before, change.is_after):  # A side's mean is mostly its channel.
        shifts[side] -= shifts[side].mean(axis=0)
    if len(pairs := change.matches(shifts @ shifts.T, 0)) < 2:
        return []
    sides = shifts[np.transpose(pairs)]
    before, after = sides - sides.mean(axis=1, keepdims=True)
    cosine = (before * after).sum() / np.linalg.norm(before) / np.linalg.norm(after)
    return pairs if cosine > MIN_CONTRAST else []


def _noise_masked(spectra: Frames | FilterBanks, times: Labels, change_time: int) -> Frames | None:
    """The spectra at these times with the same noise throughout, or None if it hardly changes.

    This is noise masking (Klatt, 1976). Each band gets twice the louder side's noise.
    """
    sides = (side[::4].astype(float) for side in np.split(spectra, [change_time]))
    floors = np.array([np.quantile(side, NOISE_QUANTILE, axis=0) for side in sides])
    if np.ptp(floors, axis=0).max() < MIN_NOISE_CHANGE:
        return None
    added = (2 * np.exp(floors.max(axis=0)) - np.exp(floors)).astype(np.float32)
    power = np.exp(spectra[times], dtype=np.float32) + added[(times >= change_time).astype(int)]
    return np.asarray(np.log(power), np.float32)


# Viterbi resegmentation.

MIN_TURN_FRAMES = 40
CHANGE_COST = 40.0  # In log-likelihood. Frames are far from independent, so it is large.
FRAMES_PER_COMPONENT, MAX_COMPONENTS = 300, 32
EM_STEPS = 5
VARIANCE_FLOOR = 0.01


def train_speaker_gmms(frames: Frames, labels: Labels, n_components: int | None) -> list[GMM]:
    """A GMM for each cluster. By default, a cluster with more speech gets more Gaussians."""
    models = []
    for k in range(labels.max() + 1):
        rows = np.flatnonzero(labels == k)
        size = n_components or min(len(rows) // FRAMES_PER_COMPONENT + 1, MAX_COMPONENTS)
        sample = frames[rows[:: max(len(rows) // (size * FRAMES_PER_COMPONENT), 1)]]
        models.append(GMM(n_distinct(sample, size), frames.shape[1], variance_floor=VARIANCE_FLOOR))
        models[-1].train(sample, max_em_iters=EM_STEPS)
    return models


def resegment_frames(frames: Frames, models: list[GMM], min_speakers: int) -> Labels:
    """Give each frame to one of the models, and use at least `min_speakers` of them."""
    if (K := len(models)) == 1:
        return np.zeros(len(frames), np.int64)
    score = Pipeline(functools.partial(gmm.score_many, models), np.transpose)
    labels: Labels = Pipeline(score, turn_hmm(K, MIN_TURN_FRAMES, CHANGE_COST).decode)(frames)
    if np.count_nonzero(np.bincount(labels)) < min_speakers:  # More were asked for than speak.
        labels = Pipeline(score, turn_hmm(K, 1, CHANGE_COST / 10).decode)(frames)
    return labels


def turn_hmm(n_states: int, min_frames: int | list[int], change_cost: float | Doubles) -> HMM:
    """An HMM in which a change of state costs this much log-likelihood, or a matrix of costs."""
    transitions = np.where(np.eye(n_states), 1, np.exp(-change_cost))
    return HMM(transitions / transitions.sum(axis=1, keepdims=True), min_duration=min_frames)
