"""The CUDA back end against the OpenMP one and a plain CuPy EM, and its variants.

Every side of an EM takes ten steps from one start, with its data already on the card, and the run
fails unless the likelihoods agree.
"""

import math
from typing import Any

import numpy as np
from common import SHAPES, STEPS, Table, best_times, fit, milliseconds, print_machine, problem
from svm_problems import generated

import pycasp
from pycasp import SVM, KMeans
from pycasp.gmm import Parameters

VARIANTS = ("V1", "V2", "V3", "V4")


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


def em(xp: Any, backend: str, cvtype: str, shapes: list[tuple[int, int, int]]) -> None:
    peers = ["openmp", "CuPy"] if cvtype == "diag" else ["openmp"]
    table = Table(
        f"EM, {cvtype}: how many times as fast fused is", "N, D, M", "fused", *VARIANTS, *peers
    )
    for shape in shapes:
        x, start = problem(shape, cvtype)
        expected, on_card = fit(x, start).score(x).mean(dtype=np.float64), xp.asarray(x)
        sides = [lambda v=v: fit(on_card, start, backend, v) for v in ("fused", *VARIANTS)]  # noqa: B023
        reached = [side().score(on_card).mean(dtype=np.float64) for side in sides]
        sides.append(lambda: fit(x, start))  # noqa: B023
        if "CuPy" in peers:
            sides.append(lambda: array_em(xp, on_card, start))  # noqa: B023
            reached.append(sides[-1]())
        if not np.allclose(reached, expected, rtol=1e-3):
            raise SystemExit(f"At {shape}, the likelihoods are {reached}, and not {expected}")
        fused, *others = best_times(*sides)
        table.row(", ".join(map(str, shape)), milliseconds(fused), *(t / fused for t in others))


def others() -> None:
    """With the data on the host, as a new array each time, so that its upload is counted."""
    samples = np.random.default_rng(0).standard_normal(16000 * 3600, np.float32)
    x, start = problem((1_000_000, 39, 512))
    work = {
        "MFCCs of an hour": lambda b: pycasp.mfcc(samples[:], 16000, backend=b),
        "k-means, 1000000, 39, 512": lambda b: KMeans(512, centers=start.means, backend=b).train(
            x[:], max_iters=STEPS, tolerance=0
        ),
    }
    for p in generated():
        rows, test = p.x.astype(np.float32), p.test.astype(np.float32)

        def train_and_classify(
            backend: str, p: Any = p, rows: Any = rows, test: Any = test
        ) -> None:
            (model := SVM(backend=backend)).train(rows[:], p.y, cost=p.cost, gamma=p.gamma)
            model.classify(test[:])

        work[f"SVM, {p.name}"] = train_and_classify
    table = Table("Other components", "work", "cuda      ", "openmp    ", "ratio")
    for name, run in work.items():
        on_card, on_cpu = best_times(lambda: run("cuda"), lambda: run("openmp"))  # noqa: B023
        table.row(name, milliseconds(on_card), milliseconds(on_cpu), on_cpu / on_card)


def main() -> None:
    import cupy

    print_machine()
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    em(cupy, "cuda", "diag", [*SHAPES["diag"], (1_000_000, 60, 1024)])
    em(cupy, "cuda", "full", SHAPES["full"])
    others()


if __name__ == "__main__":
    main()
