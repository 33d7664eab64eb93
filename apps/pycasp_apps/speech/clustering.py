"""From pieces of speech to speakers, by agglomerative clustering with a fitted model.

One perceptron gives the log odds that two clusters are the same person. The likeliest pairs are
merged until each cluster is probably a person of its own, or until the stated count is reached. So
no cosine has a threshold. `training/train_clustering.py` fits the perceptron on the pairs that this
very procedure meets in simulated meetings. A kind of recording that fails is mended by simulating
it there.

A piece's embedding is taken to be x = r s + noise, where s is the voice and r is the piece's
reliability, which is lower if it is short or unclear. The least-squares estimate of s from a
cluster is sum(r x) / sum(r^2). The directions in which whispering and channels move an embedding
are taken out of x first. They become traits, like the pitch, which may explain a difference.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp_apps.common.numerics import Perceptron, sigmoid, unit
from pycasp_apps.speech.frames import Doubles, Frames, Labels
from pycasp_apps.speech.segmentation import Links

N_NUISANCES = 7  # One direction for whispering, and the rest for channels.
N_CANDIDATES = 3  # A cluster is compared in full with so many of its nearest.
SURE = 4.0  # Log odds. All the merges that are this likely are made at once, which saves time.
KNOWN = 0.45  # A probability. Under a half, as an invented speaker is the commoner fault.
PIECES_AT_ONCE = 500  # Sure merges are first made in such groups, which keeps the time linear.
ENOUGH = 50  # A larger size says nothing more, so no cluster is unlike all those in training.
PRIOR_COSINE = 0.5  # Within a cluster. It has the weight of one pair of pieces.


class SpeakerModel(NamedTuple):
    """Everything that is fitted."""

    nuisances: Frames
    """(N_NUISANCES, dimensions), orthonormal."""
    pitch: Perceptron
    reliability: Perceptron
    same_speaker: Perceptron
    talk: Perceptron
    """Whether a frame's first or second speaker is the right one, someone else, or nobody."""

    def judge(self, evidence: Frames, *_: Labels) -> Frames:
        return self.same_speaker.logits(evidence)[:, 0]


def model_file(*, has_network: bool = True) -> Path:
    """There is one model for the speaker network's embeddings, and one for GMM supervectors."""
    return Path(__file__).with_name("clustering.npz" if has_network else "clustering_gmm.npz")


@functools.cache
def shipped_model(*, has_network: bool = True) -> SpeakerModel:
    with np.load(model_file(has_network=has_network)) as arrays:
        perceptrons = (
            Perceptron._make(arrays[f"{name}_{part}"] for part in Perceptron._fields)
            for name in SpeakerModel._fields[1:]
        )
        return SpeakerModel(arrays["nuisances"], *perceptrons)


class Traits(NamedTuple):
    """What is known of each piece, besides its embedding."""

    time: Frames
    """In minutes."""
    pitch: Frames
    """In octaves."""
    voicing: Frames
    clarity: Frames
    overlap: Frames


def statistics(
    embeddings: Frames, seconds: Frames, reliability: Frames, traits: Traits, nuisances: Frames
) -> Doubles:
    """A row for each piece, such that a cluster's row is the sum of its pieces'."""
    if nuisances.shape[1] != embeddings.shape[1]:  # They belong to another network.
        nuisances = np.zeros((N_NUISANCES, embeddings.shape[1]), np.float32)
    amounts, size = embeddings @ nuisances.T, reliability[:, None].astype(float) ** 2
    values = np.column_stack([*traits, amounts]).astype(float)
    vectors = unit(embeddings - amounts @ nuisances) * reliability[:, None]
    return np.column_stack([seconds, size, size**2, size * values, size * values**2, vectors])


class Clusters(NamedTuple):
    """What rows of statistics say."""

    seconds: Frames
    size: Frames
    """The speech in wholly reliable pieces that would tell as much."""
    voice: Frames
    """The estimate of s."""
    coherence: Frames
    """The cosine that two reliable pieces have, on average."""
    means: Frames
    deviations: Frames
    """These two have a column for each trait, and then for each nuisance."""

    @classmethod
    def of(cls, rows: Doubles) -> "Clusters":
        n = len(Traits._fields) + N_NUISANCES
        seconds, size, squared_sizes = rows[:, :3].T
        means, squares = np.split(rows[:, 3 : 3 + 2 * n] / size[:, None], 2, axis=1)
        sums = rows[:, 3 + 2 * n :].astype(np.float32)
        products = np.einsum("ij,ij->i", sums, sums) - size + PRIOR_COSINE
        coherence = (products / (size**2 - squared_sizes + 1)).clip(PRIOR_COSINE / 4)
        voice = sums / size[:, None].astype(np.float32)
        return cls(seconds, size, voice, coherence, means, np.sqrt((squares - means**2).clip(0)))

    def take(self, chosen: Labels) -> "Clusters":
        return Clusters._make(column[chosen] for column in self)

    def corrected(self) -> Frames:
        """Vectors whose product is near 1 for one voice, however noisy its pieces (Spearman)."""
        return np.asarray(self.voice / np.sqrt(self.coherence, dtype=np.float32)[:, None])


def embeddings_of(voices: Mapping[str, Doubles]) -> dict[str, Frames]:
    """A unit vector for each speaker's row of statistics."""
    return {name: unit(Clusters.of(row[None]).voice[0]) for name, row in voices.items()}


def evidence(small: Clusters, large: Clusters, *context: Frames | Doubles) -> Frames:
    """The input of a perceptron that compares each pair of clusters."""
    cosine = np.einsum("ij,ij->i", small.voice, large.voice)
    similarity = cosine / np.sqrt(small.coherence * large.coherence)
    _, pitch, voicing, _, _, whisper, *channel = (small.means - large.means).T
    columns = [cosine, similarity, pitch, abs(pitch), abs(voicing), abs(whisper)]
    columns += [np.linalg.norm(channel, axis=0), large.deviations[:, 5], *context]
    for side in small, large:
        columns += [side.size**-0.5, np.log(side.size.clip(max=ENOUGH)), side.coherence]
        columns += [side.size / side.seconds, side.means[:, 2:6], side.deviations[:, 1]]
    return np.column_stack(columns).astype(np.float32)


Judge = Callable[[Frames, Labels, Labels], Frames]
"""Log odds from `evidence`. Training also needs the pieces' labels and the pairs of clusters."""


class Clustering(NamedTuple):
    speakers: Labels
    """Of each piece."""
    rows: Doubles
    """The statistics of each speaker."""
    cosines: Frames
    """(pieces, speakers). A piece's own speaker is taken without that piece."""
    doubts: Frames
    """For each speaker, the log odds of being the same person as the likeliest other."""


def cluster(
    rows: Doubles,
    links: Links,
    judge: Judge,
    min_speakers: int = 1,
    max_speakers: int = sys.maxsize,
) -> Clustering:
    """Cluster the pieces whose statistics are `rows`. They are in order of time."""
    labels, n_groups = np.arange(len(rows)), -(-len(rows) // PIECES_AT_ONCE)
    for group in np.array_split(labels, n_groups) if n_groups > 1 else ():
        own = np.full(len(rows), -1)
        own[group] = np.arange(len(group))
        labels[group] = group[0] + _agglomerate(rows, own, links, judge, min_speakers)[0][group]
    labels = _renumbered(labels)
    labels, doubts = _agglomerate(rows, labels, links, judge, min_speakers, max_speakers)
    return Clustering(labels, sums(rows, labels), _cosines(rows, labels), doubts)


def _agglomerate(
    rows: Doubles,
    labels: Labels,
    links: Links,
    judge: Judge,
    min_speakers: int,
    max_speakers: int | None = None,
) -> tuple[Labels, Frames]:
    """The labels after merging, and the doubts. Without a maximum, only sure merges are made."""
    totals = sums(rows, labels)
    while (n := len(totals)) > 1:
        pairs, found = _compared(Clusters.of(totals), links._replace(pairs=labels[links.pairs]))
        odds = judge(found, labels, pairs)
        # A cluster may well be someone known although it is in doubt who, so its chances add up.
        is_known = np.bincount(pairs[:, 0], sigmoid(odds))[pairs[:, 0]] > KNOWN
        if max_speakers is None:
            is_done, least = odds.max() <= SURE, SURE
        else:
            is_done = n <= max_speakers and not is_known.any()
            least = np.clip(odds.max() - 1, 0, SURE)  # Merges as likely as the best go with it.
        if is_done or n <= min_speakers:
            doubts = np.full(n, -2 * SURE, np.float32)
            np.maximum.at(doubts, pairs, odds[:, None])
            return labels, doubts
        best = pairs[np.lexsort([-odds, ~is_known])[: max(np.count_nonzero(odds > least), 1)]]
        merged = _absorbed(best, n, min_speakers)
        labels, totals = np.append(merged, -1)[labels], sums(totals, merged)
    return labels, np.full(1, -2 * SURE, np.float32)


def _compared(clusters: Clusters, links: Links) -> tuple[Labels, Frames]:
    """Each cluster with its nearest, the smaller of the two first, and the pairs' evidence."""
    vectors, n = clusters.corrected(), len(clusters.size)
    similarities, own = vectors @ vectors.T, np.arange(n)
    similarities[own, own] = -np.inf
    nearest, highest = np.tile(own, (N_CANDIDATES, 1)), np.zeros((N_CANDIDATES, n))
    for k in range(min(N_CANDIDATES, n - 1)):
        nearest[k] = similarities.argmax(axis=1)
        highest[k], similarities[own, nearest[k]] = similarities[own, nearest[k]], -np.inf
    keys = np.unique(_keys(nearest, own, n)[nearest != own])
    pairs = np.column_stack(np.divmod(keys, n))
    pairs = np.take_along_axis(pairs, clusters.size[pairs].argsort(axis=1, kind="stable"), axis=1)
    small, large = map(clusters.take, pairs.T)

    rivals = highest[(nearest[0, pairs] == pairs[:, ::-1]).astype(int), pairs]  # Of anyone else.
    # A change of channel parts a voice in time. In much speech, more pieces go astray by chance.
    gap, spread = abs(small.means - large.means)[:, 0], small.deviations[:, 0]
    apart = gap / (gap + spread + large.deviations[:, 0] + 1e-3)
    amount = np.full(len(pairs), np.log(min(clusters.size.sum(), 2 * ENOUGH)))
    context = rivals, _linked(pairs, links, n), apart, np.tanh(4 * spread), amount
    return pairs, evidence(small, large, *context)


def _linked(pairs: Labels, links: Links, n: int) -> Doubles:
    """What the links say of each pair, and of its smaller cluster with all the others."""
    is_between = (links.pairs.min(axis=1) >= 0) & (links.pairs[:, 0] != links.pairs[:, 1])
    ends, seconds = links.pairs[is_between], links.seconds[is_between].T
    wanted, keys = _keys(pairs[:, 0], pairs[:, 1], n), _keys(ends[:, 0], ends[:, 1], n)
    places = wanted.searchsorted(keys).clip(max=len(pairs) - 1)
    within = [np.bincount(places, x * (wanted[places] == keys), len(pairs)) for x in seconds]
    around = [np.bincount(ends.ravel(), x.repeat(2), n)[pairs[:, 0]] for x in seconds]
    return np.asarray(np.log1p([*within, *np.subtract(around, within).clip(0)]).T)


def _keys(a: Labels, b: Labels, n: int) -> Labels:
    return np.asarray(np.minimum(a, b) * n + np.maximum(a, b))


def _absorbed(pairs: Labels, n: int, min_left: int) -> Labels:
    """Each cluster's new number. One that takes in another stays put, so no chain can form."""
    homes, hosts, n_left = list(range(n)), set(), n
    for small, large in pairs.tolist():
        if homes[small] == small and homes[large] == large and small not in hosts:
            homes[small], n_left = large, n_left - 1
            hosts.add(large)
            if n_left == min_left:
                break
    return _renumbered(np.array(homes))


def _cosines(rows: Doubles, labels: Labels) -> Frames:
    totals, is_alone = sums(rows, labels), np.bincount(labels)[labels] == 1
    rest = totals[labels] - rows * ~is_alone[:, None]
    pieces, speakers, others = (unit(Clusters.of(each).voice) for each in (rows, totals, rest))
    cosines = pieces @ speakers.T
    cosines[np.arange(len(rows)), labels] = np.einsum("ij,ij->i", pieces, others)
    return np.asarray(cosines)


def sums(rows: Doubles, labels: Labels) -> Doubles:
    """A row for each label from 0. Rows with the label -1 are left out."""
    order = labels.argsort(kind="stable")[np.count_nonzero(labels < 0) :]
    return np.add.reduceat(rows[order], labels[order].searchsorted(np.arange(labels.max() + 1)))


def _renumbered(labels: Labels) -> Labels:
    return np.unique(labels, return_inverse=True)[1]
