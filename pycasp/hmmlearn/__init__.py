"""hmmlearn's HMMs with Gaussian emissions, on PyCASP's kernels."""

from importlib.util import find_spec

from pycasp.errors import how_to_install

if find_spec("hmmlearn") is None:
    raise ModuleNotFoundError(
        f"pycasp.hmmlearn needs hmmlearn. {how_to_install('hmmlearn')}", name="hmmlearn"
    )

from pycasp.hmmlearn.hmm import GMMHMM, GaussianHMM

__all__ = ["GMMHMM", "GaussianHMM"]

for _name in __all__:  # Pickles then name the public home, which will not move.
    globals()[_name].__module__ = __name__
