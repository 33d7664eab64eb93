"""Checks on the arguments that components take."""

import operator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def real_array(name: str, value: ArrayLike) -> NDArray[Any]:
    """`value` as an array of real numbers, of whatever type they have."""
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise ValueError(f"{name} has masked values. Remove or fill them first.")
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense, rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return array


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, Real)


def check_tolerance(tolerance: float) -> None:
    if not (is_number(tolerance) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")


def finite_doubles(name: str, value: ArrayLike) -> NDArray[np.float64]:
    """A model's own copy of some parameters."""
    array = real_array(name, value).astype(np.float64, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array


def read_only(array: NDArray[np.float64]) -> NDArray[np.float64]:
    view = array.view()
    view.flags.writeable = False
    return view
