"""Which feature kernels are wanted. Windows, hops and filters are arguments."""

from collections.abc import Mapping
from dataclasses import dataclass

from pycasp.backends.base import Hardware
from pycasp.backends.device import GPU
from pycasp.specializers.features import twins
from pycasp.specializers.shapes import number_variables, shared_budget


@dataclass(frozen=True)
class SpectraSpec:
    n_fft: int
    itemsize: int

    @property
    def template(self) -> str:
        return "spectra"

    @property
    def twins(self) -> object:
        return twins

    @property
    def work(self) -> int:
        """What one frame costs, in float32 multiply-adds. It is bound by loads and stores."""
        return 2 * self.n_fft * self.n_fft.bit_length() * self.itemsize

    def variables(self, target: Hardware) -> Mapping[str, object]:
        variables = number_variables(target, self.itemsize) | {
            "n_fft": self.n_fft,
            "spans": [1 << bits for bits in range(self.n_fft.bit_length() - 2, 1, -2)],
            "pre_emphasis": twins.PRE_EMPHASIS,
            "energy_floor": twins.ENERGY_FLOOR,
        }
        if isinstance(target, GPU):
            room = shared_budget(target) // (self.n_fft * self.itemsize)
            frames = next((n for n in (16, 8, 4, 2) if n < room), 1)
            variables |= {"frames": frames, "in_shared": room > 0}
        return variables


@dataclass(frozen=True)
class TrajectoriesSpec:
    @property
    def template(self) -> str:
        return "trajectories"

    @property
    def twins(self) -> object:
        return twins

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return number_variables(target, 4)
