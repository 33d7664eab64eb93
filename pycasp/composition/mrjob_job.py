"""A `map` as a job for mrjob, and the launcher process that runs it.

mrjob sends this script to the cluster, where it is a step of Hadoop streaming or of Spark.

mrjob forks and logs, so it runs in a launcher and not in the caller. The launcher starts in the
folder of the job's files. It writes the tasks' records to standard output as they appear, and
mrjob's log to standard error. If its standard input closes, the caller has given up or died, and so
it stops the job.
"""

import contextlib
import functools
import json
import logging
import os
import posixpath
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrjob.conf import find_mrjob_conf
from mrjob.job import MRJob
from mrjob.protocol import RawValueProtocol
from mrjob.step import MRStep, SparkStep, StepFailedException

from pycasp.composition import tasks

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.05, 15  # A look at HDFS starts a JVM.
_PARTS_AT_ONCE = 100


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
        job_spec = tasks.from_text(Path(self.options.job_spec).read_text())
        threads = int(os.environ.get("mapreduce_map_cpu_vcores", 1))  # noqa: SIM112
        n_done, ended = 0, threading.Event()

        def report() -> None:
            """Hadoop kills a task that has been silent for ten minutes."""
            while not ended.wait(job_spec.status_seconds):
                # It begins a new line, as the worker may have left one open.
                os.write(2, f"\nreporter:status:{n_done} items done\n".encode())

        threading.Thread(target=report, daemon=True).start()
        try:
            for record in tasks.run(job_spec, line, threads):
                n_done += 1
                yield None, record
                self.stdout.flush()
        finally:
            ended.set()

    def on_spark(self, source: str, destination: str) -> None:
        from pyspark import SparkContext

        from pycasp.composition import spark_runner

        with SparkContext(appName="pycasp.map") as context:
            job_spec, *lines = context.textFile(source).collect()
            run = functools.partial(spark_runner.run_task, context.broadcast(job_spec))
            context.parallelize(lines, len(lines)).flatMap(run).saveAsTextFile(destination)


# The launcher.


def launch() -> None:
    folder = Path.cwd()
    plan = json.loads((folder / "plan.json").read_text())
    sys.path[:] = filter(None, sys.path)  # "" would come to mean the user's working folder.
    os.chdir(plan["working_folder"])
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[jobs := _HadoopJobs()])
    # The user's mrjob.conf goes between our defaults and the options of this call.
    files = folder / "defaults.json", find_mrjob_conf(), folder / "options.json"
    job = Job([*plan["arguments"], *(f"--conf-path={file}" for file in files if file)])
    runner = job.make_runner()
    relay = _Relay(runner)
    try:
        if runner.alias == "local":
            _die_when_abandoned(folder)
        else:
            _stop_when_abandoned()
        _make_folder_private(runner)
        try:
            runner.run()
        except StepFailedException:
            relay.finish()
            raise
        relay.finish()
    except _Abandoned:
        for name in jobs.ids:
            runner.fs.hadoop.invoke_hadoop(["job", "-kill", name], ok_returncodes=range(256))
        runner.cleanup()
        shutil.rmtree(folder, ignore_errors=True)
        sys.exit(1)
    except Exception as error:
        logging.error("%s", error)
        sys.exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    runner.cleanup()


class _Relay:
    """Passes on what is new in a job's output. Tasks write or commit their parts as they go."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._sent: dict[str, int] = {}
        self._ended = threading.Event()
        self._pipe = os.fdopen(os.dup(1), "wb")  # Not sys.stdout, which a forked child flushes.
        os.dup2(2, 1)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._ended.set()
        self._thread.join()
        self._poll()

    @property
    def _folder(self) -> str:
        return str(self._runner._output_dir or "").removeprefix("file://")

    def _watch(self) -> None:
        seconds = _REMOTE_POLL_SECONDS if "://" in self._folder else _LOCAL_POLL_SECONDS
        while not self._ended.wait(seconds):
            with contextlib.suppress(Exception):  # The last poll reports any fault that lasts.
                self._poll()

    def _poll(self) -> None:
        if self._folder:
            for records in self._remote() if "://" in self._folder else self._local():
                self._pipe.write(records)
                self._pipe.flush()

    def _local(self) -> Iterator[bytes]:
        for path in Path(self._folder).glob("part-*"):
            sent = self._sent.get(path.name, 0)
            if path.stat().st_size > sent:
                with path.open("rb") as file:
                    file.seek(sent)
                    for line in file:
                        if line.endswith(b"\n"):
                            yield line
                            self._sent[path.name] = sent = sent + len(line)

    def _remote(self) -> Iterator[bytes]:
        fs = self._runner.fs
        parts = [p for p in fs.ls(posixpath.join(self._folder, "part-*")) if p not in self._sent]
        for first in range(0, len(parts), _PARTS_AT_ONCE):
            some = parts[first : first + _PARTS_AT_ONCE]
            if self._folder.startswith("hdfs:"):  # mrjob would start a JVM for each.
                yield fs.hadoop.invoke_hadoop(["fs", "-cat", *some], return_stdout=True)
            else:
                yield from (b"".join(fs.cat(part)) for part in some)
            self._sent |= dict.fromkeys(some, 0)


class _HadoopJobs(logging.StreamHandler):  # type: ignore[type-arg]
    """Notes the jobs that the log names, since they would outlive their client."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.ids.update(re.findall(r"for job: (job_\d+_\d+)", record.getMessage()))
        super().emit(record)


class _Abandoned(BaseException):
    pass


def _die_when_abandoned(folder: Path) -> None:
    """For the local runner, whose pool of processes can deadlock if it is asked to stop."""
    launcher = os.getpid()

    def watch() -> None:
        os.read(0, 1)
        if os.fork() == 0:  # The child leaves the group, to outlive it and remove the files.
            try:
                os.setsid()
                os.killpg(launcher, signal.SIGKILL)
                time.sleep(_LOCAL_POLL_SECONDS)
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _stop_when_abandoned() -> None:
    launcher, main_thread = os.getpid(), threading.get_ident()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Abandoned

    def watch() -> None:
        os.read(0, 1)
        os.killpg(launcher, signal.SIGTERM)
        # Any thread may have been given that signal, and then the main one would sleep on.
        while signal.getsignal(signal.SIGTERM) is interrupt:
            signal.pthread_kill(main_thread, signal.SIGTERM)
            time.sleep(_LOCAL_POLL_SECONDS)

    signal.signal(signal.SIGTERM, interrupt)
    threading.Thread(target=watch, daemon=True).start()


def _make_folder_private(runner: Any) -> None:
    """A job holds what its function was given, such as a speaker store's voices, and HDFS lets
    everyone read a new folder."""
    if runner._upload_mgr and (uploads := runner._upload_mgr.prefix).startswith("hdfs:"):
        runner.fs.mkdir(folder := posixpath.dirname(uploads.rstrip("/")))
        runner.fs.hadoop.invoke_hadoop(["fs", "-chmod", "700", folder])


if __name__ == "__main__":
    Job.run()
