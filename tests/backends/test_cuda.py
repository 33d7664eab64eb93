"""The real toolchain, with no card: nvcc on every template, and CuPy as far as it goes."""

import contextlib
import ctypes
import re
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gpu_support import unusual, usual
from pycasp import GMM, BackendError, CompilerError, config
from pycasp.backends import cuda_backend
from pycasp.backends.cuda_sim_backend import simulator
from pycasp.backends.device import GPU
from pycasp.backends.gpu import gpu_source
from pycasp.specializers.gmm.spec import Shape
from support import ROOT, mixture

X, START = mixture(100, 3, 2)

# A T4, an H100 and an RTX 5090, with the limits in NVIDIA's programming guide.
CARDS = {
    75: GPU(40, 64 << 10),
    90: GPU(132, 227 << 10, has_tensor_cores=True),
    120: GPU(170, 99 << 10, has_tensor_cores=True),
}


def compile_for(architecture, source, path):
    """The kernels that spill registers. The source asserts that its shared memory fits the card."""
    path.write_text(source)
    flags = [
        f"-arch=sm_{architecture}",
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
@pytest.mark.parametrize("architecture", CARDS)
def test_every_template_compiles_and_the_usual_shapes_keep_to_their_registers(
    architecture, tmp_path
):
    gpu = CARDS[architecture]
    specs = [*usual(gpu), *unusual(gpu)]
    templates = {path.name.split(".")[0] for path in ROOT.glob("pycasp/templates/gpu/*.c.mako")}
    assert {spec.template for spec in specs} == templates
    sources = [gpu_source(spec, gpu, "cuda").text() for spec in specs]
    paths = [tmp_path / f"{k}.cu" for k in range(len(specs))]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(compile_for, [architecture] * len(specs), sources, paths))
    assert [pair for pair in zip(usual(gpu), results, strict=False) if pair[1]] == []


@pytest.mark.nvcc
def test_those_checks_can_fail(tmp_path):
    gpu, path = CARDS[90], tmp_path / "kernel.cu"
    source = gpu_source(Shape.of("full", 4, 39, 64).spec("fused", gpu), gpu, "cuda").text()
    with pytest.raises(AssertionError, match="too much shared memory"):
        compile_for(90, source.replace(str(gpu.shared_bytes), "20000"), path)
    assert compile_for(90, source.replace("bounds__(THREADS, 2)", "bounds__(1024, 2)"), path)


class LazyCard:
    """Stands in for a card, which does nothing that it was given until it is waited for."""

    def __init__(self):
        self.queue, self.n_done, self.pinned = [], 0, []
        self.current, self.made_current = None, set()

    def run(self, until=None):
        for work in self.queue[self.n_done : until]:
            work()
            self.n_done += 1

    def set_device(self, number):
        self.current = number
        self.made_current.add(number)

    def alloc_pinned_memory(self, size):
        """Like a pool, it hands out again at once what has been let go."""
        free = (a for a, user in self.pinned if len(a) == size and user() is None)
        memory = next(free, np.empty(size, np.uint8))
        pointer = Pinned(memory.ctypes.data, size)
        self.pinned = [pair for pair in self.pinned if pair[0] is not memory]
        self.pinned.append((memory, weakref.ref(pointer)))
        return pointer

    def event(self, disable_timing):
        card, place = self, len(self.queue)

        class Event:
            done = property(lambda _: card.n_done >= place)
            record = staticmethod(lambda stream: None)
            synchronize = staticmethod(lambda: card.run(place))

        return Event()


class Pinned:
    def __init__(self, ptr, size):
        self.ptr, self.size = ptr, lambda: size


@pytest.fixture
def lazy(monkeypatch):
    """CuPy's own names, with the simulator's memory and a LazyCard behind them."""
    import cupy

    real, device, card, kept = cupy.cuda, simulator(9), LazyCard(), []
    facts = {"name": b"Mock", "totalGlobalMem": 1 << 30, "major": 9, "minor": 0}
    facts |= {"multiProcessorCount": 132, "sharedMemPerBlockOptin": 227 << 10}

    def alloc(size):
        if size > 1 << 20:
            raise real.memory.OutOfMemoryError(size, 0)
        kept.append(device.empty((size,), np.uint8))
        return types.SimpleNamespace(ptr=kept[-1].address)

    def queued(function):
        return lambda a, b, size, *_: card.queue.append(lambda: function(a, b, size))

    assert hasattr(real.PinnedMemoryPointer, "size")
    assert all(hasattr(real.Event, name) for name in ("done", "record", "synchronize"))
    for owner, name, stand_in in [
        (real.runtime, "getDeviceCount", lambda: 3),
        (real.runtime, "getDeviceProperties", lambda number: facts),
        (real.runtime, "deviceGetAttribute", lambda attribute, number: 2),
        (real.runtime, "getDevice", lambda: card.current or 0),
        (real.runtime, "setDevice", card.set_device),
        (real.driver, "ctxGetCurrent", lambda: card.current is not None),
        (real.runtime, "memcpyAsync", queued(ctypes.memmove)),
        (real.runtime, "memsetAsync", queued(ctypes.memset)),
        (real.runtime, "streamSynchronize", lambda stream: card.run()),
        (real, "alloc", alloc),
        (real, "alloc_pinned_memory", card.alloc_pinned_memory),
        (real, "Event", card.event),
        (real, "Stream", types.SimpleNamespace(null=contextlib.nullcontext(real.Stream.null))),
    ]:
        monkeypatch.setattr(owner, name, stand_in)  # It fails if CuPy has no such name.
    monkeypatch.setattr(cuda_backend, "card", cuda_backend.Card)
    return card


@pytest.mark.nvcc
def test_an_upload_returns_early_in_bounded_pinned_memory_and_arrives_whole(lazy, monkeypatch):
    monkeypatch.setattr(cuda_backend, "PIECE_BYTES", 300)
    monkeypatch.setattr(cuda_backend, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(cuda_backend, "_MAX_PINNED_BYTES", 3000)
    x = X.repeat(10, axis=0)
    copy = cuda_backend.Card(0).upload(x)
    assert lazy.n_done < len(lazy.queue) == 12
    assert sum(len(memory) for memory, _ in lazy.pinned) <= 4000
    x[:] = 0
    assert copy.read().tolist() == X.repeat(10, axis=0).tolist()


@pytest.mark.nvcc
def test_pacing_waits_for_the_launch_before_and_not_for_this_one(lazy):
    card = cuda_backend.Card(0)
    for launches in range(3):
        card.zero(card.empty((9,), float))
        card.pace()
        assert lazy.n_done == launches


@pytest.mark.nvcc
def test_no_other_card_is_touched_unless_the_thread_was_using_it(lazy):
    card = cuda_backend.Card(1)
    card.upload(X).read()
    assert lazy.made_current == {1}
    lazy.set_device(2)
    card.upload(X).read()
    assert (lazy.current, lazy.made_current) == (2, {1, 2})


@pytest.mark.nvcc
def test_a_real_library_builds_loads_and_reports_its_error(lazy, use, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = cuda_backend.CUDABackend(replace(config.settings(), cuda_device_id=1))
    assert not backend.download(backend.zeros((9,))).any()
    assert "sm_90" in backend.describe()["flags"]
    with pytest.raises(BackendError, match=r"no room for another 8\.0 MB"):
        backend.empty((10**6,), np.float64)
    use(backend)
    with pytest.raises(BackendError, match=r"failed on the GPU \(Mock\): .*(driver|device)"):
        GMM(2, 3, START).score(X)
    with pytest.raises(BackendError, match="cuda_device_id is 3, but CUDA sees 3 GPUs"):
        cuda_backend.Card(3)


@pytest.mark.nvcc
def test_the_extra_brings_the_libraries_that_cupy_computes_with():
    from cupy.cuda import cublas, nvrtc

    assert nvrtc.getVersion()[0] == 13
    assert callable(cublas.sgemm)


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
