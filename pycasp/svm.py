"""Support vector machines."""

from pycasp.specializers.svm.model import SVM
from pycasp.specializers.svm.training import fit_sigmoid

__all__ = ["SVM", "fit_sigmoid"]
