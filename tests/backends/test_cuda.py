"""The real toolchain, with no card: nvcc on every template, and CuPy as far as it goes."""

import math
import re
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from pycasp import GMM, BackendError, CompilerError, config, elementwise, stencil
from pycasp.backends import cuda_backend
from pycasp.backends.cuda_sim_backend import simulator
from pycasp.backends.device import GPU
from pycasp.backends.gpu import cuda_source
from pycasp.composition.arrays import ArraysSpec
from pycasp.specializers.custom import spec as custom
from pycasp.specializers.features import recipe
from pycasp.specializers.features.trajectories import TrajectoriesSpec
from pycasp.specializers.gmm.choice import Shape
from pycasp.specializers.kmeans import spec as kmeans
from pycasp.specializers.svm.spec import SVMSpec
from support import ROOT, mixture

X, START = mixture(100, 3, 2)
NAMES = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
NAMES += " erf erfc gamma lgamma sqrt floor ceil trunc isnan isinf"
OF_ONE_NUMBER = [getattr(math, name) for name in NAMES.split()]

# A T4, an H100 and an RTX 5090, with the limits in NVIDIA's programming guide.
CARDS = [GPU(75, 40, 64 << 10), GPU(90, 132, 227 << 10), GPU(120, 170, 99 << 10)]


def all_of_math(x, y):
    total = x**y + x // y + round(x) + math.atan2(x, y) + math.hypot(x, y) + math.nextafter(x, y)
    for function in OF_ONE_NUMBER:
        total += function(x)
    return total + math.remainder(x, y) + math.copysign(x, y)


def program(function):
    return function._current().lowered.program


def ruled(shape, gpu):
    return shape.rule(gpu).spec


def usual(gpu):
    fused = [("diag", 4, D) for D in (19, 39, 60)]
    fused += [("diag", 8, 39), ("full", 4, 19), ("full", 4, 39)]
    return [
        *(Shape.of(*shape, 64).spec("fused", gpu) for shape in fused),
        *(Shape.of("full", 4, 19, 64).spec(name, gpu) for name in ("V1", "V2", "V3", "V4")),
        ruled(kmeans.Shape.of(4, 19, 64), gpu),
        SVMSpec("gaussian", 36, 4, "dense", False),
        SVMSpec("gaussian", None, 8, "dense", False),
        SVMSpec("linear", None, 8, "dense", False),
        ruled(recipe.Shape(512, 4), gpu),
        TrajectoriesSpec(),
        ArraysSpec(),
        ruled(
            custom.Shape(program(elementwise(lambda a, b: math.log(a) if a > b else a % b)), 4), gpu
        ),
        ruled(custom.Shape(program(stencil(lambda a: a[-1, 0] + a[0, 2])), 4, "mirror"), gpu),
        SVMSpec("custom", 36, 4, "dense", False, term=program(elementwise(lambda a, b: min(a, b)))),
    ]


def unusual(gpu):
    return [
        Shape.of("diag", 4, 999, 64).candidates(gpu)[1],
        Shape.of("full", 8, 128, 64).spec("fused", gpu),
        Shape.of("diag", 8, 1, 1).spec("V4", gpu),
        ruled(kmeans.Shape.of(8, 999, 64), gpu),
        SVMSpec("gaussian", 128, 4, "direct", False),
        SVMSpec("polynomial", 1, 8, "dense", False),
        SVMSpec("sigmoid", None, 4, "sparse", True),
        SVMSpec("linear", None, 8, "sparse", True),
        ruled(recipe.Shape(8192, 8), gpu),
        *(ruled(custom.Shape(program(elementwise(all_of_math)), size), gpu) for size in (4, 8)),
        ruled(custom.Shape(program(stencil(lambda a, b: a[-900] * b)), 8, "constant"), gpu),
        ruled(recipe.Shape(1 << 16, 4), gpu),
    ]


def compile_for(gpu, source, path):
    """The kernels that spill registers. The source asserts that its shared memory fits the card."""
    path.write_text(source)
    flags = [
        f"-arch=sm_{gpu.architecture}",
        "-std=c++17",
        "-cubin",
        "-Xptxas=-v",
        "-Werror=all-warnings",
    ]
    command = [*cuda_backend.find_nvcc().command, *flags, "-o", path.with_suffix(".cubin"), path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    kernels = re.findall(pattern, result.stderr, re.DOTALL)
    assert len(kernels) >= source.count("__global__") > 0
    return {name: (frame, spilt) for name, frame, spilt in kernels if int(frame) or int(spilt)}


@pytest.mark.nvcc
@pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_every_template_compiles_and_the_usual_shapes_keep_to_their_registers(gpu, tmp_path):
    specs = [*usual(gpu), *unusual(gpu)]
    templates = {path.name.split(".")[0] for path in ROOT.glob("pycasp/templates/cuda/*.cu.mako")}
    assert {spec.template for spec in specs} == templates
    sources = [cuda_source(spec, gpu).text() for spec in specs]
    paths = [tmp_path / f"{k}.cu" for k in range(len(specs))]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(compile_for, [gpu] * len(specs), sources, paths))
    assert [pair for pair in zip(usual(gpu), results, strict=False) if pair[1]] == []


@pytest.mark.nvcc
def test_those_checks_can_fail(tmp_path):
    gpu, path = CARDS[1], tmp_path / "kernel.cu"
    source = cuda_source(Shape.of("full", 4, 39, 64).spec("fused", gpu), gpu).text()
    with pytest.raises(AssertionError, match="too much shared memory"):
        compile_for(gpu, source.replace(str(gpu.shared_bytes), "20000"), path)
    assert compile_for(gpu, source.replace("bounds__(THREADS, 2)", "bounds__(1024, 2)"), path)


@pytest.fixture
def cupy_without_a_card(monkeypatch):
    """CuPy's own names, with the simulator's memory behind them. Lists the devices made current."""
    import cupy

    real, device, entered = cupy.cuda, simulator(9), []
    facts = {"name": b"Mock", "totalGlobalMem": 1 << 30, "major": 9, "minor": 0}
    facts |= {"multiProcessorCount": 132, "sharedMemPerBlockOptin": 227 << 10}

    def alloc(size):
        if size > 1 << 20:
            raise real.memory.OutOfMemoryError(size, 0)
        return types.SimpleNamespace(ptr=(a := device.empty((size,), np.uint8)).address, mem=a)

    for owner, name, stand_in in [
        (real.runtime, "getDeviceCount", lambda: 2),
        (real.runtime, "getDeviceProperties", lambda number: facts),
        (
            real.runtime,
            "memcpyAsync",
            lambda to, source, n, kind, stream: device.copy(to, source, n),
        ),
        (real.runtime, "memsetAsync", lambda at, byte, n, stream: device.zero(at, n)),
        (real.runtime, "streamSynchronize", lambda stream: None),
        (real, "alloc", alloc),
        (real, "Device", lambda number: entered.append(number) or memoryview(b"")),
        (real, "get_current_stream", lambda: real.Stream.null),
    ]:
        monkeypatch.setattr(owner, name, stand_in)  # It fails if CuPy has no such name.
    monkeypatch.setattr(cuda_backend, "card", cuda_backend.Card)
    return entered


@pytest.mark.nvcc
def test_a_real_library_builds_loads_and_reports_its_error(cupy_without_a_card, use, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = cuda_backend.CUDABackend(replace(config.settings(), cuda_device_id=1))
    assert backend.download(backend.upload(X)).tolist() == X.tolist()
    assert not backend.download(backend.zeros((9,))).any()
    assert set(cupy_without_a_card) == {1}
    assert "sm_90" in backend.describe()["flags"]
    with pytest.raises(BackendError, match=r"no room for another 8\.0 MB"):
        backend.empty((10**6,), np.float64)
    use(backend)
    with pytest.raises(BackendError, match=r"failed on the GPU \(Mock\): .*(driver|device)"):
        GMM(2, 3, START).score(X)
    with pytest.raises(BackendError, match="cuda_device_id is 2, but CUDA sees 2 GPUs"):
        cuda_backend.Card(2)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "needs NVIDIA's driver, which was not found"),
        (35, 12040, "driver is for CUDA 12.*cupy-cuda12x"),
        (100, 13000, "finds no GPU"),
        (3, 13000, "spawn"),
    ],
)
def test_a_missing_driver_or_card_is_named(monkeypatch, status, driver, message):
    from cupy.cuda import runtime

    def fail():
        raise runtime.CUDARuntimeError(status)

    monkeypatch.setattr(runtime, "getDeviceCount", fail)
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    with pytest.raises(BackendError, match=message):
        cuda_backend.Card(0)


def test_a_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"needs CuPy, which is not installed.*\[cuda\]"):
        cuda_backend.Card(0)


def test_a_missing_nvcc_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.delenv("CUDACXX", raising=False)
    with pytest.raises(CompilerError, match=r"needs nvcc, which was not found.*\[cuda\]"):
        cuda_backend.find_nvcc()
    monkeypatch.setenv("CUDACXX", "elsewhere")
    with pytest.raises(CompilerError, match="CUDACXX is 'elsewhere'"):
        cuda_backend.find_nvcc()
