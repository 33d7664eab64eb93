"""Which k-means kernels are wanted: the rule, and the candidates that tuning times."""

from collections.abc import Mapping
from dataclasses import dataclass

from pycasp.backends.base import Choice, Hardware, Target
from pycasp.specializers import shapes
from pycasp.specializers.kmeans import gpu, twins
from pycasp.specializers.shapes import RegisterBlock

_MIN_SCREENED = 16  # Features.


@dataclass(frozen=True)
class KMeansSpec:
    n_features: int | None
    itemsize: int
    tile_rows: int
    block: RegisterBlock
    """So many centres, by so many vectors of rows."""

    template, twins = "kmeans", twins

    def __str__(self) -> str:
        return f"{self.tile_rows}-row tiles, {self.block} blocks"

    @property
    def launchers(self) -> object:
        return gpu.Launchers(self.tile_rows, self.block.height)

    def work(self, n_centres: int, n_features: int) -> int:
        """The most that one row costs, in float32 multiply-adds."""
        return n_centres * (2 * n_features + 8) * self.itemsize // 4

    def variables(self, target: Hardware) -> Mapping[str, object]:
        shape = self.itemsize, self.n_features, self.tile_rows, self.block
        return target.dispatch(_cpu_variables, gpu.variables, *shape)


@dataclass(frozen=True)
class Shape:
    """What a choice is made for. Counts of centres are bucketed, and rows play no part."""

    itemsize: int
    n_features: int
    max_centres: int

    @classmethod
    def of(cls, itemsize: int, n_features: int, n_centres: int) -> "Shape":
        return cls(itemsize, n_features, shapes.bucket(n_centres))

    def __str__(self) -> str:
        centres = shapes.bucket_name(self.max_centres)
        return f"KMeans, float{8 * self.itemsize}, D = {self.n_features}, M = {centres}"

    def rule(self, target: Hardware) -> Choice[KMeansSpec]:
        reason = "by rule: the largest block that the registers hold"
        return Choice(self.candidates(target)[0], reason)

    def candidates(self, target: Hardware) -> list[KMeansSpec]:
        tilings = target.dispatch(_cpu_tilings, gpu.tilings, self.itemsize)
        n_features = shapes.fixed_features(self.n_features)
        return [KMeansSpec(n_features, self.itemsize, *tiling) for tiling in tilings]


def _cpu_tilings(target: Target, itemsize: int) -> list[tuple[int, RegisterBlock]]:
    """Pairs of the rows in a tile and a block, with the rule's choice first."""
    vectors = 4 if target.vector_registers >= 32 else 2
    tiles = [n for n in (64, 32, 128) if n >= vectors * shapes.lanes(target, itemsize)]
    return [(n, RegisterBlock(height, vectors)) for height in (6, 4) for n in tiles]


def _cpu_variables(
    target: Target, itemsize: int, n_features: int | None, tile_rows: int, block: RegisterBlock
) -> dict[str, object]:
    # Without a dot product of bytes, or with few features, a screen costs more than it saves.
    pays = itemsize == 4 and (n_features or _MIN_SCREENED) >= _MIN_SCREENED
    products = target.integer_products if pays and target.integer_products != "pairs" else None
    own = {"block": block, "integer_products": products}
    return shapes.row_variables(target, itemsize, n_features, tile_rows) | own
