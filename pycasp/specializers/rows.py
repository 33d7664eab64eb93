"""The one type that checks a user's data, and cuts it into pieces that a kernel can take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pycasp.backends.base import Backend
from pycasp.backends.device import DeviceArray
from pycasp.composition import arrays, memory
from pycasp.specializers import intervals as spans
from pycasp.specializers.arguments import greatest_weight, not_finite, one_weight_each
from pycasp.specializers.intervals import Intervals
from pycasp.specializers.sources import Collection, Data, Matrix, Source, open_source

_CHECKED_AT_ONCE = 1 << 17  # Elements; few enough to stay in the cache.


class Piece(NamedTuple):
    """The rows at the positions `place`, which are those in the `intervals` of `x`."""

    place: slice
    x: Matrix | DeviceArray
    intervals: Intervals


@dataclass(frozen=True)
class Rows:
    """Some rows of a source, and their weights.

    Values are checked as each piece is handed out, so work on a huge file starts at once.
    """

    source: Source
    intervals: Intervals
    count: int
    weights: Matrix | None = None
    """By position, and scaled to a mean of 1, which any precision can hold. None is all 1."""
    mean_weight: float = 1.0

    @classmethod
    def check(
        cls,
        data: Data,
        n_features: int | None,
        intervals: ArrayLike | EllipsisType = ...,
        sample_weight: ArrayLike | None = None,
    ) -> "Rows":
        """All the rows of `data`, or those in `intervals`. Raises ValueError for bad input."""
        source = open_source(data, n_features)
        rows = cls(source, spans.first_rows(source.n_rows), source.n_rows)
        if intervals is not ...:
            rows = rows.within(spans.as_intervals(intervals, source.n_rows))
        return rows if sample_weight is None else rows._weighted(sample_weight)

    def within(self, intervals: Intervals) -> "Rows":
        """Other rows of the same source, without weights."""
        if isinstance(self.source, Collection):
            raise ValueError("Intervals need X as one array. Join its parts, or leave some out.")
        return Rows(self.source, intervals, spans.count_rows(intervals))

    def stay_whole(self, backend: Backend) -> bool:
        """Whether kernels can read them all from one array, and not from a copy of each piece."""
        return (self.source.on(backend) if backend.device else self.source.whole) is not None

    def pieces(self, backend: Backend, edges: Sequence[int]) -> Iterator[Piece]:
        """The rows between each two edges, from 0 to the count. Raises ValueError unless finite."""
        parts = [(slice(0, self.count), self.intervals)]
        if len(edges) != 2:
            parts = list(spans.cut(self.intervals, edges))
        if (placed := self.source.on(backend)) is not None:
            if not arrays.is_finite(backend, placed):  # It may be a row that is left out.
                self._check_in_parts(self.intervals)
            yield from (Piece(place, placed, intervals) for place, intervals in parts)
            return
        if backend.device is None and (whole := self.source.whole) is not None:
            for place, intervals in parts:
                self._check_in_place(whole, intervals, place.stop - place.start)
                yield Piece(place, whole, intervals)
            return
        copies = self.source.read(intervals for _, intervals in parts)
        for (place, intervals), x in zip(parts, copies, strict=True):
            self._check(x, intervals)
            yield Piece(place, x, spans.first_rows(len(x)))

    def check_any(self) -> None:
        if self.count == 0:
            raise ValueError("There are no rows to train on. Pass at least one.")

    def check_result(self, finite: object) -> None:
        """Raise, unless something that was computed from these rows is finite."""
        if not finite:
            dtype = self.source.dtype
            advice = ", or pass it as float64" if dtype == np.float32 else ""
            raise ValueError(
                f"X lies so far from the model that its squared distances overflow {dtype}. "
                f"Look for huge values in X, scale it down{advice}."
            )

    def sample(
        self, backend: Backend, max_rows: int, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        """Up to `max_rows` of the rows that have any weight, in order, and their weights.

        If the rows are on the back end's device, then so is the sample, without an upload.
        """
        source = self.source
        n = self.count if self.weights is None else int(np.count_nonzero(self.weights))
        positions = (
            np.arange(n) if n <= max_rows else np.sort(rng.choice(n, max_rows, replace=False))
        )
        weights = np.ones(len(positions), source.dtype)
        if self.weights is not None:
            positions = np.flatnonzero(self.weights)[positions]
            weights = self.weights[positions]
        chosen = spans.rows_at(self.intervals, positions)
        placed = source.on(backend)
        copy = None if placed is None else arrays.take(backend, placed, chosen[:, 0])
        if copy is not None and source.device is not None:
            x = copy.read()
        else:
            x = next(source.read([chosen])) if source.whole is None else source.whole[chosen[:, 0]]
        self._check(x, chosen)
        if copy is not None:
            copy.is_finite = True
            memory.remember(x, copy)
        return x, weights

    def _weighted(self, sample_weight: ArrayLike) -> "Rows":
        given = one_weight_each(sample_weight, self.source.n_rows)
        if self.count == 0:
            return self
        weights = spans.gather(given, self.intervals).astype(np.float64)
        max_rows = greatest_weight(weights)
        weights /= max_rows
        mean = weights.mean()
        weights /= mean
        return replace(
            self, weights=weights.astype(self.source.dtype), mean_weight=float(mean * max_rows)
        )

    def _check_in_parts(self, intervals: Intervals) -> None:
        max_rows = _CHECKED_AT_ONCE // self.source.n_features + 1
        parts = [part for _, part in spans.split(intervals, max_rows)]
        for part, x in zip(parts, self.source.read(parts), strict=True):
            self._check(x, part)

    def _check_in_place(self, x: Matrix, intervals: Intervals, count: int) -> None:
        # Looking at some rows between the intervals is quicker than gathering them.
        span = x[intervals[:, 0].min() : intervals[:, 1].max()]
        if len(span) > 4 * count or not _is_finite(span):
            self._check_in_parts(intervals)

    def _check(self, x: Matrix, intervals: Intervals) -> None:
        """`x` holds the rows of these intervals, and no others."""
        if not _is_finite(x):
            position, column = np.argwhere(~np.isfinite(x))[0]
            name, row = self.source.locate(spans.row_numbers(intervals)[position])
            raise not_finite(name, row, column, x[position, column])


def _is_finite(x: Matrix) -> bool:
    step = _CHECKED_AT_ONCE // x.shape[1] + 1
    return all(np.isfinite(x[start : start + step]).all() for start in range(0, len(x), step))
