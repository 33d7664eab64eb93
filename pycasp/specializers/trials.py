"""Tuning each component on synthetic data, as `pycasp tune` does."""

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
from pycasp.specializers.gmm.covariance import TYPES
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.records import Parameters
from pycasp.specializers.gmm.spec import MIN_TRIAL_ROWS, Shape
from pycasp.specializers.kmeans import model, spec as kmeans
from pycasp.specializers.rows import Rows
from pycasp.specializers.svm.kernel import Kernel
from pycasp.specializers.svm.smo import Classes
from pycasp.specializers.svm.table import Table
from pycasp.specializers.svm.training import Options, Training

Tuned = Iterator[tuple[str, Choice[Any]]]
"""Each problem's name, and what was chosen for it."""

_SVM_OPTIONS = Options("adaptive", 1e-3, 1e-5, 200 << 20, None)


class Sizes(NamedTuple):
    """The sizes to tune for. Each component uses the fields that concern it."""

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


def _tune_gmm(sizes: Sizes) -> Tuned:
    backend = backends.select("GMM")
    shapes = (Shape.of(sizes.cvtype, sizes.itemsize, *each) for each in sizes.models)
    for shape in dict.fromkeys(shapes):
        yield _tuned(backend, shape, partial(em.trial, backend, *_synthetic_mixture(shape)))


def _tune_kmeans(sizes: Sizes) -> Tuned:
    backend = backends.select("KMeans")
    for shape in dict.fromkeys(kmeans.Shape.of(sizes.itemsize, *each) for each in sizes.models):
        yield _tuned(backend, shape, partial(model.trial, backend, shape))


def _tune_svm(sizes: Sizes) -> Tuned:
    """Two classes, of four overlapping clusters each."""
    backend, rng = backends.select("SVM"), np.random.default_rng(0)
    for D in sizes.features:
        clusters = np.arange(sizes.rows) % 8
        x = rng.normal(rng.normal(0, 2 / math.sqrt(D), (8, D))[clusters]).astype(sizes.dtype)
        classes = Classes.of(clusters % 2, np.ones(len(x)))
        kernel = Kernel("gaussian", 1 / D, 0.0, 3)
        yield from Training(backend, Table.of(x), kernel, classes, _SVM_OPTIONS).tune()


def _tune_features(sizes: Sizes) -> Tuned:
    """The usual windows of 25 or 30 ms, at the usual rates."""
    backend = backends.select("Features")
    for rate in (16000, 48000):
        analysis = spec.Analysis.check(rate, 0.025, 0.01, "hamming").with_filters(40)
        shape = spec.Shape(analysis.n_fft, sizes.itemsize)
        yield _tuned(backend, shape, partial(extraction.trial, backend, analysis))


def _tune_functions(sizes: Sizes) -> Tuned:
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
    "gmm": _tune_gmm,
    "kmeans": _tune_kmeans,
    "svm": _tune_svm,
    "features": _tune_features,
    "functions": _tune_functions,
}


def _tuned(
    backend: Backend, problem: Problem[SpecT], trial: Trial[SpecT]
) -> tuple[str, Choice[SpecT]]:
    return str(problem), backend.tune(problem, trial)


def _synthetic_mixture(shape: Shape) -> tuple[Mixtures, Rows]:
    """Overlapping clusters and rows drawn from them."""
    rng, M, D = np.random.default_rng(0), shape.max_components, shape.n_features
    covar = TYPES[shape.covariance].uncorrelated(np.ones(D))
    params = Parameters(np.full(M, 1 / M), rng.normal(0, 4 / D**0.5, (M, D)), np.array([covar] * M))
    mixtures = Mixtures.of(params, 1e-6)
    x = mixtures.sample(MIN_TRIAL_ROWS * 8, rng).astype(f"f{shape.itemsize}")
    return mixtures, Rows.check(x, D)


def _gain(power: float, noise: float) -> float:
    return max(1 - noise / power, 0.1)


def _softplus(x: float) -> float:
    return math.log(1 + math.exp(x))


def _smoothed(a: Any) -> Any:
    return (a[-1, 0] + a[0, -1] + a[0, 0] + a[0, 1] + a[1, 0]) / 5


def _log_slope(a: Any) -> Any:
    return math.log(a[1, 0] / a[-1, 0])
