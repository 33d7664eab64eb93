"""EM against scikit-learn's GaussianMixture, and against the machine's limit. float32, all cores.

Each side takes ten steps from one start on the same overlapping clusters, through its public
training call. The run fails unless they reach the same likelihood.
"""

import math
import warnings
from statistics import geometric_mean

import numpy as np
import sklearn
from common import (
    PRODUCT_OPERATIONS,
    SHAPES,
    STEPS,
    Shape,
    Table,
    best_times,
    fit,
    milliseconds,
    multiply,
    print_machine,
    problem,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from pycasp.gmm import Parameters

SAME_LIKELIHOOD = 1e-5


def theirs(x: np.ndarray, start: Parameters) -> GaussianMixture:
    full = start.covars.ndim == 3
    return GaussianMixture(
        len(start.weights),
        covariance_type="full" if full else "diag",
        max_iter=STEPS,
        tol=0,
        init_params="random_from_data",  # The cheapest; the three arrays below replace it.
        weights_init=start.weights.astype(x.dtype),
        means_init=start.means.astype(x.dtype),
        precisions_init=(np.linalg.inv(start.covars) if full else 1 / start.covars).astype(x.dtype),
    ).fit(x)


def against_the_limit(
    shape: Shape, cvtype: str, seconds: float, product_seconds: float
) -> list[str]:
    """The rate of a matrix product in GFLOP/s, and the share of it that the fit reached."""
    n_rows, D, M = shape
    operations = STEPS * n_rows * M * (8 * D if cvtype == "diag" else 2 * D * (D + 3))
    limit = PRODUCT_OPERATIONS / product_seconds
    return [f"{limit / 1e9:.0f}", f"{operations / seconds / limit:.0%}"]


def compare(table: Table, shape: Shape, cvtype: str) -> tuple[float, float]:
    """Print one row, and return each back end's ratio to scikit-learn."""
    x, start = problem(shape, cvtype)
    sides = [lambda: theirs(x, start), lambda: fit(x, start), lambda: fit(x, start, "numpy")]
    expected, *reached = (np.mean(side().score(x), dtype=np.float64) for side in sides)
    if not np.allclose(reached, expected, rtol=SAME_LIKELIHOOD, atol=0):
        # In float32, scikit-learn's variances are rounding noise for a component of one row.
        expected = theirs(x.astype(np.float64), start).score(x)
    if not np.allclose(reached, expected, rtol=SAME_LIKELIHOOD, atol=0):
        raise SystemExit(f"{shape}: likelihoods differ: {expected}, {reached}")
    peer, compiled, twin, product = best_times(*sides, multiply, peers=True)
    limit = against_the_limit(shape, cvtype, compiled, product)
    table.row(
        shape, milliseconds(peer), milliseconds(compiled), peer / compiled, peer / twin, *limit
    )
    return peer / compiled, peer / twin


def dense(table: Table, shape: Shape) -> None:
    """With the means this close, every posterior matters, and no row is left out of any sum."""
    x, start = problem(shape, spread=1 / math.sqrt(shape[1]))
    start = start._replace(means=start.means / math.sqrt(shape[1]))
    model = fit(x, start)
    share = np.mean(model.aposteriori(x[:1000]) > 2.0**-20 * model.weights)
    seconds, product = best_times(lambda: fit(x, start), multiply, peers=True)
    limit = against_the_limit(shape, "diag", seconds, product)
    table.row(shape, f"{share:.0%}", milliseconds(seconds), *limit)


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_machine()
    limit = "GFLOP/s limit", "of limit"
    for cvtype, shapes in SHAPES.items():
        title = f"Ten EM steps, {cvtype}, against scikit-learn {sklearn.__version__}"
        table = Table(
            title, "rows, D, M", "scikit-learn", "openmp    ", "ratio", "numpy ratio", *limit
        )
        ratios = [compare(table, shape, cvtype) for shape in shapes]
        table.row("geometric mean", "", "", *map(geometric_mean, zip(*ratios, strict=True)))
    table = Table(
        "Ten EM steps, diag, all but coincident clusters",
        "rows, D, M",
        "posteriors used",
        "openmp    ",
        *limit,
    )
    for shape in SHAPES["diag"][-2:]:
        dense(table, shape)


if __name__ == "__main__":
    main()
