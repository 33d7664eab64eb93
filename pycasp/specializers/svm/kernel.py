"""The kernel function and its parameters."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import finite_number, one_of, whole_number
from pycasp.specializers.svm.custom import CustomKernel, program_of
from pycasp.specializers.svm.table import Table

NAMES = ("linear", "polynomial", "gaussian", "sigmoid")
_SYNONYMS = {"rbf": "gaussian", "poly": "polynomial"}
_PLAIN = ("linear", "precomputed")
_MAX_DEGREE = 1000


class Kernel(NamedTuple):
    name: str
    gamma: float
    coef0: float
    degree: int
    custom: CustomKernel | None = None

    @classmethod
    def of_custom(cls, custom: CustomKernel) -> "Kernel":
        return cls("custom", 1.0, 0.0, 1, custom)

    @classmethod
    def check(cls, name: str, gamma: float, coef0: float, degree: int) -> "Kernel":
        name = one_of("kernel", name, [*NAMES, *_SYNONYMS])
        if (degree := whole_number("degree", degree, 1)) > _MAX_DEGREE:
            raise ValueError(f"degree must be at most {_MAX_DEGREE}, not {degree}.")
        gamma, coef0 = finite_number("gamma", gamma, above=0), finite_number("coef0", coef0)
        return cls(_SYNONYMS.get(name, name), gamma, coef0, degree)

    @property
    def arguments(self) -> tuple[float, float, int]:
        """As compiled kernels take them. The name is part of the spec."""
        return self.gamma, self.coef0, self.degree

    def apply(self, products: NDArray[Any]) -> NDArray[Any]:
        """Turn dot products into kernel values, in place. For the Gaussian, squared distances."""
        if self.name == "gaussian":
            products *= -self.gamma
            np.exp(products, out=products)
        elif self.name not in _PLAIN:
            products *= self.gamma
            products += self.coef0
            if self.name == "sigmoid":
                np.tanh(products, out=products)
            else:
                _raise_to(products, self.degree)
        return products

    def diagonal(self, table: Table) -> NDArray[Any]:
        """K(x, x) for each row."""
        if self.custom:
            return self.custom.diagonal(table)
        norms = table.norms
        return np.ones_like(norms) if self.name == "gaussian" else self.apply(norms.copy())

    def bound(self, norm: float) -> float:
        """The most that |K| can be, between rows whose squared lengths are at most `norm`."""
        if self.custom:
            return self.custom.bound
        if self.name != "polynomial":
            return norm if self.name in _PLAIN else 1.0
        try:
            return math.pow(self.gamma * norm + abs(self.coef0), self.degree)
        except OverflowError:
            return math.inf


def check_choice(kernel: object) -> None:
    """Comes before the other checks, whose complaints would be beside the point."""
    if callable(kernel):
        program_of(kernel)
    else:
        one_of("kernel", kernel, [*NAMES, *_SYNONYMS])


PRECOMPUTED = Kernel("precomputed", 1.0, 0.0, 1)
"""For training on the host. The table is the kernel matrix, and its norms are the diagonal."""


def _raise_to(x: NDArray[Any], degree: int) -> None:
    """In place, by squaring, which is many times as fast as np.power."""
    base = x.copy()
    for bit in f"{degree:b}"[1:]:
        x *= x
        if bit == "1":
            x *= base
