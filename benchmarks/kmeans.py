"""k-means against scikit-learn, FAISS and oneDAL (scikit-learn-intelex), in float32 on all cores.

First each side takes ten of Lloyd's steps from one start, and the run fails unless they reach the
same inertia. Then we and scikit-learn each take ten from our own k-means++, which is timed too.
"""

import math
from statistics import geometric_mean

import faiss
import numpy as np
import sklearn.cluster
from common import (
    PRODUCT_OPERATIONS,
    SHAPES,
    STEPS,
    Shape,
    Table,
    best_times,
    milliseconds,
    multiply,
    print_machine,
    problem,
)

from pycasp import KMeans

try:
    from sklearnex.cluster import KMeans as OneDAL
except ImportError:
    OneDAL = None

SAME_INERTIA = 1e-3  # The peers move a centre that has lost all its rows, each in its own way.


def by_scikit_learn(x: np.ndarray, start: np.ndarray, kind=sklearn.cluster.KMeans) -> np.ndarray:
    return kind(len(start), init=start, n_init=1, max_iter=STEPS, tol=0).fit(x).cluster_centers_


def by_onedal(x: np.ndarray, start: np.ndarray) -> np.ndarray:
    return by_scikit_learn(x, start, OneDAL)


def by_faiss(x: np.ndarray, start: np.ndarray) -> np.ndarray:
    """It skips the last pass, in which the others find their inertia."""
    every_row = {"min_points_per_centroid": 1, "max_points_per_centroid": len(x)}
    model = faiss.Kmeans(x.shape[1], len(start), niter=STEPS, **every_row)
    model.train(x, init_centroids=start)
    return model.centroids


def by_pycasp(x: np.ndarray, start: np.ndarray) -> np.ndarray:
    model = KMeans(len(start), centers=start, backend="openmp")
    model.train(x, max_iters=STEPS, tolerance=0)
    return model.centers


PEERS = {"scikit-learn": by_scikit_learn, "FAISS": by_faiss} | (
    {"oneDAL": by_onedal} if OneDAL else {}
)


def compare(table: Table, shape: Shape) -> list[float]:
    (x, params), (N, D, M) = problem(shape), shape
    start = params.means.astype(np.float32)
    sides = [lambda side=side: side(x, start) for side in (by_pycasp, *PEERS.values())]
    inertias = [KMeans(M, centers=side()).train(x, max_iters=0) for side in sides]
    if not math.isclose(min(inertias), max(inertias), rel_tol=SAME_INERTIA):
        raise SystemExit(f"{shape}: inertias differ: {inertias}")
    seeded = [
        lambda: sklearn.cluster.KMeans(M, max_iter=STEPS, tol=0, random_state=0).fit(x).inertia_,
        lambda: KMeans(M, backend="openmp").train(x, max_iters=STEPS, tolerance=0),
    ]
    worse = seeded[1]() / seeded[0]() - 1
    times = best_times(*sides, *seeded, multiply, peers=True, seconds=1)
    ours, *theirs, seeded_peer, seeded_ours, product = times
    ratios = [*(each / ours for each in theirs), seeded_peer / seeded_ours]
    share = 2 * N * D * M * (STEPS + 1) / ours / (PRODUCT_OPERATIONS / product)
    table.row(shape, milliseconds(ours), f"{share:.0%}", *ratios, f"{worse:+.2%}")
    return ratios


def main() -> None:
    print_machine()
    title = f"k-means, in times as fast as each peer, with scikit-learn {sklearn.__version__}"
    table = Table(
        title, "rows, D, M", "openmp   ", "of limit", *PEERS, "with seeding", "its inertia"
    )
    ratios = [compare(table, shape) for shapes in SHAPES.values() for shape in shapes]
    table.row("geometric mean", "", "", *map(geometric_mean, zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
