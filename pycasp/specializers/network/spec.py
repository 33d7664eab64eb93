"""What a compiled network is: a few kernels, and a program that calls them with numbers.

Layers of the same form share a kernel, and lengths are among its arguments. So a deep network
builds as quickly as a shallow one, and another length of input seldom needs another library.
The last two classes have the rule for running it, and the candidates that tuning times.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Choice, Hardware, Target
from pycasp.specializers.network import gpu
from pycasp.specializers.shapes import RegisterBlock, lanes, number_variables, parts_of

Shape = tuple[int, ...]
Number = int | str
"""In a kernel: a constant, or the name of an argument."""

LINE = 64
"""Bytes. A buffer starts on a cache line, and a load may run this far past its end."""

_MAX_HEIGHT = 12  # More rows of sums would gain nothing, and x86 has few registers for addresses.


class Unsupported(Exception):
    """Why a network is left to ONNX Runtime."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        """`is_final` says that tracing whole inputs instead of one row would not help."""
        super().__init__(reason)
        self.is_final = is_final


class Options(NamedTuple):
    """What a model is compiled for."""

    target: Hardware
    precision: str
    width: int
    """How many vectors of columns a product takes at once, unless another number wastes fewer."""
    inputs: tuple[tuple[str, Shape], ...]
    """Each input's name and shape. If the program is to be `row_wise`, the first length is 1."""
    row_wise: bool

    @property
    def cpu(self) -> Target:
        return cast("Target", self.target)

    @property
    def integer_products(self) -> str | None:
        return self.cpu.integer_products if self.precision == "int8" else None

    def block(self, n_columns: int, *, divides: bool = False) -> RegisterBlock:
        """The sums that stay in registers. If it `divides` the columns, no panel is part empty."""
        registers = self.cpu.vector_registers
        n_vectors = parts_of(n_columns, lanes(self.cpu, 4))
        usual = [self.width, *((4, 3, 5, 2) if registers >= 32 else (2,))]
        # A panel of one vector needs a load for each multiplication, so it is only half as fast.
        width = min(usual, key=lambda width: -n_vectors % width)
        width = 1 if n_vectors == 1 or (divides and n_vectors % width) else width
        return RegisterBlock(min((registers - width - 2) // width, _MAX_HEIGHT), width)


def ruled_width(target: Target) -> int:
    """With six rows, it fills three quarters of the registers with sums."""
    return target.vector_registers // 8


class Access(NamedTuple):
    """Where a kernel reads or writes, in bytes, with a stride for each of its loops."""

    base: str
    dtype: str
    offset: Number
    strides: tuple[Number, ...]
    is_aligned: bool = False
    """Whether a GPU's thread can move each of its packs at once."""


class Mirror(NamedTuple):
    """Describes filters that are even or odd, of which only the first halves are packed."""

    last_word: int
    """Where the last word of a run starts, in bytes."""
    is_even: tuple[bool, ...]
    """For each column of a panel."""


class Multiplier(NamedTuple):
    """One instance of the product kernel."""

    dtype: str
    block: RegisterBlock
    mirror: Mirror | None
    row_bytes: int | None
    """From one row to the next, if that is a constant."""


class Product(NamedTuple):
    multiplier: Multiplier
    rows: Access
    weights: Number
    panel_bytes: Number
    runs: Number
    n_runs: Number
    n_steps: Number


class LoopKernel(NamedTuple):
    """The first loop is over samples. The first `n_kept` move the output, and the rest reduce.

    With a product, the last two loops that are kept are over its rows and its columns.
    """

    counts: tuple[Number, ...]
    n_kept: int
    lane_loop: int
    fills_lanes: bool
    out: Access
    reads: tuple[Access, ...]
    value: Any
    """An operator's name and its operands, or an index of `reads`, or "sums", or a Number."""
    reduction: str | None
    product: Product | None
    team: int = 1
    """The threads of a GPU that share a reduction."""


class FusedInput(NamedTuple):
    """An LSTM's products with its inputs, where they are made in its own kernel."""

    peaks: Access
    terms: Number
    product: Product
    state_levels: int
    state_zero: int


class RecurrentKernel(NamedTuple):
    """Its accesses have strides for the sample, the step, the direction and the sequence.

    On a GPU they have one for the unit too.
    """

    counts: tuple[Number, ...]
    n_units: int
    first_reversed: int
    x: Access
    hidden: Access
    cell: Access
    out: Access
    product: Product
    """That of the state."""
    fused: FusedInput | None = None


Kernel = LoopKernel | RecurrentKernel


@dataclass(frozen=True)
class NetworkSpec:
    kernels: tuple[tuple[Kernel, int], ...] = field(compare=False)
    """Each with the count of its arguments."""
    digest: str
    """That of the kernels, which would be slow to hash and compare at each launch."""
    template = "network"
    twins = None  # ONNX Runtime is the twin of the whole network.
    launchers = gpu.Launchers()

    def variables(self, target: Hardware) -> Mapping[str, object]:
        products = getattr(target, "integer_products", None)
        own = {"kernels": self.kernels, "integer_products": products}
        return number_variables(target, 4) | own | {"inline_maths": True}


class Program(NamedTuple):
    """It takes *samples*: rows of a batch if it is `row_wise`, and otherwise whole inputs."""

    spec: NetworkSpec
    calls: NDArray[np.int64]
    """Each stage's kernel, and then its arguments."""
    grids: NDArray[np.int64]
    """For a GPU, a row for each stage: its kernel, where its arguments start, and its `Grid`."""
    constants: bytes
    weights: str
    """The name in the cache of the packed weights, which other shapes of input may share."""
    row_wise: bool
    output_shapes: tuple[Shape, ...]
    """These are one sample's. Its inputs lie one after the other, and so do its outputs."""
    input_offset: int
    output_offset: int
    sample_bytes: int
    """The size of the one buffer that holds all of a sample's activations."""
    work: int
    """For a sample, in multiply-adds or their like."""
    n_stages: int
    width: int
    batch: int
    """How many samples should go through each stage together, by rule."""
    description: str


class Schedule(NamedTuple):
    """How rows go through a network. Every schedule of a compiled network gives the same bits."""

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
    device: str | None = None
    """The name of the back end, if that is a GPU's."""

    def __str__(self) -> str:
        where = f", on {self.device}" if self.device else ""
        return f"Network {self.sha256[:8]} in {self.precision}, rows of {self.row}{where}"

    def rule(self, target: Hardware) -> Choice[Schedule]:
        return Choice(self.ruled, "by rule: as few rows as will share the loads of the weights")

    def candidates(self, target: Hardware) -> list[Schedule]:
        batch, width = self.ruled
        others = [parts_of(batch, 2), 2 * batch] + ([] if self.device else [1, 4 * batch])
        batches = sorted(others) if self.takes_any_batch else []
        found = [self.ruled, *(Schedule(each, width) for each in batches)]
        return list(dict.fromkeys([*found, Schedule(batch, width and 3)]))
