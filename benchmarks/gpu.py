"""A GPU back end against the OpenMP one, and its variants. On `cuda`, also against a plain CuPy EM.

The argument is the back end: cuda by default, or opencl. Every side of an EM takes ten steps from
one start, with its data already on the card, and the run fails unless the likelihoods agree.
"""

import math
import sys
from typing import Any

import numpy as np
from common import SHAPES, STEPS, Table, best_times, fit, milliseconds, print_machine, problem
from svm_problems import generated

import pycasp
from pycasp import GMM, SVM, KMeans
from pycasp.experimental import backend as open_backend
from pycasp.gmm import Parameters

VARIANTS = ("V1", "V2", "V3", "V4")
FLASH_GMM_SHAPE = 1_000_000, 128, 1024  # IBM's Flash-GMM publishes 152 ms for it, on an A100.


def array_em(xp: Any, x: Any, start: Parameters) -> float:
    """Diagonal EM as a good CuPy user would write it, with matrix products. The mean likelihood."""
    weights, means, variances = (xp.asarray(array, x.dtype) for array in start)
    cells, D = xp.hstack([x, x * x]), x.shape[1]
    for step in range(STEPS + 1):
        spread = (means * means / variances + xp.log(2 * math.pi * variances)).sum(axis=1)
        table = cells @ xp.hstack([means / variances, -0.5 / variances]).T
        table += xp.log(weights) - spread / 2
        most = table.max(axis=1, keepdims=True)
        table -= most
        total = xp.exp(table, out=table).sum(axis=1, keepdims=True)
        if step < STEPS:
            table /= total
            counts = table.sum(axis=0) + 1e-10
            moments = table.T @ cells / counts[:, None]
            weights, means = counts / len(x), moments[:, :D]
            variances = xp.maximum(moments[:, D:] - means * means, 1e-6)
    return float((xp.log(total) + most).mean(dtype=xp.float64))


def e_step(backend: str) -> None:
    """A supervector is one E-step, with all its sums, and next to nothing else."""
    x, start = problem(FLASH_GMM_SHAPE)
    card, cpu = (GMM(*start.means.shape, start, backend=name) for name in (backend, "openmp"))
    on_card = open_backend(backend).upload(x)
    if not np.allclose(card.supervector(on_card), cpu.supervector(x), atol=1e-3):
        raise SystemExit("The E-step gives other sums than openmp's.")
    ours, theirs = best_times(lambda: card.supervector(on_card), lambda: cpu.supervector(x))
    table = Table("One E-step", "N, D, M", f"{backend:10}", "openmp    ", "ratio")
    shape = ", ".join(map(str, FLASH_GMM_SHAPE))
    table.row(shape, milliseconds(ours), milliseconds(theirs), theirs / ours)


def em(backend: str, cvtype: str, shapes: list[tuple[int, int, int]]) -> None:
    peers = ["openmp", "CuPy"] if (backend, cvtype) == ("cuda", "diag") else ["openmp"]
    table = Table(
        f"EM, {cvtype}: how many times as fast fused is", "N, D, M", "fused", *VARIANTS, *peers
    )
    for shape in shapes:
        x, start = problem(shape, cvtype)
        expected = fit(x, start).score(x).mean(dtype=np.float64)
        on_card = open_backend(backend).upload(x)
        sides = [lambda v=v: fit(on_card, start, backend, v) for v in ("fused", *VARIANTS)]  # noqa: B023
        reached = [side().score(on_card).mean(dtype=np.float64) for side in sides]
        sides.append(lambda: fit(x, start))  # noqa: B023
        if "CuPy" in peers:
            import cupy

            in_cupy = cupy.asarray(x)
            sides.append(lambda: array_em(cupy, in_cupy, start))  # noqa: B023
            reached.append(sides[-1]())
        if not np.allclose(reached, expected, rtol=1e-3):
            raise SystemExit(f"At {shape}, the likelihoods are {reached}, and not {expected}")
        fused, *others = best_times(*sides)
        table.row(", ".join(map(str, shape)), milliseconds(fused), *(t / fused for t in others))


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
    table = Table("Other components", "work", f"{backend:10}", "openmp    ", "ratio")
    for name, run in work.items():
        on_card, on_cpu = best_times(lambda: run(backend), lambda: run("openmp"))  # noqa: B023
        table.row(name, milliseconds(on_card), milliseconds(on_cpu), on_cpu / on_card)


def main(backend: str = "cuda") -> None:
    print_machine()
    print(open_backend(backend).describe()["device"])
    e_step(backend)
    em(backend, "diag", SHAPES["diag"])
    em(backend, "full", SHAPES["full"])
    others(backend)


if __name__ == "__main__":
    main(*sys.argv[1:])
