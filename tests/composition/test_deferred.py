"""`pycasp.deferred` gives what the same code gives without it."""

import contextlib
import copy
import itertools
import math
import os
import pickle
import select
import signal
import time
import traceback
import warnings
import weakref

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import pycasp
from pycasp import GMM, SVM, KMeans
from pycasp.backends.threads import Cores
from pycasp.composition import deferred, execute

OFFSET = 1.0


@pycasp.elementwise
def scaled(x):
    return x * 1.1


@pycasp.elementwise
def shifted(x):
    return x + OFFSET


@pycasp.stencil
def smoothed(x):
    return 0.25 * x[-1, 0] + 0.75 * x[0, 0]


@pycasp.defer
def trained_twice(model, X, Y):
    return model.train(X, max_em_iters=1) + model.train(Y, max_em_iters=1)


@pycasp.defer(pure=True)
def rescored(model, X):
    return X - model.score(X)[:, None] / 100 + OFFSET


@pycasp.defer
def halve(X):
    X /= 2


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


def rows(seed, n=60):
    return np.random.default_rng(seed).standard_normal((n, 3), np.float32)


class Program:
    """Random calls on a few models and arrays. Its choices never depend on a result."""

    def __init__(self, seed):
        global OFFSET
        OFFSET, self.rng = 1.0, np.random.default_rng(seed)
        self.arrays, self.results = [rows(k) for k in range(3)], []
        self.gmms, self.kmeans, self.svm = [GMM(2, 3, seed=k) for k in range(3)], KMeans(2), SVM()
        self.svm.train(rows(0), np.arange(60) % 3)
        for model in (*self.gmms, self.kmeans):
            model.train(rows(9))

    def run(self):
        for _ in range(30):
            self.step(
                *(
                    pool[self.rng.integers(len(pool))]
                    for pool in (self.arrays, self.arrays, self.gmms)
                )
            )

    def step(self, X, Y, gmm):
        global OFFSET
        place, number = self.rng.integers(3), self.rng.random()
        calls = [
            lambda: gmm.train(X, max_em_iters=2),
            lambda: gmm.score(X).mean() + 1,
            lambda: gmm.score(X),
            lambda: gmm.update(gmm.statistics(X)),
            lambda: pycasp.gmm.train_many(self.gmms, X, [[(0, 30)]] * 3, max_em_iters=1),
            lambda: pycasp.gmm.score_many(self.gmms, X),
            lambda: self.kmeans.train(X, max_iters=2),
            lambda: self.kmeans.predict(X),
            lambda: self.svm.train(X, np.arange(60) % 3),
            lambda: self.svm.decision_function(X),
            lambda: shifted.sum(scaled(X)),
            lambda: pycasp.Pipeline(scaled, gmm.train, gmm.score)(X),
            lambda: trained_twice(gmm, X, Y),
            lambda: pycasp.defer(lambda: gmm.score(X) * number)(),
            lambda: pycasp.defer(lambda: gmm.score(X) * number, pure=True)(),
            lambda: gmm.means.copy(),
            lambda: setattr(gmm, "means", gmm.means + number),
            lambda: setattr(self.kmeans, "centers", None) or self.kmeans.train(Y, max_iters=1),
            lambda: X.__setitem__(place, number),
            lambda: scaled(X, out=np.asarray(Y)) is None,
            lambda: halve(X),
            lambda: float(gmm.bic(X)),
        ]
        arrays = [
            lambda: shifted(scaled(X)),
            lambda: smoothed(X),
            lambda: scaled(X),
            lambda: rescored(gmm, X),
            lambda: np.tanh(X - Y / 2),
        ]
        faults = [
            lambda: gmm.train(X * np.float32("nan")),
            lambda: trained_twice(gmm, X, np.zeros((5, 2))),
            lambda: shifted(scaled(X) > 0, Y),
            lambda: self.svm.train(X, [0]),
            lambda: 1 / 0,
        ]
        if (kind := self.rng.random()) < 0.02:
            faults[self.rng.integers(len(faults))]()
        elif kind < 0.05:
            try:
                faults[place]()
            except (ValueError, TypeError) as error:
                self.results.append(str(error))
        elif kind < 0.1:
            OFFSET = number
        elif kind < 0.16:
            self.gmms[place] = gmm.adapt(X)
            self.results.append(gmm)
        elif kind < 0.4:
            self.arrays[place] = arrays[self.rng.integers(len(arrays))]()
        else:
            self.results.append(calls[self.rng.integers(len(calls))]())


def bits(value):
    if isinstance(value, GMM | KMeans | SVM):
        names = {GMM: ("weights", "means", "covars"), KMeans: ["centers"], SVM: ["coefficients"]}
        return [bits(getattr(value, name)) for name in names[value.__class__]]
    array = np.asarray(value)
    return repr(value) if array.dtype == object else (array.dtype, array.shape, array.tobytes())


def outcome(seed, block):
    program = Program(seed)
    models = [*program.gmms, program.kmeans, program.svm]
    try:
        with block():
            program.run()
    except (ValueError, TypeError, ZeroDivisionError) as error:
        return repr(error), list(map(bits, models))
    return None, list(map(bits, [*models, *program.gmms, *program.arrays, *program.results]))


def test_random_programs_give_the_sequential_results_to_the_bit(backend):
    n_failing = 0
    for seed in range(24 if backend.name == "openmp" else 8):
        expected = outcome(seed, contextlib.nullcontext)
        assert outcome(seed, pycasp.deferred) == expected, seed
        n_failing += expected[0] is not None
    assert 0 < n_failing < seed


@pytest.mark.slow
def test_worker_processes_give_the_same_bits_and_may_die(monkeypatch, tmp_path):
    def loop():
        results = [pycasp.mfcc(tmp_path / "a.wav", n_coefficients=k) for k in range(5, 12)]
        for k in range(8):
            (model := GMM(2, 3)).train(rows(k))
            results += [model, model.score(rows(9)).mean(), model.adapt(rows(8))]
        return results

    def workers():
        with pycasp.deferred() as graph:
            found = loop()
        assert list(map(bits, found)) == expected
        return {record.worker for record in graph._records}

    soundfile.write(tmp_path / "a.wav", rows(0, 4000) / 9, 16000)
    expected, deadline = list(map(bits, loop())), time.monotonic() + 60
    for name in ("_WORTH_STARTING", "_WORTH_SENDING"):
        monkeypatch.setattr(execute, name, 0)
    while not any("process" in worker for worker in workers()):
        assert time.monotonic() < deadline
    for seed in range(100, 112):
        assert outcome(seed, pycasp.deferred) == outcome(seed, contextlib.nullcontext), seed
    (worker := execute._workers._idle.get())._process.kill()
    execute._workers._idle.put(worker)
    workers()
    execute._workers.close()


def test_independent_calls_run_at_once_and_a_value_waits_for_no_later_one():
    @pycasp.defer(pure=True)
    def meet(write_to, read_from):
        os.write(write_to, b"!")
        return bool(select.select([read_from], [], [], 20)[0])

    (a, to_a), (b, to_b), (c, to_c) = pipes = [os.pipe() for _ in range(3)]
    with pycasp.deferred():
        first, second, last = meet(to_a, b), meet(to_b, a), meet(to_a, c)
        assert [first, second] == [True, True]
        os.write(to_c, b"!")
    assert last
    for descriptor in itertools.chain(*pipes):
        os.close(descriptor)


def test_a_proxy_acts_as_its_value():
    (model := GMM(2, 3)).train(X := rows(0))
    plain, total = model.score(X), model.bic(X)
    with pycasp.deferred():
        scores, bic, pair = model.score(X), model.bic(X), pycasp.defer(divmod, pure=True)(7, 2)
        doubled = 2 * scores - plain
    assert (scores.shape, len(scores), isinstance(scores, np.ndarray)) == ((60,), 60, True)
    for same in (doubled, list(scores), pickle.loads(pickle.dumps(scores)), copy.copy(scores)):
        assert_array_equal(same, plain)
    assert_array_equal(np.concatenate([scores, scores[:1]]), np.append(plain, plain[0]))
    assert_array_equal(model.score(np.tile(scores[:, None], 3)).shape, [60])
    assert (f"{bic:.1f}", math.floor(bic), bic > 0, {bic}) == (
        f"{total:.1f}",
        total // 1,
        True,
        {total},
    )
    assert [*pair] == [3, 1]


def test_an_error_names_its_line_and_later_calls_never_happened():
    early, late = GMM(2, 3), GMM(2, 3)

    def program():
        with pycasp.deferred():
            early.train(rows(0))
            early.score(np.zeros((4, 5)))
            results.append(late.train(rows(1)))

    results = []
    with pytest.raises(ValueError, match="5") as caught:
        program()
    assert "early.score(np.zeros((4, 5)))" in "".join(traceback.format_exception(caught.value))
    assert (early.params is None, late.params is None) == (False, True)
    with pytest.raises(ValueError, match="5"):
        float(results[0])


def test_a_warning_comes_once_from_its_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pycasp.deferred():
            SVM().train(rows(0), np.arange(60) % 2, max_steps=1)
    assert [(each.category, each.filename) for each in caught] == [(pycasp.PyCASPWarning, __file__)]


def test_a_file_is_read_as_it_was_at_the_call(tmp_path):
    path, expected, found = tmp_path / "a.wav", [], []
    for results, block in (expected, contextlib.nullcontext), (found, pycasp.deferred):
        with block() as graph:
            for k in range(3):
                soundfile.write(path, rows(k, 4000) / 9, 16000)
                results += [pycasp.mfcc(path), pycasp.fbank(pycasp.load_audio(path), 16000)]
            path.unlink()
    assert list(map(bits, found)) == list(map(bits, expected))
    assert "the program" not in {record.worker for record in graph._records}


def test_a_broken_promise_of_purity_is_an_error(monkeypatch):
    def indirect():
        return np.model_of_this_test.means

    monkeypatch.setattr(np, "model_of_this_test", model := GMM(2, 3), raising=False)
    for function, arguments, message in [
        (np.copyto, (rows(0), 0), "copyto is declared pure, but it changed"),
        (list.append, ([], 1), "remove pure=True"),
        (GMM.train, (GMM(2, 3), rows(0)), "remove pure=True"),
        (indirect, (), "Pass the value as an argument"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message), pycasp.deferred():  # noqa: PT012
            pycasp.defer(function, pure=True)(*arguments)
            model.train(rows(0))


def test_chains_fuse_repeats_are_made_once_and_values_are_freed(tmp_path):
    X = rows(0)

    @pycasp.defer(pure=True)
    def spread(X):
        return X - X.mean()

    with pycasp.deferred() as graph:
        cell = weakref.ref((chained := spread(X))._cell)
        chained = shifted(scaled(shifted(chained)))
        first, second = scaled(X), scaled(X)
        first[:] = 0
        assert cell() is None
    assert_array_equal(chained, shifted(scaled(shifted(X - X.mean()))))
    assert_array_equal(second, scaled(X))
    names = [record.name for record in graph._records if record.worker]
    assert names == ["spread", "shifted", "scaled", "deepcopy"]
    graph.draw(tmp_path / "graph.svg")
    assert "spread, test_deferred.py" in (tmp_path / "graph.svg").read_text()


def test_a_large_array_is_not_copied_and_is_still_safe_to_change(monkeypatch):
    monkeypatch.setattr(deferred, "_MAX_ARRAY_BYTES", 100)
    with pycasp.deferred() as graph:
        result = shifted(scaled(X := rows(0)))
        X[:] = 0
    assert_array_equal(result, shifted(scaled(rows(0))))
    assert [record.worker[:6] for record in graph._records] == ["the pr", "thread"]


def test_values_stay_on_the_device(gpu):
    (model := GMM(2, 3)).train(rows(0))
    X = rows(1, 5000)
    with pycasp.transfers() as copies, pycasp.deferred():
        smooth = smoothed(X)
        results = model.bic(smooth), model.bic(scaled(smooth))
    assert copies.bytes_uploaded + copies.bytes_downloaded < 1.5 * X.nbytes
    assert results == (model.bic(smoothed(X)), model.bic(scaled(smoothed(X))))


def test_ctrl_c_stops_it_all():
    model = GMM(2, 3)

    @pycasp.defer(pure=True)
    def slow(k):
        if k == 0:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), pycasp.deferred() as graph:  # noqa: PT012
        for k in range(200):
            slow(k)
        model.train(rows(0))
    signal.signal(signal.SIGINT, handler)
    time.sleep(0.15)
    begun = [record for record in graph._records if record.worker]
    assert (len(begun) < 6, model.params) == (True, None)


def test_cores_are_shared_out_and_never_lent_twice():
    cores = Cores(8)
    with cores.task(False), cores.borrowed(16) as alone:
        assert alone == 8
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(cores.task(False))
        assert [stack.enter_context(cores.borrowed(16)) for _ in range(3)] == [4, 4, 1]


def test_only_a_call_that_might_differ_is_made_at_once():
    class Own:
        value = 1

    def where(function, *arguments, pure=True):
        with pycasp.deferred() as graph:
            pycasp.defer(function, pure=pure)(*arguments)
        return graph._records[0].worker[:6]

    assert where(rescored, GMM(1, 3, ([1], [[0] * 3], [[1] * 3])), rows(0)) == "thread"
    assert where(lambda x: np.sum([math.sin(x), OFFSET]), 1) == "thread"
    assert where(abs, 1, pure=False) == where(id, Own()) == where(sum, [0] * 30_000) == "the pr"

    with contextlib.suppress(KeyError), pycasp.deferred() as graph:
        [scaled(rows(k)) for k in [0]]
        with contextlib.nullcontext():
            scaled(rows(1))
        try:
            [scaled(rows(k)) for k in [2]]
            raise ValueError
        except ValueError:
            scaled(rows(3))
        next(scaled(rows(k)) for k in [4])
    places = [record.worker[:6] for record in graph._records]
    assert places == ["thread", "the pr", "the pr", "thread", "thread"]
