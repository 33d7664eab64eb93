"""Which GMM kernels are wanted: the rule, the candidates that tuning times, and a CPU's tiling."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pycasp.backends.base import Backend, Choice, Hardware, Target
from pycasp.specializers import shapes
from pycasp.specializers.feed import Job, whole_tiles
from pycasp.specializers.gmm import gpu
from pycasp.specializers.gmm.covariance import TYPES
from pycasp.specializers.gmm.mixtures import limits
from pycasp.specializers.gmm.twins import TWINS
from pycasp.specializers.shapes import RegisterBlock, parts_of

VARIANTS = ("fused", "V1", "V2", "V3", "V4")

_EXP_WORK = 32  # The log-sum-exp of one cost, in multiply-adds.
_CHUNK_ELEMENTS, _MAX_CHUNK = 1 << 20, 8192  # What V1 to V4 hold at once.
_UNFUSED_SLOWDOWN = 4
_PANEL_BYTES = 1 << 15
_MAX_FACTORED_FEATURES = 64  # LAPACK factors wider covariances much faster than plain loops do.
_WIDE = 1000  # Stands for the feature count of a library that serves any.
_MIN_TILE_VECTORS = 4  # The widest block.

# A trial is about this many multiply-adds, within these bounds on its rows.
_TRIAL_WORK, MIN_TRIAL_ROWS, _MAX_TRIAL_ROWS = 1 << 31, 1024, 1 << 16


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

    template = "gmm"

    def __str__(self) -> str:
        name = f"V4-B{self.row_parts}" if self.variant == "V4" else self.variant
        return f"{name}, {self.tile_rows}-row tiles, {self.costs} blocks"

    @property
    def twins(self) -> object:
        return TWINS[self.covariance]

    @property
    def launchers(self) -> object:
        cells = self.n_cells, self.n_cells(self.n_features or _WIDE)
        return gpu.Launchers(self.variant, self.itemsize, self.tile_rows, self.row_parts, *cells)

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
        """Whether the library has `steps.h.mako`, and so can do the M-step."""
        return self._rules(target).has_m_step

    def variables(self, target: Hardware) -> Mapping[str, object]:
        tiling = self._rules(target).variables(self.tile_rows, self.costs, self.row_parts)
        return {"covariance": self.covariance, "variant": self.variant, **tiling}

    def n_cells(self, n_features: int) -> int:
        return TYPES[self.covariance].n_cells(n_features)

    def _rules(self, target: Hardware) -> "_CPURules | gpu.Rules":
        return Shape(self.covariance, self.itemsize, self.n_features or _WIDE, 1)._rules(target)


@dataclass(frozen=True)
class Shape:
    """What a choice is made for. Component counts are bucketed, and row counts play no part."""

    covariance: str
    itemsize: int
    n_features: int
    max_components: int

    @classmethod
    def of(cls, covariance: str, itemsize: int, n_features: int, n_components: int) -> "Shape":
        return cls(covariance, itemsize, n_features, shapes.bucket(n_components))

    def __str__(self) -> str:
        precision, components = f"float{8 * self.itemsize}", shapes.bucket_name(self.max_components)
        return f"GMM, {self.covariance}, {precision}, D = {self.n_features}, M = {components}"

    def rule(self, target: Hardware) -> Choice[GMMSpec]:
        """Drawn from timings like those of `benchmarks/variants.py`."""
        if self._rules(target).prefers_v4(self.max_components):
            reason = "by rule: too few components to repay forming the products once for all"
            return Choice(self.spec("V4", target), reason)
        reason = "by rule: its components share their products"
        return Choice(self.spec("fused", target), reason)

    def candidates(self, target: Hardware) -> list[GMMSpec]:
        rules, fused = self._rules(target), self.spec("fused", target)
        tilings = [replace(fused, tile_rows=n, costs=block) for n, block in rules.tilings()]
        variants = [self.spec(variant, target) for variant in ("V1", "V2", "V3", "V4")]
        v4, parts = variants[-1], sorted(rules.row_parts(self.max_components))
        return [*tilings, *variants, *(replace(v4, row_parts=n) for n in parts if n > v4.row_parts)]

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a Shape is four numbers)
    def spec(self, variant: str, target: Hardware) -> GMMSpec:
        """One variant, with the rule's tile sizes."""
        n_features, tiling = shapes.fixed_features(self.n_features), self._rules(target).tiling()
        return GMMSpec(self.covariance, n_features, self.itemsize, variant, *tiling)

    def trial_rows(self, backend: Backend, work: int) -> int:
        """How many rows to time the candidates on, if each row costs so many multiply-adds."""
        n_rows = min(max(_TRIAL_WORK // work, MIN_TRIAL_ROWS), _MAX_TRIAL_ROWS)
        trials_in_a_launch = backend.work_per_launch // _TRIAL_WORK
        return n_rows * self._rules(backend.target).trial_scale(trials_in_a_launch)

    def _rules(self, target: Hardware) -> "_CPURules | gpu.Rules":
        shape = self.covariance, self.itemsize, self.n_features
        return target.dispatch(_CPURules, gpu.Rules, *shape)


@dataclass(frozen=True)
class _CPURules:
    """How a model of this shape is tiled for a CPU. `gpu.Rules` has the same methods."""

    target: Target
    covariance: str
    itemsize: int
    n_features: int

    @property
    def has_m_step(self) -> bool:
        if self.covariance == "full":
            return self.n_features <= _MAX_FACTORED_FEATURES
        return shapes.fixed_features(self.n_features) is not None

    def prefers_v4(self, n_components: int) -> bool:
        return self.covariance == "full" and n_components <= 2 and self.n_features >= 16

    def tiling(self) -> tuple[int, RegisterBlock]:
        """The rule's choice of the rows in a tile, and of the block of costs."""
        return 64, self._blocks()[0]

    def tilings(self) -> list[tuple[int, RegisterBlock]]:
        """Those that tuning times."""
        block, rival = self._blocks()
        low = _MIN_TILE_VECTORS * shapes.lanes(self.target, self.itemsize)
        return [*((n, block) for n in (32, 64, 128) if n >= low), (64, rival)]

    def row_parts(self, n_components: int) -> set[int]:
        """The finer cuts of V4 that tuning times."""
        return {128}

    def trial_scale(self, trials_in_a_launch: int) -> int:
        """How many times the usual number of rows a trial needs."""
        return 1

    def variables(self, tile_rows: int, costs: RegisterBlock, row_parts: int) -> dict[str, object]:
        target, n_cells = self.target, TYPES[self.covariance].n_cells(self.n_features)
        n_features = shapes.fixed_features(self.n_features)
        n_vectors = parts_of(n_cells - 1, shapes.lanes(target, self.itemsize))
        sums, panel_vectors = _panel(n_vectors, target)
        # In cycles for one posterior. Picking rows is bound by loads or by one addition's latency.
        dense, sparse = panel_vectors / 2, max((panel_vectors + 2) / 2, 4) + 1
        overhead = (30 + panel_vectors) / tile_rows
        return {
            "row_parts": row_parts,
            **shapes.row_variables(target, self.itemsize, n_features, tile_rows),
            "costs": costs,
            "limits": limits(self.itemsize) if self.has_m_step else {},
            "sums": sums,
            "panel_vectors": panel_vectors,
            "sparse_percent": max(int(100 * (dense - overhead) / sparse), 0),
        }

    def _blocks(self) -> tuple[RegisterBlock, RegisterBlock]:
        """The rule's block of costs, and a rival. Each leaves registers for what it multiplies."""
        if self.target.vector_registers >= 32:
            return RegisterBlock(6, 4), RegisterBlock(4, 4)
        if self.covariance == "diag":
            return RegisterBlock(2, 4), RegisterBlock(5, 2)
        return RegisterBlock(6, 2), RegisterBlock(4, 2)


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
        return parts_of(needed, panel_vectors) * (panel_vectors / products * step + 2)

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
