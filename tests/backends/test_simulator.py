"""Each of the simulator's checks, shown to fail on a kernel with that fault and on no other."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pycasp import BackendError, config
from pycasp.backends.cuda_sim_backend import SimulatedBackend

pytestmark = pytest.mark.simulated

# Each is the body of a kernel of 2 blocks. t is the thread, and out has a number for each of them.
SOUND = {
    "reverse": "s->x[t] = in[i]; BARRIER(); out[i] = s->x[255 - t];",
    "sum": "out[i] = warp_sum(0, in[i]);",
    "vote": "out[i] = BARRIER_OR(i == 5);",
    "unset": "out[i] = s->x[t];",
}
FAULTS = {
    "s->x[t] = in[i]; out[i] = s->x[255 - t];": "race for byte .* of shared",
    "s->x[t] = 1; BARRIER(); out[i] = s->x[0]; s->x[t] = 2;": "race for byte 0 of shared",
    "s->x[t] = in[i]; warp_sum(0, 0); out[i] = s->x[t ^ 1];": "race for byte .* of shared",
    "out[t] = in[i];": "race for byte .* global",
    "out[i] = 1; BARRIER(); s->x[t] = out[511 - i];": "race for byte .* global",
    "out[i + 1] = 0;": "a write is outside every array, in thread 255 of block \\(1, 0, 0\\)",
    "out[i] = in[i - 1];": "a read is outside every array",
    "s->x[t + 1] = 0;": "an index is out of bounds in line",
    "s[1].x[t] = 0;": "a write is outside every array",
    "((float *)in)[i] = 0;": "was uploaded, and is written to",
    "if (t == 0) *(Four *)out = *(const Four *)(in + 1);": "misaligned",
    "if (t < 40) BARRIER();": "some threads skip the barrier",
    "if (t < 32) BARRIER();\n else { out[i] = 0; BARRIER(); }": "skip the barrier",
    "if (t % 2) out[i] = warp_sum(0, 1);": "some lanes of a warp skip",
}
BODIES = [*SOUND.values(), *FAULTS]
VALUES = np.arange(512, dtype=np.float32)


class Launchers:
    def body(self, call, number, rows, *arrays):
        call.run(f"k{number}", (2, rows), *arrays)


@dataclass(frozen=True)
class Spec:
    template, launchers = "faults", Launchers()

    def variables(self, target):
        return {"real": "float"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs one kernel of a library that has them all, and returns `out`."""
    lines = ['<%include file="kernel.h.mako"/>', "typedef struct { float x[256]; } Room;"]
    lines.append("typedef PACK(4) Four;")
    for k, body in enumerate(BODIES):
        lines.append(f"KERNEL void k{k}(LOCAL Room *s, GLOBAL const float *in, GLOBAL float *out)")
        lines.append(f"{{ const int t = thread(), i = grid_thread(); {body} }}")
    folder = tmp_path_factory.mktemp("templates")
    (folder / "gpu").mkdir()
    (folder / "gpu/faults.c.mako").write_text("\n".join(lines))
    backend = SimulatedBackend(replace(config.settings(), template_path=folder))

    def run(number, rows=1):
        out = backend.empty((512,), np.float32)
        backend.launch(Spec(), "body", number, rows, backend.upload(VALUES), out)
        return backend.download(out)

    return run


def test_barriers_shuffles_and_votes_work_in_either_order_of_threads(run):
    for _ in range(2):
        assert_array_equal(run(0), VALUES.reshape(2, 256)[:, ::-1].ravel())
    for _ in range(2):
        assert_array_equal(run(1), VALUES.reshape(16, 32).sum(axis=1).repeat(32))
    for _ in range(2):
        assert_array_equal(run(2), [1] * 256 + [0] * 256)


def test_memory_that_was_never_written_is_nan(run):
    run(0)
    assert np.isnan(run(3)).all()
    assert np.isnan(SimulatedBackend(config.settings()).device.empty((3,), float).read()).all()


@pytest.mark.parametrize(
    ("number", "message"),
    list(enumerate(FAULTS.values(), len(SOUND))),
    ids=[*FAULTS],
)
def test_a_fault_is_caught_in_either_order_and_the_next_launch_works(run, number, message):
    for _ in range(2):
        with pytest.raises(BackendError, match=f"body failed.*{message}"):
            run(number)
    assert run(0)[0] == 255


def test_a_grid_that_a_card_would_refuse_is_refused(run):
    with pytest.raises(BackendError, match="grid cannot be 2 by 65536"):
        run(0, 65536)
