"""Baum-Welch against hmmlearn, with both of its implementations, in float64 on all cores.

Each side takes ten steps through `fit`, and the run fails unless they reach the same likelihood.
They start from the same parameters. In the last column each first makes its own start, by k-means.
"""

import logging
import math
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from common import STEPS, Table, best_times, milliseconds, print_machine
from hmmlearn import hmm

import pycasp.hmmlearn


class Case(NamedTuple):
    n_sequences: int
    length: int
    n_features: int
    n_states: int
    n_mix: int
    covariance: str
    is_left_to_right: bool

    def __str__(self) -> str:
        order = ", left to right" * self.is_left_to_right
        model = f"{self.n_states} x {self.n_mix} {self.covariance}{order}"
        return f"{self.n_sequences} x {self.length} x {self.n_features}, {model}"


CASES = [
    Case(100, 40, 13, 5, 1, "diag", True),
    Case(100, 60, 39, 8, 4, "diag", True),
    Case(500, 200, 39, 24, 1, "diag", True),
    Case(200, 250, 13, 6, 1, "full", False),
    Case(50, 1000, 13, 5, 8, "diag", False),
    Case(1, 1_000_000, 4, 4, 1, "diag", False),
]


def problem(case: Case) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Rows from overlapping states, and a start near the truth."""
    n, T, D, K, M, covariance, is_left_to_right = case
    rng, stay = np.random.default_rng(0), 1 - min(K / T, 0.5) if is_left_to_right else 0.9
    means = rng.normal(0, 2 / D**0.5, (K, M, D))
    if is_left_to_right:
        states = np.sort(rng.integers(K, size=(n, T)))
        start, moves = np.eye(K)[0], np.eye(K, k=1) + np.diag(np.arange(K) == K - 1)
    else:
        states = (rng.integers(K, size=n * T) * (rng.random(n * T) > stay)).cumsum() % K
        start, moves = np.full(K, 1 / K), np.full((K, K), 1 / K)
    x = rng.normal(means[states.ravel(), rng.integers(M, size=n * T)])
    shape, unit = (K, M)[: 1 + (M > 1)], np.eye(D) if covariance == "full" else np.ones(D)
    values = {"startprob_": start, "transmat_": stay * np.eye(K) + (1 - stay) * moves}
    values["means_"] = rng.normal(means, 0.1).reshape(*shape, D)
    values["covars_"] = np.broadcast_to(unit, (*shape, *unit.shape))
    return x, values | ({"weights_": np.full(shape, 1 / M)} if M > 1 else {})


def fit(
    case: Case, x: np.ndarray, start: dict[str, np.ndarray], module: Any, **options: str
) -> Any:
    kind = partial(module.GMMHMM, n_mix=case.n_mix) if case.n_mix > 1 else module.GaussianHMM
    settings = {"n_iter": STEPS, "tol": -math.inf, "random_state": 0, "init_params": ""}
    model = kind(case.n_states, covariance_type=case.covariance, **settings, **options)
    for name, value in start.items():
        setattr(model, name, value.copy())
    if case.n_mix > 1 and "means_" in start:  # Or hmmlearn would run k-means and drop the result.
        model._init = lambda *_: None
    return model.fit(x, [case.length] * case.n_sequences)


def main() -> None:
    logging.disable()
    print_machine()
    names = "openmp    ", "x log", "x scaling", "with k-means"
    table, ratios = (
        Table("Ten steps", "sequences x rows x D, states x mixtures".ljust(48), *names),
        [],
    )
    for case in CASES:
        x, start = problem(case)
        given = partial(fit, case, x, start)
        own = partial(fit, case, x, {name: start[name] for name in ("startprob_", "transmat_")})
        sides = [partial(given, pycasp.hmmlearn), partial(given, hmm)]
        sides += [partial(given, hmm, implementation="scaling")]
        sides += [partial(own, pycasp.hmmlearn), partial(own, hmm)]
        reached = [side().monitor_.history[-1] for side in sides[:2]]
        if not math.isclose(*reached, rel_tol=1e-9):
            raise SystemExit(f"{case}: the likelihoods differ: {reached}")
        ours, log, scaling, seeded, theirs = best_times(
            *sides, peers=True, fewest_rounds=1, seconds=0.5
        )
        ratios.append((log / ours, scaling / ours, theirs / seeded))
        table.row(case, milliseconds(ours), *ratios[-1])
    table.row("geometric mean", "", *map(geometric_mean, zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
