"""k-means++ on a bounded, seeded sample, so that a start is as prompt on any amount of data."""

import math

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend
from pycasp.composition.memory import share
from pycasp.errors import warn
from pycasp.specializers.kmeans.spec import KMeansSpec
from pycasp.specializers.rows import Rows

_SAMPLE_PER_CENTRE = 32
_SMALLEST_SAMPLE = 4096


class Sample:
    """Some of the rows that have any weight: enough to place `n_centres` centres."""

    def __init__(self, backend: Backend, rows: Rows, n_centres: int, seed: int | None) -> None:
        self._backend = backend
        self._n_centres, self._rng = n_centres, np.random.default_rng(seed)
        self._weighted = rows.weights is not None
        most = max(_SAMPLE_PER_CENTRE * n_centres, _SMALLEST_SAMPLE)
        self.x, weights = rows.sample(backend, most, self._rng)
        self.weights = weights / weights.max()
        self.rows = Rows.check(self.x, None, sample_weight=weights if self._weighted else None)
        # A tile's squared distances must add up without overflow.
        widest = float(self.x.max()) - float(self.x.min())
        rows.check_result(widest * widest * self.x.size < float(np.finfo(self.x.dtype).max))

    def seeds(self, noun: str) -> NDArray[np.float64]:
        """(n_centres, D). `noun` is what the user calls the centres."""
        backend, x, M = self._backend, self.x, self._n_centres
        if len(x) < M:
            rows = "rows that have any weight" if self._weighted else "rows"
            raise ValueError(
                f"Cannot fit {M} {noun} to {len(x)} {rows}. Pass more rows, or lower n_{noun} to "
                f"{len(x)} or fewer."
            )
        spec, n_draws = KMeansSpec.of(self.rows.source), 2 + int(math.log(M))
        given = [
            share(backend, x),
            *map(backend.upload, (self.weights, self._rng.random((M, n_draws)))),
        ]
        masses, chosen = backend.empty((len(x),), x.dtype), backend.empty((M,), np.int64)
        at_once = backend.work_per_launch // (len(x) * spec.work(n_draws, x.shape[1])) + 1
        for first in range(0, M, at_once):
            stop = min(first + at_once, M)
            backend.launch(spec, "kmeans_seed", *given, first, stop, masses, chosen)

        distinct = backend.download(chosen)
        distinct = distinct[distinct >= 0]
        if len(distinct) < M:
            warn(
                f"Found only {len(distinct)} distinct rows for {M} {noun}, so some {noun} will "
                f"coincide. Lower n_{noun}, or pass more varied data."
            )
        return x[np.resize(distinct, M)].astype(np.float64)
