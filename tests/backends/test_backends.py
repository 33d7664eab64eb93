"""Choosing a back end, and a number of threads."""

import re
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import pycasp
from pycasp import GMM, BackendError, CompilerError, backends, config
from pycasp.backends import openmp_backend, threads
from pycasp.backends.openmp_backend import OpenMPBackend
from support import DEMO, MockCompiler, command, mixture

X, START = mixture(100, 3, 2)


def test_with_no_compiler_numpy_diarizes_with_one_warning(tmp_path):
    result = command("diarize", DEMO, "--method", "hmm", PATH=tmp_path, CC=None)
    assert result.returncode == 0
    assert len({line.split()[7] for line in result.stdout.splitlines()}) == 3
    (warning,) = result.stderr.splitlines()
    assert re.search("NumPy.*No C compiler", warning)


@pytest.mark.parametrize("kind", ["missing", "broken"])
def test_auto_falls_back_once_and_a_back_end_asked_for_by_name_never(tmp_path, monkeypatch, kind):
    broken = MockCompiler(tmp_path, before="echo no headers; exit 1")
    monkeypatch.setenv("CC", str(broken.path if kind == "broken" else tmp_path / "absent"))
    cause = "no headers" if kind == "broken" else "absent', which was not found"
    with pytest.warns(pycasp.PyCASPWarning, match=cause) as caught:
        scores = [GMM(2, 3, START).score(X) for _ in range(3)]
    assert len(caught) == 1
    assert np.array_equal(scores[0], GMM(2, 3, START, backend="numpy").score(X))
    with pytest.raises(CompilerError, match=cause):
        GMM(2, 3, START, backend="openmp").score(X)


def test_a_compiler_without_openmp_still_gets_the_kernels(tmp_path, monkeypatch):
    expected = GMM(2, 3, START, backend="openmp").score(X)
    mock = MockCompiler(tmp_path, before='case "$*" in *-fopenmp*) exit 1;; esac')
    monkeypatch.setenv("CC", str(mock.path))
    assert np.array_equal(GMM(2, 3, START).score(X), expected)
    assert backends.select("GMM").describe()["threads"] == "1 (the compiler lacks OpenMP)"


@pytest.mark.toolchains
def test_apples_clang_gets_every_core_from_the_libomp_that_it_finds(tmp_path, monkeypatch):
    """The mock is LLVM's clang, which refuses a plain -fopenmp as Apple's does."""
    expected = GMM(2, 3, START, backend="openmp").score(X)
    libomp = next(Path("/usr/lib").glob("llvm-*/lib/libomp.so"))
    for name in ("libomp.dylib", "libomp.so"):
        (tmp_path / name).symlink_to(libomp)
    monkeypatch.setenv("CC", "clang")
    refusal = 'case "$*" in *"-Xpreprocessor -fopenmp"*) ;; *-fopenmp*) exit 1;; esac'
    monkeypatch.setenv("CC", str(MockCompiler(tmp_path, before=refusal).path))
    monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", "True")
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(openmp_backend, "_LIBOMP_FOLDERS", ["/absent", str(tmp_path)])
    pycasp.configure({"threads": 2})
    assert np.allclose(GMM(2, 3, START).score(X), expected)
    facts = backends.select("GMM").describe()
    assert (facts["threads"], f"-L{tmp_path} " in facts["flags"]) == ("2", True)


def test_cuda_is_an_error_when_the_component_first_runs():
    model = GMM(2, 3, START, backend="cuda")
    with pytest.raises(BackendError, match="CUDA"):
        model.score(X)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_the_thread_count_follows_a_container_s_quota(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert threads.available_cores() == expected


def test_the_thread_count_follows_the_affinity_unless_it_is_set(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {3}, raising=False)
    assert OpenMPBackend(config.settings()).threads == 1
    pycasp.configure({"threads": 3})
    assert OpenMPBackend(config.settings()).threads == 3


def test_overlapping_limits_on_blas_leave_it_as_it_was():
    before = threadpoolctl.threadpool_info()
    first, second = threads.blas_threads(1), threads.blas_threads(1)
    first.__enter__()
    assert {library["num_threads"] for library in threads._blas().info()} <= {1}
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert threadpoolctl.threadpool_info() == before
