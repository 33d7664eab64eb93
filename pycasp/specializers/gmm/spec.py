"""Which GMM kernels are wanted, and how to tile them for a processor."""

from collections.abc import Mapping
from dataclasses import dataclass

from pycasp.backends.base import Hardware, Target
from pycasp.backends.device import GPU
from pycasp.specializers.feed import Job, whole_tiles
from pycasp.specializers.gmm.covariance import TYPES
from pycasp.specializers.gmm.gpu import Launchers, Panels
from pycasp.specializers.gmm.mixtures import limits
from pycasp.specializers.gmm.twins import TWINS
from pycasp.specializers.shapes import RegisterBlock, lanes, row_variables, tile_variables

VARIANTS = ("fused", "V1", "V2", "V3", "V4")

_EXP_WORK = 32  # The log-sum-exp of one cost, in multiply-adds.
_CHUNK_ELEMENTS, _MAX_CHUNK = 1 << 20, 8192  # What V1 to V4 hold at once.
_UNFUSED_SLOWDOWN = 4
_PANEL_BYTES = 1 << 15
_MAX_FACTORED_FEATURES = 64  # LAPACK factors wider covariances much faster than plain loops do.
_WIDE = 1000  # Stands for the feature count of a library that serves any.


@dataclass(frozen=True)
class GMMSpec:
    """Counts of rows and components are arguments, so they never call for a new build."""

    covariance: str
    n_features: int | None
    itemsize: int
    variant: str
    tile_rows: int
    costs: RegisterBlock
    row_parts: int = 32
    """What V4 cuts a chunk into."""

    def __str__(self) -> str:
        name = f"V4-B{self.row_parts}" if self.variant == "V4" else self.variant
        return f"{name}, {self.tile_rows}-row tiles, {self.costs} blocks"

    @property
    def template(self) -> str:
        return "gmm"

    @property
    def twins(self) -> object:
        return TWINS[self.covariance]

    @property
    def launchers(self) -> object:
        return Launchers(self.variant, self.tile_rows, self.row_parts, self.n_cells, self._panels)

    def work(self, n_components: int, n_features: int) -> int:
        """What one row of an EM step costs, in float32 multiply-adds."""
        return n_components * (2 * self.n_cells(n_features) + _EXP_WORK) * self.itemsize // 4

    def job(self, n_components: int, n_features: int, n_rows: int) -> Job:
        work = self.work(n_components, n_features)
        if self.variant == "fused":
            return Job.sliced(n_components, n_rows, work)
        work *= _UNFUSED_SLOWDOWN
        wanted = min(_CHUNK_ELEMENTS // (n_components + 4 * n_features), (1 << 32) // work)
        return Job(n_components, n_rows, work, whole_tiles(wanted, _MAX_CHUNK))

    def takes_steps(self, target: Hardware) -> bool:
        """Whether the library has `steps.h.mako`. A GPU leaves the M-step to the host."""
        if isinstance(target, GPU) or self.n_features is None:
            return False
        return self.covariance == "diag" or self.n_features <= _MAX_FACTORED_FEATURES

    def variables(self, target: Hardware) -> Mapping[str, object]:
        own = {"covariance": self.covariance, "variant": self.variant}
        if isinstance(target, GPU):
            height = self.costs.height
            staged = 3 * height if self.covariance == "diag" else 9  # As in `Costs`.
            shape = self.itemsize, self.n_features, self.tile_rows
            tiling = tile_variables(target, *shape, height, staged)
            return own | tiling | {"panels": self._panels(target)}
        needed = -(-(self.n_cells(self.n_features or _WIDE) - 1) // lanes(target, self.itemsize))
        sums, panel_vectors = _panel(needed, target)
        # In cycles for one posterior. Picking rows is bound by loads or by one addition's latency.
        dense, sparse = panel_vectors / 2, max((panel_vectors + 2) / 2, 4) + 1
        overhead = (30 + panel_vectors) / self.tile_rows
        return {
            **own,
            "row_parts": self.row_parts,
            **row_variables(target, self.itemsize, self.n_features, self.tile_rows),
            "costs": self.costs,
            "limits": limits(self.itemsize) if self.takes_steps(target) else {},
            "sums": sums,
            "panel_vectors": panel_vectors,
            "sparse_percent": max(int(100 * (dense - overhead) / sparse), 0),
        }

    def n_cells(self, n_features: int) -> int:
        return TYPES[self.covariance].n_cells(n_features)

    def _panels(self, gpu: GPU) -> Panels:
        return Panels.of(gpu, self.itemsize, self.n_cells(self.n_features or _WIDE))


def _panel(needed: int, target: Target) -> tuple[RegisterBlock, int]:
    """The block of sums, and the vectors in a panel, that spend least on `needed` vectors."""
    # A panel of 64 rows fits in a first-level cache, and one row of it in the registers.
    widest = min(_PANEL_BYTES // (64 * target.vector_bits // 8), 15)

    def time(choice: tuple[RegisterBlock, int]) -> float:
        block, panel_vectors = choice
        products, loads = block.height * block.vectors, sum(block)
        # Eight products must be in flight to hide their latency. Loads cost a little, and so
        # does each further panel, most of all when rows are picked.
        step = max(products, loads, 8) + loads / 4
        return -(-needed // panel_vectors) * (panel_vectors / products * step + 2)

    # A register for each accumulator, for each line of the shorter side, and for one of the other.
    blocks = [
        RegisterBlock(height, vectors)
        for height in range(1, 11)
        for vectors in range(1, 8)
        if height * vectors + min(height, vectors) + 1 <= target.vector_registers
    ]
    return min(
        ((block, n) for block in blocks for n in range(block.vectors, widest + 1, block.vectors)),
        key=time,
    )
