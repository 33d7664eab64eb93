"""Moving a long fit to an NVIDIA card, which `auto` does where that repays opening the card.

The choice depends on the problem and the machine, and not on what has run before, so a fit repeats.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from pycasp import backends, config
from pycasp.backends.device import Device, DeviceFullError
from pycasp.backends.threads import available_cores
from pycasp.composition.arrays import is_finite
from pycasp.errors import BackendError, FallbackWarning, warn
from pycasp.specializers.rows import Rows
from pycasp.specializers.sources import OnDevice

_Result = TypeVar("_Result")

# In float32 multiply-adds. Sixteen cores take over a second for this, and a card opens in half one.
MIN_WORK = 1 << 40
_MIN_WORK_FOR_A_BYTE = 200  # With less, the upload would be much of the time.
_USUAL_STEPS = 20  # A fit that may take more often settles by then.


def fit_where_it_pays(
    fit: Callable[[Rows], _Result],
    rows: Rows,
    component: str,
    backend: str | None,
    work_of_a_row: int,
    max_steps: int,
) -> _Result:
    """`fit` of these rows, or of a copy on the card, which `auto` then follows.

    A step takes `work_of_a_row` multiply-adds for each row. `fit` must change nothing if it fails.
    """
    source, settings = rows.source, config.settings(component)
    itemsize = source.dtype.itemsize
    work = rows.count * work_of_a_row * min(max_steps, _USUAL_STEPS) * itemsize // 4
    least = max(MIN_WORK, _MIN_WORK_FOR_A_BYTE * source.n_rows * source.n_features * itemsize)
    if work < least or source.device is not None or (backend or settings.backend) != "auto":
        return fit(rows)
    card = usable_card(settings.cuda_device_id)
    if card is None or not _outruns_the_host(card, itemsize):
        return fit(rows)
    try:
        if moved := _moved(rows, card, component):
            return fit(moved)
    except DeviceFullError:
        _say_once(f"The GPU ({card.name}) has no room for it.")
    except BackendError as error:
        _say_once(str(error))
    finally:
        moved = None  # The card was not asked for, so nothing is left on it.
        with contextlib.suppress(BackendError):
            card.release()
    return fit(rows)


@functools.cache
def usable_card(number: int) -> Device | None:
    """None without CuPy, a driver or a card, as on most machines."""
    from pycasp.backends.cuda_backend import card

    try:
        return card(number)
    except BackendError:
        return None


def _outruns_the_host(card: Device, itemsize: int) -> bool:
    """A multiprocessor is about as fast as a core, whose float64 has half the speed of float32."""
    slowdown = card.float64_slowdown / 2 if itemsize == 8 else 1
    return card.target.multiprocessors / slowdown >= available_cores()


def _moved(rows: Rows, card: Device, component: str) -> Rows | None:
    """None if they have a bad value, which the host will explain."""
    backend, copy = backends.select_near(card, component, "auto"), rows.source.copy_to(card)
    return replace(rows, source=OnDevice(copy, None)) if is_finite(backend, copy) else None


@functools.cache
def _say_once(cause: str) -> None:
    warn(
        "A fit that would be quicker on the GPU is running on the CPU (set PYCASP_BACKEND=openmp "
        f"to choose that without this warning). {cause}",
        FallbackWarning,
    )
