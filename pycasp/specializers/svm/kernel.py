"""The kernel function K(x, z): one of LIBSVM's four, a precomputed matrix, or the user's own."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, finite_number, one_of, whole_number
from pycasp.specializers.custom.program import Builder, Lowered, Program, interpret
from pycasp.specializers.custom.twins import spans
from pycasp.specializers.svm.table import Table

_SYNONYMS = {"rbf": "gaussian", "poly": "polynomial"}
_NAMES = ("linear", "polynomial", "gaussian", "sigmoid", *_SYNONYMS)
_PLAIN = ("linear", "precomputed")
_MAX_DEGREE = 1000

_TERMS_AT_ONCE = 1 << 16
_SAMPLED_ROWS = 16
_ROUNDING = 1e-9  # What another order of operations may change, relative to the greatest value.


class Kernel(NamedTuple):
    name: str
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1
    custom: "CustomKernel | None" = None

    @classmethod
    def check(cls, name: str, gamma: float, coef0: float, degree: int) -> "Kernel":
        name = one_of("kernel", name, _NAMES)
        if (degree := whole_number("degree", degree, 1)) > _MAX_DEGREE:
            raise ValueError(f"degree must be at most {_MAX_DEGREE}, not {degree}.")
        gamma, coef0 = finite_number("gamma", gamma, above=0), finite_number("coef0", coef0)
        return cls(_SYNONYMS.get(name, name), gamma, coef0, degree)

    @property
    def arguments(self) -> tuple[float, float, int]:
        """The parameters as compiled code takes them. The name is part of the spec."""
        return self.gamma, self.coef0, self.degree

    def apply(self, products: NDArray[Any]) -> NDArray[Any]:
        """Turn dot products, or for the Gaussian squared distances, into K in place."""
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


PRECOMPUTED = Kernel("precomputed")
"""For training on the host. The table is the kernel matrix, and its norms are the diagonal."""


def check_kernel_type(kernel: object) -> None:
    """Call this before the other checks, whose errors would mislead if the kernel is wrong."""
    if callable(kernel):
        _lowered(kernel)
    else:
        one_of("kernel", kernel, _NAMES)


def _raise_to(x: NDArray[Any], degree: int) -> None:
    """In place, by squaring, which is many times as fast as np.power."""
    base = x.copy()
    for bit in f"{degree:b}"[1:]:
        x *= x
        if bit == "1":
            x *= base


# ---- The user's own kernel ----


class CustomKernel(NamedTuple):
    """K(x, z) is the sum, over the features d, of an elementwise function f(x[d], z[d])."""

    name: str
    program: Program
    """That of f. It has no captured numbers, so a model keeps f as it was in training."""
    bound: float
    """The greatest |K| that was seen, which for a valid kernel is on the diagonal."""

    @classmethod
    def of(cls, function: Any, table: Table) -> "CustomKernel":
        """Raises ValueError unless K is finite and symmetric on a sample of the rows."""
        lowered, name = _lowered(function), function.__name__
        given = _sampled_values(_frozen(lowered, in_order=False), table)
        kernel = cls(name, _frozen(lowered, in_order=True), 0.0)
        seen = np.append(given, kernel.diagonal(table))
        kernel.check_finite(seen)
        if not _agree(given, given.T):
            raise ValueError(
                f"An SVM's kernel must be symmetric, but {name}(a, b) is not {name}(b, a) on "
                "these rows."
            )
        return kernel._replace(bound=float(abs(seen).max()))

    def check_finite(self, results: Doubles | float) -> None:
        if not np.isfinite(results).all():
            raise ValueError(
                f"The kernel {self.name} gives NaN or infinity on these rows. Guard its divisions "
                "and logarithms, as in 2 * a * b / (a + b) if a + b > 0 else 0."
            )

    def diagonal(self, table: Table) -> Doubles:
        parts = spans(len(table), _TERMS_AT_ONCE // table.n_features)
        blocks = (_dense(table, np.arange(*part)) for part in parts)
        return np.concatenate([np.empty(0), *(_sums(self.program, x, x) for x in blocks)])

    def fingerprint(self, vectors: Table) -> Doubles:
        """K among some of the support vectors. A saved model recognises its function by this."""
        return _sampled_values(self.program, vectors)

    def restored(
        self, function: object, vectors: Table, fingerprint: Doubles
    ) -> "CustomKernel | None":
        """A saved kernel with its function given again, or None if the fingerprint differs."""
        kernel = self._replace(program=_frozen(_lowered(function), in_order=True))
        found = kernel.fingerprint(vectors)
        return kernel if found.shape == fingerprint.shape and _agree(fingerprint, found) else None


def custom_values(program: Program, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """K between each row of a and each row of b."""
    out, D = np.empty((len(a), len(b)), a.dtype), a.shape[1]
    for top, bottom in spans(len(a), _TERMS_AT_ONCE // max(b.size, 1)):
        for left, right in spans(len(b), _TERMS_AT_ONCE // D):
            out[top:bottom, left:right] = _sums(program, a[top:bottom, None], b[left:right])
    return out


def _sums(program: Program, a: NDArray[Any], b: NDArray[Any]) -> Any:
    with np.errstate(all="ignore"):
        terms = interpret(program, a.dtype, lambda step: (a, b)[step.detail])
        return np.broadcast_to(terms, np.broadcast_shapes(a.shape, b.shape)).sum(axis=-1)


def _lowered(function: object) -> Lowered:
    from pycasp.specializers.custom.functions import of_two_numbers  # Most fits do without it.

    return of_two_numbers(function)


def _frozen(lowered: Lowered, *, in_order: bool) -> Program:
    """The program with its captured numbers made constants.

    With `in_order`, f is given the lesser of its two numbers first. K(x, z) and K(z, x) then have
    the same bits, as SMO needs.
    """
    builder = Builder()
    a, b = inputs = [builder.add("input", detail=k) for k in range(2)]
    if in_order:
        swap = builder.add("less", b, a)
        inputs = [builder.add("select", swap, b, a), builder.add("select", swap, a, b)]
    return builder.finish(builder.inline(lowered, inputs, freeze=True), 2).program


def _sampled_values(program: Program, table: Table) -> Doubles:
    """K among a sample of the rows. Saved fingerprints depend on this choice of rows."""
    rows = _dense(table, np.arange(0, len(table), len(table) // _SAMPLED_ROWS + 1))
    return custom_values(program, rows, rows)


def _dense(table: Table, rows: NDArray[np.int64]) -> Doubles:
    part = table.take(rows)
    return np.asarray(part.x.toarray() if part.is_sparse else part.x, np.float64)


def _agree(a: Doubles, b: Doubles) -> bool:
    return bool((abs(a - b) <= _ROUNDING * abs(a).max(initial=0)).all())
