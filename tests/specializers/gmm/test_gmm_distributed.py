"""EM over files. test_clusters.py has it on Spark and Hadoop."""

import numpy as np
import pytest
import soundfile

from map_support import feature_files
from pycasp import GMM, gmm, mfcc
from support import assert_same_parameters, gmm_of, steps


@pytest.fixture(autouse=True)
def _without_compiling(monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")


@pytest.mark.parametrize(
    ("runner", "cvtype", "dtype", "tolerance"),
    [
        ("inline", "diag", np.float32, 1e-4),
        ("inline", "full", np.float64, 1e-10),
        pytest.param("local", "diag", np.float64, 1e-10, marks=pytest.mark.slow),
    ],
)
def test_distributed_em_is_em_on_one_machine(runner, cvtype, dtype, tolerance, tmp_path):
    paths, x, start = feature_files(tmp_path, dtype, cvtype)
    spread, whole = gmm_of(start), gmm_of(start)
    expected = whole.train(x, **steps(2))
    found = gmm.train_distributed(spread, paths, runner=runner, options={"tasks": 2}, **steps(2))
    assert found == pytest.approx(expected, rel=tolerance)
    assert_same_parameters(spread.params, whole.params, tolerance)


def test_it_starts_stops_and_calls_back_as_train_does(tmp_path):
    paths, x, _ = feature_files(tmp_path)
    theirs, ours = [], []
    GMM(3, 4).train(x, max_em_iters=99, tolerance=1e-3, callback=theirs.append)
    gmm.train_distributed(GMM(3, 4), paths, max_em_iters=99, tolerance=1e-3, callback=ours.append)
    assert 1 < len(ours) == len(theirs) < 99
    assert [s.log_likelihood for s in ours] == pytest.approx([s.log_likelihood for s in theirs])


def test_the_start_is_drawn_from_all_the_files_however_they_are_shared_out(monkeypatch):
    monkeypatch.setattr("pycasp.specializers.gmm.model._MIN_SAMPLED", 1)

    def load(centre):
        return np.random.default_rng(centre).normal(centre, 1, (2000 + 20 * centre, 2))

    a, b = GMM(3, 2), GMM(3, 2)
    for model, tasks in ((a, 1), (b, 3)):
        gmm.train_distributed(model, [0, 50, 100], load=load, options={"tasks": tasks}, **steps(0))
    assert_same_parameters(a.params, b.params)
    order = a.means[:, 0].argsort()
    assert a.means[order, 0] == pytest.approx([0, 50, 100], abs=0.5)
    assert a.weights[order] == pytest.approx([2 / 9, 3 / 9, 4 / 9], abs=0.06)


def test_audio_is_trained_on_through_load(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 9000), 8000)
    expected = GMM(2, 19).train(mfcc(path), **steps(1))
    found = gmm.train_distributed(GMM(2, 19), [path], load=mfcc, **steps(1))
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (None, OSError, "No such file"),
        (np.ones((9, 5)), ValueError, "5"),
        ([[np.nan] * 4], ValueError, "nan"),
    ],
)
def test_a_bad_file_is_named_and_leaves_the_model_as_it_was(content, error, words, tmp_path):
    paths, _, start = feature_files(tmp_path)
    if content is not None:
        np.save(tmp_path / "bad.npy", content)
    model = gmm_of(start)
    with pytest.raises(error, match=f"(?i){words}") as raised:
        gmm.train_distributed(model, [*paths, tmp_path / "bad.npy"])
    assert "bad.npy" in str(raised.value)
    assert_same_parameters(model.params, start)
