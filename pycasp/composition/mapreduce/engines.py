"""The caller's side of each runner: in this process, in workers beside it, or a job on mrjob."""

import contextlib
import itertools
import json
import os
import queue
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from pycasp.composition.mapreduce import task
from pycasp.composition.mapreduce.options import Options
from pycasp.composition.mapreduce.payload import localised, staged, uris_in
from pycasp.composition.mapreduce.task import Entry, JobSpec, Supervisor
from pycasp.composition.mapreduce.worker import Outcome, attempt
from pycasp.errors import BackendError
from pycasp.io import hdfs

_COMMIT_EACH_TASK = "mapreduce.fileoutputcommitter.algorithm.version"
# YARN kills a container for its virtual memory too, of which the JVM alone reserves over 2 GB. It
# only passes lines on, so it needs little of the container for its heap.
_MEMORY = {"mapreduce.map.memory.mb": 2048, "mapreduce.job.heap.memory-mb.ratio": 0.25}
_SPARK_ATTEMPTS = 4  # As on a cluster. On one machine, Spark's own default is not to retry.
_LOG_LINES_SHOWN = 8
_COMPLAINT = re.compile(r"(?i)error|exception|failed|denied|no such|: not found")


def run_here(
    function: Callable[[Any], Any], items: Mapping[int, Any], hadoop: list[str] | None
) -> Iterator[Outcome]:
    copies = staged([uris_in(item) for item in items.values()], hadoop)
    for own, (index, item) in zip(copies, items.items(), strict=True):
        outcome = attempt(lambda pair: function(localised(*pair)), index, (item, own))
        yield replace(outcome, item=item)


def run_in_workers(
    job_spec: JobSpec, entries: Sequence[Entry], n_workers: int
) -> Iterator[tuple[int, bytes]]:
    """Each entry's place and encoded outcome, as it is finished."""
    idle: queue.SimpleQueue[Supervisor] = queue.SimpleQueue()

    def process(entry: Entry) -> tuple[int, bytes]:
        supervisor = idle.get()
        try:
            (answer,) = (supervisor.process(entry.item, c) for c in staged([entry.uris], hadoop))
            return entry.place, answer
        finally:
            idle.put(supervisor)

    hadoop, waiting = job_spec.hadoop, iter(entries)
    with contextlib.ExitStack() as stack:
        supervisors = []
        for _ in range(n_workers):
            variables = stack.enter_context(task.node_share(job_spec.threads or 1))
            if n_workers == 1:  # It has the machine to itself, so the configured GPU stands.
                variables.pop(task.GPUS, None)
            supervisors.append(Supervisor(job_spec, variables))
            stack.callback(supervisors[-1].close)
            idle.put(supervisors[-1])
        pool = ThreadPoolExecutor(n_workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        for supervisor in supervisors:
            stack.callback(supervisor.cancel)

        running = {pool.submit(process, e) for e in itertools.islice(waiting, 4 * n_workers)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            running |= {pool.submit(process, e) for e in itertools.islice(waiting, len(done))}
            yield from (future.result() for future in done)


def run(
    job_spec: task.JobSpec, entries: Sequence[task.Entry], options: Options
) -> Iterator[tuple[int, bytes]]:
    """Each entry's place and encoded outcome, as it arrives. BackendError if the job fails."""
    _check_programs(options)
    folder, has_failed = Path(tempfile.mkdtemp(prefix="pycasp-job-")), False
    try:
        _write_files(folder, job_spec, entries, options)
        command = [sys.executable, "-m", f"{__package__}.launcher", os.fspath(folder)]
        with (
            (folder / "log").open("wb") as log,
            Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=log, cwd=folder, start_new_session=True
            ) as launcher,
        ):
            yield from map(task.parse, launcher.stdout or ())
            has_failed = launcher.wait() != 0
        if has_failed:
            raise BackendError(
                f"The {options.runner} job failed. Its files and log are in {folder}. It says:"
                + _complaints((folder / "log").read_text(errors="replace"))
            )
    finally:
        if not has_failed:
            shutil.rmtree(folder, ignore_errors=True)


def local_master(options: Options) -> str:
    return f"local[{options.workers},{_SPARK_ATTEMPTS}]"


def check_java() -> None:
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise BackendError("Spark needs Java 17 or later. Install it, or set JAVA_HOME.")


def _complaints(log: str) -> str:
    """The last lines that tell of a fault, without Java's stack frames and Hadoop's counters."""
    lines = [line.strip() for line in log.splitlines() if line.strip() and line[0] != "\t"]
    telling = list(dict.fromkeys(filter(_COMPLAINT.search, lines))) or lines
    return "".join(f"\n  {line[:300]}" for line in telling[-_LOG_LINES_SHOWN:])


def _check_programs(options: Options) -> None:
    if not hasattr(os, "killpg"):
        raise BackendError(f"The {options.runner} runner needs Linux or macOS. Use inline.")
    if options.runner == "spark":
        check_java()
    if options.runner == "hadoop" and not ("hadoop_bin" in options.engine or hdfs.find_command()):
        raise BackendError(
            "The hadoop runner needs the hadoop command. Set HADOOP_HOME, put it on PATH, or give "
            "the option hadoop_bin."
        )


def _write_files(
    folder: Path, job_spec: task.JobSpec, entries: Sequence[task.Entry], options: Options
) -> None:
    runner, n_tasks = options.runner, options.count_tasks(len(entries))
    # Dealt like cards, since files that lie together tend to be alike in length.
    lines = [task.to_text(list(entries[k::n_tasks])) + "\n" for k in range(n_tasks)]
    arguments = [f"--runner={runner}"]
    if runner == "spark":
        lines.insert(0, task.to_text(job_spec) + "\n")
    else:
        (folder / "job_spec").write_text(task.to_text(job_spec))
        arguments.append(f"--job-spec={folder / 'job_spec'}")
    if runner == "local":  # It makes a task of each file, and a cluster of each line.
        (folder / "tasks").mkdir()
        for number, line in enumerate(lines):
            (folder / "tasks" / f"{number:05}").write_text(line)
    else:
        (folder / "tasks").write_text("".join(lines))
    arguments += ["--line-per-task"] * (runner == "hadoop") + [os.fspath(folder / "tasks")]

    documents = {
        "plan": {"arguments": arguments, "working_folder": Path.cwd()},
        "defaults": {"runners": {runner: _defaults(folder, options)}},
        "options": {"runners": {runner: options.engine}},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(
            json.dumps(document, default=os.fspath, ensure_ascii=False), "utf-8", "surrogateescape"
        )


def _defaults(folder: Path, options: Options) -> dict[str, Any]:
    own: dict[str, dict[str, Any]] = {
        "local": {"num_cores": options.workers},
        "hadoop": {
            "jobconf": {_COMMIT_EACH_TASK: 2, "mapreduce.map.speculative": "false", **_MEMORY}
        },
        "spark": {
            "jobconf": {f"spark.hadoop.{_COMMIT_EACH_TASK}": 2},
            "spark_master": local_master(options),
        },
    }
    return own[options.runner] | {
        "bootstrap_mrjob": False,
        "check_input_paths": False,
        "local_tmp_dir": folder,
        "python_bin": [sys.executable],
    }
