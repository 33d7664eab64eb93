"""The back end that needs no compiler: it runs each kernel's NumPy twin."""

import numpy as np

from pycasp.backends.base import Buffer, HostBackend, Spec, Target
from pycasp.backends.threads import available_cores, blas_threads
from pycasp.config import Settings


class NumPyBackend(HostBackend):
    name = "numpy"
    target = Target(128, 16)  # Any would do, as twins have no tiles.
    steps_per_second = 40_000

    def __init__(self, settings: Settings) -> None:
        self._threads = settings.threads or available_cores()

    def launch(self, spec: Spec, kernel: str, *arguments: Buffer | int | float) -> None:
        # C overflows silently and its callers check the results. So it is with the twins.
        with np.errstate(all="ignore"), blas_threads(self._threads):
            getattr(spec.twins, kernel)(*arguments)

    def describe(self) -> dict[str, str]:
        return {"threads": str(self._threads), "NumPy": np.__version__}


BACKEND = NumPyBackend
