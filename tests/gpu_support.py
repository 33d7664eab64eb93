"""A spec of every GPU template, and the kinds of device that OpenCL may find."""

import functools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from pycasp import config, elementwise, stencil
from pycasp.backends.device import GPU
from pycasp.backends.opencl_backend import OpenCLBackend, OpenCLDevice, blocks_for
from pycasp.composition.memory import ArraysSpec
from pycasp.specializers.custom import spec as custom
from pycasp.specializers.features import spec
from pycasp.specializers.gmm.spec import Shape
from pycasp.specializers.kmeans import spec as kmeans
from pycasp.specializers.network.spec import Options
from pycasp.specializers.svm.spec import SVMSpec

NAMES = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
NAMES += " erf erfc gamma lgamma sqrt floor ceil trunc isnan isinf"
OF_ONE_NUMBER = [getattr(math, name) for name in NAMES.split()]

# A device's preferred multiple of threads, largest work-group, local memory, and float64.
LIMITS = {
    "apple": (32, 256, 32 << 10, False),
    "intel": (16, 256, 64 << 10, False),
    "amd": (64, 256, 64 << 10, True),
    "nvidia": (32, 1024, 48 << 10, True),
    "smallest": (1, 32, 32 << 10, True),
}


def target_like(maker):
    preferred, threads, shared_bytes, has_float64 = LIMITS[maker]
    return GPU(1, shared_bytes, *blocks_for(preferred, threads, shared_bytes), has_float64)


@functools.cache
def opencl_like(maker):
    """The opencl back end on whatever device there is, held to the limits of another."""
    device, (_, threads, shared_bytes, has_float64) = OpenCLDevice(0), LIMITS[maker]
    if (
        threads > device.facts.max_work_group_size
        or shared_bytes > device.facts.local_mem_size
        or has_float64 > device.target.has_float64
    ):
        pytest.skip(f"The OpenCL device has tighter limits than {maker!r}")
    device.target = target_like(maker)
    return OpenCLBackend(config.settings(), device)


def all_of_math(x, y):
    total = x**y + x // y + round(x) + math.atan2(x, y) + math.hypot(x, y) + math.nextafter(x, y)
    for function in OF_ONE_NUMBER:
        total += function(x)
    return total + math.remainder(x, y) + math.copysign(x, y)


def program(function):
    return function._current().lowered.program


def ruled(shape, gpu):
    return shape.rule(gpu).spec


def network(gpu):
    import onnx  # The GPU kit may lack it.

    from onnx_support import every_product
    from pycasp.specializers.network.compiler import compile_model

    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(every_product(f"{folder}/a.onnx"))
    return compile_model(model, Options(gpu, "int8", 4, (("x", (1, 1, 700)),), True))[0].spec


def usual(gpu):
    fused = [("diag", 4, D) for D in (19, 39, 60, 128)]
    fused += [("diag", 8, 39), ("full", 4, 19), ("full", 4, 39)]
    return [
        *(Shape.of(*shape, 64).spec("fused", gpu) for shape in fused),
        *(Shape.of("full", 4, 19, 64).spec(name, gpu) for name in ("V1", "V2", "V3", "V4")),
        ruled(kmeans.Shape.of(4, 19, 64), gpu),
        SVMSpec("gaussian", 36, 4, "dense", False),
        SVMSpec("gaussian", None, 8, "dense", False),
        SVMSpec("linear", None, 8, "dense", False),
        ruled(spec.Shape(512, 4), gpu),
        spec.TRAJECTORIES,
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
        ruled(spec.Shape(8192, 8), gpu),
        *(ruled(custom.Shape(program(elementwise(all_of_math)), size), gpu) for size in (4, 8)),
        ruled(custom.Shape(program(stencil(lambda a, b: a[-900] * b)), 8, "constant"), gpu),
        ruled(spec.Shape(1 << 16, 4), gpu),
        network(gpu),
    ]


OWN_KERNELS = """
<%include file="kernel.h.mako"/>
% for name in ("add", "subtract", "multiply", "divide", "less"):
KERNEL void ${name}(GLOBAL const wide *a, GLOBAL const wide *b, GLOBAL wide *out)
{
    const int i = grid_thread();
    out[i] = ${"widen" if name == "less" else ""}(wide_${name}(a[i], b[i]));
}
% endfor
KERNEL void convert(GLOBAL const float *a, GLOBAL wide *out)
{ out[grid_thread()] = widen(a[grid_thread()]); }
KERNEL void overrun(GLOBAL wide *out) { out[grid_thread() + 1] = 0; }
typedef struct { wide x[THREADS]; } Room;
KERNEL void race(LOCAL Room *s, GLOBAL wide *out)
{ s->x[thread()] = thread(); out[thread()] = s->x[thread() ^ 1]; }
"""


class EachNumber:
    """Every kernel has a thread for each number of its last array."""

    def __getattr__(self, kernel):
        return lambda call, *arrays: call.run_threads(kernel, len(arrays[-1]), *arrays)


@dataclass(frozen=True)
class OwnSpec:
    folder: Path
    template, launchers = "own", EachNumber()

    @classmethod
    def of(cls, folder, text=OWN_KERNELS):
        (folder / "gpu").mkdir(exist_ok=True)
        (folder / "gpu/own.c.mako").write_text(text)
        return cls(folder)

    def variables(self, target):
        return {"real": "float"}
