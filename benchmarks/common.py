"""What the benchmarks share: their problems, their timing and their tables."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from pycasp import GMM
from pycasp.experimental import describe
from pycasp.gmm import Parameters

Shape = tuple[int, int, int]
"""Rows, features and components."""

SHAPES = {
    "diag": [
        (10_000, 19, 5),
        (100_000, 19, 16),
        (100_000, 12, 64),
        (100_000, 19, 256),
        (100_000, 39, 512),
        (50_000, 60, 1024),
    ],
    "full": [(50_000, 4, 8), (50_000, 19, 16), (30_000, 39, 32)],
}
STEPS = 10

_SQUARE, _PRODUCT = np.ones((2, 2048, 2048), np.float32)
PRODUCT_OPERATIONS = 2 * len(_SQUARE) ** 3

_SETTLE_SECONDS = 0.15  # Idle BLAS and OpenMP threads spin for a while, on the next side's cores.


def problem(
    shape: Shape, cvtype: str = "diag", spread: float = 0.7
) -> tuple[np.ndarray, Parameters]:
    """float32 rows from overlapping Gaussians, and a start among them.

    Deviations are about 1, and `spread` is that of the means, in each feature.
    """
    n_rows, n_features, n_components = shape
    rng = np.random.default_rng(0)
    means = rng.normal(0, spread, (n_components, n_features))
    deviations = rng.uniform(0.7, 1.3, means.shape)
    source = rng.integers(n_components, size=n_rows)
    x = rng.normal(means[source], deviations[source]).astype(np.float32)
    unit = np.eye(n_features) if cvtype == "full" else np.ones(n_features)
    start = Parameters(
        np.full(n_components, 1 / n_components),
        x[rng.choice(n_rows, n_components, replace=False)].astype(np.float64),
        np.array([unit] * n_components),
    )
    return x, start


def fit(
    x: np.ndarray, start: Parameters, backend: str = "openmp", variant: str | None = None
) -> GMM:
    cvtype = "full" if start.covars.ndim == 3 else "diag"
    model = GMM(*start.means.shape, start, cvtype=cvtype, backend=backend, variant=variant)
    model.train(x, min_em_iters=STEPS, max_em_iters=STEPS)
    return model


def best_times(
    *sides: Callable[[], object], peers: bool = False, fewest_rounds: int = 3, seconds: float = 3.0
) -> list[float]:
    """Each side's shortest time. They take short turns, so that a busy spell falls on all alike.

    With `peers`, whose threads are not ours, a turn starts with a pause and lasts as long again.
    """
    best, pause = [math.inf] * len(sides), _SETTLE_SECONDS if peers else 0
    rounds, end = 0, time.perf_counter() + seconds * len(sides)
    while (rounds := rounds + 1) <= fewest_rounds or time.perf_counter() < end:
        for k, side in enumerate(sides):
            time.sleep(pause)
            until = time.perf_counter() + max(pause, 0.02)
            while (began := time.perf_counter()) < until:
                side()
                best[k] = min(best[k], time.perf_counter() - began)
    return best


def multiply() -> None:
    """A float32 matrix product, whose rate stands for the machine's limit."""
    np.matmul(_SQUARE, _SQUARE, out=_PRODUCT)


def print_machine() -> None:
    facts = describe()
    print(f"{facts.get('processor')}, {facts['threads']} threads, {facts.get('vectors')}")


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, title: str, first: str, *others: str) -> None:
        self._widths = [max(len(first), 24), *(max(len(name), 9) for name in others)]
        print(f"\n{title}\n")
        self.row(first, *others)
        self.row("-" * self._widths[0], *("-" * (width - 1) + ":" for width in self._widths[1:]))

    def row(self, first: object, *others: object) -> None:
        cells = [str(first).ljust(self._widths[0])]
        padded: Sequence[object] = [*others, *[""] * (len(self._widths) - 1 - len(others))]
        for value, width in zip(padded, self._widths[1:], strict=True):
            cells.append((f"{value:.2f}" if isinstance(value, float) else str(value)).rjust(width))
        print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
