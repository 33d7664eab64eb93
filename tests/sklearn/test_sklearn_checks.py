"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from pycasp.sklearn import SVC, GaussianMixture
from support import python

# scikit-learn's SVC fails these too: gamma="scale" does not weigh the rows.
OF_THE_ORIGINAL = {f"check_sample_weight_equivalence_on_{k}_data" for k in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [GaussianMixture(), SVC(), SVC(kernel="precomputed")])
@pytest.mark.slow
def test_they_pass_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 35
    assert failed.keys() <= OF_THE_ORIGINAL, failed


def test_without_scikit_learn_the_error_says_how_to_get_it():
    result = python("-c", "import sys; sys.modules['sklearn'] = None; import pycasp.sklearn")
    assert result.stderr.endswith('run: pip install ".[sklearn]"\n')
