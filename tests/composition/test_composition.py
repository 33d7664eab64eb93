"""Pipelines, resident arrays, and what they save in copies."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from pycasp import GMM, SVM, KMeans, Pipeline, resident, transfers
from pycasp.backends.device import DeviceArray
from pycasp.composition import memory
from pycasp_apps.diarization import der, diarize
from support import gmm_of, mixture, steps
from svm_support import clusters, trained

X, START = mixture(2000, 19, 5)
features = partial(pycasp.mfcc, rate=16000)


@pytest.fixture
def samples(conversation):
    return conversation[0][16_000:176_000].copy()


@pytest.fixture
def speakers():
    """A background model, and an SVM for its supervectors."""
    rng = np.random.default_rng(0)
    rows = START.means.ravel() + rng.normal(0, 3, (20, START.means.size))
    return gmm_of(START), trained(rows, np.arange(20) % 2, backend=None, gamma=1e-3)


def test_a_pipeline_gives_what_its_stages_give_one_by_one(backend, samples):
    piped, alone = GMM(4, 19), GMM(4, 19)
    scores = Pipeline(features, partial(piped.train, **steps(2)), piped.score)(samples)
    alone.train(x := features(samples), **steps(2))
    assert_array_equal(scores, alone.score(x))

    kmeans = KMeans(2)
    inertia = Pipeline(Pipeline(features, piped.aposteriori), kmeans.train)(samples)
    assert inertia == KMeans(2).train(alone.aposteriori(x))


def test_any_other_function_gets_numpy_arrays_and_so_does_the_caller(backend, samples):
    model, seen = gmm_of(START), []
    pipeline = Pipeline(features, lambda x: seen.append(x) or x[::2] / 2, model.aposteriori)
    assert_array_equal(pipeline(samples), model.aposteriori(features(samples)[::2] / 2))
    assert type(seen[0]) is np.ndarray


def test_a_subclasss_own_method_is_not_passed_over(backend, samples):
    class Shifted(GMM):
        def aposteriori(self, x):
            return super().aposteriori(x + 1)

    model = Shifted(5, 19, START)
    expected = gmm_of(START).aposteriori(features(samples) + 1)
    assert_array_equal(Pipeline(features, model.aposteriori)(samples), expected)


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_supervector_is_the_adapted_means(backend, cvtype, iterations):
    x, start = mixture(300, 19, 5, cvtype=cvtype)
    start.means[4] += 1e4
    model, options = gmm_of(start), {"relevance": 4, "iterations": iterations}
    expected = model.adapt(x, **options).means.reshape(1, -1)
    assert_allclose(model.supervector(x, **options), expected, rtol=1e-12)


def test_a_pipeline_can_be_pickled(samples):
    pipeline = Pipeline(features, gmm_of(START).aposteriori)
    assert_array_equal(pickle.loads(pickle.dumps(pipeline))(samples), pipeline(samples))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Pipeline, "at least one stage"),
        (lambda: Pipeline(features, SVM()), "Stage 2 is <SVM, untrained>.*a model's method"),
        (lambda: resident(X.tolist()).__enter__(), "given a list.*np.asarray"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_resident_array_is_read_only_inside_its_blocks_alone():
    x = X.copy()
    view = x[:9]
    with resident(x):
        with resident(x, view):
            assert not view.flags.writeable
        with pytest.raises(ValueError, match="read-only"):
            x[0] = 0
    assert x.flags.writeable
    with pytest.raises(KeyError), resident(x, x[5:], view):
        raise KeyError
    assert x.flags.writeable
    assert view.flags.writeable


@pytest.mark.parametrize("form", [np.array, np.asfortranarray])
def test_a_change_through_an_earlier_view_is_an_error_and_is_seen_afterwards(backend, form):
    x, model = form(X), gmm_of(START)
    view = x[-1]
    with pytest.raises(ValueError, match="changed inside its block"), resident(x):  # noqa: PT012
        model.score(x)
        view[-1] += 1
    assert_array_equal(model.score(x), model.score(x.copy()))


def test_nothing_is_copied_on_the_cpu(samples):
    with transfers() as moved:
        Pipeline(features, gmm_of(START).score)(samples)
    assert vars(moved) == vars(pycasp.Transfers())


def test_features_go_into_training_and_scoring_without_leaving_the_device(gpu, samples):
    model, size = gmm_of(START), features(samples[::-1]).nbytes
    with transfers() as moved:
        scores = Pipeline(features, partial(model.train, **steps(2)), model.score)(samples)
    assert 0 < moved.bytes_uploaded - samples.nbytes < size / 10
    assert 0 < moved.bytes_downloaded - scores.nbytes < size / 10


def test_plain_calls_download_the_features_but_never_upload_them(gpu, samples):
    model, x = gmm_of(START), features(samples)
    with transfers() as moved:
        model.train(x, **steps(2))
        model.score(x)
    assert moved.bytes_uploaded < x.nbytes / 10


def test_a_gmms_parameters_stay_from_training_to_scoring(gpu):
    model = gmm_of(START)
    model.train(X, **steps(2))
    with transfers() as moved:
        model.score(X)
    assert moved.bytes_uploaded == 48  # One job and one interval.


def test_a_supervector_goes_into_the_svm_without_leaving_the_device(gpu, speakers):
    background, svm = speakers
    expected = svm.decision_function(background.adapt(X).means)
    background.supervector(X)
    with transfers() as moved:
        found = Pipeline(background.supervector, svm.decision_function)(X)
    assert_allclose(found, expected, rtol=1e-9)
    assert max(moved.bytes_uploaded, moved.bytes_downloaded) < START.means.nbytes / 4


def test_support_vectors_stay_from_training_to_classifying(gpu):
    x, y = clusters(200, 2, 300, spread=0.1)
    model, unseen = trained(x, y), x[:3].copy()
    with transfers() as first:
        model.classify(unseen)
    with transfers() as second:
        model.classify(unseen)
    assert first.bytes_uploaded - unseen.nbytes < model.get_support_vectors().nbytes / 50
    assert second.bytes_uploaded == 3 * 16  # The rows' numbers and norms.


def test_inside_resident_only_the_upload_takes_a_checksum_and_it_serves_any_rows(gpu, monkeypatch):
    x, model = X.copy(), gmm_of(START)
    expected = model.score(X)
    with resident(x), transfers() as moved, monkeypatch.context() as patch:
        checksum, checked = memory.checksum, []
        patch.setattr(memory, "checksum", lambda a: checked.append(a.shape) or checksum(a))
        parts = [model.score(x[start : start + 500]) for start in range(0, 2000, 500)]
        model.train_on_subset(x, [(5, 900)], **steps(1))
    assert_array_equal(np.concatenate(parts), expected)
    assert x.nbytes <= moved.bytes_uploaded < 1.05 * x.nbytes
    assert checked == [x.shape]


def test_a_change_that_is_undone_inside_the_block_leaves_no_stale_copy(gpu):
    x, model = X.copy(), gmm_of(START)
    view = x[0]
    with resident(x):
        view += 1
        with pytest.raises(ValueError, match="changed inside its block"):
            model.score(x)
        view[:] = X[0]
    assert_array_equal(model.score(x), model.score(X))


def test_a_diarization_is_as_on_the_cpu(gpu, conversation, monkeypatch):
    samples = conversation[0][: 30 * 16000]
    turns = diarize(samples, rate=16000, method="hmm")
    monkeypatch.setenv("PYCASP_BACKEND", "openmp")
    assert der(diarize(samples, rate=16000, method="hmm"), turns, collar=0).rate <= 0.01
    assert len({turn.speaker for turn in turns}) == 3


def test_the_thesis_s_method_sends_its_features_up_once(gpu, conversation, monkeypatch):
    samples, train, seen = conversation[0][: 35 * 16000], pycasp.Agglomerative.train, []

    def counted(clustering, frames):
        with monkeypatch.context() as patch:
            write, sent = DeviceArray.write, []
            patch.setattr(DeviceArray, "write", lambda a, b: sent.append(a.shape) or write(a, b))
            clusters = train(clustering, frames)
        seen.append((frames, sent))
        return clusters

    monkeypatch.setattr(pycasp.Agglomerative, "train", counted)
    turns = diarize(samples, rate=16000, method="thesis")
    monkeypatch.setenv("PYCASP_BACKEND", "openmp")
    assert der(diarize(samples, rate=16000, method="thesis"), turns, collar=0).rate <= 0.01
    assert len({turn.speaker for turn in turns}) == 3

    frames, sent = seen[0]
    assert sent.count(frames.shape) == 1
    # All else of that width is 5 centres, or the 38 points that stand for each of 5 k Gaussians.
    assert all(n == 5 or n % 190 == 0 for n, *D in sent if D == [19] and n != len(frames))
