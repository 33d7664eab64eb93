"""A GPU back end against the OpenMP one, and its variants. On `cuda`, also against plain CuPy.

The argument is the back end: cuda by default, or opencl. Every side of an EM takes ten steps from
one start, and the run fails unless the likelihoods agree. Compiling is not timed.
"""

import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from common import STEPS, Shape, Table, best_times, fit, milliseconds, print_machine, problem
from svm_problems import generated

import pycasp
from pycasp import GMM, SVM, KMeans
from pycasp.experimental import backend as open_backend
from pycasp.gmm import Parameters

VARIANTS = ("fused", "V1", "V2", "V3", "V4")
FLASH_GMM_SHAPE = 1_000_000, 128, 1024  # IBM's Flash-GMM publishes 152 ms for it, on an A100.
FITS = [
    ("diag", (10_000, 19, 5)),
    ("diag", (100_000, 39, 512)),
    ("diag", (1_000_000, 19, 16)),
    ("diag", (1_000_000, 39, 512)),
    ("diag", (500_000, 60, 1024)),
    ("full", (500_000, 19, 16)),
    ("full", (500_000, 39, 256)),
]

# The smallest fit of its shape that `auto` moves to the card.
_FIRST_FIT = """
import sys, time, numpy, pycasp
x = numpy.random.default_rng(0).standard_normal((1_360_000, 39), numpy.float32)
began = time.perf_counter()
with pycasp.transfers() as moved:
    pycasp.GMM(512, 39, backend=sys.argv[1]).train(x, min_em_iters=10)
print(time.perf_counter() - began, moved.uploads)
"""

timed = partial(best_times, seconds=0.3)


def array_e_step(xp: Any, cells: Any, params: Any, with_sums: bool = True) -> tuple[Any, ...]:
    """As a good CuPy user would write it, with matrix products. The scores, counts and moments."""
    weights, means, variances = params
    spread = (means * means / variances + xp.log(2 * math.pi * variances)).sum(axis=1)
    table = cells @ xp.hstack([means / variances, -0.5 / variances]).T
    table += xp.log(weights) - spread / 2
    most = table.max(axis=1, keepdims=True)
    table -= most
    total = xp.exp(table, out=table).sum(axis=1, keepdims=True)
    if not with_sums:
        return xp.log(total) + most, None, None
    table /= total
    return xp.log(total) + most, table.sum(axis=0) + 1e-10, table.T @ cells


def array_em(xp: Any, x: Any, start: Parameters) -> float:
    """The mean likelihood at the end, with diagonal covariances."""
    params, cells = [xp.asarray(array, x.dtype) for array in start], xp.hstack([x, x * x])
    for _ in range(STEPS):
        _, counts, moments = array_e_step(xp, cells, params)
        means, squares = xp.hsplit(moments / counts[:, None], 2)
        params = [counts / len(x), means, xp.maximum(squares - means * means, 1e-6)]
    return float(array_e_step(xp, cells, params, with_sums=False)[0].mean(dtype=xp.float64))


def e_step(table: Table, backend: str, name: str, spread: float) -> None:
    x, start = problem(FLASH_GMM_SHAPE, spread=spread)
    if spread < 0.5:  # Rows as means would lie far apart.
        start = start._replace(means=start.means * spread)
    card, cpu = (GMM(*start.means.shape, start, backend=name) for name in (backend, "openmp"))
    on_card = open_backend(backend).upload(x)
    if not np.allclose(card.supervector(on_card), cpu.supervector(x), atol=1e-3):
        raise SystemExit("The E-step gives other sums than openmp's.")
    sides: list[Callable[[], Any]] = [
        lambda: card.statistics(on_card).counts,
        lambda: cpu.statistics(x).counts,
    ]
    if backend == "cuda":
        import cupy

        cells, params = cupy.asarray(np.hstack([x, x * x])), [cupy.asarray(a, "f4") for a in start]
        sides.append(lambda: array_e_step(cupy, cells, params)[1].get())
    counts = [side() for side in sides]
    if not np.allclose(counts, counts[1], rtol=1e-3, atol=1e-2):
        raise SystemExit("The E-steps give other counts than openmp's.")
    ours, *others = timed(*sides)
    table.row(name, milliseconds(ours), *(seconds / ours for seconds in others))


def em(table: Table, backend: str, cvtype: str, shape: Shape) -> None:
    x, start = problem(shape, cvtype)
    on_card = open_backend(backend).upload(x)
    sides: list[Callable[[], Any]] = [
        lambda: fit(on_card, start, backend),
        lambda: fit(x[:], start, backend),  # A new array each time, which is uploaded again.
        lambda: fit(x, start),
    ]
    reached = [side().score(x).mean(dtype=np.float64) for side in sides]
    if (backend, cvtype) == ("cuda", "diag"):
        import cupy

        sides.append(partial(array_em, cupy, cupy.asarray(x), start))
        reached.append(sides[-1]())
    check(reached)
    ours, from_host, cpu, *others = timed(*sides)
    ratios = cpu / ours, cpu / from_host, *(seconds / ours for seconds in others)
    table.row(f"{cvtype}, {', '.join(map(str, shape))}", milliseconds(ours), *ratios)


def variants(backend: str) -> None:
    table = Table("How many times as long as fused", "500000, 19, 16", *VARIANTS[1:])
    for cvtype in ("diag", "full"):
        x, start = problem((500_000, 19, 16), cvtype)
        on_card = open_backend(backend).upload(x)
        sides = [partial(fit, on_card, start, backend, variant) for variant in VARIANTS]
        models = fit(x, start), *(side() for side in sides)
        check([model.score(x).mean(dtype=np.float64) for model in models])
        fused, *others = timed(*sides)
        table.row(cvtype, *(seconds / fused for seconds in others))


def check(likelihoods: list[float]) -> None:
    if not np.allclose(likelihoods, likelihoods[0], rtol=1e-3):
        raise SystemExit(f"The likelihoods differ: {likelihoods}")


def first_fit() -> None:
    """In a new process, so that opening the card is counted."""

    def run(backend: str) -> tuple[float, bool]:
        seconds, uploads = subprocess.check_output(
            [sys.executable, "-c", _FIRST_FIT, backend]
        ).split()
        return float(seconds), int(uploads) > 0

    (auto, has_moved), (cpu, _) = (min(run(b) for _ in range(3)) for b in ("auto", "openmp"))
    table = Table("A process's first fit", "on auto", "time      ", "openmp")
    table.row("on the card" if has_moved else "on the CPU", milliseconds(auto), cpu / auto)


def others(backend: str) -> None:
    """With the data on the host, as a new array each time, so that its upload is counted."""
    samples = np.random.default_rng(0).standard_normal(16000 * 3600, np.float32)
    x, start = problem((1_000_000, 39, 512))
    work = {
        "MFCCs of an hour": lambda b: pycasp.mfcc(samples[:], 16000, backend=b),
        "k-means, 1000000, 39, 512": lambda b: KMeans(512, centers=start.means, backend=b).train(
            x[:], max_iters=STEPS, tolerance=0
        ),
    }
    for p in generated() if open_backend(backend).target.has_float64 else []:
        rows, test = p.x.astype(np.float32), p.test.astype(np.float32)

        def train_and_classify(
            backend: str, p: Any = p, rows: Any = rows, test: Any = test
        ) -> None:
            (model := SVM(backend=backend)).train(rows[:], p.y, cost=p.cost, gamma=p.gamma)
            model.classify(test[:])

        work[f"SVM, {p.name}"] = train_and_classify
    table = Table("Other components", "work", "time      ", "openmp")
    for name, run in work.items():
        on_card, on_cpu = timed(partial(run, backend), partial(run, "openmp"))
        table.row(name, milliseconds(on_card), on_cpu / on_card)


def main(backend: str = "cuda") -> None:
    print_machine()
    print(open_backend(backend).describe()["device"])
    peers = ["CuPy"] * (backend == "cuda")
    table = Table("One E-step", ", ".join(map(str, FLASH_GMM_SHAPE)), "time", "openmp", *peers)
    e_step(table, backend, "separate clusters", 0.7)
    e_step(table, backend, "overlapping clusters", 0.05)
    table = Table("EM", "N, D, M", "time", "openmp", "with the upload", *peers)
    for cvtype, shape in FITS:
        em(table, backend, cvtype, shape)
    others(backend)
    if backend == "cuda":
        first_fit()
    variants(backend)


if __name__ == "__main__":
    main(*sys.argv[1:])
