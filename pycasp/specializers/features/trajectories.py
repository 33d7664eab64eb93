"""What is done to features along time: warping, and then deltas."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer, Hardware
from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import share_constant
from pycasp.specializers.arguments import is_number, whole_number
from pycasp.specializers.features import twins
from pycasp.specializers.features.gpu import TrajectoryLaunchers
from pycasp.specializers.features.recipe import Recipe
from pycasp.specializers.shapes import number_variables

_SLOPE = np.arange(-2, 3) / 10  # Of the best line through five frames, as in Kaldi and HTK.
_MAX_DELTAS, _MAX_WARP = 3, 6001


@dataclass(frozen=True)
class TrajectoriesSpec:
    @property
    def template(self) -> str:
        return "trajectories"

    @property
    def twins(self) -> object:
        return twins

    @property
    def launchers(self) -> object:
        return TrajectoryLaunchers()

    def variables(self, target: Hardware) -> Mapping[str, object]:
        return number_variables(target, 4)


class Trajectories(NamedTuple):
    deltas: int
    warp_frames: int
    """An odd number, or 0 for no warping."""

    @classmethod
    def check(cls, recipe: Recipe, deltas: int, warp_seconds: float | None) -> "Trajectories":
        if (deltas := whole_number("deltas", deltas, 0)) > _MAX_DELTAS:
            raise ValueError(f"deltas counts orders, from 0 to {_MAX_DELTAS}, and is {deltas}.")
        if warp_seconds is None:
            return cls(deltas, 0)
        step = recipe.hop / recipe.rate
        low, high = 2 * step, (_MAX_WARP - 1) * step
        if not (is_number(warp_seconds) and low <= warp_seconds <= high):
            raise ValueError(
                f"warp_seconds must be None, or from {low:g} to {high:g}, not {warp_seconds!r}. "
                "3 is usual."
            )
        return cls(deltas, 2 * round(float(warp_seconds) / step / 2) + 1)

    def apply(self, backend: Backend, x: NDArray[Any] | DeviceArray) -> NDArray[Any] | DeviceArray:
        (N, D), spec = x.shape, TrajectoriesSpec()
        if N == 0:
            return np.empty((0, D * (1 + self.deltas)), np.float32)
        if not any(self):
            return x
        result = Buffer(x) if isinstance(x, DeviceArray) else backend.upload(x)
        if self.warp_frames:
            table = share_constant(backend, _quantiles(min(self.warp_frames, N)))
            before, result = result, backend.empty((N, D), np.float32)
            backend.launch(spec, "warp_features", before, table, result)
        if self.deltas:
            table = share_constant(backend, _taps(self.deltas))
            before, result = result, backend.empty((N, D * (1 + self.deltas)), np.float32)
            backend.launch(spec, "add_deltas", before, table, result)
        return backend.result(result)


@functools.lru_cache(maxsize=16)
def _quantiles(n_frames: int) -> NDArray[np.float32]:
    """By twice the rank, so that ties share the middle of their ranks. The first is never used."""
    shares = (max(k, 1) / (2 * n_frames) for k in range(2 * n_frames))
    return np.fromiter(map(NormalDist().inv_cdf, shares), np.float32)


@functools.cache
def _taps(deltas: int) -> NDArray[np.float32]:
    """A filter for each order from 0, each the last one's slope."""
    taps = [np.ones(1)]
    for _ in range(deltas):
        taps.append(np.convolve(taps[-1], _SLOPE))
    return np.array([np.pad(each, 2 * (deltas - k)) for k, each in enumerate(taps)], np.float32)
