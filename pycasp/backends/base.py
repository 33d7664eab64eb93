"""The seam between models and hardware.

A model describes the kernels that it wants with a spec, uploads its arrays, launches kernels on
the buffers that come back, and downloads the results. It never looks inside a buffer, so the same
code runs whether the device shares the host's memory or has its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Concatenate, Generic, NewType, Protocol, TypeGuard, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp.backends.device import GPU, Arguments, Device, DeviceArray, Result
from pycasp.errors import BackendError

Buffer = NewType("Buffer", object)
"""An array in a device's memory. Only the back end that made it can read it."""


@dataclass(frozen=True)
class Target:
    """What a specializer needs to know about a CPU. `GPU` is the same for a card.

    A specializer never tests which of the two it has. Where one capability decides, it reads the
    attribute of that name, which both have. Where CPUs and GPUs need wholly different rules, it
    writes one for each, the GPU's in its `gpu.py`, and the target calls the one that applies:

        tilings = target.dispatch(_cpu_tilings, gpu.tilings, itemsize)

    A rule takes the target and then the other arguments. Several rules that belong together are
    the methods of a pair of classes, and `dispatch` then makes an instance of the right class.
    """

    vector_bits: int
    vector_registers: int
    integer_products: str | None = None
    """How it multiplies narrow integers: by x86's "vnni", in "pairs" as AVX2 does without that, or
    by Arm's "dotprod"."""

    shares_host_memory: ClassVar[bool] = True
    """Whether NumPy and the kernels can take turns on an array without copying it."""
    reads_any_strides: ClassVar[bool] = True
    """Whether an array is best read as it lies, and not from a row-major copy."""
    has_cheap_branches: ClassVar[bool] = True
    """Whether a thread saves time by skipping work that its neighbours must do."""

    def dispatch(
        self,
        cpu: Callable[Concatenate["Target", Arguments], Result],
        gpu: Callable[Concatenate[GPU, Arguments], object],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        return cpu(self, *arguments, **keywords)

    def vector_variables(self, itemsize: int) -> dict[str, object]:
        """What its templates need in order to declare vectors of numbers of this size."""
        return {"lanes": self.vector_bits // (8 * itemsize), "registers": self.vector_registers}


INTEGER_PRODUCTS = (None, "vnni", "pairs", "dotprod")

Hardware = Target | GPU


class Spec(Hashable, Protocol):
    """A frozen description of one family of kernels, specialized for one problem."""

    @property
    def template(self) -> str:
        """The name of the template, without its folder or endings."""

    @property
    def twins(self) -> object:
        """What holds a NumPy function of the same name and arguments for each kernel."""

    def variables(self, target: Hardware) -> Mapping[str, object]:
        """What the template is rendered with."""


def folder_of(spec: Spec) -> Path | None:
    """A spec from outside PyCASP has a `folder`, with its templates under openmp/ and gpu/."""
    return getattr(spec, "folder", None)


SpecT = TypeVar("SpecT", bound=Hashable)

Trial = Callable[[SpecT], Callable[[], object]]
"""From a candidate to the work that is timed for it."""


@dataclass(frozen=True)
class Choice(Generic[SpecT]):
    spec: SpecT
    reason: str
    seconds: Mapping[str, float] = field(default_factory=dict)
    """Each candidate's time, if they were timed."""


class Problem(Hashable, Protocol[SpecT]):
    """A shape for which several specs would do. Records name it and its specs by their `str`."""

    def rule(self, target: Hardware) -> Choice[SpecT]:
        """The candidate to use without timing any."""

    def candidates(self, target: Hardware) -> Sequence[SpecT]: ...


class Backend(ABC):
    """Holds arrays and runs kernels."""

    name: ClassVar[str]
    target: Hardware
    device: Device | None = None
    """Where its buffers are, if not in the host's memory. Components never ask."""
    threads: int = 1
    """How many slices of rows it works on at once."""
    work_per_launch: int = 1 << 30
    """Float32 multiply-adds: what it does in a tenth of a second or so."""
    steps_per_second: int = 2_000_000
    """About how many short steps a kernel takes in a second, when each must wait for the last."""
    autotune: bool = False
    """Whether to tune a problem that has not been tuned."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Buffer:
        """Make a row-major array available to kernels, which only read it."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Make room for a result. A kernel must write every element."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer:
        """Make room for sums or counts, to which any number of launches add."""

    @abstractmethod
    def download(self, buffer: Buffer) -> NDArray[Any]:
        """Wait for the kernels that write to `buffer`, and return its contents."""

    def result(self, buffer: Buffer) -> NDArray[Any] | DeviceArray:
        """Like `download`, but the result stays on a device, for another component to take."""
        return self.download(buffer)

    def borrow(self, array: NDArray[Any]) -> Buffer | None:
        """A row-major array as room for a result, if kernels can write to the host's memory."""
        return None

    def work_space(self, on_the_host: int) -> int:
        """The bytes that a component may keep for its work, given what it may keep on the host."""
        return on_the_host

    def max_upload(self, on_the_host: int) -> int:
        """The bytes that may be copied for one launch, given how many may be on the host."""
        return min(on_the_host, self.device.capacity // 16) if self.device else on_the_host

    def in_place(self, array: NDArray[Any] | None) -> NDArray[Any] | None:
        """The same array if kernels read it where it lies, or None if they would need a copy."""
        return None if self.device else array

    def place(self, copy_to: Callable[[Device], DeviceArray | None]) -> DeviceArray | None:
        """What `copy_to` puts on this back end's device. A back end without one needs no copy."""
        return copy_to(self.device) if self.device else None

    def holds(self, array: object) -> TypeGuard[DeviceArray]:
        """Whether an array is on this back end's device, and so is a buffer as it is."""
        return isinstance(array, DeviceArray) and array.device is self.device

    @abstractmethod
    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        """Run a kernel, building it first if this is its first use."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts about the device, for people to read."""

    def choose(self, problem: Problem[SpecT]) -> Choice[SpecT]:
        """The spec to use: the winner of any earlier tuning, or else the rule's."""
        return problem.rule(self.target)

    def best(self, problem: Problem[SpecT], trial: Trial[SpecT]) -> SpecT:
        """The spec that `choose` gives, after tuning the problem if `autotune` is set."""
        choice = self.choose(problem)
        if self.autotune and not choice.seconds and len(problem.candidates(self.target)) > 1:
            choice = self.tune(problem, trial)
        return choice.spec

    def tune(self, problem: Problem[SpecT], trial: Trial[SpecT]) -> Choice[SpecT]:
        """Time what `trial` makes of each candidate, and keep the winner."""
        raise BackendError(f"The {self.name} back end compiles nothing, so it has nothing to tune.")

    def tuned(self) -> Mapping[str, str]:
        """The winner and why, for each problem that has been tuned on this device."""
        return {}


class HostBackend(Backend):
    """A back end that computes in the host's memory, and so copies nothing."""

    def upload(self, array: NDArray[Any]) -> Buffer:
        return Buffer(array)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return Buffer(np.empty(shape, dtype))

    def borrow(self, array: NDArray[Any]) -> Buffer:
        return Buffer(array)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer:
        return Buffer(np.zeros(shape, dtype))

    def download(self, buffer: Buffer) -> NDArray[Any]:
        return cast("NDArray[Any]", buffer)
