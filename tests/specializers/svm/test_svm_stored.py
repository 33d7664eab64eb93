"""SVMs that are saved, pickled, exported, or wrapped for scikit-learn's tools."""

import pickle
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import pycasp
from pycasp import GMM, SVM
from pycasp.io import saved
from support import ROOT, python
from svm_support import NAMES, Estimator, clusters, trained

X, Y = clusters(150, 3)


@pytest.mark.parametrize("form", [np.asarray, np.float32, csr_array], ids=["64", "32", "csr"])
@pytest.mark.parametrize("names", [["b", "a", "é"], [None, (1, "x"), 2.5]], ids=["text", "mixed"])
def test_a_saved_model_comes_back_whole(tmp_path, form, names):
    model = trained(form(X), [names[code] for code in Y], gamma=0.3, probability=True)
    model.save(tmp_path / "model.svm")
    loaded = SVM.load(tmp_path / "model.svm")
    for method in (SVM.classify, SVM.decision_function, SVM.probabilities):
        assert_array_equal(method(loaded, form(X)), method(model, form(X)))
    assert_array_equal(loaded.support, model.support)
    assert repr(loaded) == repr(model)


@pytest.mark.parametrize("name", ["svm-1.npz", "svm-1-sparse.npz"])
def test_format_version_1_opens(name):
    model, x = SVM.load(ROOT / "tests" / "stored" / name, backend="numpy"), 2 * np.eye(3)
    assert model.classify(x).tolist() == ["a", "b", "c"]
    assert_allclose(model.decision_function(x), [[1, 1, 0], [-1, 0, 1], [0, -1, -1]], atol=1e-9)
    assert_allclose(model.probabilities(x).sum(axis=1), 1)


def test_a_label_that_needs_pickle_is_refused_before_the_file_is_touched(tmp_path):
    (path := tmp_path / "model.svm").write_text("before")
    with pytest.raises(ValueError, match="cannot hold the label"):
        trained(X, [frozenset([code]) for code in Y]).save(path)
    assert path.read_text() == "before"


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("weight_columns", lambda a: a + 1),
        ("weight_columns", lambda a: a - 1),
        ("weight_columns", lambda a: a[::-1]),
        ("weight_starts", lambda a: a * 2),
        ("weight_starts", lambda a: a[[0, 2, 1, 3]]),
        ("weight_values", lambda a: a[1:]),
        ("biases", lambda a: a * np.nan),
        ("counts", lambda a: a + 1),
        ("classes", lambda a: a[1:]),
        ("vector_columns", lambda a: a + 1),
        ("vector_starts", lambda a: a[::-1]),
        ("sigmoids", lambda a: a.T),
    ],
)
def test_a_file_whose_arrays_do_not_fit_is_refused(tmp_path, name, spoil):
    trained(csr_array(X), Y, probability=True).save(path := tmp_path / "model.svm")
    facts, arrays = saved.read(path, "SVM", 1)
    saved.write(path, "SVM", 1, facts, arrays | {name: spoil(arrays[name])})
    with pytest.raises(ValueError, match=r"model\.svm.*damaged"):
        SVM.load(path)


def test_a_gmms_file_is_not_an_svm():
    with pytest.raises(ValueError, match="GMM"):
        SVM.load(ROOT / "tests" / "stored" / "gmm-1.npz")
    with pytest.raises(ValueError, match="SVM"):
        GMM.load(ROOT / "tests" / "stored" / "svm-1.npz")


def test_a_pickle_works_in_a_new_process_with_an_empty_cache(tmp_path):
    model = trained(X, Y)
    answers = model.classify(X), model.decision_function(X)
    (tmp_path / "all").write_bytes(pickle.dumps((model, X, answers, SVM())))
    script = """
import pickle
model, x, (labels, values), untrained = pickle.load(open("all", "rb"))
print((model.classify(x) == labels).all(), (model.decision_function(x) == values).all())
print(untrained)
"""
    result = python("-c", script, cwd=tmp_path, PYCASP_CACHE_DIR=tmp_path / "cache")
    assert result.stdout == "True True\n<SVM, untrained>\n", result.stderr


def test_a_pipeline_of_scikit_learns_can_hold_it_and_be_pickled():
    pipeline = make_pipeline(StandardScaler(), Estimator()).fit(X, Y)
    copy = pickle.loads(pickle.dumps(pipeline))
    assert_array_equal(copy.decision_function(X), pipeline.decision_function(X))


def test_a_grid_search_with_two_workers_scores_as_libsvms_does():
    ours, theirs = (
        GridSearchCV(model, {"C": [0.1, 1, 10]}, cv=3, n_jobs=jobs, error_score="raise").fit(X, Y)
        for model, jobs in [(Estimator(), 2), (SVC(gamma="auto"), 1)]
    )
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, theirs)), atol=0.007)


def test_one_against_the_rest_gives_scikit_learns_predictions_on_iris():
    x, y = load_iris(return_X_y=True)
    pycasp.configure({"backend": "numpy"})  # No other test builds a library for four features.
    ours, theirs = (OneVsRestClassifier(m).fit(x, y) for m in (Estimator(), SVC(gamma="auto")))
    assert_array_equal(ours.predict(x), theirs.predict(x))


def test_the_exported_file_is_in_libsvms_format(tmp_path):
    model = trained([[0, 0.5], [2, 0]], [7, -1], "linear", backend="numpy")
    model.export_libsvm(tmp_path / "model")
    alpha = 2 / 4.25
    header, vectors = (tmp_path / "model").read_text().split("SV\n")
    lines = dict(line.split(" ", 1) for line in header.splitlines())
    assert float(lines.pop("rho")) == pytest.approx(4 * alpha - 1)
    assert lines == {
        "svm_type": "c_svc",
        "kernel_type": "linear",
        "nr_class": "2",
        "total_sv": "2",
        "label": "-1 7",
        "nr_sv": "1 1",
    }
    assert vectors == f"{alpha} 1:2.0\n{-alpha} 2:0.5\n"


@pytest.mark.toolchains
@pytest.mark.parametrize("kernel", NAMES)
@pytest.mark.parametrize("names", [[5, -1], [9, 4, 30, 2], list("cab")], ids=str)
def test_svm_predict_gives_our_labels_and_probabilities(tmp_path, kernel, names):
    x, y = clusters(200, len(names), density=0.7)
    options = {"coef0": 0.3, "degree": 2, "probability": True, "backend": "numpy"}
    model = trained(x, np.array(names)[y], kernel, **options)
    model.export_libsvm(tmp_path / "model")
    dump_svmlight_file(x, y, str(tmp_path / "rows"), zero_based=False)

    def predict(*flags):
        subprocess.run(
            ["svm-predict", "-q", *flags, "rows", "model", "out"], cwd=tmp_path, check=True
        )
        return np.loadtxt(tmp_path / "out", skiprows=bool(flags) + 0)

    ours = model.classify(x)
    assert_array_equal(predict(), model.classes.searchsorted(ours) if "a" in names else ours)
    assert_allclose(predict("-b", "1")[:, 1:], model.probabilities(x), atol=0.01)
