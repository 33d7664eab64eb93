"""GaussianMixture against scikit-learn's."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import support
from pycasp.sklearn import GaussianMixture

X = support.mixture(600, 3, 5, np.float64, cvtype="full")[0]
# It has no lower_bounds_, and other advice for a collapsed component. The manual says so.
IS_OLDEST = sklearn.__version__.startswith("1.6")
IRIS = datasets.load_iris().data[:, 1:]
ATTRIBUTES = [
    "weights_",
    "means_",
    "covariances_",
    "precisions_",
    "precisions_cholesky_",
    "lower_bound_",
]


@pytest.fixture(params=["full", "tied", "diag", "spherical"])
def kind(request):
    return request.param


def both(n_components=4, **options):
    options = {"random_state": 3} | options
    return [cls(n_components, **options) for cls in (GaussianMixture, mixture.GaussianMixture)]


def assert_same_fit(ours, theirs, tolerance=1e-8):
    assert vars(ours).keys() >= vars(theirs).keys()
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)
    for name in ATTRIBUTES:
        found, expected = np.asarray(getattr(ours, name)), np.asarray(getattr(theirs, name))
        assert found.shape == expected.shape, name
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def test_the_signature_is_scikit_learns():
    assert inspect.signature(GaussianMixture) == inspect.signature(mixture.GaussianMixture)


def test_one_random_state_gives_the_same_fit_and_answers(backend, kind):
    ours, theirs = both(covariance_type=kind, n_init=2)
    assert_array_equal(ours.fit_predict(X), theirs.fit_predict(X))
    assert_same_fit(ours, theirs)
    if not IS_OLDEST:
        assert_allclose(ours.lower_bounds_, theirs.lower_bounds_)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        found, expected = (getattr(model, method)(IRIS) for model in (ours, theirs))
        assert_allclose(found, expected, atol=1e-9, err_msg=method)
    assert_allclose(ours.sample(9)[0], theirs.sample(9)[0], atol=1e-6)


def test_none_of_the_work_is_left_to_scikit_learn(kind, monkeypatch):
    monkeypatch.delattr(mixture.GaussianMixture, "_m_step")
    monkeypatch.delattr(mixture.GaussianMixture, "_estimate_log_prob")
    monkeypatch.setattr("sklearn.cluster.KMeans.fit", None)
    assert GaussianMixture(3, covariance_type=kind).fit(X).predict_proba(X).shape == (600, 3)


@pytest.mark.parametrize("init_params", ["k-means++", "random", "random_from_data"])
def test_the_other_starts(kind, init_params):
    assert_same_fit(*(m.fit(X) for m in both(covariance_type=kind, init_params=init_params)), 1e-6)


@pytest.mark.parametrize("given", ["weights", "means", "precisions", "weights means precisions"])
def test_a_start_that_is_given(kind, given):
    source = mixture.GaussianMixture(4, covariance_type=kind, random_state=0).fit(X[:99])
    start = {f"{name}_init": getattr(source, f"{name}_") for name in given.split()}
    assert_same_fit(*(model.fit(X) for model in both(covariance_type=kind, **start)))


def test_a_warm_start_goes_on_and_warns_until_it_converges(kind):
    models = both(covariance_type=kind, warm_start=True, max_iter=1)
    for model in models:
        with pytest.warns(ConvergenceWarning, match="Best performing initialization did not"):
            model.fit(X)
    assert_same_fit(*models)
    for _ in range(2):
        assert_same_fit(*(model.set_params(max_iter=99).fit(X) for model in models))
    assert models[0].n_iter_ == 1


def test_no_steps_leave_the_start(kind):
    assert_same_fit(*(model.fit(X) for model in both(covariance_type=kind, max_iter=0, n_init=2)))


def test_verbose_prints_the_same(capsys):
    printed = []
    for model in both(verbose=1, verbose_interval=2, n_init=2):
        model.fit(X)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "Iteration 2" in printed[0]


def test_float32_stays_float32(kind):
    x = IRIS.astype(np.float32)
    ours, theirs = (model.fit(x) for model in both(3, covariance_type=kind))
    assert ours.means_.dtype == ours.precisions_.dtype == ours.score_samples(x).dtype == np.float32
    assert_allclose(ours.score(x), theirs.score(x), rtol=1e-3)


def test_repeated_rows_and_constant_columns(kind):
    x = np.column_stack([IRIS[:, :2], np.ones(150)])[np.arange(60) % 3]
    models = both(5, covariance_type=kind)
    for model in models:
        with pytest.warns(ConvergenceWarning, match="Number of distinct clusters"):
            model.fit(x)
    assert_allclose(models[0].score(x), models[1].score(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({"n_components": 0}, X),
        ({"covariance_type": "round"}, X),
        ({"n_components": 9}, X[:5]),
        ({"weights_init": [0.5] * 4}, X),
        ({"means_init": np.zeros((4, 2))}, X),
        ({"precisions_init": -np.ones((4, 3)), "covariance_type": "diag"}, X),
        ({"reg_covar": 0}, np.eye(4, 3).repeat(3, axis=0)),
        ({"reg_covar": 0, "covariance_type": "spherical"}, np.eye(3)[np.arange(8) % 3]),
        ({}, X * [1, np.nan, 1]),
        ({}, X[:, 0]),
    ],
)
def test_the_errors_are_the_same(options, x):
    messages = []
    for model in both(**options):
        with pytest.raises(ValueError) as error:  # noqa: PT011
            model.fit(x)
        messages.append(str(error.value))
    if IS_OLDEST:
        messages = [message.partition(" Try to decrease")[0] for message in messages]
    assert messages[0] == messages[1]


def test_attributes_that_the_user_sets_are_used():
    models = [model.fit(X) for model in both()]
    for model in models:
        model.means_ += 1
        model.precisions_cholesky_ = np.linalg.cholesky(model.precisions_ * 2)
    assert_allclose(*(model.score_samples(X) for model in models))
    models[0].weights_ = np.ones(7) / 7
    with pytest.raises(ValueError, match="one row for each component"):
        models[0].score(X)


def test_data_frames_pipelines_grid_searches_and_pickles():
    frame = pd.DataFrame(IRIS, columns=list("abc"))
    grid = {"gaussianmixture__n_components": [1, 2, 3]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3, n_jobs=jobs).fit(frame)
        for model, jobs in zip(both(), (2, 1), strict=True)
    )
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (ours, theirs)))
    model = GaussianMixture(3).fit(frame)
    stored = pickle.dumps(model)
    assert b"pycasp.sklearn.mixture" not in stored
    assert b"specializers" not in stored
    assert_array_equal(pickle.loads(stored).predict(frame), model.predict(frame))
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[list("cba")])
