"""Lloyd's algorithm on sparse rows, on the host: the passes, their spec and their twins."""

import functools
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pycasp.backends.base import Backend, Buffer
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.kmeans.model import Step
from pycasp.specializers.shapes import PlainSpec

_MIN_WIDTH = 8  # Centres: the lanes of the widest vector.


class _SparseTwins:
    """The NumPy twins of `sparse_kmeans.c.mako`."""

    @staticmethod
    def label_rows(
        first: int, last: int, starts: Indices, places: Indices, values: Doubles, centres: Doubles,
        norms: Doubles, labels: Indices, least: Doubles,
    ) -> None:  # fmt: skip
        x = csr_array((values, places, starts), (len(labels), len(centres)))
        parts = norms - 2 * (x[first:last] @ centres)
        labels[first:last], least[first:last] = parts.argmin(axis=1), parts.min(axis=1)

    @staticmethod
    def average_columns(
        starts: Indices, places: Indices, values: Doubles, labels: Indices, shares: Doubles,
        means: Doubles,
    ) -> None:  # fmt: skip
        cells = np.arange(0, means.size, means.shape[1]).repeat(np.diff(starts)) + labels[places]
        means[:] = np.bincount(cells, shares[places] * values, means.size).reshape(means.shape)


_SPEC = PlainSpec("sparse_kmeans", _SparseTwins, itemsize=8)


class SparseLloyd:
    """As `Lloyd`, for a CSR array whose indices have been checked and are unique."""

    def __init__(self, backend: Backend, x: Any, weights: Doubles) -> None:
        self._backend, self._x, self._weights = backend, x, weights
        self._rows = self._upload(x)

    def predict(self, centres: Doubles) -> Indices:
        return self._label(centres)[0]

    def step(self, centres: Doubles) -> Step:
        backend, (M, D), (labels, least) = self._backend, centres.shape, self._label(centres)
        counts = np.asarray(np.bincount(labels, self._weights, M), np.float64)
        shares = self._weights / np.where(counts > 0, counts, 1)[labels]
        out = backend.empty((D, M), np.float64)
        given = map(backend.upload, (labels, shares))
        backend.launch(_SPEC, "average_columns", *self._columns, *given, out)
        means = backend.download(out).T
        means[counts == 0] = centres[counts == 0]
        return Step(float(((least + self._norms).clip(0) * self._weights).sum()), means, counts)

    def distances(self, centres: Doubles) -> Doubles:
        """(N,): each row's squared distance to the nearest centre."""
        return np.asarray((self._label(centres)[1] + self._norms).clip(0))

    def kmeans_plusplus(self, uniforms: Doubles) -> Indices:
        """The seeds' rows. A product with a few rows visits few columns, so SciPy's will do."""
        x, norms, masses, chosen = self._x, self._norms, self._weights, list[int]()
        for own in uniforms:
            running = masses.cumsum()
            draws = running.searchsorted(own[: None if chosen else 1] * running[-1], side="right")
            draws = draws.clip(0, running.argmax())
            trials = (x[draws].astype(np.float64) @ self._transposed).toarray()
            trials = (norms + norms[draws, None] - 2 * trials).clip(0) * self._weights
            trials = np.minimum(trials, masses) if chosen else trials
            masses = trials[best := trials.sum(axis=1).argmin()]
            chosen.append(draws[best])
        return np.array(chosen)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self._x.T.tocsr().astype(np.float64, copy=False)

    @functools.cached_property
    def _columns(self) -> list[Buffer]:
        return self._upload(self._transposed)

    @functools.cached_property
    def _norms(self) -> Doubles:
        x = self._x
        squares = csr_array((np.square(x.data, dtype=np.float64), x.indices, x.indptr), x.shape)
        return np.asarray(squares.sum(axis=1))

    def _upload(self, x: Any) -> list[Buffer]:
        arrays = (x.indptr, np.int64), (x.indices, np.int64), (x.data, np.float64)
        return [self._backend.upload(np.require(a, t, ["C", "ALIGNED"])) for a, t in arrays]

    def _label(self, centres: Doubles) -> tuple[Indices, Doubles]:
        backend, M, N = self._backend, len(centres), self._x.shape[0]
        table, width = np.require(centres.T, np.float64, ["C", "ALIGNED"]), max(M, _MIN_WIDTH)
        table = table if width == M else np.pad(table, [(0, 0), (0, width - M)])
        norms = np.einsum("dm,dm->m", table, table)
        norms[M:] = np.inf
        model = backend.upload(table), backend.upload(norms)
        results = backend.empty((N,), np.int64), backend.empty((N,), np.float64)
        at_once = backend.work_per_launch // (64 * width * (self._x.nnz // N + 1)) + 1
        for first in range(0, N, at_once):
            span = first, min(first + at_once, N)
            backend.launch(_SPEC, "label_rows", *span, *self._rows, *model, *results)
        return backend.download(results[0]), backend.download(results[1])
