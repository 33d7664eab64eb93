"""The Gaussian SVM against LIBSVM (scikit-learn's SVC) and oneDAL (scikit-learn-intelex's).

Every side gets the same dense rows, a tolerance of 0.001, a 200 MB cache and all the cores it can
use. The run fails unless our dual objective is within 0.1% of LIBSVM's. Arguments pick problems by
the start of their names.
"""

import itertools
import math
import time
from collections.abc import Callable
from statistics import geometric_mean

import numpy as np
import sklearn.svm
from common import Table, best_times, milliseconds, print_machine
from svm_problems import Problem, coefficients_of, dual_objective, generated, tables, wanted

from pycasp import SVM

try:
    from sklearnex.svm import SVC as OneDAL
except ImportError:
    OneDAL = None

PRECISIONS = (np.float64, np.float32)
_MAX_SLOWDOWN = 2  # A peer this many times as slow as the other is timed only once.


class Side:
    """One library on one problem, trained and used once to learn roughly how long it takes."""

    def __init__(self, train: Callable[[], object], classify: Callable[[], object]) -> None:
        self.calls, self.seconds = (train, classify), []
        for call in self.calls:
            began = time.perf_counter()
            call()
            self.seconds.append(time.perf_counter() - began)


def peer(model: sklearn.svm.SVC, problem: Problem) -> Side:
    return Side(lambda: model.fit(problem.x, problem.y), lambda: model.predict(problem.test))


def ours(problem: Problem, objective: float) -> Side:
    model, settings = SVM(backend="openmp"), {"cost": problem.cost, "gamma": problem.gamma}
    side = Side(
        lambda: model.train(problem.x, problem.y, **settings), lambda: model.classify(problem.test)
    )
    reached = dual_objective(problem, "gaussian", model.support, model.coefficients)
    if not math.isclose(reached, objective, rel_tol=1e-3):
        raise SystemExit(f"{problem.name}: our objective is {reached}, and LIBSVM's {objective}")
    return side


def race(peers: list[Side], mine: Side, job: int) -> list[float]:
    """The peers' times and ours, for training (0) or classifying (1)."""
    fastest = min(side.seconds[job] for side in peers)
    sides = [*(s for s in peers if s.seconds[job] < max(_MAX_SLOWDOWN * fastest, 1)), mine]
    times = best_times(*(side.calls[job] for side in sides), peers=True, fewest_rounds=2)
    for side, seconds in zip(sides, times, strict=True):
        side.seconds[job] = min(side.seconds[job], seconds)
    return [side.seconds[job] for side in (*peers, mine)]


def compare(problem: Problem) -> list[list[float]]:
    """The sides' times, for each precision and job. LIBSVM always computes in float64."""
    settings = {"C": problem.cost, "gamma": problem.gamma}
    libsvm = peer(svc := sklearn.svm.SVC(**settings), problem)
    objective = dual_objective(problem, "gaussian", svc.support_, coefficients_of(svc))
    results = []
    for dtype in PRECISIONS:
        cast = problem._replace(x=problem.x.astype(dtype), test=problem.test.astype(dtype))
        peers = [libsvm, peer(OneDAL(**settings), cast)] if OneDAL else [libsvm]
        mine = ours(cast, objective)
        results += [race(peers, mine, job) for job in (0, 1)]
    return results


def main() -> None:
    print_machine()
    results = {p.name: compare(p) for p in wanted(itertools.chain(tables(), generated()))}
    peers = ["LIBSVM      ", "oneDAL      "][: 2 if OneDAL else 1]
    for k, (dtype, job) in enumerate(itertools.product(PRECISIONS, ("training", "classifying"))):
        table = Table(f"SVM, {job}, {dtype.__name__}", "problem", *peers, "openmp      ", "ratio")
        ratios = {name: min(times[k][:-1]) / times[k][-1] for name, times in results.items()}
        for name, times in results.items():
            table.row(name, *map(milliseconds, times[k]), ratios[name])
        table.row("geometric mean", *[""] * (len(peers) + 1), geometric_mean(ratios.values()))


if __name__ == "__main__":
    main()
