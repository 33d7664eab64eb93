"""What a task does on its node: its streams, its share of the machine, and how it ends."""

import functools
import os
import platform
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import pycasp
from map_support import is_running, wait_for
from pycasp import PyCASPWarning, config
from pycasp.composition import mrjob_job, tasks
from pycasp.composition.workers import Payload, decode, pickled
from support import MockCompiler


def mapper(folder, payload, items, **variables):
    """Run one mapper as Hadoop streaming would. Gives its outcomes and its standard error."""
    (folder / "job_spec").write_text(tasks.to_text(tasks.JobSpec(payload, None, 0.02, None, None)))
    entries = [tasks.Entry(k, pickled((item, 0), ""), []) for k, item in enumerate(items)]
    done = subprocess.run(
        [
            sys.executable,
            mrjob_job.__file__,
            "--mapper",
            "--step-num=0",
            "--job-spec",
            folder / "job_spec",
        ],
        input=f"0\t{tasks.to_text(entries)}\n".encode(),
        env=os.environ | variables,
        capture_output=True,
        check=True,
    )
    records = map(tasks.parse, done.stdout.splitlines())
    outcomes = (decode(answer, k, items[k]) for k, answer in records)
    return [
        replace(each, value=each.value and each.value[0]) for each in outcomes
    ], done.stderr.decode()


def test_a_mapper_s_output_holds_only_records_however_much_is_printed(tmp_path, monkeypatch):
    def work(x):
        print("from Python", input() if x is None else "")
        os.system("echo from a shell")
        pycasp.GMM(1, 1, backend="numpy").train([[0], [1]], progress=True)
        return float(double(x))

    @pycasp.elementwise(backend="openmp")
    def double(x):
        return 2 * x

    compiler = MockCompiler(tmp_path, before='case "$*" in *-shared*) echo chatter; esac')
    monkeypatch.setenv("PYCASP_CACHE_DIR", str(tmp_path / "empty"))
    outcomes, log = mapper(tmp_path, Payload.of(work), [0.5, None, 1.5], CC=str(compiler.path))
    assert [outcome.value for outcome in outcomes[::2]] == [1, 3]
    assert isinstance(outcomes[1].error, EOFError)
    assert compiler.calls
    assert (log.count("from Python"), log.count("from a shell")) == (2, 2)


@pytest.mark.usefixtures("reused_workers")
def test_a_node_with_another_python_or_release_says_so(monkeypatch):
    monkeypatch.setattr("pycasp.composition.workers._versions", lambda: "Python 3.0 and PyCASP 0")
    with pytest.raises(pycasp.MapError, match=r"sent from Python 3\.0"):
        pycasp.map(abs, [1], options={"workers": 2})


def test_a_task_has_the_caller_s_settings_and_its_own_cores_and_says_that_it_is_alive(
    tmp_path, monkeypatch
):
    def look(component):
        time.sleep(0.2 * (component == "GMM"))
        return config.settings(component)

    monkeypatch.setenv("PYCASP_CACHE_DIR", str(tmp_path / "caller's"))
    pycasp.configure({"threads": 9, "SVM": {"name_of_backend_to_use": "numpy", "autotune": True}})
    node = {"mapreduce_map_cpu_vcores": "3", "PYCASP_BACKEND": "cuda", "PYCASP_CACHE_DIR": "/x"}
    outcomes, log = mapper(tmp_path, Payload.of(look), ["SVM", "GMM"], **node)
    for outcome in outcomes:
        assert outcome.value == replace(config.settings(outcome.item), threads=3)
    assert log.splitlines().count("reporter:status:1 items done") >= 2


@pytest.mark.parametrize("runner", ["inline", "local"])
def test_tasks_on_one_node_share_its_cores_and_gpus_and_send_every_bit(
    runner, tmp_path, monkeypatch
):
    names = [f"GPU-{k}" for k in range(64)]  # More than other tests may be holding slots for.
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(names)}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    engine = {"Runner": runner, "cmdenv": {"WORD": "é $x"}, "hadoop_bin": "unused"}
    pycasp.configure({"threads": 6, "cuda_device_id": 5, "MapReduce": engine})
    rows = np.random.default_rng(0).random(70_000)

    def look(pair):
        (tmp_path / str(item := pair[0])).touch()
        while not (tmp_path / str(1 - item)).exists():
            time.sleep(0.01)
        own = config.settings("GMM")
        variables = map(os.getenv, ["OPENBLAS_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "WORD"])
        return own.threads, own.cuda_device_id, *variables, -pair[1]

    a, b = pycasp.map(look, enumerate([rows] * 2), options={"workers": 2, "timeout": 100})
    assert a[:3] == b[:3] == (3, 0, "3")
    assert len({a[3], b[3]} & set(names)) == 2
    assert a[4] == ("é $x" if runner == "local" else None)
    assert a[5].tobytes() == (-rows).tobytes()


def test_one_warning_names_the_nodes_that_fell_back_to_numpy(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    cepstra = functools.partial(pycasp.mfcc, rate=8000)
    with pytest.warns(PyCASPWarning, match=f"On {platform.node()}: .*NumPy") as issued:
        results = pycasp.map(cepstra, np.ones((2, 800)), options={"workers": 2})
    assert (len(issued), len(results)) == (1, 2)


INTERRUPTED = """
import os, pathlib, sys, time, pycasp

def work(item):
    pathlib.Path(f"{item}.{os.getpid()}").touch()
    time.sleep(600 * (item == "slow" and not os.path.exists("hurry")))
    return item

options = {"resume": "kept", "workers": 2}
for outcome in pycasp.map_outcomes(work, ["slow", "quick"], runner=sys.argv[1], options=options):
    print(outcome.value, flush=True)
"""


@pytest.mark.parametrize(
    ("runner", "sign"),
    [("inline", signal.SIGINT), ("local", signal.SIGINT), ("local", signal.SIGKILL)],
)
@pytest.mark.slow
def test_an_interrupted_batch_leaves_nothing_running_and_can_be_resumed(runner, sign, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    start = functools.partial(
        subprocess.Popen,
        [sys.executable, "-c", INTERRUPTED, runner],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with start() as caller:
        assert caller.stdout.readline() == b"quick\n"
        wait_for(lambda: any(tmp_path.glob("slow.*")))
        time.sleep(0.5)  # So that one worker is idle, and holds the lock of the pool's queue.
        caller.send_signal(sign)
    (slow,) = tmp_path.glob("slow.*")
    wait_for(lambda: not is_running(slow.suffix[1:]) and not any(scratch.iterdir()))

    (tmp_path / "hurry").touch()
    assert start().communicate()[0].split() == [b"quick", b"slow"]
    assert len(list(tmp_path.glob("quick.*"))) == 1
