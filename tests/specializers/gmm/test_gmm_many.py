"""One call for many models gives what a call for each would."""

import copy

import pytest
from numpy.testing import assert_allclose

from pycasp import GMM
from pycasp.gmm import score_many, train_many
from support import assert_same_parameters, gmm_of, large, mixture, steps

X, START = mixture(9000, 19, 5)
INTERVALS = [[(0, 9000)], [(10, 300), (5000, 5400)], [(7, 8)], [(8000, 9000), (0, 999)], [(0, 700)]]


def width(backend):
    """A feature count for which other tests build the variants too."""
    return 3 if backend.device else 19


def assorted(backend, cvtype, variant=None):
    """Of different sizes and floors; one with a far component, and one without parameters."""
    D = width(backend)
    starts = [mixture(1, D, size, seed=size, cvtype=cvtype)[1] for size in (5, 3, 4, 11)]
    starts[3].means[2] += 1e4
    models = [gmm_of(p, variance_floor=0.1**k, variant=variant) for k, p in enumerate(starts)]
    return [*models, GMM(4, D, cvtype=cvtype, variant=variant)]


def assert_trains_as_one_by_one(backend, models, **rule):
    x, singly = mixture(9000, width(backend), 5)[0], [copy.copy(model) for model in models]
    expected = [
        g.train_on_subset(x, rows, **rule) for g, rows in zip(singly, INTERVALS, strict=True)
    ]
    tolerance = 1e-3 if backend.name == "numpy" or backend.device else 0  # Sums follow launches.
    assert_allclose(train_many(models, x, INTERVALS, **rule), expected, tolerance)
    for together, alone in zip(models, singly, strict=True):
        assert_same_parameters(together.params, alone.params, tolerance)
    assert_allclose(score_many(models, x), [model.score(x) for model in models], tolerance)


@pytest.mark.parametrize(
    ("cvtype", "variant"), [("diag", None), ("full", None), large("diag", "V2"), ("full", "V4")]
)
@pytest.mark.parametrize("work_per_launch", [large(1 << 32), 1 << 20])
def test_each_model_is_trained_as_if_alone(backend, cvtype, variant, work_per_launch, monkeypatch):
    monkeypatch.setattr(backend, "work_per_launch", work_per_launch)
    assert_trains_as_one_by_one(backend, assorted(backend, cvtype, variant), **steps(3))


def test_each_model_stops_when_it_has_settled(backend):
    x, counts = mixture(9000, width(backend), 5)[0], []
    for model, rows in zip(assorted(backend, "diag"), INTERVALS, strict=True):
        seen = []
        model.train_on_subset(x, rows, tolerance=0.01, callback=seen.append)
        counts.append(len(seen))
    assert len(set(counts)) >= 3
    assert_trains_as_one_by_one(backend, assorted(backend, "diag"), tolerance=0.01)


def test_models_of_different_kinds_can_be_mixed(backend):
    diag, full = assorted(backend, "diag", "V3"), assorted(backend, "full")
    assert_trains_as_one_by_one(backend, [diag[0], full[1], diag[2], full[3], diag[4]], **steps(2))


def test_many_models_share_each_launch(backend, monkeypatch):
    gmm_of(START).score(X)  # A device checks X once, whichever test is first to use it.
    launches, launch = [], backend.launch
    monkeypatch.setattr(backend, "launch", lambda *call: launches.append(call[1]) or launch(*call))
    models = [gmm_of(START) for _ in range(16)]
    train_many(models, X, [[(500 * k, 500 * k + 500)] for k in range(16)], **steps(3))
    score_many(models, X)
    training = ["gmm_steps"] if backend.device is None else ["gmm_accumulate"] * 4
    assert launches == [*training, "gmm_score"]


def test_if_one_fails_none_is_changed(backend):
    x, start = mixture(1000, width(backend), 5)
    x[600] = 1e30
    models = [gmm_of(start), gmm_of(start, variant="V2")]
    with pytest.raises(ValueError, match="overflow"):
        train_many(models, x, [[(0, 500)], [(500, 1000)]])
    assert_same_parameters(models[0].params, start)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: score_many([], X), "one or more GMMs"),
        (lambda g: score_many(g, X), "one or more GMMs"),
        (lambda g: score_many([g, GMM(2, 3)], X), r"one feature count, but have \[3, 19\]"),
        (lambda g: score_many([g, GMM(2, 19)], X), "has no weights"),
        (lambda g: train_many([g, g], X, INTERVALS[:2]), "twice"),
        (lambda g: train_many([g], X, INTERVALS), "each of the 1 models, but has 5"),
        (lambda g: train_many([g], X, [(0, 100)]), "pairs"),
        (lambda g: train_many([g], X, [[(0, 9001)]]), "does not fit"),
        (lambda g: train_many([g], X, [[]]), r"intervals\[0\] has no rows"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(gmm_of(START))
