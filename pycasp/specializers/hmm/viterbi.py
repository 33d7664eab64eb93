"""Viterbi's algorithm, a launch at a time. `viterbi.c.mako` gives the recurrence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Hardware
from pycasp.specializers.arguments import Doubles, Indices
from pycasp.specializers.hmm import twins
from pycasp.specializers.shapes import number_variables

MAX_STATES = 1 << 14  # The trail keeps a state and a flag in 16 bits.

_VALUES_AT_ONCE = 50_000  # Few enough to stay in the cache.
_MAX_BLOCK = 16  # The states that a kernel takes at once: two vectors of 512 bits.

# Adding this and taking it away rounds to a multiple of 2^-24. Sums of those are exact down to
# -2^29, in any order, so every back end sees the same ties.
_ROUNDER = 3.0 * 2**27


@dataclass(frozen=True)
class ViterbiSpec:
    @property
    def template(self) -> str:
        return "viterbi"

    @property
    def twins(self) -> object:
        return twins

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return number_variables(target, 8)


def likeliest_path(
    backend: Backend, x: NDArray[Any], transitions: Doubles, initial: Doubles, durations: Indices
) -> Indices:
    """For log-likelihoods x (N, K), with N > 0. Raises ValueError for a bad value, or no path."""
    (N, K), spec = x.shape, ViterbiSpec()
    durations = durations if durations.min() <= N else np.full(K, N, np.int64)
    fits = durations <= N
    durations = np.where(fits, durations, durations.min())  # The others are never entered.
    longest = int(durations.max())

    allowed = transitions * (fits & ~np.eye(K, dtype=bool))
    switches = _log(np.pad(allowed, [(0, 0), (0, -K % _MAX_BLOCK)]))
    lengths = backend.upload(durations)
    model = lengths, backend.upload(_log(transitions.diagonal())), backend.upload(switches)
    starts = backend.upload(_log(initial * fits))
    ready, entries = backend.empty((K,), np.float64), backend.empty((longest, K), np.float64)
    trail, path = backend.empty((N, K), np.int16), backend.empty((N,), np.int64)

    backend.launch(spec, "viterbi_start", starts, ready, entries)
    step = max(_VALUES_AT_ONCE // K + 1, longest)
    for first in range(0, N, step):
        stop = min(first + step, N)
        rows = backend.upload(_relative(x, first - longest + 1, stop))
        windows = backend.empty((K, stop - first), np.float64)
        backend.launch(spec, "viterbi_windows", rows, lengths, windows)
        backend.launch(spec, "viterbi_advance", rows, windows, first, *model, ready, entries, trail)

    scores = backend.download(ready)
    if scores.max() == -np.inf:
        raise _no_path(x)
    backend.launch(spec, "viterbi_trace", trail, lengths, int(scores.argmax()), path)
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
        row, state = np.argwhere((np.isnan(rows) | np.isposinf(rows)).T)[0]
        raise ValueError(
            f"log_likelihoods has {'NaN' if np.isnan(rows[state, row]) else '+inf'} in row "
            f"{max(start, 0) + row}, column {state}. Use -inf where a state is impossible."
        )
    with np.errstate(over="ignore"):
        rows -= best
    rows += _ROUNDER
    rows -= _ROUNDER
    return result


def _no_path(x: NDArray[Any]) -> ValueError:
    if len(barred := np.flatnonzero(x.max(axis=1) == -np.inf)):
        return ValueError(
            f"No path is possible, since row {barred[0]} of log_likelihoods is -inf for every "
            "state. Leave that row out, or make it 0 to favour none."
        )
    return ValueError(
        f"No path through these {len(x)} rows is possible. Lower min_duration, or allow more: "
        "fewer zeros in transitions and initial, or fewer -inf in log_likelihoods."
    )
