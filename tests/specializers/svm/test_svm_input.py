"""The forms that the SVM's rows and labels come in, and what it says about bad ones."""

import enum
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pycasp import SVM, BackendError
from svm_support import clusters, trained

X, Y = clusters(120, 3, spread=2)
Colour = enum.Enum("Colour", "RED GREEN BLUE")


@pytest.mark.parametrize("step", [1, -1], ids=["speech-first", "music-first"])
def test_text_labels_are_sorted_and_everything_follows_them(step):
    order = np.argsort(Y == 1)[::step]
    x, y = X[order], np.where(Y == 1, "music", "speech")[order].tolist()
    model = trained(x, y, cost=10, probability=True)
    assert model.classes.tolist() == ["music", "speech"]
    assert model.classify(x, y) > 0.95
    is_speech = model.classify(x) == "speech"
    assert_array_equal(model.decision_function(x) > 0, is_speech)
    assert np.mean((model.probabilities(x)[:, 1] > 0.5) == is_speech) > 0.95


@pytest.mark.parametrize(
    "names",
    [
        [-7, 0, 2**40],
        [0.5, 1.5, -1.0],
        ["", "é", "a b"],
        [b"a", b"b", b"c"],
        [1, "1", None],
        [(0, "a"), (0, "b"), (1, "a")],
        [2**70, 2**70 + 1, 3],
        [2**53 + 1, 2**53, 0.5],
        list(Colour),
        list(np.array(["2024-01", "2025-01", "2026-01"], "datetime64[M]")),
    ],
    ids=lambda names: repr(names[0]),
)
def test_labels_of_any_type_come_back_as_they_were(names):
    y = [names[code] for code in Y]
    model = trained(X, y, cost=1e3, gamma=5, class_weight={names[0]: 2})
    assert list(model.classify(X)) == y
    assert len(model.classes) == 3
    assert model.classify(X, y) == 1


def test_rows_in_any_form_give_the_same_model(backend):
    x = np.round(X * 3)
    x.flags.writeable = False
    expected = trained(x, Y).decision_function(x)
    forms = [np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2], sparse.csr_matrix(x)]
    if backend.name == "openmp":  # These are converted before any back end sees them.
        forms += [x.tolist(), x.astype(">f8"), x.astype(np.int16), [x[:50], x[50:]]]
        forms += [sparse.csc_array(x), sparse.coo_array(x), sparse.lil_matrix(x)]
    for form in forms:
        model = trained(form, Y[:, None])
        assert_allclose(model.decision_function(form), expected, atol=1e-12)
        assert_allclose(model.decision_function(x), expected, atol=1e-12)


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_sparse_matrix_predicts_as_its_dense_copy(backend, kernel):
    x = sparse.random(60, 9000, 0.02, "csr", random_state=0)  # Dense, it would take over 4 MiB.
    y = x[:, :4500].sum(axis=1).A1 > x[:, 4500:].sum(axis=1).A1
    models = [trained(rows, y, kernel, gamma=0.01, tolerance=1e-7) for rows in (x, x.toarray())]
    expected = models[1].decision_function(x.toarray())
    for model in models:
        for rows in (x, x.toarray()):
            assert_allclose(model.decision_function(rows), expected, atol=1e-5)
    assert sparse.issparse(models[0].get_support_vectors())


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_matrix_far_too_wide_to_make_dense_trains(backend, kernel):
    x = X * [1, 1, 1, 1, 0]
    narrow = sparse.csr_array(x)
    columns = narrow.indices.astype(np.int64) * 10**11
    wide = sparse.csr_array((narrow.data, columns, narrow.indptr), (len(X), 10**12))
    options = {"gamma": 0.2, "tolerance": 1e-8}
    model, dense = (trained(rows, Y, kernel, **options) for rows in (wide, x))
    assert_allclose(model.decision_function(wide), dense.decision_function(x), atol=1e-5)

    unseen = sparse.csr_array(([2.0], [7], [0, 1]), (1, 10**12))  # A column that training lacked.
    expected = dense.decision_function([[0, 0, 0, 0, 2]])
    assert_allclose(model.decision_function(unseen), expected, atol=1e-5)


def test_repeated_and_unordered_entries_are_summed_in_a_copy():
    x = sparse.csr_array(([1.0, 2.0, 3.0, -4.0], [4, 0, 4, 1], [0, 3, 4]), (2, 5))
    assert_array_equal(trained(x, [0, 1]).get_support_vectors().toarray(), x.toarray())
    assert x.indices.tolist() == [4, 0, 4, 1]


def test_a_model_keeps_its_own_copy_of_the_rows_and_labels():
    x, y = X.copy(), Y.copy()
    model = trained(x, y)
    x[:], y[:], model.get_support_vectors()[:] = 0, 0, 0
    assert_array_equal(model.decision_function(X), trained(X, Y).decision_function(X))


def test_a_matrix_of_means_is_one_supervector():
    x, y = clusters(60, 2, 6)
    model = trained(x, y, backend="numpy")
    assert_array_equal(model.decision_function(x[0].reshape(2, 3)), model.decision_function(x[:1]))


def test_no_rows_give_no_answers(backend):
    model = trained(X, Y, probability=True)
    assert model.classify(X[:0]).shape == (0,)
    assert model.decision_function(X[:0]).shape == model.probabilities(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("n_classes", [2, 12])
@pytest.mark.slow
def test_memory_stays_within_the_cache_and_a_few_copies_of_the_data(n_classes):
    x, y = clusters(12_000, n_classes, 300, spread=0.15)
    trained(x[:99], y[:99]).classify(x[:9])
    tracemalloc.start()
    try:
        trained(x, y, cache_megabytes=20).classify(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 20e6 < peak < 20e6 + 3 * x.nbytes  # Every kernel value would be 40 times the data.


def spoilt(value):
    x = X.copy()
    x[7, 2] = value
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoilt(np.nan)}, "NaN in row 7, column 2"),
        ({"X": sparse.csr_array(spoilt(np.inf))}, "infinity in row 7, column 2"),
        ({"X": spoilt(1e200)}, "would overflow.*Scale the columns"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": X[:, 0]}, "shape"),
        ({"X": X[:0], "y": []}, "at least two classes, but y has no rows"),
        ({"X": sparse.csr_array(([1.0], [9], [0] + [1] * 120), (120, 5))}, "not a valid sparse"),
        ({"y": Y[1:]}, "one label for each of the 120 rows"),
        ({"y": np.eye(3)[Y]}, "one-hot"),
        ({"y": "abc"}, "sequence of labels"),
        ({"y": ["a"] * 120}, "at least two classes, but y has only the class 'a'"),
        ({"y": np.where(np.arange(120) == 4, np.nan, Y)}, "NaN in row 4"),
        ({"y": [{}] * 120}, "cannot be compared"),
        ({"X": np.zeros((2000, 5)), "y": range(2000)}, "2000 different labels"),
        ({"sample_weight": np.zeros(120)}, "0 for every row"),
        ({"sample_weight": Y != 1}, "Every row of the class 1 has a weight of 0"),
        ({"sample_weight": -Y}, "0 or more"),
        ({"sample_weight": [1]}, "one weight for each"),
        ({"class_weight": {2: 0}}, "Every row of the class 2 has a weight of 0"),
        ({"class_weight": {"2": 1}}, "'2', which is not in y"),
        ({"class_weight": {2: -1}}, "0 or more"),
        ({"class_weight": "equal"}, "balanced"),
        ({"kernel": "gauss"}, "kernel must be one of"),
        ({"kernel": "polynomial", "degree": 900}, "would overflow"),
        ({"heuristic": None}, "heuristic must be one of"),
        ({"cost": 0}, "cost must be a finite number, above 0"),
        ({"cost": np.inf}, "cost must be a finite"),
        ({"cost": 1e307}, "would overflow"),
        ({"gamma": "scale"}, "gamma must be a finite"),
        ({"coef0": np.nan}, "coef0 must be a finite"),
        ({"degree": 2.5}, "degree"),
        ({"tolerance": 0}, "tolerance"),
        ({"epsilon": 0.5}, "epsilon"),
        ({"cache_megabytes": -1}, "cache_megabytes"),
        ({"max_steps": 0}, "max_steps"),
        ({"seed": -1}, "seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(change, message):
    model = trained(X, Y)
    before = model.decision_function(X)
    with pytest.raises(ValueError, match=message):
        model.train(**{"X": X, "y": Y} | change)
    assert_array_equal(model.decision_function(X), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: SVM().classify(X), "not been trained"),
        (lambda model: model.classify(X[:, :4]), "4 columns.*5"),
        (lambda model: model.classify(sparse.csr_array(X[:, :4])), "n_features=5"),
        (lambda model: model.classify(X, Y.astype(str)), "labels such as '.'"),
        (lambda model: model.classify(X[:0], []), "no rows"),
        (lambda model: model.probabilities(X), "probability=True"),
        (lambda model: model.weights, "Only a linear model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misuse_of_a_model_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(trained(X, Y, "polynomial"))


def test_a_row_that_cannot_be_classified_is_named(backend):
    model = trained(X, Y, "polynomial")
    for value, message in [(np.nan, "NaN in row 7"), (1e200, "Row 7 of X is so large")]:
        with pytest.raises(ValueError, match=message):
            model.classify(spoilt(value))


def test_a_gpu_asked_for_by_name_is_one_error():
    with pytest.raises(BackendError, match="CUDA"):
        trained(X, Y, backend="cuda")


@pytest.mark.parametrize(
    ("kernel", "words"), [("gausian", "not 'gausian'"), (np.dot, "elementwise")]
)
def test_a_mistyped_kernel_is_named_before_anything_else(kernel, words):
    with pytest.raises(ValueError, match=words):
        SVM().train(np.eye(2), [1, 1], kernel, gamma=2.0)
