"""The forward-backward algorithm, and the E-step of Baum-Welch for emissions that are GMMs.

`forward_backward.c.mako` has the maths.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.gmm.mixtures import CUTOFF, Mixtures
from pycasp.specializers.gmm.records import Statistics
from pycasp.specializers.gmm.spec import Shape
from pycasp.specializers.hmm import twins
from pycasp.specializers.shapes import PlainSpec

_SPEC = PlainSpec("forward_backward", twins, itemsize=8)
_GROUPS = 32  # Of sequences, each with counts of its own, so that no sum depends on the threads.
_VALUES_AT_ONCE = 1 << 19  # In a table of emissions, unless one sequence has more.


class Trellis(NamedTuple):
    """An HMM as a graph of S nodes, with only the transitions that are possible."""

    n_states: int
    owners: Indices
    """(S,): the state that each node emits as. The first nodes are the states themselves."""
    edges: Indices
    """(E, 2): from which node to which."""
    logs: Doubles
    """(E,): the logarithm of each edge's probability."""
    ends: Doubles
    """(2, S): the logarithms of the weights for beginning in each node, and for ending in it."""

    @classmethod
    def of(
        cls, transitions: Doubles, initial: Doubles, final: Doubles, durations: Indices
    ) -> "Trellis":
        """A state that must last d rows is entered through a chain of d - 1 more nodes."""
        states, K = np.arange(len(initial)), len(initial)
        owners = np.append(states, states.repeat(durations - 1))
        chain, chain_ends = np.arange(K, len(owners)), K + (durations - 1).cumsum()
        entries = np.where(durations > 1, chain_ends - (durations - 1), states)
        onwards = np.where(chain + 1 < chain_ends[owners[K:]], chain + 1, owners[K:])
        j, k = np.nonzero(transitions)
        edges = np.append(j, chain), np.append(np.where(j == k, k, entries[k]), onwards)
        ends = np.zeros((2, len(owners)))
        ends[0, entries], ends[1, :K] = initial, final
        with np.errstate(divide="ignore"):
            logs = np.append(np.log(transitions[j, k]), np.zeros(len(chain)))
            return cls(K, owners, np.column_stack(edges), logs, np.log(ends))

    def run(
        self, backend: Backend, x: Buffer, bounds: Indices, posteriors: Buffer | None
    ) -> tuple[Doubles, Doubles]:
        """Each sequence's log-likelihood, and each edge's expected uses if there are posteriors.

        Sequence i has the rows of x from bounds[i] to bounds[i + 1], and none is empty.
        """
        totals = backend.empty((len(bounds) - 1,), np.float64)
        counts = backend.zeros((min(len(bounds) - 1, _GROUPS), len(self.edges)))
        wanted = backend.empty((0,), np.float64) if posteriors is None else posteriors
        graph = self.n_states, *map(backend.upload, self[1:])
        given: Any = x, backend.upload(bounds), *graph, totals, wanted, counts
        backend.launch(_SPEC, "forward_backward", *given)
        return backend.download(totals), backend.download(counts).sum(axis=0)


class Expectations(NamedTuple):
    """What the E-step finds. Everything but the first is a sum of posteriors."""

    log_likelihood: float
    starts: Doubles
    transitions: Doubles
    emissions: Statistics


class Sequences:
    """Rows that lie end to end, taken a bounded number of whole sequences at a time.

    `gaussians` has component m of state k in place m K + k, with the state's own weights.
    """

    def __init__(
        self, backend: Backend, x: NDArray[Any], bounds: Indices, gaussians: Mixtures
    ) -> None:
        self._backend, self._x, self._bounds, self._form = backend, x, bounds, gaussians.form
        self._width, D = gaussians.params.means.shape
        self._spec = Shape.of(self._form.name, 8, D, self._width).spec("fused", backend.target)
        self._terms = gaussians.terms_of(np.dtype(np.float64))
        table = self._terms.table.copy()
        table[:, CUTOFF] = 0  # A component's weight says nothing of how often its state is used.
        self._table = backend.upload(table)

    def emissions(self, n_states: int) -> Iterator[Doubles]:
        """For each sequence, each row's log-likelihood in each state."""
        for _, bounds, _, table in self._parts():
            parts = self._backend.download(table).reshape(bounds[-1], -1, n_states)
            with np.errstate(under="ignore"):
                states = functools.reduce(np.logaddexp, parts.swapaxes(0, 1))
            yield from np.split(states, bounds[1:-1])

    def lowest_peak(self) -> float:
        """The logarithm of the greatest weighted density, in the row where that is least."""
        tables = (self._backend.download(table) for *_, table in self._parts())
        return min(float(functools.reduce(np.maximum, each.T).min()) for each in tables)

    def score(self, trellis: Trellis, posteriors: Doubles | None = None) -> float:
        """The log-likelihood of all the sequences. It fills in any `posteriors` of the states."""
        total, backend = 0.0, self._backend
        for place, bounds, _, table in self._parts():
            total += trellis.run(backend, table, bounds, None if posteriors is None else table)[
                0
            ].sum()
            if posteriors is not None:
                parts = backend.download(table).reshape(bounds[-1], -1, trellis.n_states)
                np.einsum("tmk->tk", parts, out=posteriors[place])
        return float(total)

    def expect(self, trellis: Trellis) -> Expectations:
        backend, K, D = self._backend, trellis.n_states, self._x.shape[1]
        sums = backend.zeros((self._width, self._form.n_cells(D)))
        total, starts, transitions = 0.0, np.zeros(K), np.zeros((K, K))
        for _, bounds, rows, table in self._parts():
            totals, counts = trellis.run(backend, table, bounds, table)
            if not np.isfinite(total := total + float(totals.sum())):
                break
            backend.launch(self._spec, "gmm_sum_given", *rows, table, sums)
            starts += backend.download(table)[bounds[:-1]].reshape(-1, K).sum(axis=0)
            transitions[tuple(trellis.edges.T)] += counts
        about = backend.download(sums), self._terms.origin, self._form
        return Expectations(
            total, starts, transitions, Statistics._of_sums(len(self._x), total, *about)
        )

    def _parts(self) -> Iterator[tuple[slice, Indices, tuple[Any, ...], Buffer]]:
        """Its place, its sequences' bounds, the kernels' first arguments, and the emissions."""
        backend, bounds, D, first = self._backend, self._bounds, self._x.shape[1], 0
        max_rows = _VALUES_AT_ONCE // max(self._width, D)
        while first < len(bounds) - 1:
            last = max(int(bounds.searchsorted(bounds[first] + max_rows, "right")) - 1, first + 1)
            place, own = (
                slice(bounds[first], bounds[last]),
                bounds[first : last + 1] - bounds[first],
            )
            job = self._spec.job(self._width, D, n := int(own[-1]))
            x = np.require(self._x[place], np.float64, ["C", "ALIGNED"])
            intervals, jobs = np.array([[0, n]]), np.array([[self._width, 0, n, job.slice_rows]])
            rows = (
                backend.upload(x),
                backend.upload(intervals),
                0,
                backend.upload(jobs),
                self._table,
            )
            table = backend.empty((n, self._width), np.float64)
            backend.launch(self._spec, "gmm_densities", *rows, table)
            yield place, own, rows, table
            first = last
