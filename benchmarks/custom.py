"""The user's own functions against NumPy and scipy.ndimage, with Numba's parallel versions beside.

Numba compiles the same Python, with its default exact arithmetic. Every side allocates its
result, and the run fails unless they all agree. Compiling is not timed.
"""

import functools
import math
from collections.abc import Callable

import numba
import numpy as np
from common import Table, best_times, milliseconds, print_machine
from scipy import ndimage

import pycasp

SHAPE = (4000, 1025)  # A minute or so of a spectrogram.
PARTS = 64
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


def loudness_in_numba(dtype: type) -> list[Callable[..., np.ndarray]]:
    """As a parallel ufunc and as parallel loops, and then the sums of the loops."""
    name, scalar = np.dtype(dtype).name, numba.njit(inline="always")(loudness)

    @numba.njit(parallel=True)
    def loops(power, noise):
        out = np.empty_like(power)
        for i in numba.prange(len(power)):
            for j in range(len(noise)):
                out[i, j] = scalar(power[i, j], noise[j])
        return out

    @numba.njit(parallel=True)
    def sums(power, noise):
        parts = np.zeros((PARTS, len(noise)))
        for k in numba.prange(PARTS):
            for i in range(k * len(power) // PARTS, (k + 1) * len(power) // PARTS):
                for j in range(len(noise)):
                    parts[k, j] += scalar(power[i, j], noise[j])
        return parts.sum(axis=0)

    return [numba.vectorize([f"{name}({name}, {name})"], target="parallel")(loudness), loops, sums]


def blur_in_numba(dtype: type) -> list[Callable[[np.ndarray], np.ndarray]]:
    """As a stencil and as loops, written out in the data's precision. They skip the border."""
    weights = {place: f"dtype({float(w)!r})" for place, w in np.ndenumerate(WEIGHTS)}
    relative = " + ".join(f"{w} * a[{i - 2}, {j - 2}]" for (i, j), w in weights.items())
    absolute = " + ".join(f"{w} * a[i + {i}, j + {j}]" for (i, j), w in weights.items())
    kernel = numba.stencil(eval(f"lambda a: {relative}", {"dtype": dtype}), cval=dtype(0))
    at = numba.njit(inline="always")(eval(f"lambda a, i, j: {absolute}", {"dtype": dtype}))

    @numba.njit(parallel=True)
    def loops(a):
        out = np.empty_like(a)
        for i in numba.prange(len(a) - 4):
            for j in range(a.shape[1] - 4):
                out[i + 2, j + 2] = at(a, i, j)
        return out

    return [numba.njit(parallel=True)(lambda a: kernel(a)), loops]


def compare(table: Table, name: str, tolerance: float, functions: list, *arguments) -> None:
    """The first function is the library's and the last is ours. Numba's faster one counts."""
    sides = [functools.partial(function, *arguments) for function in functions]
    expected = sides[0]()
    for side in sides[1:]:
        part = (slice(None) if side is sides[-1] else slice(2, -2),) * expected.ndim
        np.testing.assert_allclose(side()[part], expected[part], rtol=tolerance, atol=tolerance)
    library, *numbas, ours = best_times(*sides, peers=True)
    times = library, min(numbas), ours
    table.row(name, *map(milliseconds, times), library / ours, min(numbas) / ours)


def measure(table: Table, dtype: type) -> None:
    rng, name = np.random.default_rng(0), np.dtype(dtype).name
    power = rng.exponential(1.5, SHAPE).astype(dtype)
    noise = rng.uniform(0.5, 2, SHAPE[1]).astype(dtype)
    tolerance = 1e-5 if dtype is np.float32 else 1e-12

    ours, (*maps, sums) = pycasp.elementwise(loudness), loudness_in_numba(dtype)
    compare(table, f"chain, {name}", tolerance, [loudness_in_numpy, *maps, ours], power, noise)
    summed = [
        lambda *x: loudness_in_numpy(*x).sum(axis=0),
        sums,
        functools.partial(ours.sum, axis=0),
    ]
    compare(table, f"chain, summed, {name}", 100 * tolerance, summed, power, noise)

    in_scipy = functools.partial(ndimage.correlate, weights=WEIGHTS, mode="mirror")
    blurs = [in_scipy, *blur_in_numba(dtype), pycasp.stencil(blur, boundary="mirror")]
    compare(table, f"5 x 5 stencil, {name}", tolerance, blurs, power)


def main() -> None:
    print_machine()
    columns = "NumPy or SciPy", "Numba", "PyCASP", "times NumPy or SciPy", "times Numba"
    table = Table(f"{SHAPE[0]:,} x {SHAPE[1]:,} elements", "work", *columns)
    for dtype in (np.float32, np.float64):
        measure(table, dtype)


if __name__ == "__main__":
    main()
