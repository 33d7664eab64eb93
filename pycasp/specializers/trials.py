"""Tuning each component on made-up data, as `pycasp tune` does."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pycasp import backends
from pycasp.backends.base import Backend, Choice, Problem, SpecT, Trial
from pycasp.specializers.custom import launches, spec as functions
from pycasp.specializers.custom.functions import elementwise, stencil
from pycasp.specializers.features import extraction, spec
from pycasp.specializers.gmm import em
from pycasp.specializers.gmm.spec import Shape
from pycasp.specializers.kmeans import model, spec as kmeans
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.smo import Classes
from pycasp.specializers.svm.table import Table
from pycasp.specializers.svm.training import Options, Training

Tuned = Iterator[tuple[str, Choice[Any]]]
"""Each problem's name, and what was chosen for it."""

_SVM_OPTIONS = Options("adaptive", 1e-3, 1e-5, 200 << 20, None)


class Sizes(NamedTuple):
    """Each component goes by those that concern it."""

    dtype: str
    cvtype: str
    features: list[int]
    components: list[int]
    rows: int

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def models(self) -> list[tuple[int, int]]:
        return [(D, M) for D in self.features for M in self.components]


def tune_gmm(sizes: Sizes) -> Tuned:
    backend = backends.select("GMM")
    shapes = (Shape.of(sizes.cvtype, sizes.itemsize, *each) for each in sizes.models)
    for shape in dict.fromkeys(shapes):
        yield _tuned(backend, shape, partial(em.trial, backend, *em.made_up(shape)))


def tune_kmeans(sizes: Sizes) -> Tuned:
    backend = backends.select("KMeans")
    for shape in dict.fromkeys(kmeans.Shape.of(sizes.itemsize, *each) for each in sizes.models):
        yield _tuned(backend, shape, partial(model.trial, backend, shape))


def tune_svm(sizes: Sizes) -> Tuned:
    """Two classes, of four overlapping clusters each."""
    rng = np.random.default_rng(0)
    for D in sizes.features:
        clusters = np.arange(sizes.rows) % 8
        x = rng.normal(rng.normal(0, 2 / math.sqrt(D), (8, D))[clusters]).astype(sizes.dtype)
        kernel, classes = (
            Kernel("gaussian", 1 / D, 0.0, 3),
            Classes.of(clusters % 2, np.ones(len(x))),
        )
        yield from Training(
            backends.select("SVM"), Table.of(x), kernel, classes, _SVM_OPTIONS
        ).tune()


def tune_features(sizes: Sizes) -> Tuned:
    """The usual windows of 25 or 30 ms, at the usual rates."""
    backend = backends.select("Features")
    for rate in (16000, 48000):
        recipe = spec.Recipe.check(rate, 0.025, 0.01, "hamming").with_filters(40)
        shape = spec.Shape(recipe.n_fft, sizes.itemsize)
        yield _tuned(backend, shape, partial(extraction.trial, backend, recipe))


def tune_functions(sizes: Sizes) -> Tuned:
    backend = backends.select("Custom")
    for function, boundary in [
        (elementwise(_gain), None),
        (elementwise(_softplus), None),
        (stencil(_smoothed), "mirror"),
        (stencil(_log_slope), "mirror"),
    ]:
        lowered = function._current().lowered
        shape = functions.Shape(lowered.program, sizes.itemsize, boundary)
        yield _tuned(backend, shape, partial(launches.trial, backend, lowered))


TUNERS: dict[str, Callable[[Sizes], Tuned]] = {
    "gmm": tune_gmm,
    "kmeans": tune_kmeans,
    "svm": tune_svm,
    "features": tune_features,
    "functions": tune_functions,
}


def _tuned(
    backend: Backend, problem: Problem[SpecT], trial: Trial[SpecT]
) -> tuple[str, Choice[SpecT]]:
    return str(problem), backend.tune(problem, trial)


def _gain(power: float, noise: float) -> float:
    return max(1 - noise / power, 0.1)


def _softplus(x: float) -> float:
    return math.log(1 + math.exp(x))


def _smoothed(a: Any) -> Any:
    return (a[-1, 0] + a[0, -1] + a[0, 0] + a[0, 1] + a[1, 0]) / 5


def _log_slope(a: Any) -> Any:
    return math.log(a[1, 0] / a[-1, 0])
