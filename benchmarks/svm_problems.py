"""The SVM benchmarks' problems, and the measure that shows two fits to have done the same work."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels

from pycasp import read_libsvm

SKLEARN_NAMES = {"linear": "linear", "polynomial": "poly", "gaussian": "rbf", "sigmoid": "sigmoid"}


class Problem(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    test: np.ndarray
    cost: float
    gamma: float


def tables() -> Iterator[Problem]:
    """Public tables, from the folder `tables` in the one that PYCASP_TEST_DATA names."""
    folder = Path(os.environ.get("PYCASP_TEST_DATA", "../shared/data")) / "tables"
    if not folder.is_dir():
        print(f"There is no {folder}, so the public tables are left out.", file=sys.stderr)
        return

    def read(name: str, n_features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        test, _ = read_libsvm(folder / f"{name}.t.xz", n_features)
        return *read_libsvm(folder / f"{name}.xz", n_features), test

    x, y = read_libsvm(folder / "heart_scale.gz")
    yield Problem("heart", x, y, x, 1, 1 / 13)
    yield Problem("satimage", *read("satimage.scale", 36), 16, 1)
    x, y, test = read("mnist5k", 784)
    yield Problem("mnist5k", x / 255, y, test / 255, 10, 0.02)
    yield Problem("mnist5k, even or odd", x / 255, y % 2, test / 255, 10, 0.02)
    yield Problem("a9a", *(a9a := read("a9a", 123)), 1, 1 / 123)
    yield Problem("a9a, C = 100", *a9a, 100, 0.5)


def generated() -> Iterator[Problem]:
    yield Problem("50,000 rows, D = 4", *_clusters(50_000, 4, 2, 1.5), 1, 1 / 4)
    yield Problem("25 classes, D = 20", *_clusters(12_500, 20, 25, 0.9), 10, 1 / 20)
    yield Problem("C = 100,000, D = 8", *_clusters(1_500, 8, 2, 0.8), 1e5, 1 / 8)
    yield Problem("6,000 rows, D = 500", *_clusters(6_000, 500, 2, 0.13), 10, 1 / 500)


def wanted(problems: Iterator[Problem]) -> Iterator[Problem]:
    """Those whose names start with one of the command's arguments, or all if it has none."""
    return (p for p in problems if p.name.startswith(tuple(sys.argv[1:]) or ""))


def _clusters(
    n_rows: int, n_features: int, n_classes: int, spread: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Four overlapping Gaussians for each class, and half as many rows again to classify."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, spread, (4 * n_classes, n_features))
    source = rng.integers(len(centres), size=n_rows + n_rows // 2)
    x = rng.normal(centres[source])
    x /= x.std()
    return x[:n_rows], source[:n_rows] % n_classes, x[n_rows:]


def dual_objective(problem: Problem, kernel: str, support: np.ndarray, betas: np.ndarray) -> float:
    """Summed over the pairs, from (pairs, support vectors) coefficients, in float64."""
    x, total = problem.x[support].astype(np.float64), np.abs(betas).sum()
    options = {"gamma": problem.gamma, "coef0": 0, "degree": 3, "filter_params": True}
    for start in range(0, len(x), 1024):
        part = slice(start, start + 1024)
        values = pairwise_kernels(x, x[part], SKLEARN_NAMES[kernel], **options)
        total -= (betas @ values * betas[:, part]).sum() / 2
    return float(total)


def coefficients_of(svc: object) -> np.ndarray:
    """An SVC's dual coefficients, with a row for each pair of classes."""
    packed = svc.dual_coef_
    packed = packed if isinstance(packed, np.ndarray) else packed.toarray()
    own = np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
    pairs = itertools.combinations(range(len(svc.classes_)), 2)
    return np.array([packed[b - 1] * (own == a) + packed[a] * (own == b) for a, b in pairs])
