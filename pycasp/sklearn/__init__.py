"""scikit-learn's GaussianMixture and SVC, on PyCASP's kernels."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        'pycasp.sklearn needs scikit-learn. In your clone of PyCASP, run: pip install ".[sklearn]"',
        name="sklearn",
    )

from pycasp.sklearn.mixture import GaussianMixture
from pycasp.sklearn.svm import SVC

__all__ = ["SVC", "GaussianMixture"]

# Pickles then name the public home, which will not move.
GaussianMixture.__module__ = SVC.__module__ = __name__
