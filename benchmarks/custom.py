"""The user's own functions against NumPy and scipy.ndimage, with Numba's parallel versions beside.

Numba compiles the very same Python, with its default exact arithmetic. Every side allocates its
result, and the run fails unless they all agree. Compiling is not timed.
"""

import math
from collections.abc import Callable

import numba
import numpy as np
from common import Table, best_times, milliseconds, print_machine
from scipy import ndimage

import pycasp

SHAPE = (4000, 1025)  # A minute or so of a spectrogram.
WEIGHTS = np.random.default_rng(0).random((5, 5)) / 12  # Neither separable nor symmetric.


def loudness(power, noise):
    ratio = power / noise
    if ratio > 1.0:
        level = math.log(ratio) + 0.1 * math.sqrt(power)
    else:
        level = math.exp(-2.0 * ratio) * math.cos(ratio)
    return math.tanh(0.5 * level)


def loudness_in_numpy(power, noise):
    ratio = power / noise
    loud, quiet = np.log(ratio) + 0.1 * np.sqrt(power), np.exp(-2.0 * ratio) * np.cos(ratio)
    return np.tanh(0.5 * np.where(ratio > 1.0, loud, quiet))


def blur(a):
    total = 0.0
    for i in range(-2, 3):
        for j in range(-2, 3):
            total += WEIGHTS[i + 2, j + 2] * a[i, j]
    return total


def blur_in_numba(dtype: type) -> Callable[[np.ndarray], np.ndarray]:
    """Written out and in the data's precision, which is its fastest. It leaves the border at 0."""
    terms = (f"w[{i}, {j}] * a[{i - 2}, {j - 2}]" for i in range(5) for j in range(5))
    names = {"w": WEIGHTS.astype(dtype)}
    kernel = numba.stencil(eval(f"lambda a: {' + '.join(terms)}", names), cval=dtype(0))
    return numba.njit(parallel=True)(lambda a: kernel(a))


def compare(table: Table, name: str, tolerance: float, *sides: Callable[[], np.ndarray]) -> None:
    """The sides are the library's, Numba's and ours."""
    results = [side() for side in sides]
    inner = (slice(2, -2),) * results[0].ndim
    np.testing.assert_allclose(results[2], results[0], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(results[1][inner], results[0][inner], rtol=tolerance, atol=tolerance)
    times = best_times(*sides, peers=True)
    table.row(name, *map(milliseconds, times), times[0] / times[2], times[1] / times[2])


def measure(table: Table, dtype: type) -> None:
    rng, name = np.random.default_rng(0), np.dtype(dtype).name
    power = rng.exponential(1.5, SHAPE).astype(dtype)
    noise = rng.uniform(0.5, 2, SHAPE[1]).astype(dtype)
    tolerance = 1e-5 if dtype is np.float32 else 1e-12

    ours = pycasp.elementwise(loudness)
    theirs = numba.vectorize([f"{name}({name}, {name})"], target="parallel")(loudness)
    sides = [lambda f=f: f(power, noise) for f in (loudness_in_numpy, theirs, ours)]
    compare(table, f"chain, {name}", tolerance, *sides)
    sums = [lambda side=side: side().sum(axis=0) for side in sides[:2]]
    compare(
        table,
        f"chain, summed, {name}",
        100 * tolerance,
        *sums,
        lambda: ours.sum(power, noise, axis=0),
    )

    blurs = [
        lambda a: ndimage.correlate(a, WEIGHTS, mode="mirror"),
        blur_in_numba(dtype),
        pycasp.stencil(blur, boundary="mirror"),
    ]
    compare(table, f"5 x 5 stencil, {name}", tolerance, *(lambda f=f: f(power) for f in blurs))


def main() -> None:
    print_machine()
    columns = "NumPy or SciPy", "Numba", "PyCASP", "times NumPy or SciPy", "times Numba"
    table = Table(f"{SHAPE[0]:,} x {SHAPE[1]:,} elements", "work", *columns)
    for dtype in (np.float32, np.float64):
        measure(table, dtype)


if __name__ == "__main__":
    main()
