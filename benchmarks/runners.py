"""What each of `pycasp.map`'s runners costs, and what a second worker gains.

Run it inside hadoop/cluster.py. A worker has one thread, as a task on a cluster does.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import Table, print_machine

import pycasp
from pycasp import gmm
from pycasp_apps.diarization import diarize

RUNNERS = ("inline", "local", "spark", "hadoop")
N_TASKS, N_FILES, EM_STEPS = 5, 64, 3


by_hmm = functools.partial(diarize, method="hmm")


def timed(runner: str, function: Any, items: list, workers: int, tasks: int) -> tuple[float, list]:
    pycasp.configure({"threads": workers})
    options: dict[str, Any] = {"workers": workers, "tasks": tasks}
    if runner == "inline":
        options["timeout"] = 3600  # This puts even one worker in a process of its own.
    if runner == "hadoop":
        options["jobconf"] = {"mapreduce.job.running.map.limit": workers}
    began = time.perf_counter()
    results = pycasp.map(function, items, runner=runner, options=options)
    return time.perf_counter() - began, results


def em_step(runner: str) -> float:
    """The least time from one step to the next, with next to no rows."""
    x, times = np.random.default_rng(0).normal(size=(1000, 19)), []
    model = pycasp.GMM(8, 19)
    model.train(x)
    gmm.train_distributed(
        model,
        np.split(x, 2),
        load=np.asarray,
        runner=runner,
        min_em_iters=EM_STEPS,
        max_em_iters=EM_STEPS,
        callback=lambda step: times.append(time.perf_counter()),
    )
    return float(np.diff(times).min())


def main(recording: Path, runners: list[str]) -> None:
    print_machine()
    files, expected = [recording] * N_FILES, by_hmm(recording)
    columns = "a job", "each task", "one worker", "two workers", "speed-up", "less the job"
    table = Table(f"Seconds. The workers diarize {N_FILES} files.", "runner", *columns, "EM step")
    for runner in runners:
        fixed = min(timed(runner, abs, [0], 1, 1)[0] for _ in range(2))  # The first is cold.
        each = (timed(runner, abs, [0] * N_TASKS, 1, N_TASKS)[0] - fixed) / (N_TASKS - 1)
        (one, first), (two, second) = (timed(runner, by_hmm, files, n, n) for n in (1, 2))
        if not first == second == [expected] * N_FILES:
            raise SystemExit(f"The {runner} runner's turns differ from a direct run's.")
        step = "a job" if runner == "hadoop" else em_step(runner)
        net = (one - fixed) / (two - fixed)
        table.row(runner, fixed, max(each, 0.0), one, two, one / two, net, step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    main(**vars(parser.parse_args()))
