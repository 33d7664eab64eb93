"""SVC against scikit-learn's."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier

from pycasp.sklearn import SVC, svm as module

pytestmark = pytest.mark.filterwarnings("ignore:.*`probability` parameter was dep:FutureWarning")

X, Y = datasets.make_classification(
    300, 5, n_informative=5, n_redundant=0, n_classes=4, n_clusters_per_class=1, random_state=0
)
NAMES = np.array(["oboe", "cello", "tuba", "harp"])
NEW = X[::3] + 0.1


@pytest.fixture(autouse=True)
def _kernels_even_for_a_few_rows(monkeypatch):
    monkeypatch.setattr(module, "_FEW_TERMS", 0)


def fitted(x=X, y=Y, sample_weight=None, *, by_us=True, **options):
    ours, theirs = (
        cls(**{"tol": 1e-7} | options).fit(x, y, sample_weight) for cls in (SVC, svm.SVC)
    )
    assert ours._is_left_to_libsvm != by_us
    return ours, theirs


def assert_same_answers(ours, theirs, new=NEW):
    assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=2e-3)
    assert_array_equal(ours.predict(new), theirs.predict(new))


def assert_same_attributes(ours, theirs):
    assert vars(ours).keys() >= vars(theirs).keys()
    names = "support_ support_vectors_ n_support_ dual_coef_ intercept_ class_weight_ shape_fit_"
    for name in names.split() + ["coef_"] * (ours.kernel == "linear"):
        pair = getattr(ours, name), getattr(theirs, name)
        assert type(pair[0]) is type(pair[1]), name
        found, expected = (a.toarray() if scipy.sparse.issparse(a) else np.array(a) for a in pair)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
        assert_allclose(found, expected, atol=5e-3, err_msg=name)
    assert (ours.n_iter_.shape, ours.fit_status_) == (theirs.n_iter_.shape, 0)
    assert_array_equal(ours.classes_, theirs.classes_)


def test_the_signature_is_scikit_learns():
    assert inspect.signature(SVC) == inspect.signature(svm.SVC)


@pytest.mark.parametrize("y", [NAMES[Y], Y > 1], ids=["four", "two"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "linear", "C": 0.1, "decision_function_shape": "ovo"},
        {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto", "C": 0.1},
        {"gamma": 2, "class_weight": "balanced", "break_ties": True, "shrinking": False},
    ],
)
def test_the_attributes_and_answers_are_the_same(options, form, y):
    models = fitted(form(X), y, **options)
    assert_same_attributes(*models)
    assert_same_answers(*models, form(NEW))


def test_on_every_back_end(backend):
    assert_same_answers(*fitted(X[:120], Y[:120]))
    assert_same_answers(*fitted(X[:120], Y[:120], kernel=rbf_kernel))


def test_nothing_is_left_to_libsvm(monkeypatch):
    monkeypatch.setattr("sklearn.svm._base.libsvm", None)
    model = SVC(probability=True).fit(X, Y)
    assert model.score(X, Y) > 0.8
    assert model.predict_proba(X).shape == (300, 4)


def test_a_few_rows_get_the_same_answers_without_a_kernel(monkeypatch):
    model = SVC().fit(X, Y)
    expected = model.decision_function(NEW)
    monkeypatch.undo()
    assert model._suits_libsvm(NEW[:5])
    assert_allclose(model.decision_function(NEW[:5]), expected[:5], atol=1e-9)


@pytest.mark.parametrize("cache_size", [200, 0.5])
def test_a_precomputed_kernel(cache_size):
    x, y = datasets.make_moons(1500, noise=0.3, random_state=0)
    models = fitted(rbf_kernel(x), y, kernel="precomputed", cache_size=cache_size)
    assert_same_answers(*models, rbf_kernel(x[:99] + 0.1, x))
    assert_same_attributes(*fitted(rbf_kernel(X), kernel="precomputed"))


def test_a_kernel_function_of_things_that_are_not_arrays():
    def kernel(a, b):
        return [[len({*s} & {*t}) for t in b] for s in a]

    words = ["oboe", "bell", "cello", "tuba", "harp", "bass", "lute", "drum"]
    models = fitted(words, [0, 0, 0, 1, 1, 1, 2, 2], kernel=kernel)
    assert_same_answers(*models, ["bolo", "flute"])


def test_weights_of_rows_and_classes():
    weights = np.random.default_rng(0).uniform(-0.5, 3, len(X)).clip(min=0)
    ours, theirs = fitted(X, Y, weights, class_weight={1: 5})
    assert_same_answers(ours, theirs)
    assert weights[ours.support_].all()
    assert (X[ours.support_] == ours.support_vectors_).all()


def test_probabilities_are_close_and_repeat():
    ours, theirs = fitted(probability=True, random_state=0)
    assert abs(ours.predict_proba(NEW) - theirs.predict_proba(NEW)).mean() < 0.02
    again = SVC(probability=True, random_state=0, tol=1e-7).fit(X, Y)
    assert_array_equal(again.predict_log_proba(NEW), ours.predict_log_proba(NEW))
    vars(theirs).update(vars(ours))  # LIBSVM reads our attributes as we do.
    assert_allclose(theirs.predict_proba(NEW), ours.predict_proba(NEW), atol=5e-3)
    assert not hasattr(SVC(), "predict_proba")


def test_max_iter_stops_it_with_the_same_warning():
    with pytest.warns(ConvergenceWarning, match=r"Solver terminated early \(max_iter=5\)"):
        model = SVC(max_iter=5).fit(X, Y)
    assert (model.fit_status_, model.n_iter_.tolist()) == (1, [5] * 6)


@pytest.mark.parametrize(
    "options",
    [{"gamma": 0}, {"kernel": "poly", "degree": 0}, {"C": np.inf, "gamma": 9}, {"tol": 9}],
)
def test_degenerate_problems_get_libsvms_answers(options):
    assert_same_answers(*fitted(by_us=False, **options))


@pytest.mark.parametrize(
    "use",
    [
        lambda cls: [cls(C=1).fit(X, Y), cls(C=-1).fit(X, Y)],
        lambda cls: [cls(degree=2).fit(X, Y), cls(degree=2.0).fit(X, Y)],
        lambda cls: cls().fit(X, Y * 0),
        lambda cls: cls().fit(X, X[:, 0]),
        lambda cls: cls().fit(X, Y[:, None]),
        pytest.param(
            lambda cls: cls().fit(X[:30], np.arange(30)),
            marks=pytest.mark.skipif(
                sklearn.__version__.startswith("1.6"), reason="no warning yet"
            ),
        ),
        lambda cls: cls().fit(X, Y, np.zeros(300)),
        lambda cls: cls().fit(X, Y > 1, Y > 1),
        lambda cls: cls(kernel="precomputed").fit(X, Y),
        lambda cls: cls(kernel=lambda a, b: a).fit(X, Y),
        lambda cls: cls().predict(X),
        lambda cls: cls().fit(X, Y).predict(X[:, :3].copy()),
        lambda cls: cls().fit(X, Y).predict(X[:0]),
        lambda cls: cls().fit(X, Y).predict(X * np.inf),
        lambda cls: cls().fit(X, Y).predict(scipy.sparse.csr_matrix(X)),
        lambda cls: cls().fit(pd.DataFrame(X, columns=list("abcde")), Y).predict(X),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_errors_and_warnings_are_the_same(use):
    raised = []
    for cls in (SVC, svm.SVC):
        with pytest.raises((ValueError, Warning)) as error:
            use(cls)
        raised.append((error.type, str(error.value)))
    assert raised[0] == raised[1]


@pytest.mark.parametrize("name", ["_dual_coef_", "_intercept_", "support_", "support_vectors_"])
def test_attributes_that_no_longer_fit_are_refused(name):
    model = SVC().fit(X, Y)
    setattr(model, name, getattr(model, name)[1:])
    with pytest.raises(ValueError, match="was altered"):
        model.predict(X)


def test_wrappers_searches_and_pickles():
    assert_same_answers(*(OneVsRestClassifier(cls(tol=1e-7)).fit(X, Y) for cls in (SVC, svm.SVC)))
    ours, theirs = (
        GridSearchCV(cls(kernel="precomputed"), {"C": [0.1, 9]}, cv=3).fit(rbf_kernel(X), Y)
        for cls in (SVC, svm.SVC)
    )
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (ours, theirs)))
    stored = pickle.dumps(model := SVC().fit(X, NAMES[Y]))
    assert b"pycasp.sklearn.svm" not in stored
    assert b"specializers" not in stored
    assert_same_answers(pickle.loads(stored), model)
