"""The SVM's answers, against LIBSVM's and against the conditions for an optimum."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import SVM, PyCASPWarning
from support import DEVICES
from svm_support import (
    NAMES,
    clusters,
    dual_objective,
    kernel_values,
    libsvm,
    objective_of,
    trained,
)

X, Y = clusters(300)
X3, Y3 = clusters(330, 3)
UNSEEN, _ = clusters(500, 3, seed=1)


@pytest.mark.parametrize("kernel", NAMES)
@pytest.mark.parametrize(("x", "y"), [(X, Y), (X3, Y3)], ids=["two", "three"])
def test_every_kernel_gives_libsvms_model(backend, kernel, x, y):
    options = {
        "cost": 3,
        "gamma": 0.02 if kernel == "sigmoid" else 0.4,
        "coef0": -0.25,
        "degree": 2,
    }
    options["coef0"] *= -1 if kernel == "polynomial" else 1
    svc, model = libsvm(x, y, kernel, tol=1e-7, **options), SVM()
    objective = model.train(x, y, kernel, tolerance=1e-7, epsilon=0, **options)
    assert objective == pytest.approx(objective_of(svc), rel=1e-7)
    assert_allclose(model.decision_function(UNSEEN), svc.decision_function(UNSEEN), atol=2e-3)
    assert model.classify(UNSEEN, svc.predict(UNSEEN)) >= 0.998
    assert_array_equal(model.support, svc.support_)
    assert_array_equal(model.get_support_vectors(), x[svc.support_])


@pytest.mark.parametrize("heuristic", ["first", "second", "adaptive"])
@pytest.mark.parametrize("cache_megabytes", [200, 0], ids=["plain", "working-sets"])
def test_every_heuristic_meets_the_conditions_for_an_optimum(backend, heuristic, cache_megabytes):
    x, y = clusters(900)
    model, sign, betas = SVM(), 2 * y - 1, np.zeros(len(x))
    objective = model.train(x, y, cost=5, heuristic=heuristic, cache_megabytes=cache_megabytes)
    betas[model.support] = model.coefficients[0]
    alphas, values = sign * betas, kernel_values(x, x, "gaussian", 0.2) @ betas + model.intercepts
    assert abs(betas.sum()) < 1e-9
    assert (alphas.min(), alphas.max()) == (0, 5)
    assert (sign * values)[alphas < 5 - 1e-4].min() > 1 - 1e-3
    assert (sign * values)[alphas > 1e-4].max() < 1 + 1e-3
    assert_allclose(model.decision_function(x), values, atol=1e-9)
    assert objective == pytest.approx(dual_objective(x, betas[None], "gaussian", 0.2), rel=1e-9)


def test_the_second_order_heuristic_gains_more_in_as_many_steps(backend):
    with pytest.warns(PyCASPWarning):
        first, second = (
            SVM().train(X, Y, cost=1000, heuristic=name, max_steps=300)
            for name in ("first", "second")
        )
    assert second > 1.1 * first


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_working_sets_solve_several_classes_as_plain_smo_does(backend, kernel):
    x, y = clusters(1200, 3)
    x, y = np.vstack([x, X[:9] + 1]), np.append(y, [3] * 9)
    plain, in_sets = SVM(), SVM()
    objective = plain.train(x, y, kernel)
    assert in_sets.train(x, y, kernel, cache_megabytes=0) == pytest.approx(objective, rel=1e-5)
    assert_allclose(in_sets.decision_function(x), plain.decision_function(x), atol=0.02)


@pytest.mark.large
@pytest.mark.parametrize("backend", ["separate-memory", *DEVICES], indirect=True)
@pytest.mark.parametrize("n_rows", [600, 800], ids=["float32-fits", "neither-fits"])
def test_a_large_wide_problem_starts_in_float32_and_keeps_every_digit(backend, n_rows, monkeypatch):
    x, y = clusters(n_rows, 2, 300, spread=0.15)
    options, specs, launch = {"cost": 10, "tolerance": 1e-10, "epsilon": 0}, set(), backend.launch
    expected = trained(x, y, **options).decision_function(x)
    monkeypatch.setattr(backend, "launch", lambda s, *a: specs.add(s) or launch(s, *a))
    model = trained(x, y, cache_megabytes=2, **options)
    assert {spec.itemsize for spec in specs if spec.template == "svm"} == {4, 8}
    assert_allclose(model.decision_function(x), expected, atol=1e-8)


@pytest.mark.parametrize("class_weight", [None, {0: 4, 2: 0.3}, "balanced"], ids=str)
def test_weights_are_libsvms(backend, class_weight):
    x, y = X3[Y3 + X3[:, 0] > 0], Y3[Y3 + X3[:, 0] > 0]
    weights = None if class_weight == "balanced" else np.linspace(0.1, 3, len(x))
    options = {"class_weight": class_weight, "sample_weight": weights}
    expected = objective_of(libsvm(x, y, **options))
    assert SVM().train(x, y, **options) == pytest.approx(expected, rel=1e-5)


def test_a_weight_counts_as_so_many_copies(backend):
    copies = np.arange(len(X3)) % 4
    options = {"tolerance": 1e-8, "class_weight": "balanced"}
    weighed = trained(X3, Y3, sample_weight=copies, **options)
    repeated = trained(X3.repeat(copies, axis=0), Y3.repeat(copies), **options)
    assert_allclose(weighed.decision_function(X), repeated.decision_function(X), atol=1e-4)
    assert copies[weighed.support].all()


@pytest.mark.parametrize(("x", "y"), [(X, Y), (X3, Y3)], ids=["two", "three"])
def test_a_linear_model_is_its_weights_and_intercepts(backend, x, y):
    model, svc = trained(x, y, "linear", tolerance=1e-6), libsvm(x, y, "linear", tol=1e-6)
    assert_allclose(model.weights, svc.coef_, atol=1e-3)
    assert_allclose(model.intercepts, svc.intercept_, atol=1e-3)
    expected = (UNSEEN @ model.weights.T + model.intercepts).squeeze()
    assert_allclose(model.decision_function(UNSEEN), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gamma", [0.01, 0.2, 10])
@pytest.mark.parametrize("cost", [0.01, 1, 1e3, 1e5])
def test_unbalanced_rows_give_libsvms_answer_at_any_cost_or_a_warning(cost, gamma, dtype):
    x, y = clusters(540, spread=0.7)
    kept = np.append(np.flatnonzero(y == 0), np.flatnonzero(y == 1)[:30])
    x, y, model = x[kept].astype(dtype), y[kept], SVM()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.train(x, y, cost=cost, gamma=gamma)
    if caught:
        assert cost == 1e5
        assert "did not converge" in str(caught[0].message)
        return
    svc = libsvm(x, y, cost=cost, gamma=gamma)
    reached = dual_objective(x[model.support], model.coefficients, "gaussian", gamma)
    assert reached == pytest.approx(objective_of(svc), rel=1e-3)
    assert model.classify(UNSEEN.astype(dtype), svc.predict(UNSEEN)) >= 0.99


@pytest.mark.large
def test_a_fit_that_cannot_converge_ends_with_advice(backend):
    x, y, model = X[:30] * [1, 1e5, 1e-3, 1e7, 1], Y[:30], SVM()
    with pytest.warns(PyCASPWarning, match="did not converge.*Scale each column"):
        model.train(x, y, "linear")
    assert model.classify(x).shape == y.shape


def test_a_tolerance_finer_than_rounding_ends_too():
    with pytest.warns(PyCASPWarning, match="raise tolerance"):
        objective = SVM().train(X, Y, tolerance=1e-300)
    assert objective == pytest.approx(SVM().train(X, Y, tolerance=1e-9), rel=1e-9)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_rows_far_from_zero_lose_no_digits(backend, dtype, offset):
    far = (X + offset).astype(dtype)
    near = far.astype(np.float64) - offset
    expected = trained(near, Y).decision_function(near)
    assert_allclose(trained(far, Y).decision_function(far), expected, atol=5e-3)


@pytest.mark.parametrize("kernel", NAMES)
@pytest.mark.parametrize("x", [np.zeros((6, 5)), np.ones((6, 5))], ids=["zeros", "ones"])
def test_identical_rows_with_different_labels_go_to_the_majority(backend, kernel, x):
    assert trained(x, list("aabbbb"), kernel).classify(x).tolist() == ["b"] * 6


def test_one_row_for_each_of_many_classes(backend):
    assert trained(X[:60], range(60), cost=1e3).classify(X[:60]).tolist() == list(range(60))


@pytest.mark.parametrize(
    ("name", "n_features", "scale", "cost", "gamma", "accuracy", "n_vectors"),
    [
        ("heart_scale.gz", 13, 1, 1, 1 / 13, 0.8667, 132),
        ("satimage.scale.xz", 36, 1, 16, 1, 0.913, 1610),
        ("mnist5k.xz", 784, 255, 10, 0.02, 0.961, None),
    ],
)
def test_the_public_tables_give_their_known_results(
    data, name, n_features, scale, cost, gamma, accuracy, n_vectors
):
    x, y = pycasp.read_libsvm(data / "tables" / name, n_features)
    test, truth = pycasp.read_libsvm(data / "tables" / name.replace(".xz", ".t.xz"), n_features)
    model = trained(x / scale, y, cost=cost, gamma=gamma)
    assert model.classify(test / scale, truth) == pytest.approx(accuracy, abs=0.0011)
    assert n_vectors is None or len(model.support) == pytest.approx(n_vectors, rel=0.01)
