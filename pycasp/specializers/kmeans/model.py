"""The public class."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config, limits
from pycasp.composition.pipeline import consumer, trainer
from pycasp.deferral import Model
from pycasp.specializers.arguments import (
    Doubles,
    check_tolerance,
    finite_doubles,
    read_only,
    whole_number,
)
from pycasp.specializers.feed import progress_bar
from pycasp.specializers.kmeans.lloyd import Lloyd, Sample
from pycasp.specializers.offload import fit_where_it_pays
from pycasp.specializers.rows import Rows
from pycasp.specializers.sources import Data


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
        self._n_clusters = whole_number("n_clusters", n_clusters, 1)
        limits.check_model(self._n_clusters, 1)
        self._seed = None if seed is None else whole_number("seed", seed, 0)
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
        return None if self._centers is None else read_only(self._centers)

    @centers.setter
    def centers(self, value: ArrayLike | None) -> None:
        centers = None if value is None else finite_doubles("centers", value)
        if centers is not None and not (
            centers.ndim == 2 and centers.size and len(centers) == self.n_clusters
        ):
            raise ValueError(
                f"centers must have the shape ({self.n_clusters}, features), not {centers.shape}."
            )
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
        max_iters = whole_number("max_iters", max_iters, 0)
        check_tolerance(tolerance)
        centers = self._centers
        rows = Rows.check(X, None if centers is None else centers.shape[1], ..., sample_weight)
        rows.check_any()
        limits.check_model(self.n_clusters, rows.source.n_features)
        fit = partial(self._fit, max_iters=max_iters, tolerance=tolerance, progress=progress)
        work = self.n_clusters * rows.source.n_features
        return fit_where_it_pays(fit, rows, "KMeans", self._backend, work, max_iters)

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
        with progress_bar(progress, "k-means", (max_iters + 1) * rows.count) as advance:
            if centers is None:
                centers = Sample(backend, rows, self.n_clusters, self._seed).seeds("clusters")
            lloyd = Lloyd(backend, rows, self.n_clusters, advance)
            inertia, means, _ = lloyd.step(centers)
            for _ in range(max_iters):
                centers, before = means, inertia
                inertia, means, _ = lloyd.step(centers)
                if before - inertia <= tolerance * before:
                    break
        self._centers = centers
        return inertia
