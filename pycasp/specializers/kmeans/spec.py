"""Which k-means kernels are wanted, and how to tile them for a processor."""

from collections.abc import Mapping
from dataclasses import dataclass

from pycasp.backends.base import Hardware
from pycasp.backends.device import GPU
from pycasp.specializers.kmeans import twins
from pycasp.specializers.shapes import (
    RegisterBlock,
    fixed_features,
    row_variables,
    tile_variables,
    warp_rows,
)
from pycasp.specializers.sources import Source

_TILE_ROWS = 64


@dataclass(frozen=True)
class KMeansSpec:
    n_features: int | None
    itemsize: int

    @classmethod
    def of(cls, source: Source) -> "KMeansSpec":
        return cls(fixed_features(source.n_features), source.dtype.itemsize)

    @property
    def template(self) -> str:
        return "kmeans"

    @property
    def twins(self) -> object:
        return twins

    def work(self, n_centres: int, n_features: int) -> int:
        """The most that one row costs, in float32 multiply-adds."""
        return n_centres * (2 * n_features + 8) * self.itemsize // 4

    def variables(self, target: Hardware) -> Mapping[str, object]:
        if isinstance(target, GPU):
            shape = self.itemsize, self.n_features, warp_rows(self.itemsize)
            return tile_variables(target, *shape, height=4, staged=4) | {"direct": True}
        block = RegisterBlock(6, 4) if target.vector_registers >= 32 else RegisterBlock(6, 2)
        return row_variables(target, self.itemsize, self.n_features, _TILE_ROWS) | {"block": block}
