"""The runners of `map` as its caller sees them: their options, and how each is given a job.

The inline runner is here, and so is the start of a job on mrjob, which serves the local, Hadoop and
Spark runners. The code that imports an engine is in `mrjob_job`, `dask_runner` and `spark_runner`.
"""

import contextlib
import importlib.util
import itertools
import json
import math
import os
import queue
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from pycasp import config
from pycasp.backends.threads import thread_count
from pycasp.composition import tasks
from pycasp.composition.tasks import Entry, JobSpec, Supervisor, staged
from pycasp.errors import BackendError, ConfigurationError, how_to_install
from pycasp.io.files import find_hadoop

_RUNNERS = ("inline", "local", "dask", "hadoop", "spark")

_ITEMS_WORTH_A_TASK = 32  # A task takes most of a second to start.
_MAX_TASKS_PER_WORKER = 4  # More than one, so that a worker with quick items takes on others.


class _Scheduler(NamedTuple):
    """How to reach a Dask scheduler."""

    address: str
    security: Any = None
    """The credentials of the user's client or cluster. With None, Dask's configuration has them."""


@dataclass(frozen=True)
class Options:
    """The settings of one map: its arguments over the configuration's, checked."""

    runner: str
    engine: dict[str, Any]
    """The options that are passed on to mrjob."""
    workers: int
    tasks: int | None
    timeout: float | None
    status_seconds: float
    progress: bool
    resume: Path | None
    address: _Scheduler | None

    @classmethod
    def check(cls, runner: str | None, given: Mapping[str, Any] | None) -> "Options":
        if not isinstance(given, Mapping | None):
            raise ConfigurationError(f"options must be a dictionary, not {given!r}.")
        configured = config.map_options()
        if "resume" in configured:
            raise ConfigurationError("resume names one batch's file, so give it in options=.")
        values = {k: v for k, v in {**configured, **(given or {})}.items() if v is not None}
        name = str(values.pop("runner", "inline") if runner is None else runner).strip().lower()
        values.pop("runner", None)
        if name not in _RUNNERS:
            raise ConfigurationError(f"Unknown runner {name!r}. {config.suggest(name, _RUNNERS)}")
        if name != "inline":
            _require("distributed" if name == "dask" else "mrjob", name)
        if name == "spark":
            _require("pyspark", name)

        usual = 1 if name == "inline" else values.pop("num_cores", "auto")
        workers, resume = values.pop("workers", usual), values.pop("resume", None)
        if not isinstance(resume, str | os.PathLike | None):
            raise ConfigurationError(f"resume must name a file to keep results in, not {resume!r}.")
        workers = thread_count() if workers == "auto" else workers
        return cls(
            name,
            workers=_positive("workers", workers, Integral),
            tasks=_positive("tasks", values.pop("tasks", None), Integral),
            timeout=_positive("timeout", values.pop("timeout", None), Real),
            status_seconds=_positive("status_seconds", values.pop("status_seconds", 30), Real),
            progress=bool(values.pop("progress", False)),
            resume=None if resume is None else Path(resume),
            address=_scheduler(values.pop("address", None)),
            engine=_for_mrjob(name, values),
        )

    @property
    def is_one_machine(self) -> bool:
        return self.runner in ("inline", "local") or (self.runner == "dask" and not self.address)

    @property
    def is_in_process(self) -> bool:
        return (self.runner, self.workers, self.timeout) == ("inline", 1, None)

    @property
    def hadoop_command(self) -> list[str] | None:
        given = self.engine.get("hadoop_bin")
        if isinstance(given, os.PathLike):
            return [os.fspath(given)]
        return shlex.split(given) if isinstance(given, str) else given

    def count_tasks(self, n_items: int) -> int:
        if self.is_one_machine:
            rounds = math.ceil(n_items / (self.workers * _ITEMS_WORTH_A_TASK))
            usual = self.workers * min(rounds, _MAX_TASKS_PER_WORKER)
        else:  # The cluster's size is unknown. With more items there are more tasks, and longer.
            usual = math.ceil(2 * math.sqrt(n_items))
        return min(self.tasks or usual, n_items)


def _require(module: str, runner: str) -> None:
    if importlib.util.find_spec(module) is None:
        extra = runner if runner in ("dask", "spark") else "cluster"
        raise BackendError(f"The {runner} runner needs {module}. {how_to_install(extra)}")


def _scheduler(given: Any) -> _Scheduler | None:
    """The default is the scheduler of the program's own client, as for Dask's collections."""
    dask = sys.modules.get("distributed")
    if given is None and dask:
        with contextlib.suppress(ValueError):
            given = dask.default_client()
    if isinstance(given, str | None):
        return _Scheduler(given) if given else None
    if dask and isinstance(given, dask.Client):
        if given.scheduler is None:
            raise ConfigurationError("The Dask client is not connected. Give one that is open.")
        return _Scheduler(given.scheduler.address, given.security)
    if not isinstance(address := getattr(given, "scheduler_address", None), str):
        raise ConfigurationError(
            f"address must be a Dask client, a cluster, or like 'tcp://node:8786', not {given!r}."
        )
    return _Scheduler(address, getattr(given, "security", None))


def _positive(name: str, value: Any, kind: type) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) < math.inf:  # type: ignore[arg-type]
        what = "a whole number" if kind is Integral else "a number of seconds"
        raise ConfigurationError(f"The option {name} must be {what} above 0, not {value!r}.")
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]


def _for_mrjob(runner: str, values: dict[str, Any]) -> dict[str, Any]:
    """Options of any runner are allowed, so that one configuration serves them all."""
    known = [field.name for field in fields(Options) if field.name != "engine"]
    if values and importlib.util.find_spec("mrjob"):
        from mrjob.options import _RUNNER_OPTS

        known += _RUNNER_OPTS
    for key in values:
        if key not in known:
            advice = config.suggest(str(key), known, otherwise="See docs/clusters.md.")
            raise ConfigurationError(f"Unknown option {key!r} for the {runner} runner. {advice}")
    return values


# The inline runner.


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
            variables = stack.enter_context(tasks.node_share(job_spec.threads or 1))
            if n_workers == 1:  # It has the machine to itself, so the configured GPU stands.
                variables.pop(tasks.GPUS, None)
            supervisors.append(Supervisor(job_spec, variables))
            stack.callback(supervisors[-1].close)
            idle.put(supervisors[-1])
        pool = ThreadPoolExecutor(n_workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        running = {pool.submit(process, e) for e in itertools.islice(waiting, 4 * n_workers)}
        try:
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                running |= {pool.submit(process, e) for e in itertools.islice(waiting, len(done))}
                yield from (future.result() for future in done)
        finally:
            for supervisor in supervisors if running else []:
                supervisor.cancel()


# Starting a job on mrjob.

_COMMIT_EACH_TASK = "mapreduce.fileoutputcommitter.algorithm.version"
# YARN kills a container for its virtual memory too, of which the JVM alone reserves over 2 GB. The
# JVM only passes lines on, so it needs little of the container for its heap.
_MEMORY = {"mapreduce.map.memory.mb": 2048, "mapreduce.job.heap.memory-mb.ratio": 0.25}
_SPARK_ATTEMPTS = 4  # As on a cluster. On one machine, Spark's own default is not to retry.
_LOG_LINES_SHOWN = 8
_COMPLAINT = re.compile(r"(?i)error|exception|failed|denied|no such|: not found")


def run_on_mrjob(
    job_spec: JobSpec, entries: Sequence[Entry], options: Options
) -> Iterator[tuple[int, bytes]]:
    """Each entry's place and encoded outcome, as it arrives. BackendError if the job fails."""
    _check_programs(options)
    folder, has_failed = Path(tempfile.mkdtemp(prefix="pycasp-job-")), False
    try:
        _write_files(folder, job_spec, entries, options)
        command = [sys.executable, "-c", f"import {__package__}.mrjob_job as job; job.launch()"]
        with (
            (folder / "log").open("wb") as log,
            Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=log, cwd=folder, start_new_session=True
            ) as launcher,
        ):
            yield from map(tasks.parse, launcher.stdout or ())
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
    """The last lines that report a fault, without Java's stack frames and Hadoop's counters."""
    lines = [line.strip() for line in log.splitlines() if line.strip() and line[0] != "\t"]
    reports = list(dict.fromkeys(filter(_COMPLAINT.search, lines))) or lines
    return "".join(f"\n  {line[:300]}" for line in reports[-_LOG_LINES_SHOWN:])


def _check_programs(options: Options) -> None:
    if not hasattr(os, "killpg"):
        raise BackendError(f"The {options.runner} runner needs Linux or macOS. Use inline.")
    if options.runner == "spark":
        check_java()
    if options.runner == "hadoop" and not ("hadoop_bin" in options.engine or find_hadoop()):
        raise BackendError(
            "The hadoop runner needs the hadoop command. Set HADOOP_HOME, put it on PATH, or give "
            "the option hadoop_bin."
        )


def _write_files(
    folder: Path, job_spec: JobSpec, entries: Sequence[Entry], options: Options
) -> None:
    runner, n_tasks = options.runner, options.count_tasks(len(entries))
    # Items are dealt out in turn, since files that lie together tend to be alike in length.
    lines = [tasks.to_text(list(entries[k::n_tasks])) + "\n" for k in range(n_tasks)]
    arguments = [f"--runner={runner}"]
    if runner == "spark":
        lines.insert(0, tasks.to_text(job_spec) + "\n")
    else:
        (folder / "job_spec").write_text(tasks.to_text(job_spec))
        arguments.append(f"--job-spec={folder / 'job_spec'}")
    if runner == "local":  # It makes a task of each file, where Hadoop makes one of each line.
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
