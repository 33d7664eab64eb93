"""Back ends hold arrays and launch kernels. Nothing here knows a model.

The back end called `x-y` is the class `BACKEND` in `x_y_backend.py`, imported when first chosen.
"""

import functools
import importlib
from dataclasses import replace
from typing import Any, cast

from pycasp import config
from pycasp.backends.base import Backend, HostBackend
from pycasp.backends.device import Device
from pycasp.errors import CompilerError, FallbackWarning, warn

_fallbacks_announced: set[str | None] = set()


def select(component: str, name: str | None = None) -> Backend:
    """The back end for a component: the one named, or else the configured one."""
    settings = config.settings(component)
    return _open(name or settings.backend, settings)


def select_near(device: Device | None, component: str, name: str | None = None) -> Backend:
    """Like `select`, but if the data lies on a device, `auto` chooses that device."""
    if device is None or (name or config.settings(component).backend) != "auto":
        return select(component, name)
    settings = replace(config.settings(component), **{device.setting: device.number})  # type: ignore[arg-type]
    return _open(device.backend_name, settings)


def select_host(component: str, name: str | None = None) -> Backend:
    """Like `select`, for work that stays on the host. A GPU's name then stands for `auto`."""
    name = name or config.settings(component).backend
    is_host = name != "auto" and issubclass(_class(name), HostBackend)
    return select(component, name if is_host else "auto")


def _class(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}_backend").BACKEND


@functools.cache
def _open(name: str, settings: config.Settings) -> Backend:
    if name != "auto":
        return cast("Backend", _class(name)(settings))
    try:
        return _open("openmp", settings)
    except CompilerError as error:
        if settings.compiler not in _fallbacks_announced:
            _fallbacks_announced.add(settings.compiler)
            warn(
                "Using the slower NumPy back end (set PYCASP_BACKEND=numpy to choose it without "
                f"this warning). {error}",
                FallbackWarning,
            )
        return _open("numpy", settings)
