"""Real engines. `make test-cluster` runs these inside hadoop/cluster.py's HDFS and YARN."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import pycasp
from map_support import feature_files, is_running, recordings, wait_for
from pycasp import gmm
from pycasp_apps.diarization import diarize, load_models
from support import assert_same_parameters, command, gmm_of, steps

pytestmark = pytest.mark.cluster

# Two executors, each a JVM of its own with a Python worker.
SPARK = {"spark_master": "local-cluster[2,1,1024]", "jobconf": {"spark.ui.enabled": "false"}}


def hadoop(*arguments):
    return subprocess.run(["hadoop", *arguments], capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def held(tmp_path_factory, conversation):
    """A folder of recordings, which is also at /calls in HDFS."""
    folder = tmp_path_factory.mktemp("held") / "calls"
    recordings(folder, conversation, ["a.wav", "may/a.wav", "may/Zoë's call [1].wav"])
    (folder / "junk.wav").write_text("not sound")
    (folder / "notes.txt").write_text("not a recording")
    hadoop("fs", "-put", folder, "/calls")
    return folder


@pytest.mark.usefixtures("networks")
def test_a_streaming_job_on_yarn_diarizes_files_in_hdfs_as_a_direct_run_does(held, tmp_path):
    direct = command("diarize", held, "-o", tmp_path / "direct")
    inputs = "hdfs://localhost:9000/calls", "hdfs:///absent.wav"
    spread = command(
        "diarize", *inputs, "-o", tmp_path / "spread", "--runner", "hadoop", timeout=600
    )
    assert direct.returncode == spread.returncode == 1
    assert "2 of 5 files failed" in spread.stderr
    assert "hdfs:///absent.wav from HDFS" in spread.stderr
    listed = (tmp_path / "spread/failures.list").read_text()
    assert "hdfs://localhost:9000/calls/junk.wav\n" in listed

    def results(name):
        paths = (tmp_path / name).rglob("*.rttm")
        return {path.relative_to(tmp_path / name): path.read_text() for path in paths}

    assert len(results("direct")) == len(set(results("direct").values())) == 3
    assert results("spread") == results("direct")
    assert "SUCCEEDED" in hadoop("job", "-list", "all")
    assert "mrjob/" not in hadoop("fs", "-ls", "-R", "/user")


def test_a_result_is_resumed_until_its_file_in_hdfs_is_replaced(tmp_path):
    def put(text):
        (tmp_path / "file").write_text(text)
        hadoop("fs", "-put", "-f", tmp_path / "file", "/replaced")

    def run():
        return pycasp.map(read, ["hdfs:///replaced"], options={"resume": tmp_path / "kept"})

    def read(path):
        return Path(path).read_text(), os.urandom(8)

    put("one")
    assert run() == run()
    put("two")
    assert run()[0][0] == "two"


@pytest.fixture
def kill_task_once(tmp_path):
    def kill():
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getppid(), 9)
            time.sleep(600)

    return kill


@pytest.mark.usefixtures("networks")
def test_spark_diarizes_files_from_anywhere_and_retries_a_task_that_is_killed(
    held, tmp_path, kill_task_once
):
    names = ["may/a.wav", "may/Zoë's call [1].wav"]

    def work(path, **keywords):
        if path is None:
            return kill_task_once()
        return diarize(path, **keywords), os.environ["OMP_NUM_THREADS"]

    items, options = [None, f"hdfs:///calls/{names[0]}", held / names[1]], SPARK | {"tasks": 2}
    keywords = {"speakers": 2, "models": load_models()}
    _, *results = pycasp.map(work, items, runner="spark", options=options, **keywords)
    assert results == [(diarize(held / name, speakers=2), "1") for name in names]
    assert (tmp_path / "killed").exists()


def test_hadoop_retries_a_killed_task_sends_results_early_and_is_stopped_on_giving_up(
    tmp_path, kill_task_once
):
    def work(name):
        (tmp_path / f"{name}.{os.getpid()}").touch()
        if name == "killer":
            kill_task_once()
        time.sleep(3000 * (name == "slow"))
        return os.environ["OMP_NUM_THREADS"]

    names = ["first", "slow", "killer"]  # The first and the last are in one task.
    outcomes = pycasp.map_outcomes(work, names, runner="hadoop", options={"tasks": 2})
    early = [(each.item, each.value) for each in itertools.islice(outcomes, 2)]
    assert early == [("first", "1"), ("killer", "1")]
    assert len(list(tmp_path.glob("first.*"))) == len(list(tmp_path.glob("killer.*"))) == 2
    wait_for(lambda: any(tmp_path.glob("slow.*")))
    assert hadoop("fs", "-stat", "%a", "tmp/mrjob/*") == "700\n"  # The job's files are private.
    outcomes.close()
    (slow,) = tmp_path.glob("slow.*")
    wait_for(lambda: not is_running(slow.suffix[1:]))
    assert "KILLED" in hadoop("job", "-list", "all")


def test_em_on_spark_reads_each_file_once_and_equals_em_on_one_machine(tmp_path):
    paths, x, start = feature_files(tmp_path)
    log = tmp_path / "log"

    def load(path):
        with log.open("a") as file:
            print(os.getppid(), file=file)  # The daemon of an executor's Python workers.
        while len(set(log.read_text().split())) < 2:  # Until both have a partition.
            time.sleep(0.1)
        return np.load(path)

    spread, whole = gmm_of(start), gmm_of(start)
    # With a wait, a task goes to the executor that has its partition, however busy the machine is.
    options = SPARK | {"jobconf": SPARK["jobconf"] | {"spark.locality.wait": "600s"}}
    found = gmm.train_distributed(
        spread, paths, load=load, runner="spark", options=options, **steps(4)
    )
    assert found == pytest.approx(whole.train(x, **steps(4)), rel=1e-10)
    assert_same_parameters(spread.params, whole.params, 1e-10)
    assert len(log.read_text().split()) == len(paths)


def test_the_program_s_own_spark_session_is_used_and_left_running(tmp_path, monkeypatch):
    from pyspark import SparkContext

    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    paths, x, _ = feature_files(tmp_path)
    with SparkContext("local[2]") as context:
        with pytest.raises(OSError, match=r"absent\.npy"):
            gmm.train_distributed(pycasp.GMM(3, 4), [*paths, "absent.npy"], runner="spark")
        found = gmm.train_distributed(pycasp.GMM(3, 4), paths, runner="spark", **steps(1))
        assert found == pytest.approx(pycasp.GMM(3, 4).train(x, **steps(1)))
        assert context.range(3).count() == 3
