"""Sharing the cores between NumPy's work and the kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from pycasp.backends.threads import blas_threads, thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def small_products() -> AbstractContextManager[None]:
    """A block in which BLAS wakes no threads. They would spin on, where a kernel wants to run."""
    return blas_threads(1)


def in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """For NumPy's work on each item. That keeps the cores busier than BLAS's own threads do."""
    n_threads = min(thread_count(), len(items))
    with small_products():
        if n_threads < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(n_threads) as pool:
            return list(pool.map(function, items))
