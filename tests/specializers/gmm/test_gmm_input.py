"""What a GMM refuses, and how it says so."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from pycasp import GMM
from support import mixture

X, START = mixture(100, 3, 2)
METHODS = ["train", "score", "aposteriori", "predict", "statistics", "adapt", "bic"]


def holding(value):
    x = X.copy()
    x[41, 2] = value
    return x


def assert_refused(x, message):
    for method in METHODS:
        model = GMM(2, 3, START)
        with pytest.raises(ValueError, match=message):
            getattr(model, method)(x)
        assert_array_equal(model.means, START.means)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (holding(np.nan), "NaN in row 41, column 2"),
        (holding(-np.inf), "infinity in row 41, column 2"),
        (holding(1e30), "overflow float32.*float64"),
        ([X, holding(np.nan)], r"X\[1\] has NaN in row 41, column 2"),
    ],
)
def test_a_bad_value_is_refused_and_leaves_the_model_alone(backend, x, message):
    assert_refused(x, message)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((10, 20)), "20 columns, but the model has 3"),
        (X.T, r"Pass X\.T"),
        (X[0], "reshape"),
        (X[None], r"not \(1, 100, 3\)"),
        (None, "shape"),
        (X.astype(complex), "real numbers"),
        ([["a", "b", "c"]], "real numbers"),
        ([[1, 2, 3], [1]], "rectangular"),
        (np.ma.masked_greater(X, 3), "masked"),
        (scipy.sparse.csr_matrix(X), "dense"),
        ("features.npy", "not a path"),
        ([["a"]], "real numbers"),
        ([X, np.zeros((10, 20))], r"X\[1\] has 20 columns"),
        ([X, X[0]], r"X\[1\] must have the shape"),
        ([], "empty"),
        (iter([X]), "only once"),
        ({"a": X}, "values"),
    ],
)
def test_data_of_a_bad_shape_or_type_is_refused_before_any_back_end_sees_it(x, message):
    assert_refused(x, message)


@pytest.mark.parametrize("x", [holding(1e38), X.astype(np.float64) * 1e200])
def test_huge_values_are_refused_from_a_seeded_start_too(backend, x):
    with pytest.raises(ValueError, match="overflow"):
        GMM(1, 3).train(x)


@pytest.mark.parametrize(
    ("intervals", "message"),
    [
        ([(0, 101)], r"\(0, 101\) does not fit"),
        ([(0, 5), (-1, 5)], r"\(-1, 5\) does not fit"),
        ([(9, 5)], r"\(9, 5\) does not fit"),
        (np.array([(0, 2**63)], np.uint64), "does not fit"),
        ([(0.5, 9)], "whole row numbers"),
        ([0, 9], "pairs"),
        (None, "pairs"),
        ([], "no rows"),
        ([(4, 4)], "no rows"),
        ([(0, 3), (40, 50)], "NaN in row 41"),
    ],
)
def test_bad_intervals_are_refused(intervals, message):
    with pytest.raises(ValueError, match=message):
        GMM(2, 3, START).train_on_subset(holding(np.nan), intervals)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 0}, "n_components must be a whole number"),
        ({"n_features": 2.5}, "n_features must be a whole number"),
        ({"seed": -1}, "seed"),
        ({"cvtype": "tied"}, "cvtype"),
        ({"variant": "V9"}, "variant"),
        ({"variance_floor": 0}, "variance_floor"),
        ({"weights": [0.5, 0.6]}, "sum is 1.1"),
        ({"weights": [1.5, -0.5]}, "least is -0.5"),
        ({"means": np.zeros((3, 2))}, r"shape \(2, 3\)"),
        ({"means": np.full((2, 3), np.nan)}, "finite"),
        ({"covars": np.zeros((2, 3))}, "above 0"),
        ({"params": START, "means": START.means}, "not both"),
        ({"params": "diag"}, "params must be"),
        ({"cvtype": "full", "covars": np.ones((2, 3))}, r"shape \(2, 3, 3\)"),
        ({"cvtype": "full", "covars": [np.eye(3), np.tri(3)]}, r"covars\[1\] is not symmetric"),
        ({"cvtype": "full", "covars": [np.eye(3), 2 - np.eye(3)]}, r"\[1\] is not positive def"),
        ({"cvtype": "full", "covars": [-np.eye(3), np.eye(3)]}, "above 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        GMM(**{"n_components": 2, "n_features": 3, **arguments})


@pytest.mark.parametrize(
    "rule", [{"min_em_iters": 11}, {"max_em_iters": 2.5}, {"tolerance": np.nan}], ids=str
)
def test_a_bad_stopping_rule_is_refused_by_name(rule):
    with pytest.raises(ValueError, match=next(iter(rule))):
        GMM(2, 3).train(X, **rule)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.train(X, sample_weight=np.ones(99)), "each of the 100 rows"),
        (lambda g: g.train(X, sample_weight=np.ones((100, 1))), r"shape \(100, 1\)"),
        (lambda g: g.train(X, sample_weight=np.arange(-1, 99)), "holds -1"),
        (lambda g: g.train(X, sample_weight=holding(np.nan)[:, 2] ** 2), "holds nan"),
        (lambda g: g.train(X, sample_weight=np.full(100, np.inf)), "holds inf"),
        (lambda g: g.train(X, sample_weight=np.zeros(100)), "0 for every row"),
        (lambda g: g.train_on_subset(X, [(0, 9)], sample_weight=np.ones(9)), "each of the 100"),
        (lambda g: g.train_on_subset([X, X], [(0, 9)]), "one array"),
        (lambda g: g.train(X, callback="save"), "callback must be a function"),
        (lambda g: g.adapt(X, relevance=-1), "relevance"),
        (lambda g: g.adapt(X, iterations=0), "iterations"),
        (lambda g: g.sample(-1), "n must be"),
        (lambda g: g.bic(X[:0]), "no rows"),
    ],
)
def test_a_bad_argument_to_a_method_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(GMM(2, 3, START))


def test_only_a_model_without_parameters_needs_as_many_rows_as_components():
    x, start = mixture(5, 3, 8)
    with pytest.raises(ValueError, match="8 components to 5 rows"):
        GMM(8, 3).train(x)
    assert np.isfinite(GMM(8, 3, start).train(x))


@pytest.mark.parametrize("method", METHODS[1:])
def test_an_incomplete_model_says_what_it_lacks(method):
    with pytest.raises(ValueError, match="no weights, covars"):
        getattr(GMM(2, 3, means=START.means), method)(X)


def test_statistics_of_another_shape_or_of_nothing_are_refused():
    model, other = GMM(2, 3, START), GMM(4, 3, mixture(1, 3, 4)[1])
    with pytest.raises(ValueError, match="one model"):
        model.statistics(X) + other.statistics(X)
    with pytest.raises(ValueError, match="n_components=2"):
        model.update(other.statistics(X))
    with pytest.raises(ValueError, match="cvtype='full'"):
        GMM(2, 3, mixture(1, 3, 2, cvtype="full")[1], cvtype="full").update(model.statistics(X))
    with pytest.raises(ValueError, match="no rows"):
        model.update(model.statistics(X[:0]))


def test_parameters_can_be_assigned_but_not_edited():
    model, means = GMM(2, 3, START), np.zeros((2, 3))
    before = model.score(X)
    with pytest.raises(ValueError, match="read-only"):
        model.means[0, 0] = 1
    model.means = means
    means += 1
    assert not model.means.any()
    assert (model.score(X) != before).all()
