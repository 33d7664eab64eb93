"""The public class."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.deferral import Constant, deferrable
from pycasp.specializers.arguments import (
    Doubles,
    Indices,
    finite_doubles,
    real_array,
    whole_number,
)
from pycasp.specializers.hmm.viterbi import MAX_STATES, likeliest_path

_SUM_TOLERANCE = 1e-4  # Enough for probabilities that were worked out in float32.


class HMM(Constant):
    """A hidden Markov model of K states, whose emissions are scored elsewhere.

    `transitions` is (K, K): row j holds the probabilities of the state that follows j. `initial`
    is (K,), and by default uniform. A visit to a state lasts `min_duration` rows or more, which is
    one number or one for each state, and pays the self-transition only for the rows beyond that.
    `backend` names what runs it, and is by default the configured one.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        *,
        initial: ArrayLike | None = None,
        min_duration: ArrayLike = 1,
        backend: str | None = None,
    ) -> None:
        self._transitions = _transitions(transitions)
        K = len(self._transitions)
        self._initial = np.full(K, 1 / K) if initial is None else _initial(initial, K)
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
        x, K = real_array("log_likelihoods", log_likelihoods), len(self._initial)
        if x.ndim != 2 or x.shape[1] != K:
            advice = " Pass log_likelihoods.T." if x.ndim == 2 and len(x) == K else ""
            raise ValueError(
                f"log_likelihoods must have the shape (rows, {K}), with a column for each state, "
                f"not {x.shape}.{advice}"
            )
        if len(x) == 0:
            return np.empty(0, np.int64)
        backend = backends.select_host("HMM", self._backend)
        return likeliest_path(backend, x, self._transitions, self._initial, self._durations)


def _transitions(value: ArrayLike) -> Doubles:
    matrix = _probabilities("transitions", value)
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1] <= MAX_STATES:
        raise ValueError(
            f"transitions must be a square matrix of 1 to {MAX_STATES} states, not of the shape "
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
