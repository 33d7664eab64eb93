"""Helpers that several test modules use. The GPU kit has no PyAV, click or applications."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycasp import config
from pycasp.backends.base import Backend, Target
from pycasp.backends.openmp_backend import OpenMPBackend
from pycasp.gmm import GMM, Parameters
from pycasp.jit.compiler import Compiler

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "demo" / "conversation.opus"

DEVICES = [
    pytest.param("cuda-sim", marks=pytest.mark.simulated),
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def find_tests(*names):
    """The test modules of these names, in whichever folders they lie."""
    return [next((ROOT / "tests").rglob(f"test_{name}.py")) for name in names]


def large(*values):
    """A case that is too much work for the simulator."""
    return pytest.param(*values, marks=pytest.mark.large)


def mixture(n_rows, n_features, n_components, dtype=np.float32, seed=0, cvtype="diag"):
    """Rows from overlapping Gaussians, and parameters that are near theirs."""
    rng = np.random.default_rng(seed)
    means = rng.normal(3, 2 / np.sqrt(n_features), (n_components, n_features))
    covars = rng.uniform(0.8, 1.25, means.shape)
    source = rng.integers(n_components, size=n_rows)
    x = rng.normal(means[source], np.sqrt(covars[source])).astype(dtype)
    weights = rng.dirichlet(np.full(n_components, 10))
    means = means + rng.normal(0, 0.1, means.shape)
    if cvtype == "diag":
        return x, Parameters(weights, means, covars)
    mixing = np.eye(n_features) + rng.normal(0, 0.3 / np.sqrt(n_features), (n_features,) * 2)
    covars = (mixing.T * covars[:, None]) @ mixing
    covars = (covars + covars.swapaxes(1, 2)) / 2
    return (x @ mixing).astype(dtype), Parameters(weights, means @ mixing, covars)


def gmm_of(params, **options):
    cvtype = "full" if np.ndim(params[2]) == 3 else "diag"
    return GMM(*np.shape(params[1]), params, cvtype=cvtype, **options)


def steps(n):
    return {"min_em_iters": n, "max_em_iters": n}


def assert_same_parameters(a, b, tolerance=0.0):
    for mine, theirs in zip(a, b, strict=True):
        assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)


TARGETS = [Target(128, 16), Target(128, 32), Target(256, 16), Target(512, 32)]


@functools.cache
def built_for(target):
    """The openmp back end with vectors of any width. The compiler splits any that are too wide."""
    backend = OpenMPBackend(config.settings())
    backend.target = target
    return backend


def at_the_edge(x):
    """A copy of x that ends where a page that cannot be read begins."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[:] = x
    return copy


def python(*arguments, cwd=None, timeout=200, **variables):
    """Run Python in a new process. A variable that is None is removed from its environment."""
    env = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def command(*arguments, **options):
    """Run the pycasp command, which must never show a traceback."""
    result = python("-m", "pycasp_apps", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextlib.contextmanager
def serving(*arguments, port=0, **options):
    """The address of a pycasp command that serves a page."""
    command = [sys.executable, "-m", "pycasp_apps", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            said = ""
            while not (address := re.search(r"http://(\S+)/ ", said)):
                said += (line := server.stderr.readline())
                assert line, said
            yield address[1]
        finally:
            server.terminate()


def invoke(*arguments, cwd=None):
    """Run the pycasp command in this process, which is quicker."""
    from click.testing import CliRunner

    from pycasp_apps.cli import main

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd or Path.cwd())
        patch.setenv("PYCASP_BACKEND", os.environ.get("PYCASP_BACKEND", ""))  # --backend sets it.
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


class MockCompiler:
    """A script that logs each call, runs the shell commands `before`, and then really compiles."""

    def __init__(self, folder, before=""):
        self.path, self._log = folder / "mock-cc", folder / "mock-cc.log"
        real = shlex.join(Compiler.find(os.environ.get("CC")).command)
        self._log.touch()
        self.path.write_text(
            f'#!/bin/sh\necho call >> {shlex.quote(str(self._log))}\n{before}\nexec {real} "$@"\n'
        )
        self.path.chmod(0o755)

    @property
    def calls(self):
        return len(self._log.read_text().split())


def encode(path, samples, rate, codec, *, picture=False, delay=0.0):
    """Write (channels, samples) with FFmpeg. The sound starts `delay` seconds into any picture."""
    import av

    channels = np.atleast_2d(samples).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[len(channels)]
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", 5, width=32, height=32) if picture else None
        sound = container.add_stream(codec, rate, layout=layout) if codec else None
        if video:
            black = np.zeros((48, 32), np.uint8)
            for _ in range(int(5 * (delay + channels.shape[1] / rate))):
                container.mux(video.encode(av.VideoFrame.from_ndarray(black, "yuv420p")))
            container.mux(video.encode(None))
        if sound:
            frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), "flt", layout)
            frame.sample_rate, frame.pts = rate, int(delay * rate)
            container.mux(sound.encode(frame) + sound.encode(None))
    return path


class _Opaque:
    def __init__(self, array):
        self.private = array


class SeparateMemory(Backend):
    """Another back end's kernels, behind memory that only upload and download can reach.

    Results start as garbage, so one that a kernel does not write in full gives a wrong answer.
    """

    name = "separate-memory"

    def __init__(self, inner):
        self._inner, self.target = inner, inner.target
        self.uploaded = []

    def upload(self, array):
        self.uploaded.append(array.shape)
        return _Opaque(array.copy())

    def empty(self, shape, dtype):
        return _Opaque(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -99, dtype))

    def zeros(self, shape, dtype=np.float64):
        return _Opaque(np.zeros(shape, dtype))

    def download(self, buffer):
        return buffer.private.copy()

    def launch(self, spec, kernel, *arguments):
        unwrapped = (a if type(a) in (int, float) else a.private for a in arguments)
        self._inner.launch(spec, kernel, *unwrapped)

    def describe(self):
        return {}


def noise(n_samples):
    return np.random.default_rng(0).normal(0, 0.1, n_samples).astype(np.float32)
