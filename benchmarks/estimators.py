"""Whole fits of `pycasp.sklearn`'s KMeans, BayesianGaussianMixture, SVR and OneClassSVM.

Each is timed against scikit-learn's own with the same parameters, on generated float64 rows. The
run fails unless the two then give the same answers.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from common import Table, best_times, milliseconds, print_machine, problem
from sklearn.exceptions import ConvergenceWarning

import pycasp.sklearn

SAME = {"predict": 0.01, "decision_function": 0.01, "score_samples": 1e-6}


def clusters(*shape: int) -> np.ndarray:
    return problem(shape)[0].astype(np.float64)


def documents(n_rows: int, n_words: int, n_topics: int) -> scipy.sparse.csr_array:
    """Unit rows of 100 words, which follow Zipf's law. Three in ten are the topic's own."""
    rng, shape = np.random.default_rng(0), (n_rows, 100)
    ranks = (n_words ** rng.random(shape)).astype(np.int32)
    shifts = rng.integers(n_topics, size=(n_rows, 1)) * 997 * (rng.random(shape) < 0.3)
    rows, columns = np.indices(shape, np.int32)[0], ((ranks + shifts) % n_words).astype(np.int32)
    x = scipy.sparse.csr_array((np.log1p(ranks).ravel(), (rows.ravel(), columns.ravel())))
    x.data /= np.sqrt(x.multiply(x).sum(axis=1)).repeat(np.diff(x.indptr))
    return x


def cases() -> Iterator[tuple[str, str, dict, tuple, str]]:
    """The class, a name, its parameters, what it is fitted to, and the method to compare."""
    for shape in [(10_000, 19, 8), (100_000, 19, 16), (50_000, 39, 256)]:
        options = {"n_clusters": shape[2], "random_state": 0}
        yield "KMeans", str(shape), options, (clusters(*shape),), "predict"
    options = {"n_clusters": 20, "random_state": 0}
    yield (
        "KMeans",
        "sparse (20000, 30000, 20)",
        options,
        (documents(20_000, 30_000, 20),),
        "predict",
    )
    for kind in ("full", "diag"):
        options = {"n_components": 16, "covariance_type": kind, "max_iter": 30, "random_state": 0}
        data = (clusters(20_000, 19, 16),)
        yield "BayesianGaussianMixture", f"{kind} (20000, 19, 16)", options, data, "score_samples"
    for shape in [(2_000, 8), (10_000, 20)]:
        x = clusters(*shape, 8)
        y = (
            np.sin(x[:, 0])
            + x[:, 1] * x[:, 2] / 4
            + np.random.default_rng(0).normal(0, 0.2, len(x))
        )
        yield "SVR", str(shape), {}, (x, y), "predict"
        yield "OneClassSVM", str(shape), {"nu": 0.1}, (x,), "decision_function"


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_machine()
    table = Table("Fitting", "estimator" + " " * 42, "scikit-learn", "openmp    ", "ratio")
    for name, case, options, data, method in cases():
        kind = getattr(pycasp.sklearn, name)
        original = next(base for base in kind.__mro__[1:] if base.__name__ == name)
        models = original(**options), kind(**options)
        fits = [lambda model=model, data=data: model.fit(*data) for model in models]
        theirs, ours = best_times(*fits, peers=True, fewest_rounds=2, seconds=1)
        expected, found = (getattr(model, method)(data[0][:2000]) for model in models)
        if (gap := abs(found - expected).max()) > SAME[method]:
            raise SystemExit(f"{name}, {case}: the answers differ by {gap}")
        table.row(f"{name}, {case}", milliseconds(theirs), milliseconds(ours), theirs / ours)


if __name__ == "__main__":
    main()
