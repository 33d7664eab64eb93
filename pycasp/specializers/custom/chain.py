"""A program with its arguments, ready to run or to have another program joined on to it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pycasp.specializers.custom.operands import Operands
from pycasp.specializers.custom.program import Builder, Lowered

MAX_INPUTS = 32  # A kernel keeps a tile of each on its stack.


class Chain(NamedTuple):
    lowered: Lowered
    operands: Operands
    backend: str | None

    @classmethod
    def of(cls, lowered: Lowered, given: Mapping[str, Any], backend: str | None) -> "Chain":
        return cls(lowered, Operands.check(given), backend)

    def run(self, launch: Callable[..., Any], *options: object) -> Any:
        return launch(self.operands.backend(self.backend), self.lowered, self.operands, *options)

    def then(
        self, lowered: Lowered, given: Mapping[str, Any], backend: str | None
    ) -> "Chain | None":
        """With a program that is given this chain itself for one parameter.

        None if that would not give what the two give in turn, as when the precision changes.
        """
        mine, slot = self.operands, [value is self for value in given.values()].index(True)
        stand_in = np.broadcast_to(mine.dtype.type(0), mine.shape)
        theirs = Operands.check({k: stand_in if v is self else v for k, v in given.items()})
        arrays = [*mine.arrays, *theirs.arrays[:slot], *theirs.arrays[slot + 1 :]]
        if (theirs.dtype, backend) != (mine.dtype, self.backend) or len(arrays) > MAX_INPUTS:
            return None
        joined = _join(self.lowered, lowered, slot)
        return Chain(joined, Operands(arrays, theirs.shape, mine.dtype), backend)


def _join(first: Lowered, second: Lowered, slot: int) -> Lowered:
    builder, n_first = Builder(), first.program.n_inputs
    n_inputs = n_first + second.program.n_inputs - 1
    inputs = [builder.add("input", detail=k) for k in range(n_inputs)]
    others = inputs[n_first:]
    others.insert(slot, builder.inline(first, inputs[:n_first]))
    return builder.finish(builder.inline(second, others), n_inputs)
