"""The settings of a cepstral analysis, and the tables that its kernels take."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.specializers.arguments import Doubles, is_number, whole_number

_LOWEST_HZ = 20.0
_FEWEST_FILTERS = 24


@dataclass(frozen=True, eq=False)
class Tables:
    arrays: tuple[NDArray[Any], ...]
    """taper, turns, order, starts, bins, gains and dct, as `fft.h.mako` describes them."""


@dataclass(frozen=True)
class Recipe:
    scale: str
    """On which the filters are of equal width: "mel" or "linear"."""
    rate: int
    window: int
    hop: int
    first_order: int
    n_coefficients: int

    @classmethod
    def check(
        cls,
        scale: str,
        rate: int,
        n_coefficients: int,
        window_seconds: float,
        hop_seconds: float,
        include_c0: bool,
    ) -> "Recipe":
        window = _length("window_seconds", window_seconds, rate, 2)
        hop = _length("hop_seconds", hop_seconds, rate, 1)
        count = whole_number("n_coefficients", n_coefficients, 1)
        return cls(scale, rate, window, hop, int(not include_c0), count)

    @property
    def n_fft(self) -> int:
        return 1 << (self.window - 1).bit_length()

    @functools.lru_cache(maxsize=16)  # noqa: B019 (a Recipe is a few numbers)
    def tables(self, dtype: np.dtype[Any]) -> Tables:
        """Raises ValueError if a filter would be empty."""
        orders = range(self.first_order, self.first_order + self.n_coefficients)
        n_filters, half = max(_FEWEST_FILTERS, orders.stop), self.n_fft // 2
        starts, bins, gains = self._filters(min(n_filters, half))
        if n_filters > half or not np.diff(starts).all():
            raise ValueError(
                f"A window of {self.window} samples is too short to fill {n_filters} {self.scale} "
                "filters. Raise window_seconds, or lower n_coefficients."
            )
        angles = np.arange(self.n_fft) * (-2 * np.pi / self.n_fft)
        turns = np.column_stack([np.cos(angles), np.sin(angles)])
        order = np.zeros(1, np.int64)
        while len(order) < half:
            order = np.concatenate([2 * order, 2 * order + 1])
        reals = np.hamming(self.window), turns, gains, _dct(n_filters, np.array(orders))
        taper, turns, gains, dct = (table.astype(dtype) for table in reals)
        return Tables((taper, turns, order, starts, bins, gains, dct))

    def _filters(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64], Doubles]:
        """Triangles up to half the rate, as the starts, bins and gains of a CSR matrix."""
        hertz = np.append(_LOWEST_HZ, np.fft.rfftfreq(self.n_fft, 1 / self.rate))
        scaled = np.log1p(hertz / 700) if self.scale == "mel" else hertz
        places = (scaled[1:-1] - scaled[0]) / (scaled[-1] - scaled[0]) * (count + 1)
        # Filter f rises from the place f to f + 1, and falls to f + 2.
        firsts = places.searchsorted(np.arange(count), "right")
        lengths = places.searchsorted(np.arange(count) + 2) - firsts
        starts, filters = np.append(0, lengths.cumsum()), np.arange(count).repeat(lengths)
        bins = np.arange(starts[-1]) + (firsts - starts[:-1])[filters]
        return starts, bins, 1 - np.abs(places[bins] - filters - 1)


def _length(name: str, seconds: float, rate: int, least: int) -> int:
    if not (is_number(seconds) and least <= seconds * rate and seconds <= 10):
        raise ValueError(f"{name} must be from {least / rate:g} to 10 seconds, not {seconds!r}.")
    return round(float(seconds) * rate)


def _dct(n_filters: int, orders: NDArray[np.int64]) -> Doubles:
    """(filters, orders): columns of the orthonormal DCT-II."""
    angles = np.outer(np.arange(n_filters) + 0.5, orders) * (np.pi / n_filters)
    return np.asarray(np.cos(angles) * np.sqrt(np.where(orders == 0, 1, 2) / n_filters))
