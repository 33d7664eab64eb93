"""The way into the JIT, for the command line and for authors of specializers.

Nothing here is stable: any name may change in any release.
"""

import platform
from typing import TYPE_CHECKING, Any

import numpy as np

import pycasp
from pycasp import backends
from pycasp.backends.base import Backend, Buffer, Choice, Hardware, Spec, Target
from pycasp.backends.device import GPU, NoFloat64Error
from pycasp.config import backend_name, settings
from pycasp.jit.cache import Cache
from pycasp.specializers.shapes import number_variables

if TYPE_CHECKING:  # Every command imports this module, and most have no use for the GMM.
    from pycasp.specializers.gmm.spec import Shape
    from pycasp.specializers.trials import Tuned

__all__ = [
    "GPU",
    "Backend",
    "Buffer",
    "Choice",
    "Hardware",
    "NoFloat64Error",
    "Spec",
    "Target",
    "backend",
    "backend_name",
    "cache",
    "choices",
    "describe",
    "gmm_shape",
    "number_variables",
    "settings",
    "tune",
    "tune_network",
]


def backend(name: str | None = None) -> Backend:
    """What a new specializer runs on: the back end named, or else the one configured for Custom."""
    return backends.select("Custom", None if name is None else backend_name(name))


def describe() -> dict[str, str]:
    """What PyCASP would run on if it were called now, as facts for people to read."""
    backend = backends.select("GMM")
    in_force = settings("GMM")
    return {
        "PyCASP": pycasp.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "configuration": ", ".join(map(str, in_force.files)) or "none",
        "back end": backend.name + (" (chosen by auto)" if in_force.backend == "auto" else ""),
        **backend.describe(),
        "autotune": "on" if backend.autotune else "off",
    }


def cache() -> Cache:
    return Cache(settings().cache_dir)


def gmm_shape(cvtype: str, dtype: str, n_features: int, n_components: int) -> "Shape":
    from pycasp.specializers.gmm.spec import Shape

    return Shape.of(cvtype, np.dtype(dtype).itemsize, n_features, n_components)


def choices(shapes: list["Shape"]) -> dict[str, str]:
    """The kernels that these shapes and all the tuned ones would run on, and why."""
    from pycasp.specializers.network.model import tuned as tuned_networks

    backend = backends.select("GMM")
    chosen = {str(shape): backend.choose(shape) for shape in shapes if backend.name != "numpy"}
    ruled = {name: f"{c.spec} ({c.reason})" for name, c in chosen.items()}
    return {**backend.tuned(), **tuned_networks(), **ruled}


def tune(component: str, **sizes: Any) -> "Tuned":
    """Time the candidates on made-up data, and keep each winner in place of any earlier one.

    `specializers/trials.py` names the components and the sizes.
    """
    from pycasp.specializers import trials

    return trials.TUNERS[component](trials.Sizes(**sizes))


def tune_network(network: "pycasp.Network", row: tuple[int, ...]) -> "Tuned":
    """Tune a network's `map_rows` for rows of this shape."""
    problem = network._problem(row, network._precision)
    yield str(problem), network._tune(problem)
