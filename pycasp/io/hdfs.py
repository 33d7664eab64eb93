"""Files in HDFS, through the `hadoop` command, which every node has and which knows the cluster."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

_LISTED_FILE = re.compile(rb"^-\S+ .*? \d{4}-\d\d-\d\d \d\d:\d\d (.+?)\r?$", re.MULTILINE)


def is_uri(value: object) -> bool:
    return isinstance(value, str) and value.startswith("hdfs://")


def find_command() -> list[str] | None:
    home = os.environ.get("HADOOP_HOME")
    found = (home and shutil.which("hadoop", path=Path(home, "bin"))) or shutil.which("hadoop")
    return [found] if found else None


def files_below(uri: str, command: Sequence[str] | None = None) -> list[str]:
    """The files in a folder and its subfolders, sorted, or else the file itself."""
    done = _run(command, "-ls", "-R", _literal(uri))
    if done.returncode:
        raise OSError(f"Cannot list {uri}: {_complaint(done, '')}")
    authority = "/".join(uri.split("/")[:3])
    paths = (os.fsdecode(path) for path in _LISTED_FILE.findall(done.stdout))
    return sorted(authority + re.sub("^hdfs:(//[^/]*)?", "", path) for path in paths)


def fetch(
    uris: Sequence[str], folder: Path, command: Sequence[str] | None = None
) -> dict[str, str | OSError]:
    """For each, the path of a copy with the same name, or else why there is none.

    Each call starts a JVM, so there is one for all the files whose names differ.
    """
    calls: list[dict[str, str]] = []
    for uri in dict.fromkeys(uris):
        name = uri.rstrip("/").rpartition("/")[2]
        if (call := next((call for call in calls if name not in call), None)) is None:
            calls.append(call := {})
        call[name] = uri

    copies: dict[str, str | OSError] = {}
    for number, call in enumerate(calls):
        (place := folder / str(number)).mkdir()
        try:
            done = _run(command, "-get", *map(_literal, call.values()), place.absolute().as_uri())
        except OSError as error:
            return dict.fromkeys(uris, error)
        for name, uri in call.items():
            copies[uri] = os.fspath(place / name)
            if not (place / name).exists():
                copies[uri] = OSError(f"Cannot copy {uri} from HDFS: {_complaint(done, name)}")
    return copies


def _run(command: Sequence[str] | None, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    if not (command := command or find_command()):
        raise OSError("Files in HDFS need the hadoop command. Set HADOOP_HOME, or put it on PATH.")
    # Java takes the encoding of file names from the locale, and YARN gives a task none.
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    return subprocess.run(
        [*command, "fs", *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=environment
    )


def _literal(uri: str) -> str:
    """Hadoop would take these characters for a pattern."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", uri)


def _complaint(done: "subprocess.CompletedProcess[bytes]", name: str) -> str:
    lines = done.stderr.decode(errors="replace").splitlines()
    own = [line.partition(": ")[2] for line in lines if re.match("-?(get|ls): ", line)]
    return [f"status {done.returncode}", *lines, *own, *(x for x in own if name in x)][-1]
