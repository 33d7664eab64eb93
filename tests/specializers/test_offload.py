"""When `auto` moves a fit to the card, and that a card which fails costs only time."""

import gc
import multiprocessing
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
from pycasp import GMM, BackendError, KMeans, transfers
from pycasp.errors import FallbackWarning
from pycasp.specializers import feed
from support import assert_same_parameters, gmm_of, mixture, steps

X, START = mixture(400, 3, 9)
WORK = len(X) * 2 * 9 * 7 * 20  # Of twenty steps.
FIT = {"max_em_iters": 20, "tolerance": 1}  # It settles at once.


@pytest.fixture
def card(gpu, monkeypatch):
    """Any device stands for the card, beside a host of one core, and a small fit for a long one."""
    monkeypatch.setenv("PYCASP_BACKEND", "auto")
    monkeypatch.setattr(feed, "usable_card", lambda number: gpu.device)
    monkeypatch.setattr(feed, "available_cores", lambda: 1)
    monkeypatch.setattr(feed, "MIN_WORK", WORK)
    monkeypatch.setattr(gpu.device, "float64_slowdown", 2)
    feed.warn_of_cpu.cache_clear()
    return gpu.device


def fitted(x=X, backend=None, **options):
    """The parameters, and whether the card was used."""
    model = gmm_of(START, backend=backend)
    with transfers() as moved:
        model.train(x, **FIT | options)
    return model.params, moved.uploads > 0


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, lambda x: [x[:99], x[99:]]])
def test_a_long_fit_moves_to_the_card_and_gives_what_the_cpu_does(card, form):
    weights = np.arange(len(X)) % 3
    params, on_card = fitted(form(X), sample_weight=weights)
    assert on_card
    assert_same_parameters(params, fitted(backend="openmp", sample_weight=weights)[0], 1e-4)


def test_so_do_k_means_and_a_fit_from_no_start(card, monkeypatch):
    monkeypatch.setattr(feed, "MIN_WORK", 1)
    monkeypatch.setattr(feed, "_MIN_WORK_FOR_A_BYTE", 1)
    for train in (
        lambda backend: KMeans(4, backend=backend).train(X, max_iters=3),
        lambda backend: GMM(4, 3, backend=backend).train_on_subset(X, [(9, 300)], **steps(2)),
    ):
        with transfers() as moved:
            result = train(None)
        assert moved.bytes_uploaded > X.nbytes
        assert_allclose(result, train("openmp"), rtol=1e-4)


def test_a_fit_stays_if_it_is_short_or_a_back_end_is_named(card, monkeypatch):
    assert not fitted(X[1:])[1]
    assert not fitted(max_em_iters=19)[1]
    assert not fitted(X[1:], max_em_iters=1000)[1]
    assert not fitted(backend="openmp")[1]
    monkeypatch.setenv("PYCASP_BACKEND", "openmp")
    assert not fitted()[1]


def test_it_stays_if_it_takes_few_of_the_rows_that_would_be_uploaded(card):
    with transfers() as moved:
        gmm_of(START).train_on_subset(X.repeat(9, axis=0), [(0, len(X))], **FIT)
    assert moved.uploads == 0


def test_it_stays_if_the_host_is_the_faster(card, monkeypatch):
    monkeypatch.setattr(feed, "available_cores", lambda: card.target.multiprocessors)
    monkeypatch.setattr(card, "float64_slowdown", 64)
    assert fitted()[1]
    assert not fitted(X.astype(np.float64))[1]
    monkeypatch.setattr(feed, "available_cores", lambda: card.target.multiprocessors + 1)
    assert not fitted()[1]


def test_nothing_is_left_on_the_card(card, gpu):
    def used():
        if gpu.name == "cuda":
            return pytest.importorskip("cupy").get_default_memory_pool().total_bytes()
        return card.used

    gc.collect()
    card.release()
    before, model = used(), gmm_of(START)
    model.train(X, **FIT)
    assert used() == before


def test_a_bad_value_is_named_as_it_is_on_the_host(card):
    parts = [X[:99], X[99:].copy()]
    parts[1][5, 2] = np.nan
    with pytest.raises(ValueError, match=r"X\[1\].* 5"):
        fitted(parts)


@pytest.mark.parametrize("trouble", ["no room", "broken"])
def test_a_card_that_fails_is_named_once_and_the_cpu_does_the_fit(card, monkeypatch, trouble):
    def fail():
        raise BackendError("The card is broken.")

    if trouble == "no room":
        monkeypatch.setattr(card, "capacity", X.nbytes)
    else:
        monkeypatch.setattr(card, "pace", fail)
    with pytest.warns(FallbackWarning, match=f"running on the CPU.*{trouble}") as caught:
        results = fitted()[0], fitted()[0]
    assert len(caught) == 1
    for params in results:
        assert_same_parameters(params, fitted(backend="openmp")[0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_afterwards_fits_on_the_cpu(card):
    def child():
        warnings.simplefilter("ignore", FallbackWarning)
        assert_same_parameters(fitted()[0], expected)

    expected = fitted(backend="openmp")[0]
    assert fitted()[1]
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_without_a_card_nothing_is_said(monkeypatch):
    monkeypatch.setattr(feed, "MIN_WORK", 1)
    pycasp.configure({"cuda_device_id": 99})
    assert_same_parameters(fitted()[0], fitted(backend="openmp")[0])
