"""Back ends hold arrays and launch kernels. Nothing here knows a model."""

import functools
from dataclasses import replace

from pycasp import config
from pycasp.backends.base import Backend
from pycasp.backends.device import Device
from pycasp.backends.numpy import NumPyBackend
from pycasp.errors import CompilerError, FallbackWarning, warn

_fallbacks_announced: set[str | None] = set()


def select(component: str, name: str | None = None) -> Backend:
    """The back end for a component: the one named, or else the configured one."""
    settings = config.settings(component)
    return _open(name or settings.backend, settings)


def select_near(device: Device | None, component: str, name: str | None = None) -> Backend:
    """The same, for data that lies on a device or else on the host. There, `auto` follows it."""
    if device is None or (name or config.settings(component).backend) != "auto":
        return select(component, name)
    settings = replace(config.settings(component), cuda_device_id=device.number)
    return _open(device.backend_name, settings)


def select_host(component: str, name: str | None = None) -> Backend:
    """The same, for work that stays on the host. A GPU's name then stands for `auto`."""
    name = name or config.settings(component).backend
    return select(component, "auto" if name in ("cuda", "cuda-sim") else name)


@functools.cache
def _open(name: str, settings: config.Settings) -> Backend:
    if name == "numpy":
        return NumPyBackend(settings)
    if name == "openmp":
        from pycasp.backends.openmp import OpenMPBackend  # Brings in Mako and cffi.

        return OpenMPBackend(settings)
    if name in ("cuda", "cuda-sim"):
        from pycasp.backends.cuda import CUDABackend, SimulatedBackend

        return CUDABackend(settings) if name == "cuda" else SimulatedBackend(settings)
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
