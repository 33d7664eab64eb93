"""The public HMM, and Viterbi decoding with minimum durations. `viterbi.c.mako` has its maths."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend
from pycasp.deferral import Constant, deferrable
from pycasp.specializers.arguments import Doubles, Indices, finite_doubles, real_array, whole_number
from pycasp.specializers.hmm import twins
from pycasp.specializers.hmm.trellis import Trellis
from pycasp.specializers.shapes import PlainSpec

_MAX_STATES = 1 << 14  # A backpointer keeps a state and a flag in 16 bits.
_SUM_TOLERANCE = 1e-4  # Enough for probabilities that were worked out in float32.


class HMM(Constant):
    """A hidden Markov model of K states, whose emissions are scored elsewhere.

    `transitions` is (K, K): row j holds the probabilities of the state that follows j. `initial`
    is (K,), and by default uniform. `final` is (K,): whether a sequence may end in each state, or
    the probability that it does so. A visit to a state lasts `min_duration` rows or more, which is
    one number or one for each state, and pays the self-transition only for the rows beyond that.
    `backend` names what runs it, and is by default the configured one.
    """

    _final: Doubles | float = 1.0

    def __init__(
        self,
        transitions: ArrayLike,
        *,
        initial: ArrayLike | None = None,
        final: ArrayLike | None = None,
        min_duration: ArrayLike = 1,
        backend: str | None = None,
    ) -> None:
        self._transitions = _transitions(transitions)
        K = len(self._transitions)
        self._initial = np.full(K, 1 / K) if initial is None else _initial(initial, K)
        if final is not None:
            self._final = _final(final, K)
        self._durations = _durations(min_duration, K)
        self._backend = None if backend is None else config.backend_name(backend)

    def __repr__(self) -> str:
        return f"<HMM of {len(self._initial)} states>"

    @deferrable()
    def decode(self, log_likelihoods: ArrayLike) -> NDArray[np.int64]:
        """(N,): the likeliest sequence of states, given each row's log-likelihoods, (N, K).

        -inf bars a state from a row. If N is below every minimum duration, the answer is the best
        single state. Raises ValueError if no path is possible.
        """
        if len(x := self._checked(log_likelihoods)) == 0:
            return np.empty(0, np.int64)
        return _viterbi(backends.select_host("HMM", self._backend), x, *self._for_rows(len(x)))

    @deferrable()
    def score(self, log_likelihoods: ArrayLike) -> float:
        """The log-likelihood of the N rows, over every path. It is -inf if none is possible."""
        return self._forward_backward(self._checked(log_likelihoods), wants_posteriors=False)[0]

    @deferrable()
    def posteriors(self, log_likelihoods: ArrayLike) -> Doubles:
        """(N, K): each state's probability at each row. Raises ValueError if there is no path."""
        x = self._checked(log_likelihoods)
        total, posteriors = self._forward_backward(x, wants_posteriors=True)
        if total == -np.inf:
            raise _no_path(x)
        return posteriors

    def _checked(self, log_likelihoods: ArrayLike) -> NDArray[Any]:
        x, K = real_array("log_likelihoods", log_likelihoods), len(self._initial)
        if x.ndim != 2 or x.shape[1] != K:
            advice = " Pass log_likelihoods.T." if x.ndim == 2 and len(x) == K else ""
            raise ValueError(
                f"log_likelihoods must have the shape (rows, {K}), with a column for each state, "
                f"not {x.shape}.{advice}"
            )
        return x

    def _for_rows(self, n_rows: int) -> tuple[Doubles, Doubles, Doubles, Indices]:
        """The transitions, `initial`, `final` and the durations, none of which is over `n_rows`."""
        durations = self._durations
        durations = durations if durations.min() <= n_rows else np.full_like(durations, n_rows)
        fits = durations <= n_rows  # The other states are never entered.
        durations = np.where(fits, durations, durations.min())
        return (
            self._transitions * fits,
            self._initial * fits,
            np.where(fits, self._final, 0.0),
            durations,
        )

    def _forward_backward(
        self, x: NDArray[Any], *, wants_posteriors: bool
    ) -> tuple[float, Doubles]:
        table = np.array(x, np.float64, order="C")  # The posteriors are written over it.
        if not len(table):
            return 0.0, table
        if not table.max() < np.inf:
            raise _bad_value(table, 0)
        backend, trellis = (
            backends.select_host("HMM", self._backend),
            Trellis.of(*self._for_rows(len(x))),
        )
        given = backend.upload(table)
        (total,), _ = trellis.run(
            backend, given, np.array([0, len(x)]), given if wants_posteriors else None
        )
        return float(total), backend.download(given)


def _transitions(value: ArrayLike) -> Doubles:
    matrix = _probabilities("transitions", value)
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1] <= _MAX_STATES:
        raise ValueError(
            f"transitions must be a square matrix of 1 to {_MAX_STATES} states, not of the shape "
            f"{matrix.shape}."
        )
    sums = matrix.sum(axis=1)
    if len(wrong := np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE)):
        raise ValueError(
            f"Row {wrong[0]} of transitions adds to {sums[wrong[0]]:g}, not 1. Row j holds the "
            "probabilities of the state that follows j, so divide each row by its sum."
        )
    return matrix


def _initial(value: ArrayLike, n_states: int) -> Doubles:
    initial = _probabilities("initial", value)
    if initial.shape != (n_states,):
        raise ValueError(f"initial must have the shape ({n_states},), not {initial.shape}.")
    if abs(initial.sum() - 1) > _SUM_TOLERANCE:
        raise ValueError(f"initial adds to {initial.sum():g}, not 1. Divide it by its sum.")
    return initial


def _final(value: ArrayLike, n_states: int) -> Doubles:
    final = _probabilities("final", value)
    if final.shape != (n_states,) or not 0 < final.max() <= 1:
        raise ValueError(
            f"final must have a truth value or a probability for each of the {n_states} states, "
            "and allow at least one. To end in the last state, pass [False, ..., False, True]."
        )
    return final


def _probabilities(name: str, value: ArrayLike) -> Doubles:
    if (real_array(name, value) < 0).any():
        raise ValueError(f"{name} has a negative value. Pass probabilities, not their logarithms.")
    return finite_doubles(name, value)


def _durations(value: ArrayLike, n_states: int) -> Indices:
    given = np.asarray(value, dtype=object)
    if given.shape not in ((), (n_states,)):
        raise ValueError(
            f"min_duration must be one number of rows, or one for each of the {n_states} states, "
            f"not of the shape {given.shape}."
        )
    rows = (whole_number("min_duration", each, 1) for each in np.broadcast_to(given, n_states))
    return np.array([min(each, np.iinfo(np.int64).max) for each in rows], np.int64)


# Viterbi's algorithm, a launch at a time

_VALUES_AT_ONCE = 50_000  # Few enough to stay in the cache.
_MAX_BLOCK = 16  # The states that a kernel takes at once: two vectors of 512 bits.

# Adding this and taking it away rounds to a multiple of 2^-24. Sums of those are exact down to
# -2^29, in any order, so every back end sees the same ties.
_ROUNDER = 3.0 * 2**27

_SPEC = PlainSpec("viterbi", twins, itemsize=8)


def _viterbi(
    backend: Backend,
    x: NDArray[Any],
    transitions: Doubles,
    initial: Doubles,
    final: Doubles,
    durations: Indices,
) -> Indices:
    """For log-likelihoods x (N, K), with N > 0. Raises ValueError for a bad value, or no path."""
    (N, K), longest = x.shape, int(durations.max())
    allowed = transitions * ~np.eye(K, dtype=bool)
    switches = _log(np.pad(allowed, [(0, 0), (0, -K % _MAX_BLOCK)]))
    lengths = backend.upload(durations)
    model = lengths, backend.upload(_log(transitions.diagonal())), backend.upload(switches)
    starts = backend.upload(_log(initial))
    ready, entries = backend.empty((K,), np.float64), backend.empty((longest, K), np.float64)
    back, path = backend.empty((N, K), np.int16), backend.empty((N,), np.int64)

    backend.launch(_SPEC, "viterbi_start", starts, ready, entries)
    step = max(_VALUES_AT_ONCE // K + 1, longest)
    for first in range(0, N, step):
        stop = min(first + step, N)
        rows = backend.upload(_relative(x, first - longest + 1, stop))
        windows = backend.empty((K, stop - first), np.float64)
        backend.launch(_SPEC, "viterbi_windows", rows, lengths, windows)
        backend.launch(_SPEC, "viterbi_advance", rows, windows, first, *model, ready, entries, back)

    scores = backend.download(ready) + _log(final)
    if scores.max() == -np.inf:
        raise _no_path(x)
    backend.launch(_SPEC, "viterbi_trace", back, lengths, int(scores.argmax()), path)
    return backend.download(path)


def _log(probabilities: Doubles) -> Doubles:
    with np.errstate(divide="ignore"):
        return np.log(probabilities) + _ROUNDER - _ROUNDER


def _relative(x: NDArray[Any], start: int, stop: int) -> Doubles:
    """(K, stop - start): those rows, each less its greatest value. Rows before the first are 0."""
    result = np.zeros((x.shape[1], stop - start))
    rows = result[:, max(-start, 0) :]
    rows[:] = x[max(start, 0) : stop].T
    best = rows.max(axis=0, initial=np.finfo(np.float64).min)
    if not best.max() < np.inf:
        raise _bad_value(rows.T, max(start, 0))
    with np.errstate(over="ignore"):
        rows -= best
    rows += _ROUNDER
    rows -= _ROUNDER
    return result


def _bad_value(rows: Doubles, first: int) -> ValueError:
    row, state = np.argwhere(~(rows < np.inf))[0]
    return ValueError(
        f"log_likelihoods has {'NaN' if np.isnan(rows[row, state]) else '+inf'} in row "
        f"{first + row}, column {state}. Use -inf where a state is impossible."
    )


def _no_path(x: NDArray[Any]) -> ValueError:
    if len(barred := np.flatnonzero(x.max(axis=1) == -np.inf)):
        return ValueError(
            f"No path is possible, since row {barred[0]} of log_likelihoods is -inf for every "
            "state. Leave that row out, or make it 0 to favour none."
        )
    return ValueError(
        f"No path through these {len(x)} rows is possible. Lower min_duration, or allow more: "
        "fewer zeros in transitions, initial and final, or fewer -inf in log_likelihoods."
    )
