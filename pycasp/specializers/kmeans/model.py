"""The public KMeans, over Lloyd's algorithm and its k-means++ start, which the GMM shares."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config, limits
from pycasp.backends.base import Backend, Buffer
from pycasp.composition.memory import share
from pycasp.composition.pipeline import consumer, trainer
from pycasp.deferral import Model
from pycasp.errors import warn
from pycasp.specializers import arguments, feed
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.feed import Feed, Job, Progress
from pycasp.specializers.kmeans import twins
from pycasp.specializers.kmeans.spec import KMeansSpec, Shape
from pycasp.specializers.rows import Data, Matrix, Rows

_SAMPLE_PER_CENTRE, _MIN_SAMPLE = 32, 4096
_MAX_MEANS_SIZE = 1 << 17  # The numbers that one launch of several steps gives back.

# A trial is about this many multiply-adds, within these bounds on its rows.
_TRIAL_WORK, _MIN_TRIAL_ROWS, _MAX_TRIAL_ROWS = 1 << 30, 1024, 1 << 16


class KMeans(Model):
    """`n_clusters` centres, placed to lessen the rows' squared distances to the nearest of them.

    Data, `X`, is an (N, D) array, a memory map or a collection of arrays. `backend` names what
    runs it, and is by default the configured one.
    """

    _state = ("_centers",)

    def __init__(
        self,
        n_clusters: int,
        seed: int | None = 0,
        *,
        centers: ArrayLike | None = None,
        backend: str | None = None,
    ) -> None:
        self._n_clusters = arguments.whole_number("n_clusters", n_clusters, 1)
        limits.check_model(self._n_clusters, 1)
        self._seed = None if seed is None else arguments.whole_number("seed", seed, 0)
        self._backend = None if backend is None else config.backend_name(backend)
        self.centers = centers

    def __repr__(self) -> str:
        return f"KMeans(n_clusters={self.n_clusters})"

    @property
    def n_clusters(self) -> int:
        return self._n_clusters

    @property
    def centers(self) -> Doubles | None:
        """(M, D), or None until set or trained. Assign, do not edit."""
        return None if self._centers is None else arguments.read_only(self._centers)

    @centers.setter
    def centers(self, value: ArrayLike | None) -> None:
        centers = None if value is None else arguments.finite_doubles("centers", value)
        M = self.n_clusters
        if centers is not None and not (centers.ndim == 2 and centers.size and len(centers) == M):
            raise ValueError(f"centers must have the shape ({M}, features), not {centers.shape}.")
        self._centers = centers

    @trainer
    def train(
        self,
        X: Data,
        *,
        max_iters: int = 300,
        tolerance: float = 1e-5,
        sample_weight: ArrayLike | None = None,
        progress: bool = False,
    ) -> float:
        """Fit by Lloyd's algorithm, and return the inertia: the sum of the squared distances.

        It starts from the model's centres, or else from seeded k-means++, and stops once a step
        lowers the inertia by no more than the share `tolerance`. If it fails or is interrupted,
        the model is left as it was.
        """
        max_iters = arguments.whole_number("max_iters", max_iters, 0)
        arguments.check_tolerance(tolerance)
        centers = self._centers
        rows = Rows.check(X, None if centers is None else centers.shape[1], ..., sample_weight)
        rows.check_any()
        limits.check_model(self.n_clusters, rows.source.n_features)
        fit = partial(self._fit, max_iters=max_iters, tolerance=tolerance, progress=progress)
        work = self.n_clusters * rows.source.n_features
        return feed.fit_with_offload(fit, rows, "KMeans", self._backend, work, max_iters)

    @consumer
    def predict(self, X: Data) -> NDArray[np.int64]:
        """(N,): the nearest centre of each row."""
        if self._centers is None:
            raise ValueError("The model has no centers. Train it, or assign them.")
        rows = Rows.check(X, self._centers.shape[1])
        backend = backends.select_near(rows.source.device, "KMeans", self._backend)
        return Lloyd(backend, rows, self.n_clusters).predict(self._centers)

    def _fit(self, rows: Rows, max_iters: int, tolerance: float, progress: bool) -> float:
        backend = backends.select_near(rows.source.device, "KMeans", self._backend)
        centers = self._centers
        with feed.progress_bar(progress, "k-means", (max_iters + 1) * rows.count) as advance:
            if centers is None:
                centers = Sample(backend, rows, self.n_clusters, self._seed).seeds("clusters")
            lloyd = Lloyd(backend, rows, self.n_clusters, advance)
            centers, (inertia, _, _) = lloyd.run(centers, max_iters + 1, tolerance)
        self._centers = centers.copy()
        return inertia


class Step(NamedTuple):
    inertia: float
    """The inertia of the centres that the step started from."""
    means: Doubles
    """The mean of each centre's rows. A centre with no rows stays where it is."""
    counts: Doubles
    """The weight of each centre's rows."""


class Lloyd:
    """Rows on a device, for any number of passes with `n_centres` centres."""

    def __init__(
        self,
        backend: Backend,
        rows: Rows,
        n_centres: int,
        advance: Progress = feed.no_progress,
        spec: KMeansSpec | None = None,
    ) -> None:
        self._backend, self._rows, self._advance = backend, rows, advance
        shape = Shape.of(rows.source.dtype.itemsize, rows.source.n_features, n_centres)
        self._spec = spec or backend.best(shape, lambda each: trial(backend, shape, each))
        work = self._spec.work(n_centres, rows.source.n_features)
        self._feed = Feed(backend, rows, [Job.sliced(n_centres, rows.count, work)])
        self._jobs = backend.upload(self._feed.jobs)

    def predict(self, centres: Doubles) -> NDArray[np.int64]:
        model = self._upload(centres)[1]
        labels = self._feed.for_each_row(self._spec, "kmeans_predict", model, (-1,), np.int64)
        self._rows.check_result(labels.min(initial=0) >= 0)
        return labels

    def step(self, centres: Doubles) -> Step:
        backend, (M, D) = self._backend, centres.shape
        rounded, model = self._upload(centres)
        results = backend.zeros((M, D + 1)), backend.zeros((1,))
        for place, rows, weights in self._feed:
            backend.launch(self._spec, "kmeans_accumulate", *rows, *model, weights, *results)
            self._advance(place.stop - place.start)
        sums, inertia = backend.download(results[0]), float(backend.download(results[1])[0])
        self._rows.check_result(math.isfinite(inertia))
        unit = self._rows.mean_weight
        return Step(inertia * unit, twins.means_of(sums, rounded, centres), sums[:, D] * unit)

    def run(self, centres: Doubles, max_steps: int, tolerance: float) -> tuple[Doubles, Step]:
        """The last step, after the centres that it started from.

        That is the first that lowers the inertia by no more than the share `tolerance`.
        """
        before, n_left = math.nan, max_steps
        while True:
            for step in self._steps_ahead(centres, n_left, before, tolerance):
                if not (n_left := n_left - 1) or before - step.inertia <= tolerance * before:
                    return centres, step
                before, centres = step.inertia, step.means

    def _steps_ahead(
        self, centres: Doubles, max_steps: int, before: float, tolerance: float
    ) -> list[Step]:
        """One step or more. On the host, the Python between small steps would take longest."""
        backend, (M, D), unit = self._backend, centres.shape, self._rows.mean_weight
        if not backend.target.shares_host_memory or (launch := self._feed.whole()) is None:
            return [self.step(centres)]
        fit = min(backend.work_per_launch // self._feed.work, _MAX_MEANS_SIZE // centres.size)
        count = min(fit + 1, max_steps)
        buffers = backend.empty((count, M, D + 1), np.float64), backend.empty((count,), np.float64)
        first, stop = (
            backend.upload(np.ascontiguousarray(centres, float)),
            (before / unit, float(tolerance)),
        )
        given = self._jobs, launch.weights, first
        backend.launch(self._spec, "kmeans_steps", *launch.rows, *given, *stop, *buffers)
        results, totals = map(backend.download, buffers)
        inertias = [total * unit for total in totals.tolist() if not math.isnan(total)]
        self._rows.check_result(inertias and math.isfinite(inertias[-1]))
        self._advance(len(inertias) * self._rows.count)
        made = results[: len(inertias)]
        return list(map(Step, inertias, made[:, :, :D], made[:, :, D] * unit))

    def _upload(self, centres: Doubles) -> tuple[NDArray[np.floating], tuple[Buffer, ...]]:
        rounded, origin = twins.rounded_with_origin(centres, self._rows.source.dtype)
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

    def seeds(self, noun: str) -> NDArray[np.float64]:
        """(n_centres, D). `noun` is what the user calls the centres."""
        x, M = self.x, self._n_centres
        if len(x) < M:
            rows = "rows that have any weight" if self._weighted else "rows"
            raise ValueError(
                f"Cannot fit {M} {noun} to {len(x)} {rows}. Pass more rows, or lower n_{noun} to "
                f"{len(x)} or fewer."
            )
        chosen = kmeans_plusplus(self._backend, x, self.weights, self._rng.random((M, n_trials(M))))
        distinct = chosen[chosen >= 0]
        if len(distinct) < M:
            warn(
                f"Found only {len(distinct)} distinct rows for {M} {noun}, so some {noun} will "
                f"coincide. Lower n_{noun}, or pass more varied data."
            )
        return x[np.resize(distinct, M)].astype(np.float64)


def n_trials(n_centres: int) -> int:
    """The rows that greedy k-means++ draws for each seed (Arthur and Vassilvitskii, 2007)."""
    return 2 + int(math.log(n_centres))


def kmeans_plusplus(backend: Backend, x: Matrix, weights: Matrix, uniforms: Doubles) -> Indices:
    """A row of x for each row of `uniforms`, or -1 once none is distinct. Weights are at most 1."""
    (N, D), (M, n_draws) = x.shape, uniforms.shape
    widest = float(x.max()) - float(x.min())  # A tile's squared distances must not overflow.
    Rows.check(x, D).check_result(widest * widest * x.size < float(np.finfo(x.dtype).max))
    spec = backend.choose(Shape.of(x.itemsize, D, M)).spec
    given = share(backend, x), backend.upload(weights), backend.upload(uniforms)
    masses, chosen = backend.empty((N,), x.dtype), backend.empty((M,), np.int64)
    at_once = backend.work_per_launch // (N * spec.work(n_draws, D)) + 1
    for first in range(0, M, at_once):
        backend.launch(spec, "kmeans_seed", *given, first, min(first + at_once, M), masses, chosen)
    return backend.download(chosen)


def trial(backend: Backend, shape: Shape, spec: KMeansSpec) -> Callable[[], object]:
    """A step on synthetic rows, for tuning. Its time does not depend on their values."""
    M, D = shape.max_centres, shape.n_features
    n_rows = min(max(_TRIAL_WORK // spec.work(M, D), _MIN_TRIAL_ROWS), _MAX_TRIAL_ROWS)
    x = np.random.default_rng(0).standard_normal((M + n_rows, D), np.dtype(f"f{shape.itemsize}"))
    lloyd, centres = Lloyd(backend, Rows.check(x[M:], D), M, spec=spec), x[:M].astype(np.float64)
    return lambda: lloyd.step(centres)
