"""Each of the simulator's checks, shown to fail on a kernel with that fault and on no other."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pycasp import BackendError, config
from pycasp.backends.cuda_sim_backend import SimulatedBackend

pytestmark = pytest.mark.simulated

# Each is the body of a kernel, which by default has 2 blocks of 64 threads. t is the thread, and
# out has 128 numbers.
SOUND = {
    "reverse": "s.x[t] = in[i]; __syncthreads(); out[i] = s.x[63 - t];",
    "sum": "out[i] = warp_sum(in[i]);",
    "ballot": "out[i] = __ffs(__ballot_sync(~0u, t % 32 >= 7)) + __syncthreads_or(i == 5);",
    "unset": "out[i] = s.x[t];",
}
FAULTS = {
    "s.x[t] = in[i]; out[i] = s.x[63 - t];": "race for byte .* of shared",
    "s.x[t] = 1; __syncthreads(); out[i] = s.x[0]; s.x[t] = 2;": "race for byte 0 of shared",
    "s.x[t] = in[i]; warp_sum(0); out[i] = s.x[t ^ 1];": "race for byte .* of shared",
    "out[t] = in[i];": "race for byte .* global",
    "out[i] = 1; __syncthreads(); s.x[t] = out[127 - i];": "race for byte .* global",
    "out[i + 1] = 0;": "a write is outside every array, in thread 63 of block \\(1, 0, 0\\)",
    "out[i] = in[i - 1];": "a read is outside every array",
    "s.x[t + 1] = 0;": "an index is out of bounds in line",
    "((float *)in)[i] = 0;": "was uploaded, and is written to",
    "if (t == 0) *(Pack<4> *)out = *(const Pack<4> *)(in + 1);": "misaligned",
    "if (t < 40) __syncthreads();": "some threads skip the barrier",
    "if (t < 32) __syncthreads();\n else { out[i] = 0; __syncthreads(); }": "skip the barrier",
    "if (t % 2) out[i] = warp_sum(1);": "some lanes of a warp skip",
}
LAUNCHES = {
    "call.launch<Room>(k0, 1, 1025, in.data, out.data);": "cannot have 1025 threads",
    "call.launch<Room>(k0, dim3(1, 65536), 64, in.data, out.data);": "grid cannot be 1 by 65536",
    "LAUNCH(k0, 1, 64, 49 << 10, nullptr, in.data, out.data);": "too much shared memory",
    "cudaFuncSetAttribute(k0, 0, MAX_SHARED_BYTES + 1);": "too much shared memory",
    "call.launch(k0, 2, 64, in.data, out.data);": "outside every array",
    "call.launch<Room>(k0, 2, 64, (const float *)context.data, out.data);": "outside every array",
    "out.data[0] = 1;": "the host touches device memory",
}
BODIES = [*SOUND.values(), *FAULTS]
CALLS = [f"call.launch<Room>(k{k}, 2, 64, in.data, out.data);" for k in range(len(BODIES))]
CALLS += LAUNCHES
VALUES = np.arange(128, dtype=np.float32)


@dataclass(frozen=True)
class Spec:
    template = "faults"

    def variables(self, target):
        return {"real": "float"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Calls one launcher of a library that has them all, and returns `out`."""
    lines = ['<%include file="launch.h.mako"/>', "struct Room { float x[64]; };"]
    for k, body in enumerate(BODIES):
        lines.append(f"static __global__ void k{k}(const float *in, float *out) {{")
        lines.append(
            f"SHARED(Room, s); const int t = threadIdx.x, i = blockIdx.x * 64 + t; {body} }}"
        )
    for k, text in enumerate(CALLS):
        lines.append(
            f"EXPORT const char *call{k}(host_array context, float_array in, float_array out)"
        )
        lines.append(f"{{ Call call(context); {text} return call.finish(); }}")
    folder = tmp_path_factory.mktemp("templates")
    (folder / "cuda").mkdir()
    (folder / "cuda/faults.cu.mako").write_text("\n".join(lines))
    backend = SimulatedBackend(replace(config.settings(), template_path=folder))

    def run(number):
        out = backend.empty((128,), np.float32)
        backend.launch(Spec(), f"call{number}", backend.upload(VALUES), out)
        return backend.download(out)

    return run


def test_barriers_shuffles_and_votes_work_in_either_order_of_threads(run):
    for _ in range(2):
        assert_array_equal(run(0), VALUES.reshape(2, 64)[:, ::-1].ravel())
    for _ in range(2):
        assert_array_equal(run(1), VALUES.reshape(4, 32).sum(axis=1).repeat(32))
    for _ in range(2):
        assert_array_equal(run(2), [9] * 64 + [8] * 64)


def test_memory_that_was_never_written_is_nan(run):
    run(0)
    assert np.isnan(run(3)).all()
    assert np.isnan(SimulatedBackend(config.settings()).device.empty((3,), float).read()).all()


@pytest.mark.parametrize(
    ("number", "message"),
    list(enumerate([*FAULTS.values(), *LAUNCHES.values()], len(SOUND))),
    ids=[*FAULTS, *LAUNCHES],
)
def test_a_fault_is_caught_in_either_order_and_the_next_launch_works(run, number, message):
    for _ in range(2):
        with pytest.raises(BackendError, match=f"call{number} failed.*{message}"):
            run(number)
    assert run(0)[0] == 63
