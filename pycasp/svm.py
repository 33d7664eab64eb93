"""Support vector machines."""

from pycasp.specializers.svm.model import SVM

__all__ = ["SVM"]
