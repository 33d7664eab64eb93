"""What a function changes in its item reaches the caller's, or is refused."""

import types
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pycasp

X = np.random.default_rng(0).standard_normal((200, 2))


def items():
    holder = types.SimpleNamespace(svm=pycasp.SVM(), log=[])
    return [
        pycasp.GMM(2, 2),
        (pycasp.KMeans(2), X.copy()),
        {"own": holder},
        np.random.default_rng(0),
    ]


def change(item):
    if isinstance(item, tuple):
        item[1][:] *= 2
        return item[0].train(item[1])
    if isinstance(item, dict):
        item["own"].log.append(item["own"].svm.train(X, X[:, 0] > 0))
        item["again"] = item["own"]
        return None
    return item.train(X) if isinstance(item, pycasp.GMM) else item.random()


def test_workers_leave_the_items_as_the_plain_loop_does():
    plain, sent = items(), items()
    svm = sent[2]["own"].svm
    assert pycasp.map(change, sent, options={"workers": 2}) == list(map(change, plain))
    for gmm, (kmeans, rows), both, rng in plain, sent:
        assert_array_equal(gmm.score(X), plain[0].score(X))
        assert_array_equal(kmeans.centers, plain[1][0].centers)
        assert_array_equal(rows, 2 * X)
        assert (both["again"] is both["own"], len(both["own"].log)) == (True, 1)
        assert rng.random() == np.random.default_rng(0).random(2)[1]
    assert_array_equal(svm.coefficients, plain[2]["own"].svm.coefficients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (
            lambda pair: pair[0].train(pair[1]),
            [(pycasp.GMM(2, 2), X)] * 2,
            "another item has changed",
        ),
        (pycasp.GMM(2, 2).train, [X, X], "GMM that all the items share"),
        (deque.pop, [deque([1]), deque([2])], "deque, which cannot be brought back"),
    ],
)
def test_a_change_that_cannot_come_back_is_refused(function, data, message):
    with pytest.raises(pycasp.MapError, match=message):
        pycasp.map(function, data, options={"workers": 2})


def test_resuming_does_not_skip_a_change(tmp_path):
    for _ in range(2):
        pycasp.map(change, [model := pycasp.GMM(2, 2)], options={"resume": tmp_path / "kept"})
        assert model.params is not None
