"""Checks on the arguments that components take, and the types that they become."""

import math
import operator
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp.backends.device import DeviceArray
from pycasp.composition.memory import adopt

Doubles = NDArray[np.float64]
Indices = NDArray[np.int64]
Intervals = NDArray[np.int64]
"""(K, 2): the rows [start, stop) of each interval, in the order that they are visited.

A row's *position* is the number of rows that are visited before it.
"""

_Element = TypeVar("_Element", bound=np.generic)


def real_array(name: str, value: ArrayLike) -> NDArray[Any]:
    """`value` as an array of real numbers, of whatever type they have."""
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise ValueError(f"{name} has masked values. Remove or fill them first.")
    adopted = adopt(value)
    value = adopted.read() if isinstance(adopted, DeviceArray) else adopted
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense, rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return array


def whole_number(name: str, value: Any, minimum: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, Real)


def finite_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    minimum: float = -math.inf,
    below: float = math.inf,
) -> float:
    if is_number(value) and above < value < min(below, 1e308) and value >= max(minimum, -1e308):
        return float(value)
    limits = {f"above {above:g}": above, f"{minimum:g} or more": minimum, f"below {below:g}": below}
    wanted = "".join(f", {words}" for words, limit in limits.items() if math.isfinite(limit))
    raise ValueError(f"{name} must be a finite number{wanted}, not {value!r}.")


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_tolerance(tolerance: float) -> None:
    if not (is_number(tolerance) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")


def finite_doubles(name: str, value: ArrayLike) -> NDArray[np.float64]:
    """A model's own copy of some parameters."""
    array = real_array(name, value).astype(np.float64, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array


def not_finite(name: str, row: int, column: int, value: float) -> ValueError:
    return ValueError(
        f"{name} has {'NaN' if np.isnan(value) else 'infinity'} in row {row}, column {column}. "
        "Remove or replace the rows that are not finite, as in X[np.isfinite(X).all(axis=1)]."
    )


def one_weight_each(sample_weight: ArrayLike, n_rows: int) -> NDArray[Any]:
    weights = real_array("sample_weight", sample_weight)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one weight for each of the {n_rows} rows of X, not the shape "
            f"{weights.shape}."
        )
    return weights


def greatest_weight(weights: NDArray[np.float64]) -> float:
    """Raises ValueError unless the weights are finite, none is negative and some are positive."""
    lowest, highest = weights.min(), weights.max()
    if not (lowest >= 0 and highest < np.inf):
        bad = highest if lowest >= 0 else lowest
        raise ValueError(f"sample_weight must be finite and 0 or more, but holds {bad:g}.")
    if highest == 0:
        raise ValueError("sample_weight is 0 for every row. Give some of them a weight.")
    return float(highest)


def read_only(array: NDArray[_Element]) -> NDArray[_Element]:
    view = array.view()
    view.flags.writeable = False
    return view


def as_intervals(value: ArrayLike, n_rows: int) -> Intervals:
    """A user's intervals, checked against the length of X."""
    spans = real_array("intervals", list(value) if isinstance(value, Iterator) else value)
    if spans.size == 0:
        return np.empty((0, 2), np.int64)
    if spans.ndim != 2 or spans.shape[1] != 2 or spans.dtype.kind not in "iu":
        raise ValueError(
            "intervals must be (start, stop) pairs of whole row numbers, such as "
            f"[(0, 100), (250, 300)], not {spans.dtype} values of shape {spans.shape}."
        )
    spans = spans.astype(np.int64, order="C")  # A copy, which cannot change once it is checked.
    bad = (spans[:, 0] < 0) | (spans[:, 0] > spans[:, 1]) | (spans[:, 1] > n_rows)
    if bad.any():
        start, stop = spans[bad.argmax()]
        raise ValueError(
            f"The interval ({start}, {stop}) does not fit X. Each needs "
            f"0 <= start <= stop <= {n_rows}."
        )
    return spans


def row_numbers(intervals: Intervals) -> Indices:
    """The number of each row in the intervals, in order."""
    lengths = intervals[:, 1] - intervals[:, 0]
    offsets = np.repeat(intervals[:, 1] - np.cumsum(lengths), lengths)
    return np.asarray(offsets + np.arange(len(offsets)))
