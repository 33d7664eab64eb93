"""EM whose ordinary M-steps are a kernel's too, so that one launch can take many steps.

A mixture that needs care gets it from `Passes`. Which do depends on the mixture alone, so its
result is the same whatever it is stacked with, and however its rows are cut into launches.
"""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pycasp import backends
from pycasp.backends.base import Backend
from pycasp.backends.device import GPU
from pycasp.errors import CompilerError
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.feed import Advance, unwatched
from pycasp.specializers.gmm.choice import Shape
from pycasp.specializers.gmm.em import Active, Outcome, StoppingRule
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.passes import Passes
from pycasp.specializers.gmm.records import Statistics, as_rows, from_rows
from pycasp.specializers.gmm.spec import GMMSpec
from pycasp.specializers.gmm.terms import BIAS, ORIGIN, Terms
from pycasp.specializers.rows import Rows

_MAX_STEPS_AT_ONCE, _MAX_ESTIMATES_SIZE = 16, 1 << 20


def passes_for_em(
    backend: Backend,
    spec: GMMSpec,
    rows: Rows,
    sizes: Sequence[int],
    counts: Sequence[int],
    advance: Advance = unwatched,
) -> Passes:
    """Beside a GPU, NumPy would take as long to factor full covariances as a pass takes."""
    given = backend, spec, rows, sizes, counts, advance
    host, own = backend, spec
    if isinstance(backend.target, GPU) and spec.covariance == "full":
        with contextlib.suppress(CompilerError):  # OpenCL does without a compiler.
            host = backends.select("GMM", "openmp")
            shape = Shape.of(spec.covariance, spec.itemsize, rows.source.n_features, 1)
            own = shape.spec("fused", host.target)
    return CompiledSteps(host, own, *given) if own.takes_steps(host.target) else Passes(*given)


class CompiledSteps(Passes):
    """The M-steps are those of `host_spec` on `host`. A GPU takes only the E-steps."""

    def __init__(self, host: Backend, host_spec: GMMSpec, *others: Any) -> None:
        super().__init__(*others)
        self._host, self._host_spec = host, host_spec
        self._is_hopeful = host is self.backend

    def improve(self, mixtures: Mixtures, active: Active) -> Outcome:
        backend, terms, params = self._host, self._terms(mixtures), as_rows(mixtures.params)
        shape = len(params), mixtures.form.n_cells(terms.origin.shape[1])
        totals, sums = self._accumulate(terms, shape, active, self._advance)
        given = self._table_of(active), params, mixtures.floors, terms.table, sums
        out = backend.empty(params.shape, np.float64)
        backend.launch(self._host_spec, "gmm_maximise", *map(backend.upload, given), out)
        estimate = _like(mixtures, backend.download(out))
        if (needs_care := np.isnan(estimate.params.weights[mixtures.edges[:-1]])).any():
            stats = Statistics._of_sums(0, 0, sums, terms.origin, mixtures.form)
            careful = self._maximise(mixtures, terms, stats, active)[1]
            estimate = estimate.replaced(careful, needs_care)
        return totals / self._counts, estimate

    def run_ahead(
        self, mixtures: Mixtures, active: Active, rule: StoppingRule, n_done: int
    ) -> list[Outcome]:
        backend, n_left = self.backend, rule.max_em_iters - n_done
        if not self._is_hopeful or (launch := self._feed.whole()) is None:
            return []
        params = as_rows(mixtures.params)
        at_once = min(self._steps_in_a_launch, _MAX_ESTIMATES_SIZE // params.size + 1)
        model = map(backend.upload, (params, mixtures.floors))
        stop = max(rule.min_em_iters - n_done, 1), float(rule.tolerance)
        results = (
            backend.empty((min(n_left, at_once), params.size), np.float64),
            backend.empty((min(n_left + 1, at_once), len(mixtures.sizes)), np.float64),
        )
        given = self._jobs_of(active), launch.weights, *model
        backend.launch(self._spec, "gmm_steps", *launch.rows, *given, *stop, *results)
        estimates, likelihoods = map(backend.download, results)
        made = likelihoods[~np.isnan(likelihoods[:, 0])]
        self._is_hopeful = len(made) > 0 or n_done == 0  # The need for care seldom passes.
        self._advance(len(made) * self._rows.count)
        proposals = (_like(mixtures, rows.reshape(params.shape)) for rows in estimates)
        return [(each, next(proposals, mixtures)) for each in made]

    @cached_property
    def _steps_in_a_launch(self) -> int:
        return min(self.backend.work_per_launch // self._feed.work + 1, _MAX_STEPS_AT_ONCE)

    def _terms(self, mixtures: Mixtures) -> Terms:
        backend, params, D = self._host, as_rows(mixtures.params), self._rows.source.n_features
        out = backend.zeros(
            (len(params), ORIGIN + D + params.shape[1] - 1), self._rows.source.dtype
        )
        given = map(backend.upload, (self._feed.jobs, params))
        backend.launch(self._host_spec, "gmm_terms", *given, out)
        table, far = backend.download(out), None
        origin = table[:, ORIGIN : ORIGIN + D]
        if (needs_care := np.isnan(table[mixtures.edges[:-1], BIAS])).any():
            careful, own = super()._terms(mixtures), needs_care.repeat(mixtures.sizes)
            table[own], far = careful.table[own], None if careful.far is None else careful.far & own
        return Terms(table, origin.astype(np.float64), far)


def _like(mixtures: Mixtures, rows: Doubles) -> Mixtures:
    params = from_rows(rows, mixtures.params.covars.shape)
    return Mixtures(params, mixtures.floors, mixtures.sizes)
