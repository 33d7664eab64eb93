"""What is particular to OpenCL: finding a device, its limits, its cache, and Oclgrind's checks."""

import functools
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pycasp
from gpu_support import LIMITS, OwnSpec, opencl_like, target_like, unusual, usual
from pycasp import BackendError, CompilerError, config
from pycasp.backends.gpu import gpu_source
from pycasp.backends.opencl_backend import OpenCLBackend, OpenCLDevice, blocks_for
from pycasp.specializers import trials
from pycasp.specializers.svm.spec import SVMSpec
from pycasp_apps.diarization import der, diarize, load_models
from support import DEMO, ROOT, command, find_tests, gmm_of, invoke, mixture, python
from svm_support import clusters, trained

X, START = mixture(300, 19, 5)

# Oclgrind 21.10 cannot run what LLVM makes of `restrict`.
OCLGRIND = "oclgrind", "--data-races", "--local-mem-size", "65536", "--build-options", "-Drestrict="


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ((32, 1024, 48 << 10), (32, 8)),
        ((64, 256, 64 << 10), (64, 4)),
        ((16, 512, 64 << 10), (16, 8)),
        ((32, 256, 32 << 10), (32, 4)),
        ((128, 192, 1 << 20), (32, 4)),
        ((1, 1024, 32 << 10), (8, 8)),
        ((1, 1, 32 << 10), None),
        ((32, 256, 16 << 10), None),
    ],
)
def test_blocks_follow_the_device(limits, expected):
    assert blocks_for(*limits) == expected


def test_a_missing_pyopencl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(BackendError, match=r"needs PyOpenCL, which is not installed.*\[opencl\]"):
        OpenCLDevice(0)


@pytest.mark.opencl
def test_a_missing_driver_or_device_is_named(tmp_path):
    no_drivers = {"OCL_ICD_VENDORS": tmp_path, "OCL_ICD_FILENAMES": None}
    result = command("info", "--backend", "opencl", **no_drivers)
    assert (result.returncode, "OpenCL finds no device" in result.stderr) == (1, True)
    pycasp.configure({"opencl_device_id": 99})
    with pytest.raises(BackendError, match=r"opencl_device_id is 99, but the devices are 0: \w"):
        gmm_of(START, backend="opencl").score(X)


@pytest.mark.toolchains
@pytest.mark.parametrize("maker", LIMITS)
def test_every_template_is_opencl_1_2_and_fits_each_makers_local_memory(maker, tmp_path):
    gpu = target_like(maker)
    specs = [
        spec
        for spec in (*usual(gpu), *unusual(gpu))
        if gpu.has_float64 or not (isinstance(spec, SVMSpec) or getattr(spec, "itemsize", 4) == 8)
    ]
    for k, spec in enumerate(specs):
        (tmp_path / f"{k}.cl").write_text(gpu_source(spec, gpu, "opencl").text())
    flags = "-cl-std=CL1.2", "--target=spir64", "-fsyntax-only", "-Wall", "-Werror"
    clang = ["clang", *flags, "-Wno-unused-function", "-Wno-unused-variable"]
    done = subprocess.run([*clang, *tmp_path.glob("*.cl")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    cramped = gpu_source(specs[0], gpu, "opencl").text().replace(str(gpu.shared_bytes), "2000")
    done = subprocess.run([*clang, "-xcl", "-"], input=cramped, capture_output=True, text=True)
    assert "fits_in_local_memory" in done.stderr


@pytest.mark.opencl
def test_float64_in_software_has_the_bits_of_the_real_thing(tmp_path):
    backend, spec, rng = opencl_like("apple"), OwnSpec.of(tmp_path), np.random.default_rng(0)
    special = np.array(
        [0, -0.0, 1, -1, 3, 2**53, 1 + 2**-52, 2**-53, 1e308, np.inf, -np.inf, np.nan]
    )
    a, b = rng.normal(size=(2, 1 << 16)) * 2.0 ** rng.integers(-70, 70, (2, 1 << 16))
    b[:9000] = -a[:9000] * (1 + rng.integers(-9, 9, 9000) * 2.0**-52)  # Sums that cancel.
    a[9000:20000], b[9000:20000] = rng.integers(1 << 54, size=(2, 11000))  # Sums that tie.
    a[-144:], b[-144:] = (each.ravel() for each in np.meshgrid(special, special))
    floats = rng.integers(1 << 32, size=len(a), dtype=np.uint32).view(np.float32)
    floats[:4] = 0, -0.0, np.inf, -np.inf

    def check(kernel, function, *given):
        out = backend.empty(a.shape, np.float64)
        backend.launch(spec, kernel, *map(backend.upload, given), out)
        with np.errstate(all="ignore"):
            mine, theirs = backend.download(out), function(*given).astype(np.float64)
        theirs[abs(theirs) < np.finfo(float).tiny] *= 0
        assert_array_equal(mine, theirs)
        assert_array_equal(*(np.signbit(x[theirs == 0]) for x in (mine, theirs)))

    for kernel in ("add", "subtract", "multiply", "divide", "less"):
        check(kernel, getattr(np, kernel), a, b)
    check("convert", np.asarray, floats)


@pytest.mark.opencl
@pytest.mark.parametrize("autotune", [False, True])
def test_what_needs_float64_is_refused_by_name_on_a_device_without_it(use, autotune, monkeypatch):
    use(backend := opencl_like("apple"))
    monkeypatch.setattr(backend, "autotune", autotune)
    with pytest.raises(BackendError, match=r"^Data in float64 needs .*Convert it to float32"):
        gmm_of(START).score(X.astype(np.float64))
    x, y = clusters(30)
    with pytest.raises(BackendError, match=r"^The SVM needs a device with float64.*openmp"):
        trained(x.astype(np.float32), y)


@pytest.mark.opencl
def test_tuning_without_float64_leaves_the_svm_out_unless_it_is_named(use, monkeypatch):
    use(opencl_like("apple"))
    others, tuned = trials.TUNERS.keys() - {"svm"}, set()
    for name in others:  # They take minutes on PoCL.
        monkeypatch.setitem(trials.TUNERS, name, lambda _, name=name: tuned.add(name) or [])
    everything, named = invoke("tune"), invoke("tune", "svm")
    assert (everything.exit_code, named.exit_code, tuned) == (0, 1, others)
    assert everything.stderr.startswith("Warning: svm is left out. The SVM needs a device with")
    assert named.stderr.startswith("Error: The SVM needs a device with")


@pytest.mark.opencl
def test_the_thesis_method_agrees_with_openmp_with_float64_and_without(conversation, use, tmp_path):
    done = command("diarize", "--method", "thesis", "--backend", "opencl", DEMO, "-o", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (turns,) = pycasp.read_rttm(tmp_path / "conversation.rttm").values()
    run = functools.partial(diarize, conversation[0], rate=16000, method="thesis")
    expected = run()
    assert der(expected, turns).rate < 0.01
    use(opencl_like("intel"))
    with pycasp.transfers() as moved:
        assert der(expected, run()).rate < 0.01
    assert moved.uploads > 100


@pytest.mark.opencl
@pytest.mark.models
def test_the_neural_method_runs_both_networks_there_and_agrees_with_openmp(networks, conversation):
    run = functools.partial(diarize, conversation[0][: 25 * 16000], rate=16000, method="neural")
    expected = run()
    pycasp.configure({"backend": "opencl"})
    assert der(expected, run(models=(models := load_models()))).rate < 0.01
    assert [network._programs.latest.backend.name for network in models] == ["opencl"] * 2


@pytest.mark.opencl
def test_a_long_array_is_zeroed_in_pieces(monkeypatch):
    monkeypatch.setattr("pycasp.backends.opencl_backend._MAX_FILL_BYTES", 64)
    array = (device := OpenCLDevice(0)).upload(np.ones(45))
    device.zero(array[3:40])
    assert array.read().tolist() == [1] * 3 + [0] * 37 + [1] * 5


@pytest.mark.opencl
def test_a_full_device_evicts_and_then_says_so(monkeypatch):
    device = OpenCLDevice(0)
    device.capacity, device.largest_array = 10_000, 6000
    kept = [device.empty((500,), np.float64) for _ in range(2)]
    device.evict = lambda: bool(kept and kept.pop())
    with pytest.raises(BackendError, match="no room for an array of"):
        device.empty((751,), np.float64)
    assert (len(kept), device.might_hold(6001)) == (2, False)
    held = device.empty((750,), np.float64)
    assert (len(kept), device.used) == (1, 4000 + held.nbytes)
    with pytest.raises(BackendError, match="no room for another"):
        device.empty((700,), np.float64)


@pytest.mark.opencl
def test_a_failed_build_leaves_its_source_and_says_where(tmp_path):
    backend = OpenCLBackend(replace(config.settings(), cache_dir=tmp_path / "cache"))
    spec = OwnSpec.of(
        tmp_path, '<%include file="kernel.h.mako"/>\nKERNEL void f(GLOBAL wide *x) {y;}'
    )
    with pytest.raises(CompilerError, match=r"(?s)\.failed/kernel\.cl:.*undeclared identifier"):
        backend.launch(spec, "f", backend.empty((1,), float))
    (source,) = tmp_path.glob("cache/*.failed/kernel.cl")
    assert "void f_entry" in source.read_text()


def under_oclgrind(*arguments, **variables):
    assert shutil.which("oclgrind"), "Install oclgrind."
    script = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    return python("-c", script, *OCLGRIND, sys.executable, *arguments, cwd=ROOT, **variables)


@pytest.mark.opencl
def test_the_kernels_run_clean_under_oclgrind():
    options = "-q", "-p", "no:cacheprovider", "-m", "oclgrind"
    result = under_oclgrind("-m", "pytest", *options, *find_tests("gpu_templates"), timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.opencl
def test_oclgrind_would_catch_a_race_and_an_overrun(tmp_path):
    script = f"""
import pathlib, gpu_support, pycasp.experimental
spec = gpu_support.OwnSpec.of(pathlib.Path({str(tmp_path)!r}))
backend = pycasp.experimental.backend("opencl")
for kernel in ("race", "overrun"):
    backend.launch(spec, kernel, out := backend.empty((backend.target.threads,), float))
    backend.download(out)
"""
    said = under_oclgrind("-c", script, PYTHONPATH=ROOT / "tests").stderr
    assert "data race at local memory" in said
    assert "Invalid write of size 8 at global memory" in said


@pytest.mark.opencl
def test_oclgrind_has_no_cache_and_gets_its_binary_from_ours_unless_that_is_damaged(tmp_path):
    (path := tmp_path / "negate.py").write_text(
        "import sys, pycasp\n"
        "print(pycasp.elementwise(lambda a: -a)([1, 1, 1]), 'mako' in sys.modules)\n"
    )

    def run():
        return under_oclgrind(path, PYCASP_BACKEND="opencl", PYCASP_CACHE_DIR=tmp_path).stdout

    assert [run(), run()] == ["[-1. -1. -1.] True\n", "[-1. -1. -1.] False\n"]
    (binary,) = tmp_path.glob("*/kernel.bin")
    binary.write_bytes(binary.read_bytes()[:-9])
    assert run() == "[-1. -1. -1.] True\n"
