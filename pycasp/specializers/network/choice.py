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
from pycasp.specializers.network.runtime import VERSION, Placement

MAX_BATCH = 8
_RULED_BATCH = 2


class Schedule(NamedTuple):
    batch: int
    threads: int
    """Those that share one batch."""
    is_quantized: bool

    def __str__(self) -> str:
        threads = f"{self.threads} threads" if self.threads > 1 else "a thread"
        return f"batches of {self.batch} on {threads}{', 8 bits' * self.is_quantized}"


@dataclass(frozen=True)
class Shape:
    """What a choice is made for."""

    digest: str
    row: tuple[int, ...]
    fixed_batch: int | None
    """If the model takes no other."""
    may_quantize: bool
    threads: int

    def __str__(self) -> str:
        weights = ", which may be quantized" * self.may_quantize
        return f"Network {self.digest[:8]}{weights}, rows of {self.row}"

    def rule(self, target: Hardware) -> Choice[Schedule]:
        schedule = Schedule(self.fixed_batch or _RULED_BATCH, 1, self.may_quantize)
        return Choice(schedule, "by rule: small batches keep every thread busy with few rows")

    def candidates(self, target: Hardware) -> list[Schedule]:
        ruled = self.rule(target).spec
        batches = [self.fixed_batch] if self.fixed_batch else [1, _RULED_BATCH, 4, MAX_BATCH]
        found = [ruled._replace(batch=batch) for batch in batches]
        found += [found[-1]._replace(threads=n) for n in (2, self.threads) if n <= self.threads]
        found += [each._replace(is_quantized=False) for each in (ruled, found[len(batches) - 1])]
        return list(dict.fromkeys(found))


@functools.cache
def tuner(cache_dir: Path | None, placement: Placement) -> Tuner:
    """Networks need no back end, so their records are their own. No choice depends on a target."""
    machine = this_processor(), placement, VERSION
    return Tuner(Records(Cache(cache_dir), machine), Target(0, 0))


def tuned() -> Mapping[str, str]:
    """The winner and why, for each network that has been tuned on this machine."""
    return tuner(config.settings("Network").cache_dir, Placement.configured(None)).tuned()
