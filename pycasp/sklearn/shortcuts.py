"""SVC, less the checks that plain arrays must pass. On small data they cost more than SMO."""

import functools
from typing import Any

import numpy as np
from sklearn import svm

_Base: Any = svm.SVC
_SCALARS = {type(None), bool, int, float, str, np.int64, np.float64}
_MAX_REMEMBERED = 4096

_valid: set[tuple[Any, ...]] = set()
"""Parameters that have passed. Each fold of a search has the same."""


class QuickSVC(_Base):  # type: ignore[misc]
    """Whatever is not plainly right goes to scikit-learn, for its own warning or error."""

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> Any:
        return super()._get_param_names()

    def _validate_params(self) -> None:
        values = [getattr(self, name) for name in self._get_param_names()]
        key = type(self), *map(type, values), *values
        if not _SCALARS.issuperset(map(type, values)):
            super()._validate_params()
        elif key not in _valid:
            super()._validate_params()
            if len(_valid) < _MAX_REMEMBERED:
                _valid.add(key)

    def _validate_targets(self, y: Any) -> Any:
        is_plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"
        if is_plain and self.class_weight is None:
            classes = np.unique(y)
            if 2 <= len(classes) <= len(y) // 2:
                self.classes_, self.class_weight_ = classes, np.ones(len(classes))
                return classes.searchsorted(y).astype(np.float64)
        return super()._validate_targets(y)

    def _validate_for_predict(self, X: Any) -> Any:
        vectors = vars(self).get("support_vectors_")
        is_plain = (
            type(X) is type(vectors) is np.ndarray
            and (X.dtype, X.shape[1:]) == (np.float64, vectors.shape[1:])
            and X.size
            and X.flags.c_contiguous
            and len(vectors) == self._n_support.sum()
            and not hasattr(self, "feature_names_in_")
            and np.isfinite(X).all()
        )
        return X if is_plain else super()._validate_for_predict(X)
