"""Whole float64 grid searches with scikit-learn's estimators and with ours, at default settings.

Only the import differs. The run fails unless both sides give the same scores. With n_jobs=-1, the
workers have been started and the kernels compiled before anything is timed.
"""

import argparse
import functools
import os
from pathlib import Path

import numpy as np
from common import Table, best_times, milliseconds, print_machine
from sklearn import datasets, mixture, svm
from sklearn.model_selection import GridSearchCV

import pycasp
import pycasp.sklearn

DEMO = Path(__file__).parent.parent / "demo" / "conversation.opus"
TYPES = ["full", "tied", "diag", "spherical"]
COSTS = {"C": [0.1, 1, 10, 100], "kernel": ["rbf", "poly"]}


def searches():
    """(name, the two estimators, the grid, the data)."""
    mixtures = [m.GaussianMixture(random_state=0) for m in (mixture, pycasp.sklearn)]
    machines = [m.SVC() for m in (svm, pycasp.sklearn)]
    iris, speech = datasets.load_iris(return_X_y=True), pycasp.mfcc(DEMO).astype(np.float64)
    yield "GMM, iris", mixtures, {"n_components": [1, 2, 3, 4], "covariance_type": TYPES}, iris[:1]
    grid = {"n_components": [4, 8, 16], "covariance_type": TYPES}
    yield f"GMM, {len(speech):,} x 19 MFCCs", mixtures, grid, [speech]
    yield "SVC, iris", machines, COSTS, iris
    yield "SVC, digits", machines, COSTS, datasets.load_digits(return_X_y=True)
    generated = datasets.make_classification(5000, 20, n_informative=10, random_state=0)
    yield "SVC, 5,000 x 20, generated", machines, COSTS, generated
    if folder := os.environ.get("PYCASP_TEST_DATA"):
        table = Path(folder, "tables", "satimage.scale.xz")
        yield "SVC, satimage", machines, COSTS, pycasp.read_libsvm(table)


def search(estimator, grid, data, n_jobs):
    return GridSearchCV(estimator, grid, n_jobs=n_jobs).fit(*data).cv_results_["mean_test_score"]


def main(only: str) -> None:
    print_machine()
    columns = "n_jobs", "scikit-learn", "PyCASP", "times as fast", "scores differ by"
    table = Table("GridSearchCV, five folds", "search".ljust(28), *columns)
    for name, estimators, grid, data in searches():
        for n_jobs in (1, -1) if only in name else ():
            sides = [functools.partial(search, each, grid, data, n_jobs) for each in estimators]
            expected, found = (side() for side in sides)
            np.testing.assert_allclose(found, expected, rtol=1e-6 if "GMM" in name else 2e-3)
            theirs, ours = best_times(*sides, peers=True)
            times, gap = map(milliseconds, (theirs, ours)), abs(found - expected).max()
            table.row(name, n_jobs, *times, theirs / ours, f"{gap:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the searches whose names hold this")
    main(parser.parse_args().only)
