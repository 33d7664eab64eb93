"""Keeping NumPy's threads out of the kernels' way."""

from contextlib import AbstractContextManager

from pycasp.backends.threads import blas_threads


def small_products() -> AbstractContextManager[None]:
    """A block in which BLAS wakes no threads. They would spin on, where a kernel wants to run."""
    return blas_threads(1)
