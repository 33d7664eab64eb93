"""The NumPy work that the applications share: rows of features, MAP adaptation, and threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pycasp
from pycasp import single_threaded_blas, thread_count


def unit(vectors: ArrayLike) -> NDArray[np.float32]:
    """Each at length 1, as float32. One that has no direction stays at zero."""
    result = np.array(vectors, np.float32)
    result /= np.sqrt(np.einsum("...i,...i", result, result)).clip(min=1e-6)[..., None]
    return result


def moving_sums(rows: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Of every `width` rows in a row. Doubling the span is several times as fast as `cumsum`."""
    count = len(rows) - width + 1
    total, done = np.zeros_like(rows[:count]), 0
    for span in (1 << bit for bit in range(width.bit_length())):
        rows = rows[span // 2 :] + rows[: -span // 2] if span > 1 else rows
        if width & span:
            total += rows[done:][:count]
            done += span
    return total


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """As SciPy's `expit`, which is slow to import."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each row."""
    columns = np.ascontiguousarray(logits.T)  # NumPy is slow to reduce short rows.
    powers = np.exp(columns - columns.max(axis=0))
    return np.asarray((powers / powers.sum(axis=0)).T)


class Perceptron(NamedTuple):
    """A small network with one hidden layer."""

    hidden: NDArray[np.float32]
    hidden_bias: NDArray[np.float32]
    last: NDArray[np.float32]
    last_bias: NDArray[np.float32]

    def logits(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        """(rows, outputs)."""
        hidden = rows.astype(np.float32) @ self.hidden + self.hidden_bias
        return np.asarray(np.maximum(hidden, 0) @ self.last + self.last_bias)


# MAP adaptation of a background GMM's means.


def mean_shifts(sums: NDArray[Any], counts: NDArray[Any], relevance: float) -> NDArray[Any]:
    """How far MAP adaptation moves each mean (Reynolds et al., 2000).

    `sums` are of the posterior times the frame less the mean, and `counts` are of the posterior.
    This is for callers that keep such statistics. From frames, `supervectors` is quicker.
    """
    return np.asarray(sums / (counts + relevance))


def kl_scales(background: "pycasp.GMM") -> NDArray[Any]:
    """(M x D,): sqrt(weight / variance), the factor for each element of a supervector.

    With it, the distance between two supervectors bounds the Kullback-Leibler divergence of their
    models (Campbell et al., 2006).
    """
    weights, _, variances = background.get_parameters()
    return np.asarray(np.sqrt(weights[:, None] / variances).ravel())


def supervectors(background: "pycasp.GMM", recordings: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """A row for each array of frames: the shifts of the means, times `kl_scales`."""
    adapted = np.concatenate([background.supervector(frames) for frames in recordings])
    return np.asarray((adapted - background.get_parameters().means.ravel()) * kl_scales(background))


# Threads.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_IN_BACKGROUND = 6  # One thread could not keep more of them supplied.


def in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """For NumPy's work on each item. That keeps the cores busier than BLAS's own threads do."""
    n_threads = min(thread_count(), len(items))
    with single_threaded_blas():
        if n_threads < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(n_threads) as pool:
            return list(pool.map(function, items))


def in_background(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """Like `map`, but other threads work on a few items while this one makes the next."""
    if (n_threads := min(thread_count(), _MAX_IN_BACKGROUND)) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(n_threads - 1) as pool:
        queued: deque[Future[_Result]] = deque()
        for item in items:
            queued.append(pool.submit(function, item))
            if len(queued) > n_threads:
                yield queued.popleft().result()
        yield from (each.result() for each in queued)
