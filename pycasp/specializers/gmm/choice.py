"""Which kernels a GMM runs on: the rule, the candidates that tuning times, and its trial."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pycasp.backends.base import Backend, Choice, Hardware, Target
from pycasp.backends.device import GPU
from pycasp.specializers.gmm.covariance import TYPES
from pycasp.specializers.gmm.mixtures import Mixtures
from pycasp.specializers.gmm.passes import Passes
from pycasp.specializers.gmm.records import Parameters
from pycasp.specializers.gmm.spec import GMMSpec
from pycasp.specializers.rows import Rows
from pycasp.specializers.shapes import (
    RegisterBlock,
    bucket,
    bucket_name,
    fixed_features,
    lanes,
    warp_rows,
)

# A trial is about this many multiply-adds, within these bounds on its rows.
_TRIAL_WORK, _MIN_TRIAL_ROWS, _MAX_TRIAL_ROWS = 1 << 31, 1024, 1 << 16

_MIN_TILE_VECTORS = 4  # The widest block.
_ROOMY_SHARED_BYTES, _NARROW_FEATURES = 160 << 10, 40


@dataclass(frozen=True)
class Shape:
    """What a choice is made for. Component counts are bucketed, and row counts play no part."""

    covariance: str
    itemsize: int
    n_features: int
    max_components: int

    @classmethod
    def of(cls, covariance: str, itemsize: int, n_features: int, n_components: int) -> "Shape":
        return cls(covariance, itemsize, n_features, bucket(n_components))

    def __str__(self) -> str:
        precision, components = f"float{8 * self.itemsize}", bucket_name(self.max_components)
        return f"GMM, {self.covariance}, {precision}, D = {self.n_features}, M = {components}"

    def rule(self, target: Hardware) -> Choice[GMMSpec]:
        """Drawn from timings like those of `benchmarks/variants.py`.

        On a GPU, V4 would have only 32 blocks for each component, where the fused sums fill it.
        """
        are_few = self.covariance == "full" and self.max_components <= 2 and self.n_features >= 16
        if are_few and not isinstance(target, GPU):
            reason = "by rule: too few components to repay forming the products once for all"
            return Choice(self.spec("V4", target), reason)
        reason = "by rule: its components share their products"
        return Choice(self.spec("fused", target), reason)

    def candidates(self, target: Hardware) -> list[GMMSpec]:
        fused = self.spec("fused", target)
        if isinstance(target, GPU):
            half = RegisterBlock(fused.costs.height, fused.costs.vectors // 2)
            tilings = [fused, replace(fused, tile_rows=fused.tile_rows // 2, costs=half)]
            parts = [128, max(target.full_grid // self.max_components, 1)]
        else:
            low = _MIN_TILE_VECTORS * lanes(target, self.itemsize)
            tilings = [replace(fused, tile_rows=n) for n in (32, 64, 128) if n >= low]
            tilings.append(replace(fused, costs=self._blocks(target)[1]))
            parts = [128]
        variants = [self.spec(variant, target) for variant in ("V1", "V2", "V3", "V4")]
        finer = {replace(variants[-1], row_parts=n) for n in parts if n > variants[-1].row_parts}
        return [*tilings, *variants, *sorted(finer, key=lambda spec: spec.row_parts)]

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a Shape is four numbers)
    def spec(self, variant: str, target: Hardware) -> GMMSpec:
        """One variant, with the rule's tile sizes."""
        if isinstance(target, GPU):  # A thread's block is so many components by so many rows.
            tile_rows = warp_rows(target, self.itemsize)
            costs = RegisterBlock(self._height(target), tile_rows // target.warp)
        else:
            tile_rows, costs = 64, self._blocks(target)[0]
        n_features = fixed_features(self.n_features)
        return GMMSpec(self.covariance, n_features, self.itemsize, variant, tile_rows, costs)

    def _height(self, gpu: GPU) -> int:
        """The components of a warp. With more, a wide tile is loaded less often."""
        if self.covariance == "full":
            return 1
        has_room = self.itemsize == 4 and gpu.shared_bytes >= _ROOMY_SHARED_BYTES
        return 8 if has_room and self.n_features > _NARROW_FEATURES else 4

    def _blocks(self, target: Target) -> tuple[RegisterBlock, RegisterBlock]:
        """The rule's block of costs, and a rival. Each leaves registers for what it multiplies."""
        if target.vector_registers >= 32:
            return RegisterBlock(6, 4), RegisterBlock(4, 4)
        return (
            (RegisterBlock(2, 4), RegisterBlock(5, 2))
            if self.covariance == "diag"
            else (RegisterBlock(6, 2), RegisterBlock(4, 2))
        )


def choose(
    backend: Backend, mixtures: Mixtures, rows: Rows, variant: str | None, *, may_tune: bool
) -> GMMSpec:
    """The kernels for one mixture on these rows."""
    shape = shape_of(mixtures, rows)
    if variant is not None:
        return shape.spec(variant, backend.target)
    if may_tune and rows.count:
        return backend.best(shape, functools.partial(trial, backend, mixtures, rows))
    return backend.choose(shape).spec


def trial(backend: Backend, mixtures: Mixtures, rows: Rows, spec: GMMSpec) -> Callable[[], object]:
    """An E-step on a sample of the rows, repeated if they are few. It is the same for any spec."""
    D = rows.source.n_features
    n_rows = _TRIAL_WORK // spec.work(mixtures.sizes[0], D)
    n_rows = min(max(n_rows, _MIN_TRIAL_ROWS), _MAX_TRIAL_ROWS)
    if isinstance(backend.target, GPU):  # So few would leave a large card half idle.
        n_rows *= max(backend.work_per_launch // (8 * _TRIAL_WORK), 1)
    x, _ = rows.sample(backend, n_rows, np.random.default_rng(0))
    sample = Rows.check(np.resize(x, (n_rows, D)), D)
    passes = Passes(backend, spec, sample, mixtures.sizes, [n_rows])
    return lambda: passes.first_moments(mixtures)


def made_up(shape: Shape) -> tuple[Mixtures, Rows]:
    """Overlapping clusters and their rows, for tuning a shape before there is any real data."""
    rng, M, D = np.random.default_rng(0), shape.max_components, shape.n_features
    covar = TYPES[shape.covariance].uncorrelated(np.ones(D))
    params = Parameters(np.full(M, 1 / M), rng.normal(0, 4 / D**0.5, (M, D)), np.array([covar] * M))
    mixtures = Mixtures.of(params, 1e-6)
    x = mixtures.draw(_MIN_TRIAL_ROWS * 8, rng).astype(f"f{shape.itemsize}")
    return mixtures, Rows.check(x, D)


def shape_of(mixtures: Mixtures, rows: Rows) -> Shape:
    source = rows.source
    return Shape.of(mixtures.form.name, source.dtype.itemsize, source.n_features, *mixtures.sizes)
