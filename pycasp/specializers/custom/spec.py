"""Which kernels a program runs on: the rule, and the candidates that tuning times."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pycasp.backends.base import Choice, Hardware, Target
from pycasp.specializers.custom import gpu
from pycasp.specializers.custom.program import Program, c_variables
from pycasp.specializers.custom.twins import ElementwiseTwins, StencilTwins
from pycasp.specializers.shapes import number_variables

_MAX_LINE = 64


@dataclass(frozen=True)
class ElementwiseSpec:
    program: Program
    itemsize: int
    tile: int
    """The elements that are worked out at once: by a GPU's block, or in a core's nearest cache."""
    ways: int
    """The vectors that go through the function in step."""
    template = "elementwise"
    launchers = gpu.ElementwiseLaunchers()

    def __str__(self) -> str:
        return f"tiles of {self.tile}, {self.ways} in step"

    @property
    def twins(self) -> object:
        return ElementwiseTwins(self.program)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return _template_variables(self, target) | {"n_ways": self.ways}


@dataclass(frozen=True)
class StencilSpec:
    program: Program
    itemsize: int
    tile: int
    boundary: str
    template = "stencil"

    def __str__(self) -> str:
        return f"tiles of {self.tile}"

    @property
    def twins(self) -> object:
        return StencilTwins(self.program, self.boundary)

    @property
    def launchers(self) -> object:
        return gpu.StencilLaunchers(self.program)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        reach = {side.upper(): distance for side, distance in self.program.reach._asdict().items()}
        shared = _template_variables(self, target) | {"boundary": self.boundary, "reach": reach}
        return shared | target.dispatch(_cpu_staging, gpu.staging, self.program, self.itemsize)


FunctionSpec = ElementwiseSpec | StencilSpec


def _template_variables(spec: FunctionSpec, target: Hardware) -> dict[str, object]:
    program, itemsize = spec.program, spec.itemsize
    facts = "n_inputs", "n_calls", "plain_inputs", "cost"
    own = {name: getattr(program, name) for name in facts} | {"tile": spec.tile}
    return number_variables(target, itemsize) | c_variables(program, itemsize) | own


@dataclass(frozen=True)
class Shape:
    """What a choice is made for. Functions of one kind share a name, and so share their tuning."""

    program: Program
    itemsize: int
    boundary: str | None = None
    """None unless it is a stencil."""

    def __str__(self) -> str:
        kind = "with" if self.program.n_calls else "without"
        name = "Stencils" if self.boundary else "Elementwise functions"
        return f"{name}, float{8 * self.itemsize}, {kind} math functions"

    def rule(self, target: Hardware) -> Choice[FunctionSpec]:
        return Choice(self.candidates(target)[0], "by rule: a tile fits in the nearest cache")

    def candidates(self, target: Hardware) -> list[FunctionSpec]:
        program, itemsize = self.program, self.itemsize
        tiles, ways = target.dispatch(_cpu_tilings, gpu.tilings, program)
        if self.boundary:
            return [StencilSpec(program, itemsize, tile, self.boundary) for tile in tiles]
        return [ElementwiseSpec(program, itemsize, tile, n) for tile in tiles for n in ways]


def _cpu_tilings(target: Target, program: Program) -> tuple[list[int], list[int]]:
    """The candidates for `tile` and for `ways`, with the rule's choice first."""
    # A math function is one long chain of latencies, which other vectors in step can hide.
    ways = [n for n in (4, 2, 1) if 8 * n <= target.vector_registers] if program.n_calls else [1]
    return [1024, 256, 2048], ways


class _Line(NamedTuple):
    """Taps that lie near each other in one row of one input, from column `first` to `last`."""

    input: int
    row: int
    first: int
    last: int


def _cpu_staging(target: Target, program: Program, itemsize: int) -> dict[str, object]:
    """How the stencil's template reads the taps."""
    lines: list[_Line] = []
    for k, row, column in program.taps:
        if lines and lines[-1][:2] == (k, row) and column - lines[-1].first < _MAX_LINE:
            lines[-1] = lines[-1]._replace(last=column)
        else:
            lines.append(_Line(k, row, column, column))
    return {"lines": lines}
