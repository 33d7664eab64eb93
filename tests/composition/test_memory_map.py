"""The memory map is never stale, lets go when it should, and copes with a full device."""

import gc
import multiprocessing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import GMM, BackendError, KMeans, backends, transfers
from pycasp.composition.memory import checksum
from support import assert_same_parameters, gmm_of, mixture, noise, python, steps
from svm_support import clusters, trained

X, START = mixture(3000, 19, 5)


def assert_scores_are_true(x):
    expected = gmm_of(START, backend="numpy").score(np.array(x))
    assert_allclose(gmm_of(START).score(x), expected, rtol=1e-5)


def uploads(call, x):
    """How many times the call sent x."""
    with transfers() as moved:
        call(x)
    return moved.bytes_uploaded // x.nbytes


@pytest.fixture
def small(monkeypatch):
    """An empty simulated device that holds X four and a half times."""
    monkeypatch.setenv("PYCASP_BACKEND", "cuda-sim")
    device = backends.select("GMM").device
    while device.evict():
        pass
    gc.collect()
    monkeypatch.setattr(device, "capacity", device.used + X.nbytes * 9 // 2)
    return device


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, lambda x: np.array(x)[::-2, ::-1]])
@pytest.mark.parametrize("piece_bytes", [1000, 1 << 22])
def test_a_checksum_sees_any_one_bit_and_any_swap(form, piece_bytes, monkeypatch):
    monkeypatch.setattr("pycasp.composition.memory.PIECE_BYTES", piece_bytes)
    x = form(X)
    seen = {checksum(x)}
    for place in [(0, 0), (-1, -1), (777, 7)]:
        x[place] = np.nextafter(x[place], np.float32(99))
        seen.add(checksum(x))
    x[[3, 4]] = x[[4, 3]]
    assert len(seen | {checksum(x), checksum(x.view(np.int32)), checksum(x.reshape(19, -1))}) == 7
    assert checksum(x) == checksum(np.array(x, order="C"))


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, np.int32])
def test_a_copy_is_reused_until_its_array_changes_in_place(gpu, form):
    x = form(X)
    assert uploads(assert_scores_are_true, x) >= 1
    assert uploads(assert_scores_are_true, x) == 0
    x[-1, -1] += 1
    assert uploads(assert_scores_are_true, x) >= 1


def test_a_read_only_array_can_still_change_through_a_view_or_its_file(gpu, tmp_path):
    x = X.copy()
    view, x.flags.writeable = x[5], False
    np.save(tmp_path / "x.npy", X)
    mapped, writer = (np.load(tmp_path / "x.npy", mode) for mode in ("r", "r+"))
    for array, way_in in [(x, view), (mapped, writer)]:
        assert_scores_are_true(array)
        assert uploads(assert_scores_are_true, array) == 0
        way_in += 1
        assert_scores_are_true(array)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.ma.array, lambda x: x.astype(object)])
def test_data_in_other_forms_gets_there_too(gpu, form):
    x = X[:200].astype(np.float64)
    assert_array_equal(gmm_of(START).score(form(x)), gmm_of(START).score(x))


def test_views_that_start_at_one_address_are_told_apart(gpu):
    square = X[:19].copy()
    for view in (X, X[:100], X[::2], X[:100], square, square.T):
        assert_scores_are_true(view)


def test_a_new_array_at_a_dead_ones_address_is_not_mistaken_for_it(gpu):
    memory, identities = np.empty_like(X[:200]), []
    for k in range(5):
        memory[:] = X[k : k + 200]
        assert_scores_are_true(view := memory[:])
        identities.append(id(view))
        del view
    assert len(set(identities)) < 5


def test_a_result_that_is_changed_is_uploaded_again(gpu):
    x = pycasp.mfcc(noise(32_000), 16000)
    x -= x.mean(axis=0)
    assert_scores_are_true(x)


def test_new_parameters_replace_the_old_on_the_device(gpu):
    model = gmm_of(START)
    model.score(X)
    model.means = START.means + 1
    assert_allclose(model.score(X), gmm_of(model.params, backend="numpy").score(X), rtol=1e-5)

    x, y = clusters(60)
    svm = trained(x, y)
    before = svm.decision_function(x)
    svm.train(x, 1 - y)
    assert_allclose(svm.decision_function(x), -before, atol=0.01)


@pytest.mark.simulated
def test_copies_are_freed_when_their_arrays_and_models_die(small):
    before, (rows, labels) = small.used, clusters(60)
    x, model, svm = X.copy(), gmm_of(START), trained(rows, labels)
    model.train(x, **steps(1))
    svm.classify(rows)
    assert small.used > before + x.nbytes
    del x
    assert before < small.used < before + X.nbytes / 10
    del model, svm, rows
    assert small.used == before


@pytest.mark.simulated
def test_a_full_device_evicts_what_was_used_longest_ago(small):
    arrays, score = [X + k for k in range(5)], gmm_of(START).score
    assert [uploads(score, arrays[k]) for k in (0, 1, 2, 0, 3, 4, 0, 1)] == [1, 1, 1, 0, 1, 1, 0, 1]


@pytest.mark.simulated
@pytest.mark.parametrize("cause", ["too large", "others hold the rest"])
def test_data_that_does_not_fit_is_streamed(small, cause):
    x = np.tile(X, (5 if cause == "too large" else 2, 1))
    held = small.empty((0 if cause == "too large" else 3 * X.size,), np.float32)
    model, expected = gmm_of(START), gmm_of(START, backend="openmp")
    assert uploads(lambda x: model.train(x, **steps(1)), x) == 2
    expected.train(x, **steps(1))
    assert_same_parameters(model.params, expected.params, 1e-4)
    assert_allclose(model.aposteriori(x), expected.aposteriori(x), atol=1e-4)
    labels = KMeans(5, centers=START.means).predict(x)
    assert np.mean(labels == KMeans(5, centers=START.means, backend="numpy").predict(x)) > 0.999
    del held


@pytest.mark.simulated
def test_sound_and_rows_to_classify_are_streamed_too(small):
    samples = noise(300_000)
    expected = pycasp.mfcc(samples, 16000, backend="openmp")
    assert samples.nbytes > small.capacity
    assert_allclose(pycasp.mfcc(samples, 16000), expected, atol=2e-3)

    x, y = clusters(30_000)
    model = trained(x[:40], y[:40])
    expected = trained(x[:40], y[:40], backend="numpy").decision_function(x)
    assert_allclose(model.decision_function(x), expected, atol=5e-3)


@pytest.mark.simulated
def test_running_out_of_memory_is_a_clear_error_that_changes_no_model(small):
    x, start = mixture(10, 19, 4000)
    model, (rows, labels) = gmm_of(start), clusters(2000)
    svm = trained(rows[:20], labels[:20])
    before = svm.coefficients
    for train in (lambda: model.train(x), lambda: svm.train(rows, labels)):
        with pytest.raises(BackendError, match=r"no room for another [\d.]+ MB.*openmp"):
            train()
    assert_same_parameters(model.params, start)
    assert_array_equal(svm.coefficients, before)
    assert_scores_are_true(X)


def test_a_failed_launch_is_a_clear_error_that_changes_no_model(gpu, monkeypatch):
    model = gmm_of(START)

    def fail_from_now_on(step):
        monkeypatch.setattr(gpu, "_start", lambda *_: "an illegal access")

    with pytest.raises(BackendError, match=r"gmm_accumulate failed on the GPU.*an illegal access"):
        model.train(X, callback=fail_from_now_on, **steps(3))
    assert_same_parameters(model.params, START)


def score_in_child(queue):
    try:
        queue.put(GMM(5, 19, START).score(X).shape)
    except BackendError as error:
        queue.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_use_spawn(gpu):
    assert_scores_are_true(X)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=score_in_child, args=[queue := context.Queue()])
    child.start()
    assert 'get_context("spawn")' in queue.get(timeout=60)
    child.join()


def test_an_array_of_many_pieces_goes_up_and_comes_down_whole(gpu):
    x = np.random.default_rng(0).random(10_000_019, np.float32)
    copy = gpu.device.upload(x)
    assert np.array_equal(copy[3:].read(), x[3:])


def test_a_thread_that_outlives_the_main_one_can_take_a_checksum():
    program = """
import threading, numpy
from pycasp.composition.memory import checksum
x = numpy.ones(1 << 22)
first = checksum(x)
main = threading.main_thread()
threading.Thread(target=lambda: main.join() or print(checksum(x) == first)).start()
"""
    assert python("-c", program).stdout.strip() == "True"
