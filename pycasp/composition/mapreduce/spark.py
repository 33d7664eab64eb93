"""Spark: a task of a job, and a session whose partitions stay in the executors between passes."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext, StorageLevel, TaskContext

from pycasp.composition.mapreduce import engines, task
from pycasp.composition.mapreduce.api import Outcomes, watched
from pycasp.composition.mapreduce.options import Options
from pycasp.composition.mapreduce.payload import Payload
from pycasp.composition.mapreduce.worker import Outcome, attempt, decode, encode
from pycasp.errors import BackendError, ConfigurationError

# Spark keeps a Python process for many tasks, so it keeps its share of the node, and its payload.
_held = contextlib.ExitStack()
_shared: dict[str, str] = {}
_opened: list[tuple[Payload, Callable[[Any], Any]]] = []


Work = Callable[[Iterable[Any]], Any]

# mrjob's other options for Spark go to spark-submit, which starts no session here.
_NEED_SUBMIT = ("py_files", "setup", "spark_args", "upload_archives", "upload_dirs", "upload_files")


def run_task(job_spec: Any, line: str) -> Iterator[str]:
    """`job_spec` is a broadcast of its text."""
    return task.run(task.from_text(job_spec.value), line, *_granted())


def load(payload: Any, group: Any) -> Iterator[Outcome | bytes]:
    """The group's contents as outcomes, and then any failure, encoded.

    Spark would answer an exception with more attempts, and then with a Java stack trace.
    """

    def contents() -> Iterator[Any]:
        yield from _open(payload.value)(group)

    stream = contents()
    while (outcome := attempt(lambda _: next(stream, None), 0, None)).value is not None:
        yield outcome
    if outcome.error is not None:
        yield encode(outcome)


def visit(
    payload: Any, work: Callable[[Iterable[Any]], Any], records: Iterable[Outcome | bytes]
) -> list[bytes]:
    """The encoded outcome of some work on what `load` gave."""
    issued: list[Warning] = []

    def contents() -> Iterator[Any]:
        _open(payload.value)
        for record in records:
            outcome = decode(record, 0, None) if isinstance(record, bytes) else record
            if outcome.error is not None:
                raise outcome.error
            issued.extend(outcome.warnings)
            yield outcome.value

    outcome = attempt(work, 0, contents())
    return [encode(replace(outcome, warnings=(*issued, *outcome.warnings)))]


def _open(payload: Payload) -> Callable[[Any], Any]:
    if not _shared:
        _shared.update(_held.enter_context(task.node_share(*_granted())))
        os.environ.update(_shared)
    if not _opened or _opened[0][0] != payload:
        _opened[:] = [(payload, payload.open(has_own_gpu=task.GPUS in _shared))]
    return _opened[0][1]


def _granted() -> tuple[int, list[str] | None]:
    """This task's cores and any GPUs."""
    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    return max(int(context.cpus()), 1), None if gpus is None else list(gpus.addresses)


@contextlib.contextmanager
def cached(
    contents: Callable[[Any], Iterable[Any]], groups: Sequence[Any], options: Options
) -> Iterator[Callable[[Work], Outcomes]]:
    """Gives a function that does some work on each group's contents, which are loaded once."""
    with _context(options) as context:
        payload = context.broadcast(Payload.of(contents))
        records = context.parallelize(groups, len(groups))
        records = records.flatMap(functools.partial(load, payload))
        records.persist(StorageLevel.MEMORY_AND_DISK)

        def run(work: Work) -> Outcomes:
            try:
                answers = records.mapPartitions(functools.partial(visit, payload, work))
                for index, answer in enumerate(answers.collect()):
                    yield decode(answer, index, groups[index])
            except Py4JError as error:
                said = [line for line in str(error).splitlines() if not line.startswith("\tat ")]
                raise BackendError("The Spark job failed:\n  " + "\n  ".join(said[:20])) from None

        try:
            yield lambda work: watched(run(work), len(groups), options.progress)
        finally:
            with contextlib.suppress(Py4JError, OSError):  # Ctrl-C reaches the JVM too.
                records.unpersist()
                payload.destroy()


@contextlib.contextmanager
def _context(options: Options) -> Iterator[Any]:
    """The program's own if it has one, and otherwise one that lasts as long as the block."""
    if SparkContext._active_spark_context is not None:
        yield SparkContext._active_spark_context
        return
    engine = options.engine
    if unusable := [name for name in _NEED_SUBMIT if engine.get(name)]:
        raise ConfigurationError(
            f"Training on Spark cannot use {unusable[0]}. Say the same in jobconf, as with "
            "spark.archives, or start a SparkSession yourself before the call."
        )
    engines.check_java()
    settings = {"spark.ui.showConsoleProgress": "false", **engine.get("jobconf", {})}
    settings |= {f"spark.executorEnv.{k}": v for k, v in engine.get("cmdenv", {}).items()}
    master = engine.get("spark_master") or engines.local_master(options)
    context = SparkContext(master, "pycasp", conf=SparkConf().setAll(list(settings.items())))
    with context:
        # Spark would take whichever python3 is first on the PATH.
        python = engine.get("task_python_bin") or engine.get("python_bin")
        python = python or os.environ.get("PYSPARK_PYTHON") or sys.executable
        context.pythonExec = os.fspath(python[0] if isinstance(python, list) else python)
        yield context
