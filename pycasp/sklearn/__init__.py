"""scikit-learn's mixtures, k-means and SVMs, on PyCASP's kernels."""

from importlib.util import find_spec

from pycasp.errors import how_to_install

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        f"pycasp.sklearn needs scikit-learn. {how_to_install('sklearn')}", name="sklearn"
    )

from pycasp.sklearn.cluster import KMeans
from pycasp.sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from pycasp.sklearn.svm import SVC, SVR, OneClassSVM

__all__ = ["SVC", "SVR", "BayesianGaussianMixture", "GaussianMixture", "KMeans", "OneClassSVM"]

for _name in __all__:  # Pickles then name the public home, which will not move.
    globals()[_name].__module__ = __name__
