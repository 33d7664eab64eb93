"""How rows go through a network: the rule, and the candidates that tuning times."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pycasp import config
from pycasp.backends.base import Choice, Hardware, Target
from pycasp.backends.compiling import Tuner
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import this_processor
from pycasp.jit.tuning import Records
from pycasp.specializers.network.runtime import Placement
from pycasp.specializers.shapes import parts_of

RUNTIME_BATCH = 2  # Small batches keep every thread busy with few rows.


class Schedule(NamedTuple):
    """Every schedule of a compiled network gives the same bits."""

    batch: int
    width: int | None
    """The vectors of columns that a product takes at once, or None on ONNX Runtime."""

    def __str__(self) -> str:
        engine = f"panels of {self.width} vectors" if self.width else "on ONNX Runtime"
        return f"batches of {self.batch}, {engine}"


@dataclass(frozen=True)
class Problem:
    """What a choice is made for."""

    sha256: str
    row: tuple[int, ...]
    precision: str
    ruled: Schedule
    takes_any_batch: bool

    def __str__(self) -> str:
        return f"Network {self.sha256[:8]} in {self.precision}, rows of {self.row}"

    def rule(self, target: Hardware) -> Choice[Schedule]:
        return Choice(self.ruled, "by rule: as few rows as will share the loads of the weights")

    def candidates(self, target: Hardware) -> list[Schedule]:
        batch, width = self.ruled
        batches = [1, parts_of(batch, 2), 2 * batch, 4 * batch] if self.takes_any_batch else []
        found = [self.ruled, *(Schedule(each, width) for each in batches)]
        return list(dict.fromkeys([*found, Schedule(batch, width and 3)]))


def usual_width(target: Target) -> int:
    """With six rows, that fills three quarters of the registers with sums."""
    return target.vector_registers // 8


@functools.cache
def tuner(cache_dir: Path | None, placement: Placement) -> Tuner:
    """ONNX Runtime needs no back end, so networks have records of their own."""
    return Tuner(Records(Cache(cache_dir), (this_processor(), placement)), Target(0, 0))


def tuned() -> Mapping[str, str]:
    """The winner and why, for each network that has been tuned on this machine."""
    return tuner(config.settings("Network").cache_dir, Placement.configured(None)).tuned()
