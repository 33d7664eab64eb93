"""Which SVM kernels are wanted, and how to tile them for a processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from pycasp.backends.base import Hardware, Target
from pycasp.backends.device import GPU
from pycasp.specializers.custom.program import Program, c_variables
from pycasp.specializers.shapes import (
    RegisterBlock,
    lanes,
    row_variables,
    tile_variables,
    warp_rows,
)
from pycasp.specializers.svm.gpu import Launchers, max_variables, pivots_of_a_warp
from pycasp.specializers.svm.twins import Twins

_TILE_VECTORS = 8


@dataclass(frozen=True)
class SVMSpec:
    kernel: str
    n_features: int | None
    itemsize: int
    product: str
    """ "dense"; "sparse", which skips a pivot's zeros; or "direct", which subtracts first.

    A custom kernel is "dense", with its term in place of each multiplication. A precomputed one is
    a "lookup": its points have no features, and their numbers stand in place of their norms.
    """
    csr: bool
    """Whether tiles are made from CSR rows."""
    working_set: int | None = field(default=None, compare=False)
    """How many rows SMO works on at a time, or None for all. One library serves any."""
    term: Program | None = None
    """What a custom kernel sums over the features."""
    float64_user: ClassVar[str] = "The SVM"

    def __str__(self) -> str:
        return f"working sets of {self.working_set}" if self.working_set else "plain SMO"

    @property
    def template(self) -> str:
        return "svm"

    @property
    def twins(self) -> object:
        return Twins(self.kernel, self.product == "direct", self.term)

    @property
    def launchers(self) -> object:
        return Launchers(self.itemsize)

    def tile_rows(self, target: Target) -> int:
        return _TILE_VECTORS * lanes(target, self.itemsize)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        if isinstance(target, GPU):
            height, rows = pivots_of_a_warp(self.itemsize), warp_rows(target, self.itemsize)
            return tile_variables(target, self.itemsize, self.n_features, rows, height, height) | {
                "kernel": self.kernel,
                "direct": self.product == "direct",
                "csr": self.csr,
                "max_variables": max_variables(target),
                **self._term_variables(height * rows // target.warp),
            }
        block = RegisterBlock(6, 4) if target.vector_registers >= 32 else RegisterBlock(6, 2)
        block = block._replace(height=2) if self.term else block  # The term needs registers too.
        shared = row_variables(target, self.itemsize, self.n_features, self.tile_rows(target))
        own = {"kernel": self.kernel, "product": self.product, "csr": self.csr, "block": block}
        return shared | own | self._term_variables(block.height * block.vectors + _TILE_VECTORS)

    def _term_variables(self, copies: int) -> dict[str, object]:
        return c_variables(self.term, self.itemsize, copies) if self.term else {}
