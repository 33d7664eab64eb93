"""The dask runner: on this machine, and on a scheduler with two workers that the test starts."""

import contextlib
import json
import operator
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import pycasp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address. A worker that is killed is started again by its nanny."""
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    here = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    commands = ["scheduler", "--port", "0"], ["worker", "--nworkers", "2", "--nthreads", "1"]
    with contextlib.ExitStack() as stack:
        for command in commands:
            whole = [sys.executable, "-m", "dask", *command, *here, "--scheduler-file", file]
            process = subprocess.Popen(whole, cwd=file.parent, start_new_session=True)
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        while not (file.exists() and file.read_text().endswith("}")):
            assert process.poll() is None
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"]


@pytest.fixture(scope="module")
def secure_cluster(tmp_path_factory):
    """Its one certificate is its own authority."""
    import distributed

    key, certificate = (str(tmp_path_factory.mktemp("tls") / name) for name in ("key", "cert"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    files = {
        f"tls_{role}_{kind}": file
        for role in ("client", "scheduler", "worker")
        for kind, file in {"key": key, "cert": certificate}.items()
    }
    with distributed.LocalCluster(
        n_workers=1,
        processes=False,
        host="127.0.0.1",
        protocol="tls://",
        security=distributed.Security(require_encryption=True, tls_ca_file=certificate, **files),
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        yield cluster


def once(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_a_killed_worker_loses_no_item(cluster, tmp_path):
    def square(k):
        if k == 2 and once(tmp_path / "killed"):
            os.kill(os.getppid(), signal.SIGKILL)
        return 1 / k

    with pytest.raises(pycasp.MapError, match="1 of 4 items failed") as caught:
        pycasp.map(square, range(4), runner="dask", options={"address": cluster, "tasks": 2})
    assert (caught.value.results, (tmp_path / "killed").exists()) == ([None, 1, 1 / 2, 1 / 3], True)


@pytest.mark.parametrize("where", ["here", "cluster"])
def test_rows_stay_in_the_workers_and_are_loaded_again_if_one_dies(where, tmp_path, request):
    def load(k):
        with (tmp_path / "loads").open("a") as log:
            log.write(f"{os.getpid()}\n")
        return np.random.default_rng(k).normal(k, 1, (300, 2))

    def look(step):
        counts.append(len(loads := (tmp_path / "loads").read_text().split()))
        listening.update(
            c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"
        )
        if step.number == 2 and where == "cluster":
            os.kill(int(loads[0]), signal.SIGKILL)

    counts, listening = [], set()
    options = {"address": request.getfixturevalue(where)} if where == "cluster" else {"workers": 2}
    model, plain = (
        pycasp.GMM(2, 2, ([0.5] * 2, [[0, 0], [3, 3]], np.ones((2, 2)))) for _ in range(2)
    )
    steps = {"min_em_iters": 4, "max_em_iters": 4}
    pycasp.gmm.train_distributed(
        model, range(4), load=load, runner="dask", options=options, callback=look, **steps
    )
    plain.train(np.vstack([load(k) for k in range(4)]), **steps)
    assert_allclose(model.means, plain.means, atol=1e-9)
    assert (counts[:2], counts[-1] > 4) == ([4, 4], where == "cluster")
    assert listening <= {"127.0.0.1"}


def test_without_an_address_it_runs_here_and_brings_changes_back():
    models, X = [pycasp.KMeans(2), pycasp.KMeans(3)], np.arange(12.0).reshape(6, 2)
    pycasp.map(pycasp.KMeans.train, models, runner="dask", options={"workers": 2}, X=X)
    assert [len(model.centers) for model in models] == [2, 3]
    with pytest.raises(pycasp.BackendError, match="No Dask scheduler answers at nothing://"):
        pycasp.map(abs, [1], runner="dask", options={"address": "nothing://here"})


def test_a_cluster_with_tls_is_reached_with_the_users_own_credentials(secure_cluster):
    import distributed

    def negate(address):
        return pycasp.map(operator.neg, [1], runner="dask", options={"address": address})

    def tasks_done():
        return secure_cluster.scheduler.n_tasks

    with pytest.raises(pycasp.BackendError, match=r"securely .* tls://.* Give your Client"):
        negate(secure_cluster.scheduler_address)
    with distributed.Client(secure_cluster) as client:
        for address in (secure_cluster, client, None):
            before = tasks_done()
            assert (negate(address), tasks_done() > before) == ([-1], True)
        assert client.submit(abs, -2).result() == 2
    with pytest.raises(pycasp.ConfigurationError, match="not connected"):
        negate(client)


def test_a_slow_item_prints_nothing_that_is_meant_for_hadoop(capfd):
    pycasp.map(time.sleep, [0.2], runner="dask", options={"workers": 1, "status_seconds": 0.01})
    assert capfd.readouterr() == ("", "")
