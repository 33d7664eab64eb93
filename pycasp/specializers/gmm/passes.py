"""Passes over the data: scores, posteriors and the E-step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.backends.device import DeviceArray
from pycasp.composition.arrays import is_finite
from pycasp.composition.memory import share_constant
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.feed import Advance, Feed, Job, unwatched
from pycasp.specializers.gmm.em import Active, Outcome, TrainingSet
from pycasp.specializers.gmm.mixtures import STARVED, Mixtures
from pycasp.specializers.gmm.records import Statistics
from pycasp.specializers.gmm.spec import GMMSpec
from pycasp.specializers.gmm.terms import Terms, second_try, terms_of
from pycasp.specializers.rows import Rows
from pycasp.specializers.sources import Matrix, max_bytes_copied

# Overflow is reported once, from the results, and a weight of 0 has a logarithm that works.
_QUIETLY: dict[str, Any] = {"all": "ignore"}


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
        some = (
            table[:, 0] if isinstance(table, np.ndarray) else table
        )  # Overflow spoils a whole row.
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
        with np.errstate(**_QUIETLY):
            terms = terms_of(self._mixtures, rows.source.dtype)
        return feed, (backend.upload(jobs), share_constant(backend, terms.table))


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
        advance: Advance = unwatched,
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
        """The total log-likelihoods, the E-step, and the M-step that shows if it lost digits."""
        terms = self._terms(mixtures)
        totals, stats = self._expect(mixtures, terms, active, self._advance)
        return totals, *self._maximise(mixtures, terms, stats, active)

    def first_moments(self, mixtures: Mixtures) -> Statistics:
        """The E-step alone, for those who do not need every digit of the second moments."""
        terms = self._terms(mixtures)
        return self._expect(mixtures, terms, None, self._advance)[1]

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
        backend.launch(self._spec, "gmm_adapt", table, sums, before, relevance, STARVED, means)
        return backend.result(means)

    def _terms(self, mixtures: Mixtures) -> Terms:
        with np.errstate(**_QUIETLY):
            return terms_of(mixtures, self._rows.source.dtype)

    def _maximise(
        self, mixtures: Mixtures, terms: Terms, stats: Statistics, active: Active
    ) -> tuple[Statistics, Mixtures]:
        with np.errstate(**_QUIETLY):
            estimate = mixtures.maximised(stats)
            if careful := second_try(mixtures, terms, stats.counts, estimate):
                again = self._expect(mixtures, careful, active, unwatched)[1]
                stats = replace(again, log_likelihood=stats.log_likelihood)
                estimate = mixtures.maximised(stats)
        return stats, estimate

    def _expect(
        self, mixtures: Mixtures, terms: Terms, active: Active, advance: Advance
    ) -> tuple[Doubles, Statistics]:
        form, (M, D) = mixtures.form, terms.origin.shape
        totals, sums = self._accumulate(terms, (M, form.n_cells(D)), active, advance)
        total = sum(totals.tolist())
        return totals, Statistics._of_sums(self._rows.count, total, sums, terms.origin, form)

    def _accumulate(
        self, terms: Terms, shape: tuple[int, int], active: Active, advance: Advance
    ) -> tuple[Doubles, Doubles]:
        sums, totals = map(self.backend.download, self._launch(terms, shape, active, advance))
        self._rows.check_result(np.isfinite(sum(totals.tolist(), sums.sum())))
        return totals, sums

    def _launch(
        self, terms: Terms, shape: tuple[int, int], active: Active, advance: Advance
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
