"""The kernels' tests again: under clang, under the sanitizers and on Arm. Missing tools fail."""

import subprocess

import pytest

from support import ROOT, find_tests, python

pytestmark = pytest.mark.toolchains

KERNELS = ["gmm_kernels", "kmeans_kernels", "gmm_many", "gmm_input", "svm_kernels", "features"]
KERNELS += ["hmm", "custom_arrays", "gmm_hard_data", "kmeans", "custom_svm", "gmm_steps"]
KERNELS += ["network_compiler"]
ON_THE_CPU = "not (simulated or opencl or oclgrind or gpu or large or models)"


def assert_tests_pass(names, markers, *more, left_out="", **variables):
    """In two processes, either of which takes tests from the other when it has run out."""
    options = ["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", "-m", markers, *more]
    options += ["-n", "2", "--dist", "worksteal", "-k", f"not (numpy or separate{left_out})"]
    files = find_tests(*names)
    result = python("-m", "pytest", *options, *files, cwd=ROOT, timeout=1200, **variables)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The environment in which a bad access or undefined behaviour in a kernel ends the process."""
    where = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")  # It must find C++'s exceptions at start-up.
    ]
    # The last -O wins. -Og builds much faster than -O1, and keeps every kind of check.
    # The compiler itself is not under test, and is slow on the sanitizer's malloc.
    compiler = tmp_path_factory.mktemp("sanitized") / "gcc"
    compiler.write_text('#!/bin/sh\nLD_PRELOAD= exec gcc "$@" -Og\n')
    compiler.chmod(0o755)
    return {
        "CC": f"{compiler} -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(where),
        # Python leaves its own memory to the system. Fresh pages for each array are slow.
        "ASAN_OPTIONS": "detect_leaks=0 allocator_release_to_os_interval_ms=-1",
        "PYCASP_BACKEND": "openmp",
    }


def test_the_kernels_build_without_a_warning_and_pass_under_clang():
    """Full covariances are slow to build, so they meet each variant but not each tile size."""
    warnings = "-Wall -Werror -Wno-unused-function -Wno-psabi -Wno-pass-failed"
    options = {"left_out": " or (whatever_tuning and full)", "CC": f"clang {warnings}"}
    assert_tests_pass([*KERNELS, "processes"], ON_THE_CPU, **options)


def test_the_kernels_pass_on_arm():
    """Emulated vectors are slow, so it leaves out the long fits that compare bits."""
    names = ["gmm_kernels", "kmeans_kernels", "svm_kernels", "features", "hmm", "gmm_steps"]
    names += ["custom_arrays", "custom_meaning", "network_compiler"]
    options = {"left_out": " or _bit or full-129", "PYTHONPATH": ROOT / "tests/arm"}
    assert_tests_pass(names, f"{ON_THE_CPU} and not (widths or slow)", "-p", "on_arm", **options)


def test_the_kernels_run_clean_under_the_sanitizers(sanitized):
    # Split vectors take minutes to build.
    assert_tests_pass(KERNELS, f"{ON_THE_CPU} and not widths", **sanitized)


def test_the_sanitizers_would_catch_a_work_space_that_is_too_small(sanitized, tmp_path):
    name = "openmp/gmm/pass.h.mako"
    text = (ROOT / "pycasp/templates" / name).read_text()
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(text.replace("TILE * (3 * D + 1 + M)", "TILE * (3 * D + M)"))
    script = f"""
import pycasp
pycasp.configure({{"template_path": {str(tmp_path)!r}}})
pycasp.GMM(1, 1, ([1], [[0]], [[1]])).score([[0]])
"""
    assert "heap-buffer-overflow" in python("-c", script, **sanitized).stderr
