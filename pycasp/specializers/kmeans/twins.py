"""The NumPy twins of `kmeans.c.mako`, whose header gives the maths and the shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pycasp.specializers.arguments import Doubles, Indices, Intervals
from pycasp.specializers.rows import Matrix, gather, split

_TABLE_SIZE = 1 << 17  # Elements held at once: few enough to stay in the cache.
_TRUSTED_RATIO = {4: 1e3, 8: 1e6}  # By item size, as in the template.


def kmeans_predict(
    x: Matrix, intervals: Intervals, offset: int, jobs: Indices, centres: Matrix, origin: Matrix,
    labels: Indices,
) -> None:  # fmt: skip
    for place, _, nearest in _labelled(x, intervals, centres, origin):
        labels[place] = nearest


def kmeans_accumulate(
    x: Matrix, intervals: Intervals, offset: int, jobs: Indices, centres: Matrix, origin: Matrix,
    weights: Matrix, sums: Matrix, total: Matrix,
) -> None:  # fmt: skip
    for place, rows, labels in _labelled(x, intervals, centres, origin):
        z, weight = rows - centres[labels], weights[place] if len(weights) else np.ones(len(rows))
        total += np.einsum("id,id->i", z, z) @ weight.astype(np.float64)
        cells = np.column_stack([z * weight[:, None], weight])
        places = labels.clip(0)[:, None] * sums.shape[1] + np.arange(sums.shape[1])
        sums += np.bincount(places.ravel(), cells.ravel(), sums.size).reshape(sums.shape)


def kmeans_steps(
    x: Matrix, intervals: Intervals, offset: int, jobs: Indices, weights: Matrix, centres: Matrix,
    before: float, tolerance: float, results: Matrix, totals: Matrix,
) -> None:  # fmt: skip
    totals[:] = np.nan
    for p, sums in enumerate(results):
        (rounded, origin), sums[:], totals[p] = rounded_with_origin(centres, x.dtype), 0, 0
        kmeans_accumulate(
            x, intervals, offset, jobs, rounded, origin, weights, sums, totals[p, None]
        )
        centres = sums[:, :-1] = means_of(sums, rounded, centres)
        if not totals[p] < np.inf or before - totals[p] <= tolerance * before:
            totals[p] = np.nan_to_num(totals[p], nan=np.inf, posinf=np.inf)
            return
        before = totals[p]


def rounded_with_origin(centres: Matrix, dtype: np.dtype[Any]) -> tuple[Matrix, Matrix]:
    """Unlike their mean, the median is not drawn away from the many by one distant centre."""
    with np.errstate(over="ignore"):
        rounded = centres.astype(dtype, order="C")
    return rounded, np.sort(rounded, axis=0)[len(rounded) // 2]


def means_of(sums: Matrix, rounded: Matrix, centres: Matrix) -> Doubles:
    """From sums about the rounded centres. A centre with no rows stays where it is."""
    won = sums[:, -1:] > 0
    return np.where(won, rounded + sums[:, :-1] / np.where(won, sums[:, -1:], 1), centres)


def kmeans_seed(
    x: Matrix, weights: Matrix, uniforms: Matrix, first: int, stop: int, masses: Matrix,
    chosen: Indices,
) -> None:  # fmt: skip
    if first == 0:
        masses[:] = weights
    z = x - x.mean(axis=0, dtype=np.float64)
    norms = np.einsum("id,id->i", z, z)
    for m in range(first, stop):
        running = masses.cumsum(dtype=np.float64)
        if not running[-1] > 0:
            chosen[m] = -1
            continue
        draws = running.searchsorted(uniforms[m, : None if m else 1] * running[-1], side="right")
        draws = draws.clip(0, running.argmax())
        trials = (-2 * z[draws]) @ z.T + norms
        trials += norms[draws, None]
        k, i = np.divmod(np.flatnonzero(trials * _TRUSTED_RATIO[8] < norms), len(x))
        trials[k, i] = _distances(x[i], x[draws[k]])
        trials *= weights
        if m:
            np.minimum(trials, masses, out=trials)
        best = trials.sum(axis=1).argmin()
        masses[:], chosen[m] = trials[best], draws[best]


def _distances(points: Matrix, point: Matrix) -> Matrix:
    steps = points - point
    return np.asarray(np.einsum("id,id->i", steps, steps))


def _labelled(
    x: Matrix, intervals: Intervals, centres: Matrix, origin: Matrix
) -> Iterator[tuple[slice, Matrix, Indices]]:
    """For each block of rows: its positions, its rows, and their labels."""
    c = centres - origin
    for place, piece in split(intervals, min(max(_TABLE_SIZE // len(c), 256), 4096)):
        rows = gather(x, piece)
        z = rows - origin
        parts = z @ (-2 * c.T) + np.einsum("md,md->m", c, c)
        labels, norms = parts.argmin(axis=1), np.einsum("id,id->i", z, z)
        least = norms + parts[np.arange(len(z)), labels]
        trusted = (least * _TRUSTED_RATIO[x.itemsize] >= norms) & np.isfinite(least)
        if not trusted.all():
            doubtful = rows[~trusted]
            if len(doubtful) < len(centres):
                exact = np.array([_distances(centres, row) for row in doubtful])
            else:
                exact = np.column_stack([_distances(doubtful, centre) for centre in centres])
            labels[~trusted] = np.where(np.isfinite(exact.min(axis=1)), exact.argmin(axis=1), -1)
        yield place, rows, labels
