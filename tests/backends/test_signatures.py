"""Reading what a GPU kernel takes, and checking a launch against that."""

import numpy as np
import pytest

from gpu_support import OwnSpec
from pycasp import CompilerError
from pycasp.backends.cuda_sim_backend import simulator
from pycasp.backends.gpu import signatures

SOURCE = """
typedef float real;
typedef struct { GLOBAL const real *x[2], *w; int n; /* ; */ } Inner;
typedef struct { Inner inner; real gain; } Outer;
/* KERNEL void commented(int n) */
BOUNDED_KERNEL(sizeof(Outer) > 9 ? 1 : 2)
void f(LOCAL Outer *shared, Outer outer, GLOBAL wide *restrict out)
{}
"""
(F,) = signatures(SOURCE).values()
FLOATS, DOUBLES = (simulator(0).empty((3,), dtype) for dtype in (np.float32, np.float64))


def test_structs_are_given_as_tuples_and_an_empty_array_is_null():
    assert (F.shared, F.resident_blocks) == ("Outer", "sizeof(Outer) > 9 ? 1 : 2")
    values = F.bind([(((FLOATS, FLOATS[:0]), None, np.int64(7)), 3), DOUBLES])
    assert values == [FLOATS, None, None, 7, 3, DOUBLES]
    assert [type(value) for value in values[3:5]] == [int, float]


def test_a_number_too_great_for_a_float_reaches_a_kernel_as_infinity(gpu, tmp_path):
    kernel = "KERNEL void fill(float x, GLOBAL float *out) { out[grid_thread()] = x; }"
    spec = OwnSpec.of(tmp_path, f'<%include file="kernel.h.mako"/>\n{kernel}\n')
    gpu.launch(spec, "fill", 1e300, out := gpu.empty((gpu.target.threads,), np.float32))
    assert set(gpu.download(out)) == {np.inf}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([FLOATS, FLOATS, None, 7, 1], "takes 6 values, not 5"),
        ([FLOATS, FLOATS, None, 7, 1, FLOATS], r"wide \* as out_, not an array of float32"),
        ([FLOATS, 0, None, 7, 1, DOUBLES], "outer_inner_x_1_, not 0"),
        ([FLOATS, FLOATS, None, FLOATS, 1, DOUBLES], "int as outer_inner_n_"),
        ([FLOATS, FLOATS, None, 7.5, 1, DOUBLES], "int as outer_inner_n_, not 7.5"),
        ([FLOATS, FLOATS, None, 1 << 31, 1, DOUBLES], "int as outer_inner_n_, not 2147483648"),
        ([np.ones(3, np.float32), FLOATS, None, 7, 1, DOUBLES], "outer_inner_x_0_"),
    ],
)
def test_nothing_of_the_wrong_kind_reaches_a_kernel(given, message):
    with pytest.raises(TypeError, match=message):
        F.bind(given)


@pytest.mark.parametrize("declared", ["float *x", "short n", "GLOBAL float **x", "void"])
def test_a_parameter_that_cannot_be_passed_is_named(declared):
    with pytest.raises(CompilerError, match=f"The kernel g cannot take `{declared[:4]}"):
        signatures(f"KERNEL void g({declared}) {{}}")
