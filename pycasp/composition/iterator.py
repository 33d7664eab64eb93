"""The Iterator pattern: data that stays on the device across a loop, and a count of copies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.backends import device
from pycasp.backends.device import Transfers
from pycasp.composition.arrays import is_on_device
from pycasp.composition.memory import Resident, checksum, residents


@contextlib.contextmanager
def resident(*arrays: Any) -> Iterator[None]:
    """Inside the block these arrays are read-only, and stay on a device that has room.

    They are checked on entry, on upload and on exit, so that other calls need not check them. If
    one was changed all the same, through an earlier view, that raises ValueError.
    """
    for array in arrays:
        if not (
            is_on_device(array) or (isinstance(array, np.ndarray) and array.dtype.kind in "biuf")
        ):
            raise ValueError(
                f"resident takes arrays of numbers, and was given a {type(array).__name__}. "
                "Convert it with np.asarray, and use the result inside the block."
            )
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(_held(a)) for a in arrays if isinstance(a, np.ndarray)]
        yield
        for each in held:
            each.check()


@contextlib.contextmanager
def transfers() -> Iterator[Transfers]:
    """Count the copies to and from devices that any thread makes inside the block."""
    device.counters.append(counter := Transfers())
    try:
        yield counter
    finally:
        device.counters.remove(counter)


@contextlib.contextmanager
def _held(array: NDArray[Any]) -> Iterator[Resident]:
    token = object()
    residents[token] = Resident(array, checksum(array))
    is_ours_to_lock = array.flags.writeable and _unlock(array)
    if is_ours_to_lock:
        array.flags.writeable = False
    try:
        yield residents[token]
    finally:
        del residents[token]
        if is_ours_to_lock:
            _unlock(array)


def _unlock(array: NDArray[Any]) -> bool:
    """Make it writeable, if NumPy lets us. For a view, its base must be so for that moment."""
    base = array.base
    locked = [base] if isinstance(base, np.ndarray) and not base.flags.writeable else []
    try:
        for each in (*locked, array):
            each.flags.writeable = True
    except ValueError:
        return False
    finally:
        for each in locked:
            each.flags.writeable = False
    return True
