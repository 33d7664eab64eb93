"""Lloyd's algorithm a pass at a time, its k-means++ start, and the spec of their kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer, Hardware
from pycasp.backends.device import GPU
from pycasp.composition.memory import share
from pycasp.errors import warn
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.feed import Advance, Feed, Job, unwatched
from pycasp.specializers.kmeans import twins
from pycasp.specializers.rows import Rows
from pycasp.specializers.shapes import (
    RegisterBlock,
    fixed_features,
    row_variables,
    tile_variables,
    warp_rows,
)
from pycasp.specializers.sources import Source

_TILE_ROWS = 64


_SAMPLE_PER_CENTRE = 32
_MIN_SAMPLE = 4096


@dataclass(frozen=True)
class KMeansSpec:
    n_features: int | None
    itemsize: int

    @classmethod
    def of(cls, source: Source) -> "KMeansSpec":
        return cls(fixed_features(source.n_features), source.dtype.itemsize)

    @property
    def template(self) -> str:
        return "kmeans"

    @property
    def twins(self) -> object:
        return twins

    def work(self, n_centres: int, n_features: int) -> int:
        """The most that one row costs, in float32 multiply-adds."""
        return n_centres * (2 * n_features + 8) * self.itemsize // 4

    def variables(self, target: Hardware) -> Mapping[str, object]:
        if isinstance(target, GPU):
            shape = self.itemsize, self.n_features, warp_rows(self.itemsize)
            return tile_variables(target, *shape, height=4, staged=4) | {"direct": True}
        block = RegisterBlock(6, 4) if target.vector_registers >= 32 else RegisterBlock(6, 2)
        return row_variables(target, self.itemsize, self.n_features, _TILE_ROWS) | {"block": block}


class Lloyd:
    """Rows on a device, for any number of passes with `n_centres` centres."""

    def __init__(
        self, backend: Backend, rows: Rows, n_centres: int, advance: Advance = unwatched
    ) -> None:
        self._backend, self._rows, self._advance = backend, rows, advance
        self._spec = KMeansSpec.of(rows.source)
        work = self._spec.work(n_centres, rows.source.n_features)
        self._feed = Feed(backend, rows, [Job.sliced(n_centres, rows.count, work)])
        self._jobs = backend.upload(self._feed.jobs)

    def predict(self, centres: Doubles) -> NDArray[np.int64]:
        model = self._upload(centres)[1]
        labels = self._feed.for_each_row(self._spec, "kmeans_predict", model, (-1,), np.int64)
        self._rows.check_result(labels.min(initial=0) >= 0)
        return labels

    def step(self, centres: Doubles) -> tuple[float, Doubles]:
        """The centres' inertia, and the means of their rows. One with no rows stays where it is."""
        backend, (M, D) = self._backend, centres.shape
        rounded, model = self._upload(centres)
        results = backend.zeros((M, D + 1)), backend.zeros((1,))
        for place, rows, weights in self._feed:
            backend.launch(self._spec, "kmeans_accumulate", *rows, *model, weights, *results)
            self._advance(place.stop - place.start)
        sums, (inertia,) = map(backend.download, results)
        self._rows.check_result(np.isfinite(inertia))
        counts = sums[:, D:]
        moved = rounded + sums[:, :D] / np.where(counts > 0, counts, 1)
        return float(inertia) * self._rows.mean_weight, np.where(counts > 0, moved, centres)

    def _upload(self, centres: Doubles) -> tuple[NDArray[np.floating], tuple[Buffer, ...]]:
        with np.errstate(over="ignore"):
            rounded = centres.astype(self._rows.source.dtype)
        # Unlike their mean, the median is not drawn away from the many by one distant centre.
        origin = np.sort(rounded, axis=0)[len(rounded) // 2]
        return rounded, (self._jobs, self._backend.upload(rounded), self._backend.upload(origin))


class Sample:
    """Some of the rows that have any weight: enough to place `n_centres` centres."""

    def __init__(self, backend: Backend, rows: Rows, n_centres: int, seed: int | None) -> None:
        self._backend = backend
        self._n_centres, self._rng = n_centres, np.random.default_rng(seed)
        self._weighted = rows.weights is not None
        max_rows = max(_SAMPLE_PER_CENTRE * n_centres, _MIN_SAMPLE)
        self.x, weights = rows.sample(backend, max_rows, self._rng)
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
