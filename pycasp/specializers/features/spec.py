"""The settings of a short-time analysis, the tables that its kernel takes, and the specs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Choice, Hardware, Target
from pycasp.specializers.arguments import Doubles, is_number, one_of, whole_number
from pycasp.specializers.features import gpu, twins
from pycasp.specializers.shapes import PlainSpec, lanes, number_variables

_MIN_HZ = 20.0
_MIN_CEPSTRAL_FILTERS = 24
_MIN_WINDOW = 16  # Samples. The kernels load a frame by whole vectors.

# All are symmetric, as in Kaldi.
_TAPERS: dict[str, Callable[[int], NDArray[Any]]] = {
    "hann": np.hanning,
    "hamming": np.hamming,
    "povey": lambda length: np.hanning(length) ** 0.85,
}


@dataclass(frozen=True, eq=False)
class Tables:
    arrays: tuple[NDArray[Any], ...]
    """taper, twiddles, order, starts, bins, gains and dct, as `fft.h.mako` describes them."""


@dataclass(frozen=True)
class Analysis:
    """Without filters it gives power spectra, and with filters but no orders, their logarithms."""

    rate: int
    window: int
    hop: int
    taper: str
    n_filters: int = 0
    scale: str = "mel"
    """The scale on which the filters are of equal width: "mel" or "linear"."""
    orders: range = range(0)
    """The orders of the cepstral coefficients."""

    @classmethod
    def check(cls, rate: int, window_seconds: float, hop_seconds: float, taper: str) -> "Analysis":
        window = _length("window_seconds", window_seconds, rate, _MIN_WINDOW)
        hop = _length("hop_seconds", hop_seconds, rate, 1)
        return cls(rate, window, hop, one_of("window", taper, list(_TAPERS)))

    def with_filters(self, n_filters: int) -> "Analysis":
        return replace(self, n_filters=whole_number("n_filters", n_filters, 1))

    def with_cepstra(self, scale: str, n_coefficients: int, include_c0: bool) -> "Analysis":
        first = int(not include_c0)
        orders = range(first, first + whole_number("n_coefficients", n_coefficients, 1))
        n_filters = max(_MIN_CEPSTRAL_FILTERS, orders.stop)
        return replace(self, n_filters=n_filters, scale=scale, orders=orders)

    @property
    def n_fft(self) -> int:
        return 1 << (self.window - 1).bit_length()

    @property
    def n_columns(self) -> int:
        return len(self.orders) or self.n_filters or self.n_fft // 2 + 1

    @functools.lru_cache(maxsize=16)  # noqa: B019 (an Analysis is a few numbers)
    def tables(self, dtype: np.dtype[Any]) -> Tables:
        """Raises ValueError if a filter would be empty."""
        half = self.n_fft // 2
        starts, bins, gains = self._filters(min(self.n_filters, half))
        if self.n_filters > half or not np.diff(starts).all():
            raise ValueError(
                f"A window of {self.window} samples is too short to fill {self.n_filters} "
                f"{self.scale} filters. Raise window_seconds, or lower "
                f"{'n_coefficients' if self.orders else 'n_filters'}."
            )
        angles = np.arange(self.n_fft) * (-2 * np.pi / self.n_fft)
        twiddles = np.column_stack([np.cos(angles), np.sin(angles)])
        order = np.zeros(1, np.int64)
        while len(order) < half:
            order = np.concatenate([2 * order, 2 * order + 1])
        dct = _dct(self.n_filters, np.array(self.orders))
        reals = _TAPERS[self.taper](self.window), twiddles, gains, dct
        taper, twiddles, gains, dct = (table.astype(dtype) for table in reals)
        return Tables((taper, twiddles, order, starts, bins, gains, dct))

    def _filters(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64], Doubles]:
        """Triangles up to half the rate, as the starts, bins and gains of a CSR matrix."""
        hertz = np.append([_MIN_HZ], np.fft.rfftfreq(self.n_fft, 1 / self.rate))
        scaled = np.log1p(hertz / 700) if self.scale == "mel" else hertz
        places = (scaled[1:-1] - scaled[0]) / (scaled[-1] - scaled[0]) * (count + 1)
        # Filter f rises from the place f to f + 1, and falls to f + 2.
        firsts = places.searchsorted(np.arange(count), "right")
        lengths = places.searchsorted(np.arange(count) + 2) - firsts
        starts, filters = np.append([0], lengths.cumsum()), np.arange(count).repeat(lengths)
        bins = np.arange(starts[-1]) + (firsts - starts[:-1])[filters]
        return starts, bins, 1 - np.abs(places[bins] - filters - 1)


def _length(name: str, seconds: float, rate: int, minimum: int) -> int:
    if not (is_number(seconds) and minimum <= seconds * rate and seconds <= 10):
        raise ValueError(f"{name} must be from {minimum / rate:g} to 10 seconds, not {seconds!r}.")
    return round(float(seconds) * rate)


def _dct(n_filters: int, orders: NDArray[np.int64]) -> Doubles:
    """(filters, orders): columns of the orthonormal DCT-II."""
    angles = np.outer(np.arange(n_filters) + 0.5, orders) * np.pi / n_filters
    return np.asarray(np.cos(angles) * np.sqrt(np.where(orders == 0, 1, 2) / n_filters))


@dataclass(frozen=True)
class SpectraSpec:
    n_fft: int
    itemsize: int
    frames: int
    """How many are transformed together: by the lanes of a vector, or by a GPU's block."""
    share: int = 256
    """How many frames a thread takes at a time."""

    template, twins = "spectra", twins

    def __str__(self) -> str:
        return f"{self.frames} frames at once, in shares of {self.share}"

    @property
    def launchers(self) -> object:
        return gpu.SpectraLaunchers(self.n_fft, self.frames)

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
        shape = self.n_fft, self.itemsize, self.frames, self.share
        return variables | target.dispatch(_cpu_variables, gpu.variables, *shape)


@dataclass(frozen=True)
class Shape:
    """What a choice is made for."""

    n_fft: int
    itemsize: int

    def __str__(self) -> str:
        return f"Features, float{8 * self.itemsize}, transforms of {self.n_fft} samples"

    def rule(self, target: Hardware) -> Choice[SpectraSpec]:
        reason = "by rule: as many frames at once as there is room for"
        return Choice(self.candidates(target)[0], reason)

    def candidates(self, target: Hardware) -> list[SpectraSpec]:
        """Fewer frames can be faster, if they then fit in the nearest cache."""
        tilings = target.dispatch(_cpu_tilings, gpu.tilings, self.n_fft, self.itemsize)
        return [SpectraSpec(self.n_fft, self.itemsize, *tiling) for tiling in tilings]


def _cpu_tilings(target: Target, n_fft: int, itemsize: int) -> list[tuple[int, int]]:
    """Pairs of a spec's `frames` and `share`, with the rule's choice first."""
    widths = [n for n in (16, 8, 4, 2) if 16 // itemsize <= n <= lanes(target, itemsize)]
    return [(n, k * n) for n in widths for k in (16, 4)]


def _cpu_variables(
    target: Target, n_fft: int, itemsize: int, frames: int, share: int
) -> dict[str, object]:
    return {"lanes": frames, "share": share}


TRAJECTORIES = PlainSpec("trajectories", twins, itemsize=4, launchers=gpu.TrajectoryLaunchers())
"""The kernels that warp features and add their deltas."""
