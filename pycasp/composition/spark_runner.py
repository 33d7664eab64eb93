"""Spark: a task of a job, and a session whose partitions stay in the executors between passes."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext, StorageLevel, TaskContext

from pycasp.composition import runners, tasks
from pycasp.composition.runners import Options
from pycasp.composition.tasks import Work, load_partition, open_once, visit_partition
from pycasp.composition.workers import Outcome, Payload, decode
from pycasp.errors import BackendError, ConfigurationError

# mrjob's other options for Spark go to spark-submit, which starts no session here.
_NEED_SUBMIT = ("py_files", "setup", "spark_args", "upload_archives", "upload_dirs", "upload_files")


def run_task(job_spec: Any, line: str) -> Iterator[str]:
    """`job_spec` is a broadcast of its text."""
    return tasks.run(tasks.from_text(job_spec.value), line, *_granted())


def _open(payload: Any) -> Callable[[Any], Any]:
    return open_once(payload.value, *_granted())


def _granted() -> tuple[int, list[str] | None]:
    """This task's cores and any GPUs."""
    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    return max(int(context.cpus()), 1), None if gpus is None else list(gpus.addresses)


@contextlib.contextmanager
def cached(
    contents: Callable[[Any], Iterable[Any]], groups: Sequence[Any], options: Options
) -> Iterator[Callable[[Work], Iterator[Outcome]]]:
    """Gives a function that does some work on each group's contents, which are loaded once."""
    with _context(options) as context:
        payload = context.broadcast(Payload.of(contents))
        opener = functools.partial(_open, payload)
        records = context.parallelize(groups, len(groups))
        records = records.flatMap(functools.partial(load_partition, opener))
        records.persist(StorageLevel.MEMORY_AND_DISK)

        def run(work: Work) -> Iterator[Outcome]:
            try:
                answers = records.mapPartitions(functools.partial(visit_partition, opener, work))
                for index, answer in enumerate(answers.collect()):
                    yield decode(answer, index, groups[index])
            except Py4JError as error:
                said = [line for line in str(error).splitlines() if not line.startswith("\tat ")]
                raise BackendError("The Spark job failed:\n  " + "\n  ".join(said[:20])) from None

        try:
            yield run
        finally:
            with contextlib.suppress(Py4JError, OSError):  # Ctrl-C reaches the JVM too.
                records.unpersist()
                payload.destroy()


@contextlib.contextmanager
def _context(options: Options) -> Iterator[Any]:
    """The program's own context if it has one, or else one that lasts as long as the block."""
    if SparkContext._active_spark_context is not None:
        yield SparkContext._active_spark_context
        return
    engine = options.engine
    if unusable := [name for name in _NEED_SUBMIT if engine.get(name)]:
        raise ConfigurationError(
            f"Training on Spark cannot use {unusable[0]}. Say the same in jobconf, as with "
            "spark.archives, or start a SparkSession yourself before the call."
        )
    runners.check_java()
    settings = {"spark.ui.showConsoleProgress": "false", **engine.get("jobconf", {})}
    settings |= {f"spark.executorEnv.{k}": v for k, v in engine.get("cmdenv", {}).items()}
    master = engine.get("spark_master") or runners.local_master(options)
    context = SparkContext(master, "pycasp", conf=SparkConf().setAll(list(settings.items())))
    with context:
        # Spark would take whichever python3 is first on the PATH.
        python = engine.get("task_python_bin") or engine.get("python_bin")
        python = python or os.environ.get("PYSPARK_PYTHON") or sys.executable
        context.pythonExec = os.fspath(python[0] if isinstance(python, list) else python)
        yield context
