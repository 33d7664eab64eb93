"""EM, and the passes over the rows that train and evaluate a mixture.

`run_em` is the loop, and alone decides when a fit stops. It knows nothing of where the rows are. A
`TrainingSet` takes its steps: `Passes` with a kernel for the E-step and NumPy for the M-step, and
`_CompiledSteps` with kernels for both. On a CPU the kernel `gmm_steps` can also take several steps
in one launch, whose results `run_em` then goes through as if they had come one at a time.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp import backends
from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import is_finite, share_constant
from pycasp.errors import CompilerError
from pycasp.specializers.arguments import Doubles, check_tolerance, whole_number
from pycasp.specializers.feed import Feed, Job, Progress, no_progress
from pycasp.specializers.gmm.mixtures import BIAS, MIN_COUNT, ORIGIN, Mixtures, Terms
from pycasp.specializers.gmm.records import Statistics, as_rows, from_rows
from pycasp.specializers.gmm.spec import GMMSpec, Shape
from pycasp.specializers.rows import Matrix, Rows, max_bytes_copied

Active = NDArray[np.bool_] | None
"""The mixtures that are still being trained, or None for all. Results for others mean nothing."""

Outcome = tuple[Doubles, Mixtures]
"""The result of a pass: the (K,) mean log-likelihoods, and the mixtures after the M-step."""

_MAX_STEPS_AT_ONCE, _MAX_ESTIMATES_SIZE = 16, 1 << 20


@dataclass(frozen=True)
class StoppingRule:
    min_em_iters: int
    max_em_iters: int
    tolerance: float

    def __post_init__(self) -> None:
        low = whole_number("min_em_iters", self.min_em_iters, 0)
        high = whole_number("max_em_iters", self.max_em_iters, 0)
        if low > high:
            raise ValueError(
                f"min_em_iters is {low}, but max_em_iters is {high}. Make them equal for "
                "exactly that many steps."
            )
        check_tolerance(self.tolerance)


class TrainingSet(ABC):
    """Some rows for each of K mixtures."""

    @abstractmethod
    def improve(self, mixtures: Mixtures, active: Active) -> Outcome:
        """Take one EM step."""

    def assess(self, mixtures: Mixtures, active: Active) -> Doubles:
        """The likelihoods alone, which may be quicker."""
        return self.improve(mixtures, active)[0]

    def run_ahead(
        self, mixtures: Mixtures, active: Active, rule: StoppingRule, n_done: int
    ) -> list[Outcome]:
        """The outcomes of the next few steps after `n_done`, if they are quicker together."""
        return []


def run_em(
    mixtures: Mixtures,
    training_set: TrainingSet,
    rule: StoppingRule,
    goes_on: Callable[[int, Mixtures, Doubles], bool] | None = None,
) -> tuple[Mixtures, Doubles]:
    """Improve each mixture until it settles. Returns them, and their own mean log-likelihoods.

    `goes_on` is given the number and the results of each step, and returns False to stop.
    """
    ahead: deque[Outcome] = deque()

    def visit(mixtures: Mixtures, active: Active, n_done: int) -> Outcome:
        if not ahead:
            ahead.extend(training_set.run_ahead(mixtures, active, rule, n_done))
        if ahead:
            return ahead.popleft()
        if n_done == rule.max_em_iters:
            return training_set.assess(mixtures, active), mixtures
        return training_set.improve(mixtures, active)

    active: Active = None
    likelihoods, proposal = visit(mixtures, active, 0)
    for step in range(1, rule.max_em_iters + 1):
        mixtures = proposal if active is None else mixtures.replaced(proposal, active)
        before = likelihoods
        likelihoods, proposal = visit(mixtures, active, step)
        if active is not None:
            likelihoods = np.where(active, likelihoods, before)
        if goes_on and not goes_on(step, mixtures, likelihoods):
            break
        if step >= rule.min_em_iters:
            moving = np.abs(likelihoods - before) >= rule.tolerance
            n_moving = np.count_nonzero(moving)
            if n_moving == 0:
                break
            active = moving if n_moving < len(moving) else None
    return mixtures, likelihoods


# Passes over the rows


def training_passes(
    backend: Backend,
    spec: GMMSpec,
    rows: Rows,
    sizes: Sequence[int],
    counts: Sequence[int],
    advance: Progress = no_progress,
) -> "Passes":
    """The quickest passes for EM that this back end and spec allow."""
    given = backend, spec, rows, sizes, counts, advance
    host, own = backend, spec
    # NumPy would take as long to factor full covariances as a GPU takes for a pass.
    if spec.covariance == "full" and not backend.target.shares_host_memory:
        with contextlib.suppress(CompilerError):  # OpenCL does without a compiler.
            host = backends.select("GMM", "openmp")
            shape = Shape.of(spec.covariance, spec.itemsize, rows.source.n_features, 1)
            own = shape.spec("fused", host.target)
    return _CompiledSteps(host, own, *given) if own.takes_steps(host.target) else Passes(*given)


class Passes(TrainingSet):
    """Sums over rows, of which mixtures of the given sizes each take so many, in turn.

    Everything is in units of the mean sample weight.
    """

    def __init__(
        self,
        backend: Backend,
        spec: GMMSpec,
        rows: Rows,
        sizes: Sequence[int],
        counts: Sequence[int],
        advance: Progress = no_progress,
    ) -> None:
        self.backend, self._spec, self._rows, self._advance = backend, spec, rows, advance
        D, self._counts = rows.source.n_features, np.array(counts, np.float64)
        jobs = [spec.job(M, D, n_rows) for M, n_rows in zip(sizes, counts, strict=True)]
        self._feed = Feed(backend, rows, jobs)
        self._jobs = backend.upload(self._feed.jobs)

    def improve(self, mixtures: Mixtures, active: Active) -> Outcome:
        totals, _, estimate = self.step(mixtures, active)
        return totals / self._counts, estimate

    def assess(self, mixtures: Mixtures, active: Active) -> Doubles:
        terms = self._terms(mixtures)
        return self._accumulate(terms, (0, 0), active, self._advance)[0] / self._counts

    def step(
        self, mixtures: Mixtures, active: Active = None
    ) -> tuple[Doubles, Statistics, Mixtures]:
        """The total log-likelihoods, the statistics and the new mixtures, with every digit."""
        terms = self._terms(mixtures)
        totals, stats = self._expect(mixtures, terms, active, self._advance)
        return totals, *self._maximise(mixtures, terms, stats, active)

    def first_moments(self, mixtures: Mixtures) -> Statistics:
        """The E-step alone. Its second moments may have lost digits."""
        return self._expect(mixtures, self._terms(mixtures), None, self._advance)[1]

    def adapted(
        self, prior: Mixtures, relevance: float, n_steps: int, which: Sequence[str]
    ) -> Mixtures:
        mixtures = prior
        for _ in range(n_steps):
            stats = self.step(mixtures)[1] if "covars" in which else self.first_moments(mixtures)
            mixtures = prior.adapted(stats, float(relevance), which)
        return mixtures

    def adapted_means(
        self, mixtures: Mixtures, prior: Mixtures, relevance: float
    ) -> Doubles | DeviceArray:
        """`prior.adapted` with the first moments of `mixtures`, as one row."""
        backend, (M, D) = self.backend, prior.params.means.shape
        terms = self._terms(mixtures)
        sums, totals = self._launch(terms, (M, prior.form.n_cells(D)), None, self._advance)
        self._rows.check_result(np.isfinite(backend.download(totals)).all())
        table, before = (share_constant(backend, a) for a in (terms.table, prior.params.means))
        means = backend.empty((1, M * D), np.float64)
        backend.launch(self._spec, "gmm_adapt", table, sums, before, relevance, MIN_COUNT, means)
        return backend.result(means)

    def _terms(self, mixtures: Mixtures) -> Terms:
        return mixtures.terms_of(self._rows.source.dtype)

    def _maximise(
        self, mixtures: Mixtures, terms: Terms, stats: Statistics, active: Active
    ) -> tuple[Statistics, Mixtures]:
        with np.errstate(all="ignore"):  # Overflow is reported once, from the results.
            estimate = mixtures.maximised(stats)
            if refined := mixtures.refined_terms(terms, stats.counts, estimate):
                again = self._expect(mixtures, refined, active, no_progress)[1]
                stats = replace(again, log_likelihood=stats.log_likelihood)
                estimate = mixtures.maximised(stats)
        return stats, estimate

    def _expect(
        self, mixtures: Mixtures, terms: Terms, active: Active, advance: Progress
    ) -> tuple[Doubles, Statistics]:
        form, (M, D) = mixtures.form, terms.origin.shape
        totals, sums = self._accumulate(terms, (M, form.n_cells(D)), active, advance)
        total = sum(totals.tolist())
        return totals, Statistics._of_sums(self._rows.count, total, sums, terms.origin, form)

    def _accumulate(
        self, terms: Terms, shape: tuple[int, int], active: Active, advance: Progress
    ) -> tuple[Doubles, Doubles]:
        sums, totals = map(self.backend.download, self._launch(terms, shape, active, advance))
        self._rows.check_result(np.isfinite(sum(totals.tolist(), sums.sum())))
        return totals, sums

    def _launch(
        self, terms: Terms, shape: tuple[int, int], active: Active, advance: Progress
    ) -> tuple[Buffer, Buffer]:
        backend, jobs = self.backend, self._jobs_of(active)
        table = share_constant(backend, terms.table)
        results = backend.zeros(shape), backend.zeros(self._counts.shape)
        for place, rows, weights in self._feed:
            backend.launch(self._spec, "gmm_accumulate", *rows, jobs, table, weights, *results)
            advance(place.stop - place.start)
        return results

    def _jobs_of(self, active: Active) -> Buffer:
        return self._jobs if active is None else self.backend.upload(self._table_of(active))

    def _table_of(self, active: Active) -> NDArray[np.int64]:
        jobs = self._feed.jobs.copy()
        if active is not None:
            jobs[~active, 2] = jobs[~active, 1]  # They stop where they start.
        return jobs


class _CompiledSteps(Passes):
    """Passes whose M-step is a kernel too: that of `host_spec` on `host`, which is never a GPU.

    The kernels mark a mixture that needs a second pass with NaN, and it falls back to `Passes`.
    That depends on the mixture alone, so its result is the same whatever it is stacked with, and
    however its rows are cut into launches.
    """

    def __init__(self, host: Backend, host_spec: GMMSpec, *others: Any) -> None:
        super().__init__(*others)
        self._host, self._host_spec = host, host_spec
        self._use_multistep_kernel = host is self.backend

    def improve(self, mixtures: Mixtures, active: Active) -> Outcome:
        backend, terms, params = self._host, self._terms(mixtures), as_rows(mixtures.params)
        shape = len(params), mixtures.form.n_cells(terms.origin.shape[1])
        totals, sums = self._accumulate(terms, shape, active, self._advance)
        given = self._table_of(active), params, mixtures.floors, terms.table, sums
        out = backend.empty(params.shape, np.float64)
        backend.launch(self._host_spec, "gmm_maximise", *map(backend.upload, given), out)
        estimate = _from_rows(mixtures, backend.download(out))
        if (needs_fallback := np.isnan(estimate.params.weights[mixtures.edges[:-1]])).any():
            stats = Statistics._of_sums(0, 0, sums, terms.origin, mixtures.form)
            fallback = self._maximise(mixtures, terms, stats, active)[1]
            estimate = estimate.replaced(fallback, needs_fallback)
        return totals / self._counts, estimate

    def run_ahead(
        self, mixtures: Mixtures, active: Active, rule: StoppingRule, n_done: int
    ) -> list[Outcome]:
        backend, n_left = self.backend, rule.max_em_iters - n_done
        if not self._use_multistep_kernel or (launch := self._feed.whole()) is None:
            return []
        params = as_rows(mixtures.params)
        in_a_launch = backend.work_per_launch // self._feed.work + 1
        at_once = min(in_a_launch, _MAX_STEPS_AT_ONCE, _MAX_ESTIMATES_SIZE // params.size + 1)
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
        # A mixture that needs the fallback after its first step usually goes on needing it.
        self._use_multistep_kernel = len(made) > 0 or n_done == 0
        self._advance(len(made) * self._rows.count)
        proposals = (_from_rows(mixtures, rows.reshape(params.shape)) for rows in estimates)
        return [(each, next(proposals, mixtures)) for each in made]

    def _terms(self, mixtures: Mixtures) -> Terms:
        backend, params, D = self._host, as_rows(mixtures.params), self._rows.source.n_features
        width = ORIGIN + D + params.shape[1] - 1
        out = backend.zeros((len(params), width), self._rows.source.dtype)
        given = map(backend.upload, (self._feed.jobs, params))
        backend.launch(self._host_spec, "gmm_terms", *given, out)
        table = backend.download(out)
        if (needs_fallback := np.isnan(table[mixtures.edges[:-1], BIAS])).any():
            own = needs_fallback.repeat(mixtures.sizes)
            table[own] = super()._terms(mixtures).table[own]
        return Terms.of(table, D)


def _from_rows(mixtures: Mixtures, rows: Doubles) -> Mixtures:
    params = from_rows(rows, mixtures.params.covars.shape)
    return Mixtures(params, mixtures.floors, mixtures.sizes)


class Evaluation:
    """A result for each row, from mixtures that all take the same rows."""

    def __init__(self, backend: Backend, spec: GMMSpec, rows: Rows, mixtures: Mixtures) -> None:
        self._backend, self._spec, self._rows, self._mixtures = backend, spec, rows, mixtures

    def score(self) -> Matrix:
        """(K, N)"""
        scores = self._run("gmm_score", (len(self._mixtures.sizes), -1), self._rows.source.dtype)
        self._rows.check_result(np.isfinite(scores).all())
        return scores

    def posteriors(self) -> Matrix | DeviceArray:
        (M,) = self._mixtures.sizes
        feed, model = self._prepare(M * self._rows.source.dtype.itemsize)
        table = feed.table(self._spec, "gmm_posteriors", model, M)
        # Overflow spoils a whole row, so one column shows it.
        some = table[:, 0] if isinstance(table, np.ndarray) else table
        self._rows.check_result(is_finite(self._backend, some))
        return table

    def predict(self) -> NDArray[np.int64]:
        labels = self._run("gmm_predict", (-1,), np.int64)
        self._rows.check_result(labels.min(initial=0) >= 0)
        return labels

    def _run(self, kernel: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        feed, model = self._prepare(max(*shape, 1) * np.dtype(dtype).itemsize)
        return feed.for_each_row(self._spec, kernel, model, shape, dtype)

    def _prepare(self, result_bytes: int) -> tuple[Feed, tuple[Buffer, Buffer]]:
        """A launch's results are copied into place, so they too are held to a bounded size."""
        backend, rows, sizes = self._backend, self._rows, self._mixtures.sizes
        work = max(
            self._spec.work(sum(sizes), rows.source.n_features),
            backend.work_per_launch * result_bytes // max_bytes_copied(backend),
        )
        feed = Feed(backend, rows, [Job.sliced(sum(sizes), rows.count, work)])
        jobs = feed.jobs.repeat(len(sizes), axis=0)
        jobs[:, 0] = sizes
        terms = self._mixtures.terms_of(rows.source.dtype)
        return feed, (backend.upload(jobs), share_constant(backend, terms.table))


# The kernels for a mixture


def choose(
    backend: Backend, mixtures: Mixtures, rows: Rows, variant: str | None, *, may_tune: bool
) -> GMMSpec:
    """The kernels for one mixture on these rows."""
    shape = _shape_of(mixtures, rows)
    if variant is not None:
        return shape.spec(variant, backend.target)
    if may_tune and rows.count:
        return backend.best(shape, functools.partial(trial, backend, mixtures, rows))
    return backend.choose(shape).spec


def trial(backend: Backend, mixtures: Mixtures, rows: Rows, spec: GMMSpec) -> Callable[[], object]:
    """An E-step on a sample of the rows, repeated if they are few. It is the same for any spec."""
    D = rows.source.n_features
    n_rows = _shape_of(mixtures, rows).trial_rows(backend, spec.work(mixtures.sizes[0], D))
    x, _ = rows.sample(backend, n_rows, np.random.default_rng(0))
    sample = Rows.check(np.resize(x, (n_rows, D)), D)
    passes = Passes(backend, spec, sample, mixtures.sizes, [n_rows])
    return lambda: passes.first_moments(mixtures)


def _shape_of(mixtures: Mixtures, rows: Rows) -> Shape:
    source = rows.source
    return Shape.of(mixtures.form.name, source.dtype.itemsize, source.n_features, *mixtures.sizes)
