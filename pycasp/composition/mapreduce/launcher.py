"""The process that runs mrjob, which forks and logs, and so is kept out of the caller's.

It is given a folder that holds the job's files. It writes the tasks' records to standard output as
they appear, and mrjob's log to standard error. If its standard input closes, the caller has given
up or died, and so it stops the job.
"""

import contextlib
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
from mrjob.step import StepFailedException

from pycasp.composition.mapreduce.job import Job

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.05, 15  # A look at HDFS starts a JVM.
_PARTS_AT_ONCE = 100


class Relay:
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
        self._look()

    @property
    def _folder(self) -> str:
        return str(self._runner._output_dir or "").removeprefix("file://")

    def _watch(self) -> None:
        seconds = _REMOTE_POLL_SECONDS if "://" in self._folder else _LOCAL_POLL_SECONDS
        while not self._ended.wait(seconds):
            with contextlib.suppress(Exception):  # The last look tells of any fault that lasts.
                self._look()

    def _look(self) -> None:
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
    """Notes the jobs that the log tells of, since they would outlive their client."""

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
        if os.fork() == 0:  # It steps out of the group, to outlive it and remove the files.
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


def main(folder: Path) -> int:
    plan = json.loads((folder / "plan.json").read_text())
    os.chdir(plan["working_folder"])
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[jobs := _HadoopJobs()])
    # The user's mrjob.conf goes between our defaults and the options of this call.
    files = folder / "defaults.json", find_mrjob_conf(), folder / "options.json"
    job = Job([*plan["arguments"], *(f"--conf-path={file}" for file in files if file)])
    runner = job.make_runner()
    relay = Relay(runner)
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
        return 1
    except Exception as error:
        logging.error("%s", error)
        return 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    runner.cleanup()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
