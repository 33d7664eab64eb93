"""The script that mrjob sends to the cluster: a step for Hadoop streaming, and one for Spark."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mrjob.job import MRJob
from mrjob.protocol import RawValueProtocol
from mrjob.step import MRStep, SparkStep

from pycasp.composition.mapreduce import task


class Job(MRJob):  # type: ignore[misc]
    OUTPUT_PROTOCOL = RawValueProtocol

    def configure_args(self) -> None:
        super().configure_args()
        self.add_file_arg("--job-spec", help="Without it, this is the first line of the input.")
        self.add_passthru_arg("--line-per-task", action="store_true")

    def hadoop_input_format(self) -> str | None:
        by_line = "org.apache.hadoop.mapred.lib.NLineInputFormat"
        return by_line if self.options.line_per_task else None

    def steps(self) -> list[Any]:
        return [MRStep(mapper=self.stream) if self.options.job_spec else SparkStep(self.on_spark)]

    def stream(self, _: None, line: str) -> Iterator[tuple[None, str]]:
        job_spec = task.from_text(Path(self.options.job_spec).read_text())
        threads = int(os.environ.get("mapreduce_map_cpu_vcores", 1))  # noqa: SIM112
        with _status_lines(job_spec.status_seconds) as count_item:
            for record in task.run(job_spec, line, threads):
                count_item()
                yield None, record
                self.stdout.flush()

    def on_spark(self, source: str, destination: str) -> None:
        from pyspark import SparkContext

        from pycasp.composition.mapreduce import spark

        with SparkContext(appName="pycasp.map") as context:
            job_spec, *lines = context.textFile(source).collect()
            run = functools.partial(spark.run_task, context.broadcast(job_spec))
            context.parallelize(lines, len(lines)).flatMap(run).saveAsTextFile(destination)


@contextlib.contextmanager
def _status_lines(interval: float) -> Iterator[Callable[[], None]]:
    """Hadoop kills a task that has been silent for ten minutes."""
    n_done, ended = 0, threading.Event()

    def count_item() -> None:
        nonlocal n_done
        n_done += 1

    def report() -> None:
        while not ended.wait(interval):  # On a new line, as the worker may have left one open.
            os.write(2, f"\nreporter:status:{n_done} items done\n".encode())

    threading.Thread(target=report, daemon=True).start()
    try:
        yield count_item
    finally:
        ended.set()


if __name__ == "__main__":
    Job.run()
