"""Which kernels are wanted for a program, and how their work is cut up."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pycasp.backends.base import Hardware
from pycasp.backends.device import GPU
from pycasp.specializers.custom import ccode
from pycasp.specializers.custom.program import Program
from pycasp.specializers.custom.twins import ElementwiseTwins, StencilTwins
from pycasp.specializers.shapes import WARP, WARPS, number_variables

_WIDEST_LINE = 64


def tile(target: Hardware) -> int:
    """The elements that are worked out at once: by a GPU's block, or in a core's nearest cache."""
    return WARP * WARPS if isinstance(target, GPU) else 1024


@dataclass(frozen=True)
class ElementwiseSpec:
    program: Program
    itemsize: int

    @property
    def template(self) -> str:
        return "elementwise"

    @property
    def twins(self) -> object:
        return ElementwiseTwins(self.program)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return _variables(self.program, self.itemsize, target)


class Line(NamedTuple):
    """Taps that lie near each other in one row of one input, from column `first` to `last`."""

    input: int
    row: int
    first: int
    last: int


@dataclass(frozen=True)
class StencilSpec:
    program: Program
    itemsize: int
    boundary: str

    @property
    def template(self) -> str:
        return "stencil"

    @property
    def twins(self) -> object:
        return StencilTwins(self.program, self.boundary)

    def variables(self, target: Hardware) -> Mapping[str, object]:
        lines: list[Line] = []
        for k, row, column in self.program.taps:
            if lines and lines[-1][:2] == (k, row) and column - lines[-1].first < _WIDEST_LINE:
                lines[-1] = lines[-1]._replace(last=column)
            else:
                lines.append(Line(k, row, column, column))
        _, rows, columns = zip((0, 0, 0), *self.program.taps, strict=True)
        reach = {"UP": -min(rows), "DOWN": max(rows), "LEFT": -min(columns), "RIGHT": max(columns)}
        own = {"boundary": self.boundary, "lines": lines, "reach": reach}
        return _variables(self.program, self.itemsize, target) | own


def _variables(program: Program, itemsize: int, target: Hardware) -> dict[str, object]:
    own = {"program": program, "tile": tile(target)}
    return number_variables(target, itemsize) | ccode.variables(program, itemsize) | own
