"""Which Viterbi kernels are wanted. Every count is an argument, so one library serves all."""

from collections.abc import Mapping
from dataclasses import dataclass

from pycasp.backends.base import Hardware
from pycasp.specializers.hmm import twins
from pycasp.specializers.shapes import number_variables


@dataclass(frozen=True)
class ViterbiSpec:
    @property
    def template(self) -> str:
        return "viterbi"

    @property
    def twins(self) -> object:
        return twins

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return number_variables(target, 8)
