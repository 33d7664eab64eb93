"""The NumPy twins of `viterbi.c.mako` and `forward_backward.c.mako`, which give the maths."""

import itertools

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, Indices

Backpointers = NDArray[np.int16]

_TABLE_SIZE = 1 << 17  # Elements held at once: few enough to stay in the cache.
_MIN_EXACT = -(2.0**28)  # A running sum below this cannot be subtracted without rounding.


def viterbi_start(initial: Doubles, ready: Doubles, entries: Doubles) -> None:
    ready[:] = entries[:] = -np.inf
    entries[-1] = initial


def viterbi_windows(x: Doubles, durations: Indices, windows: Doubles) -> None:
    n = windows.shape[1]
    for row, d, sums in zip(x, durations, windows, strict=True):
        blocks = np.zeros((n // d + 2, d))
        blocks.ravel()[: n + d - 1] = row[-(n + d - 1) :]
        tails, heads = blocks[:-1, ::-1].cumsum(axis=1)[:, ::-1], blocks[1:].cumsum(axis=1)
        tails[:, 1:] += heads[:, :-1]
        sums[:] = tails.ravel()[:n]


def viterbi_advance(
    x: Doubles, windows: Doubles, first: int, durations: Indices, stays: Doubles,
    switches: Doubles, ready: Doubles, entries: Doubles, back: Backpointers,
) -> None:  # fmt: skip
    (K, n), R = windows.shape, len(entries)
    states, into = np.arange(K), switches[:, :K].T.copy()
    gains = x[:, -n:].T + stays
    # No visit begins and reaches its minimum within a block, so a block's rows go together.
    step = min(int(durations.min()), _TABLE_SIZE // K**2 + 1)
    for start in range(0, n, step):
        block = slice(start, min(start + step, n))
        t = first + np.arange(block.start, block.stop)
        fresh = entries[(t[:, None] - durations) % R, states] + windows[:, block].T
        scores = _running_best(ready, gains[block], fresh)
        table = scores[1:, None, :] + into
        sources = table.argmax(axis=2)
        entries[t % R] = scores[np.arange(1, len(scores))[:, None], sources] + into[states, sources]
        back[t] = 2 * sources + (fresh > scores[:-1] + gains[block])
        ready[:] = scores[-1]


def viterbi_trace(back: Backpointers, durations: Indices, state: int, path: Indices) -> None:
    stop = len(path)
    while stop:
        t = stop - 1
        while not back.item(t, state) & 1:
            t -= 1
        start = t + 1 - durations.item(state)
        path[start:stop] = state
        stop, state = start, back.item(start - 1, state) // 2


def _running_best(before: Doubles, gains: Doubles, fresh: Doubles) -> Doubles:
    """s[0] = before, and s[i + 1] = max(s[i] + gains[i], fresh[i])."""
    scores, totals = np.concatenate([before[None], fresh]), gains.cumsum(axis=0)
    if len(gains) > 1 and totals[-1].min() > _MIN_EXACT:
        scores[1:] -= totals
        np.maximum.accumulate(scores, out=scores)
        scores[1:] += totals
    else:
        for i, gain in enumerate(gains):
            np.maximum(scores[i] + gain, fresh[i], out=scores[i + 1])
    return scores


def forward_backward(
    x: Doubles, bounds: Indices, n_states: int, owners: Indices, edges: Indices, logs: Doubles,
    ends: Doubles, totals: Doubles, posteriors: Doubles, counts: Doubles,
) -> None:  # fmt: skip
    """It works in logarithms."""

    def followed(scores: Doubles, to: int) -> Doubles:
        sums = np.full(len(owners), -np.inf)
        np.logaddexp.at(sums, edges[:, to], scores[edges[:, 1 - to]] + logs)
        return sums

    for i, (start, stop) in enumerate(itertools.pairwise(bounds)):
        parts = x[start:stop].reshape(stop - start, -1, n_states)
        best = parts.max(axis=(1, 2), initial=-(2.0**1000), keepdims=True)
        states = np.logaddexp.reduce(parts := parts - best, axis=1)
        alphas = states[:, owners]
        alphas[0] += ends[0]
        for t in range(1, len(alphas)):
            alphas[t] += followed(alphas[t - 1], 1)
        total, beta = np.logaddexp.reduce(alphas[-1] + ends[1]), ends[1]
        totals[i] = total + best.sum()
        for t in reversed(range(len(alphas) if len(posteriors) and total > -np.inf else 0)):
            gamma = np.bincount(owners, np.exp(alphas[t] + beta - total))
            shares = np.exp(parts[t] - np.nan_to_num(states[t]))
            posteriors[start + t] = (gamma * shares).ravel()
            beta = followed(ahead := beta + states[t, owners], 0)
            if t:
                uses = np.exp(alphas[t - 1, edges[:, 0]] + logs + ahead[edges[:, 1]] - total)
                counts[i % len(counts)] += uses
