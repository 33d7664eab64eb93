"""Living with the rest of a process: workers, signals, memory and floating point."""

import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pycasp import GMM
from support import mixture, python

FIT = """
import numpy as np, pycasp
x = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32)
def fit(_=None):
    return pycasp.GMM(8, 3, backend="openmp").train(x)
"""

WORKERS = """
import multiprocessing, sys
def nested(method):
    mine = fit()
    with multiprocessing.get_context(method).Pool(1) as pool:
        return {mine, pool.apply_async(fit).get(60)}
if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor
    results, context = set(), multiprocessing.get_context(sys.argv[1])
    for _ in ("before a fit here", "after one"):
        with ProcessPoolExecutor(2, context) as pool:
            results.update(*pool.map(nested, [sys.argv[1]] * 2, timeout=90))
        results.add(fit())
    print(len(results))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_workers_and_their_workers_get_the_same_result_however_started(tmp_path, method):
    (tmp_path / "workers.py").write_text(FIT + WORKERS)
    result = python(tmp_path / "workers.py", method, OMP_NUM_THREADS=2)
    assert result.stdout == "1\n", result.stderr


def test_a_child_works_when_only_another_library_used_openmp_in_its_parent():
    script = """
import ctypes, multiprocessing
gomp = ctypes.CDLL("libgomp.so.1")
gomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(fit).get(60) == fit())
"""
    result = python("-c", FIT + script, OMP_NUM_THREADS=2)
    assert result.stdout == "True\n", result.stderr


def test_python_threads_can_fit_at_once():
    x, _ = mixture(20_000, 19, 8)
    alone = GMM(8, 19).train(x)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: GMM(8, 19).train(x), range(8))) == {alone}


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("SVM()", "train(x[:200_000], x[:200_000, 0] % 0.01 > 0.005)"),
        ("SVM()", "train(x[:4000, :2], x[:4000, 2] > 0, cost=M**2)"),
        ("SVM(backend='numpy')", "train(x[:200_000], x[:200_000, 0] % 0.01 > 0.005)"),
        ("GMM(M, 19, start(M, np.ones(19)))", "train(x, tolerance=0)"),
        ("GMM(M, 19, start(M, np.eye(19)), cvtype='full', variant='V1')", "train(x, tolerance=0)"),
        ("GMM(M, 19, start(M, np.ones(19)), backend='numpy')", "train(x, tolerance=0)"),
        ("KMeans(20 * M)", "train(x)"),
    ],
)
@pytest.mark.slow
def test_ctrl_c_ends_a_long_fit_and_the_next_one_works(model, call):
    script = f"""
import numpy as np, signal
from pycasp import GMM, SVM, KMeans
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.tile(np.random.default_rng(0).standard_normal((200_000, 19), np.float32), (15, 1))
def start(M, covar):  # With all its parameters, a GMM begins EM at once.
    return np.full(M, 1 / M), x[:M], np.array([covar] * M)
def fit(x, M):
    return {model}.{call}
before = fit(x[:999], 2)
try:
    print("fitting", flush=True)
    fit(x, 4096)
except KeyboardInterrupt:
    print(fit(x[:999], 2) == before)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "fitting\n"
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            # A generous time-out, not a measure of speed: the whole fit would take far longer.
            assert child.communicate(timeout=10)[0] == "True\n"
        finally:
            child.kill()


@pytest.mark.parametrize(
    "options",
    ["", "cvtype='full'", "variant='V4'", "backend='numpy'"],
    ids=lambda text: text or "diag",
)
@pytest.mark.slow
def test_fitting_scoring_and_predicting_never_hold_a_table_of_rows_by_components(options):
    """That table would be 256 MB."""
    script = f"""
import numpy as np, pycasp, re
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
x = np.random.default_rng(0).standard_normal((500_000, 3), np.float32)
pycasp.GMM(4, 3, {options}).train(x[:999])
before, model = peak(), pycasp.GMM(128, 3, {options})
model.train(x, max_em_iters=1), model.score(x), model.predict(x)
print(peak() - before)
"""
    result = python("-c", script, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)
    assert float(result.stdout) < 30, result.stderr


def test_a_fit_leaves_the_environment_and_floating_point_alone():
    script = (
        FIT
        + """
import os
before = dict(os.environ)
fit()
print(dict(os.environ) == before, float(np.float32(1e-38) / np.float32(64)) > 0)
"""
    )
    assert python("-c", script).stdout == "True True\n"


@pytest.mark.parametrize(("chosen", "spin"), [(None, "3000|0"), ("77", "77")])
def test_waiting_threads_spin_briefly_unless_the_user_chose_otherwise(chosen, spin):
    result = python(
        "-c", FIT + "fit()",
        OMP_DISPLAY_ENV="verbose", OMP_WAIT_POLICY=None,
        GOMP_SPINCOUNT=chosen, KMP_BLOCKTIME=chosen,
    )  # fmt: skip
    assert re.search(rf"(GOMP_SPINCOUNT|KMP_BLOCKTIME) ?= ?'({spin})(ms)?'", result.stderr)
