"""Choosing kernels by rule and by timing. The timings here are made up, so no test is timed."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
from onnx_support import embedder, recurrent, segmenter
from pycasp import GMM, config
from pycasp.backends import compiling, openmp_backend
from pycasp.backends.openmp_backend import OpenMPBackend
from pycasp.jit import compiler, tuning
from pycasp.specializers.gmm.spec import Shape
from pycasp.specializers.svm import smo
from support import (
    TARGETS,
    MockCompiler,
    assert_same_parameters,
    command,
    gmm_of,
    invoke,
    mixture,
    python,
)
from svm_support import clusters

X, START = mixture(3000, 19, 5)
SHAPE = Shape.of("diag", 4, 19, 5)


@pytest.fixture(autouse=True)
def cache():
    """The session's cache, whose libraries are worth keeping, with no records before or after."""
    folder = Path(os.environ["PYCASP_CACHE_DIR"])
    yield folder
    for record in folder.glob("tuning-*"):
        shutil.rmtree(record) if record.is_dir() else record.unlink()


@pytest.fixture
def few_candidates(monkeypatch):
    """Tunes among the rule's choice, V3 and the last. The slow tests build and run them all."""
    every = compiling.Tuner._candidates

    def some(tuner, problem):
        specs = every(tuner, problem)
        wanted = str(problem.rule(tuner._target).spec), "V3", [*specs][-1]
        return {name: spec for name, spec in specs.items() if name.startswith(wanted)}

    monkeypatch.setattr(compiling.Tuner, "_candidates", some)
    monkeypatch.setattr(tuning, "_MAX_ROUNDS", 2)


@pytest.fixture
def timings(monkeypatch, few_candidates):
    """Runs each trial once, and says that V3 was the fastest. Lists the results."""
    held = []

    def time_trials(trials):
        held.append([trial() for trial in trials.values()])
        return {name: 1.0 if name.startswith("V3") else 2.0 for name in trials}

    monkeypatch.setattr(compiling, "time_trials", time_trials)
    return held


@pytest.fixture
def restart(use):
    """Stands for a new process with these settings, and returns the variants that it launches."""

    def fresh(**settings):
        backend, launched = OpenMPBackend(replace(config.settings(), **settings)), []
        launch = backend.launch
        backend.launch = lambda spec, *call: launched.append(spec.variant) or launch(spec, *call)
        use(backend)
        return launched

    return fresh


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_rule_picks_a_candidate_and_the_candidates_cover_variants_and_tiles(target, cvtype):
    for shape in (Shape.of(cvtype, size, D, M) for size in (4, 8) for D, M in [(39, 1), (200, 64)]):
        candidates = shape.candidates(target)
        assert shape.rule(target).spec in candidates
        assert len({str(spec) for spec in candidates}) == len(candidates)
        assert {spec.variant for spec in candidates} == {"fused", "V1", "V2", "V3", "V4"}
        assert len({spec.tile_rows for spec in candidates}) > 1


def test_nothing_is_timed_unless_asked_for_or_when_a_variant_is_named(timings, restart):
    launched = restart()
    gmm_of(START).train(X)
    assert set(launched) == {"fused"}
    launched = restart(autotune=True)
    gmm_of(START).score(X)
    gmm_of(START, variant="V2").train(X)
    assert (set(launched), timings) == ({"fused", "V2"}, [])


def test_a_shape_is_tuned_once_and_its_winner_is_used_from_then_on(timings, restart):
    restart(autotune=True)
    tuned = gmm_of(START)
    tuned.train(X)
    gmm_of(mixture(1, 19, 8)[1]).train(X[:50])
    for autotune in (True, False):
        launched, again = restart(autotune=autotune), gmm_of(START)
        again.train(X)
        assert set(launched) == {"V3"}
        assert_same_parameters(again.params, tuned.params)
    assert len(timings) == 1
    for stats in timings[0]:  # Every candidate was given the same real work.
        assert stats.log_likelihood == pytest.approx(timings[0][0].log_likelihood)

    restart(autotune=True)
    gmm_of(mixture(1, 19, 9)[1]).train(X)
    assert len(timings) == 2


def test_a_gain_within_the_noise_does_not_displace_the_rule(monkeypatch, few_candidates):
    monkeypatch.setattr(
        compiling, "time_trials", lambda names: {n: 1 - 0.02 * ("V3" in n) for n in names}
    )
    backend = OpenMPBackend(config.settings())
    assert backend.tune(SHAPE, lambda spec: None).spec == SHAPE.rule(backend.target).spec


def test_each_processor_compiler_and_thread_count_has_its_own_record(
    timings, tmp_path, monkeypatch
):
    def is_tuned(**changes):
        return bool(OpenMPBackend(replace(config.settings(), **changes)).choose(SHAPE).seconds)

    OpenMPBackend(config.settings()).tune(SHAPE, lambda spec: list)
    assert is_tuned()
    assert not is_tuned(threads=77)
    assert not is_tuned(compiler=str(MockCompiler(tmp_path).path))
    monkeypatch.setattr(
        openmp_backend, "this_processor", lambda: compiler.Processor("other", "sse2")
    )
    assert not is_tuned()
    assert OpenMPBackend(config.settings()).tuned() == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_text(file.read_text()[:40]),
        lambda file: file.write_bytes(b"\xff\0"),
        lambda file: file.write_text("[1, 2]"),
        lambda file: file.write_text(file.read_text().replace("V3", "V9")),
        lambda file: file.write_text(file.read_text().replace("1.0", '"fast"')),
        lambda file: file.unlink() or file.mkdir(),
    ],
)
def test_a_damaged_record_is_ignored_and_made_again(timings, restart, cache, damage):
    for _ in range(2):
        restart(autotune=True)
        gmm_of(START).statistics(X)
        if len(timings) == 1:
            damage(*cache.glob("tuning-*"))
    launched = restart()
    gmm_of(START).statistics(X)
    assert (len(timings), launched) == (2, ["V3"])


def test_timing_keeps_each_trial_s_best_time_and_drops_the_slow(monkeypatch):
    clock, calls = [0.0], []

    def trial(name, seconds):
        def run():
            calls.append(name)
            clock[0] += seconds * (10 if len(calls) == 1 else 1)  # The first run is disturbed.

        return run

    monkeypatch.setattr(tuning.time, "perf_counter", lambda: clock[0])
    times = {"quick": 0.01, "close": 0.012, "slow": 0.1}
    assert tuning.time_trials({name: trial(name, s) for name, s in times.items()}) == pytest.approx(
        times
    )
    assert calls.count("slow") == 3 < calls.count("close")


def test_autotune_in_the_configuration_gives_the_same_model(cache, few_candidates):
    expected, model = GMM(5, 19), GMM(5, 19)
    expected.train(X, max_em_iters=2)
    pycasp.configure({"GMM": {"autotune": True}})
    model.train(X, max_em_iters=2)
    assert len(list(cache.glob("tuning-*"))) == 2  # Its start is k-means.
    assert_same_parameters(model.params, expected.params, 1e-4)


def test_the_command_tunes_a_shape_and_info_says_what_was_chosen_and_why(few_candidates, restart):
    def said(*arguments):
        restart()
        return invoke(*arguments).stdout

    ruled = said("info", "--cvtype", "full", "--components", 2)
    assert "M = 2\n  V4-B32, 64-row tiles" in ruled
    assert "(by rule: too few components" in ruled

    table = said("tune", "gmm", "--components", 2)
    assert table.count(" ms\n") == 3
    (winner,) = (line[2:42].strip() for line in table.splitlines() if line.startswith("*"))
    for arguments in (["--components", 2], []):
        assert f"GMM, diag, float32, D = 19, M = 2\n  {winner} (tuned: " in said("info", *arguments)


def test_the_numpy_back_end_has_nothing_to_tune(monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")
    result = invoke("tune")
    assert (result.exit_code, "nothing to tune" in result.stderr) == (1, True)
    pycasp.configure({"autotune": True})
    assert gmm_of(START).train(X) < 0


def test_the_svms_choice_is_checked_once_and_the_winner_is_used(monkeypatch, use):
    (x, y), timed, sizes = clusters(2000), [], []

    def time_trials(trials):
        timed.append({name: trial()[0].biases[0] for name, trial in trials.items()})
        return {name: 1.0 if name.endswith(" 256") else 2.0 for name in trials}

    def fit(**settings):
        use(OpenMPBackend(replace(config.settings(), **settings)))
        sizes.clear()
        return pycasp.SVM().train(x, y)

    solve = smo.solve_in_sets
    monkeypatch.setattr(smo, "solve_in_sets", lambda *a: sizes.append(a[3]) or solve(*a))
    monkeypatch.setattr(compiling, "time_trials", time_trials)
    plain = fit()
    assert not timed + sizes
    fit(autotune=True)
    assert fit(autotune=True) == pytest.approx(plain, rel=1e-5)
    assert sizes == [256]
    (biases,) = timed
    assert list(biases) == ["plain SMO", "working sets of 256", "working sets of 512"]
    assert max(biases.values()) - min(biases.values()) < 0.01


@pycasp.elementwise
def softplus(x):
    return math.log(1 + math.exp(x))


@pycasp.stencil
def slope(a):
    return a[1, 0] - a[-1, 0]


CALLS = {
    "KMeans": lambda: pycasp.KMeans(5, centers=START.means).train(X),
    "Features": lambda: pycasp.mfcc(X.ravel(), 16000),
    "Elementwise": lambda: (softplus(X).sum(dtype=float), softplus.sum(X)),
    "Stencils": lambda: slope(X),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_component_is_tuned_once_and_the_winner_gives_the_same(
    name, few_candidates, monkeypatch, use
):
    timed = []

    def time_trials(trials):
        timed.append([name for name, trial in trials.items() if trial() is not None])
        return {name: 2.0 - (name == timed[-1][-1]) for name in trials}

    expected = CALLS[name]()
    monkeypatch.setattr(compiling, "time_trials", time_trials)
    for autotune in (True, True, False):
        use(backend := OpenMPBackend(replace(config.settings(), autotune=autotune)))
        assert_allclose(CALLS[name](), expected, rtol=1e-5, atol=1e-5)
    launched = {str(spec) for spec in backend._libraries}
    ((problem, winner),) = backend.tuned().items()
    assert (len(timed), problem.startswith(name)) == (1, True)
    assert len(timed[0]) > 1
    assert timed[0][-1] in launched & {winner.partition(" (")[0]}


def test_a_network_is_tuned_for_its_batch_and_panels_and_keeps_its_bits(monkeypatch, tmp_path):
    def time_trials(trials):
        timed.append({name: np.array(trial()) for name, trial in trials.items()})
        return {name: 2.0 - name.endswith("3 vectors") for name in trials}

    monkeypatch.setattr(compiling, "time_trials", time_trials)
    network, rows, timed = pycasp.Network(recurrent(tmp_path / "a.onnx")), np.ones((3, 9, 8)), []
    pycasp.configure({"autotune": True, "threads": 2, "cache_dir": str(tmp_path)})
    for _ in range(2):
        found = list(network.map_rows(rows))
        assert network._programs.latest.program.width == 3
        assert np.array_equal(found, network(rows))
    (results,) = timed
    assert len({name.partition(",")[0] for name in results}) == 5
    assert np.ptp(list(results.values()), axis=0).max() == 0


@pytest.mark.slow
def test_the_command_tunes_each_component_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCASP_SEGMENTATION_MODEL", str(segmenter(tmp_path / "a.onnx")))
    monkeypatch.setenv("PYCASP_SPEAKER_MODEL", str(embedder(tmp_path / "b.onnx")))
    script = (
        "import pycasp.jit.tuning as t; t._MAX_ROUNDS = 1; from pycasp_apps.cli import main; main()"
    )
    names = "kmeans", "svm", "features", "functions", "networks"
    result = python("-c", script, "tune", *names, "--components", "5", "--rows", "1024")
    assert (result.returncode, result.stderr) == (0, "")
    listed = python("-m", "pycasp_apps", "info").stdout
    counts = {"KMeans": 1, "SVM": 1, "Features": 2, "Elementwise": 2, "Stencils": 2, "Network": 2}
    for name, count in counts.items():
        assert f"\n{result.stdout}".count(f"\n{name}") == listed.count(f"\n{name}") == count


def test_a_gpu_is_tuned_in_the_same_way_and_has_its_own_records(gpu):
    shape = ["--features", 3, "--components", 2]
    shape_of_it = Shape.of("diag", 4, 3, 2)
    x, start = mixture(300, 3, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            compiling, "time_trials", lambda trials: {n: 2.0 - n.startswith("V3") for n in trials}
        )
        tuned = type(gpu)(replace(config.settings(), autotune=True))
        patch.setattr("pycasp.backends.select", lambda *_: tuned)
        gmm_of(start).train(x)
    assert tuned.choose(shape_of_it).spec.variant == "V3"
    assert "V3" in command("info", *shape).stdout
    assert "V3" not in command("info", "--backend", "openmp", *shape).stdout
