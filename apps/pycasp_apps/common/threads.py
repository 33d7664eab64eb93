"""Sharing the cores between NumPy's work and the kernels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pycasp import single_threaded_blas, thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_IN_BACKGROUND = 4  # One thread could not keep more of them supplied.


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
