"""k-means against scikit-learn's, in float32 on all cores.

First each side takes ten of Lloyd's steps from one start, and the run fails unless they reach the
same inertia. Then each takes ten steps from its own k-means++, which is timed too.
"""

import math
from statistics import geometric_mean

import sklearn.cluster
from common import SHAPES, STEPS, Shape, Table, best_times, milliseconds, print_machine, problem

from pycasp import KMeans


def compare(table: Table, shape: Shape) -> tuple[float, float]:
    (x, start), M = problem(shape), shape[2]
    steps = [
        lambda: sklearn.cluster.KMeans(M, init=start.means, max_iter=STEPS, tol=0).fit(x).inertia_,
        lambda: KMeans(M, centers=start.means, backend="openmp").train(
            x, max_iters=STEPS, tolerance=0
        ),
    ]
    if not math.isclose(*(inertias := [side() for side in steps]), rel_tol=1e-4):
        raise SystemExit(f"{shape}: inertias differ: {inertias}")
    seeded = [
        lambda: sklearn.cluster.KMeans(M, max_iter=STEPS, tol=0, random_state=0).fit(x).inertia_,
        lambda: KMeans(M, backend="openmp").train(x, max_iters=STEPS, tolerance=0),
    ]
    worse = seeded[1]() / seeded[0]() - 1
    peer, ours, seeded_peer, seeded_ours = best_times(*steps, *seeded, peers=True)
    ratios = peer / ours, seeded_peer / seeded_ours
    table.row(shape, milliseconds(peer), milliseconds(ours), *ratios, f"{worse:+.2%}")
    return ratios


def main() -> None:
    print_machine()
    title = f"k-means against scikit-learn {sklearn.__version__}"
    columns = "scikit-learn", "openmp    ", "ten steps", "with seeding", "its inertia"
    table = Table(title, "rows, D, M", *columns)
    ratios = [compare(table, shape) for shapes in SHAPES.values() for shape in shapes]
    table.row("geometric mean", "", "", *map(geometric_mean, zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
