"""Files in HDFS. The `hadoop` command reaches them, since every node has it ready configured."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_LISTED_FILE = re.compile(rb"^-\S+ .*? \d{4}-\d\d-\d\d \d\d:\d\d (.+?)\r?$", re.MULTILINE)
_STATUS = re.compile(rb"^(\d+) (\d+) (.*?)\r?$", re.MULTILINE)
_FILES_AT_ONCE = 2000  # Their names must fit a command line.


def is_hdfs(value: object) -> bool:
    """Whether `value` is a string that begins with `hdfs://`."""
    return isinstance(value, str) and value.startswith("hdfs://")


def find_command() -> list[str] | None:
    home = os.environ.get("HADOOP_HOME")
    found = (home and shutil.which("hadoop", path=Path(home, "bin"))) or shutil.which("hadoop")
    return [found] if found else None


def hdfs_files(uri: str, command: Sequence[str] | None = None) -> list[str]:
    """The sorted URIs of the files in an HDFS folder and its subfolders, or of the one file `uri`.

    `command` is the `hadoop` command, and by default it is looked for.
    """
    done = _run(command, "-ls", "-R", _literal(uri))
    if done.returncode:
        raise OSError(f"Cannot list {uri}: {_complaint(done, '')}")
    authority = "/".join(uri.split("/")[:3])
    paths = (os.fsdecode(path) for path in _LISTED_FILE.findall(done.stdout))
    return sorted(authority + re.sub("^hdfs:(//[^/]*)?", "", path) for path in paths)


def sizes_and_times(
    uris: Sequence[str], command: Sequence[str] | None = None
) -> dict[str, tuple[int, int]]:
    """The size in bytes and the time of change in nanoseconds of each file that exists.

    Each command starts a JVM, so one command asks about many files.
    """
    found: dict[str, tuple[int, int]] = {}
    for first in range(0, len(uris), _FILES_AT_ONCE):
        some = uris[first : first + _FILES_AT_ONCE]
        try:
            done = _run(command, "-stat", "%b %Y %n", *map(_literal, some))
        except OSError:  # Fetching them will say why.
            break
        asked, told = defaultdict(list), defaultdict(list)
        for uri in some:
            asked[_name(uri)].append(uri)
        for size, milliseconds, name in _STATUS.findall(done.stdout):
            told[os.fsdecode(name)].append((int(size), int(milliseconds) * 10**6))
        for name, namesakes in asked.items():  # Hadoop prints only base names, in the order asked.
            if len(told[name]) == len(namesakes):
                found |= zip(namesakes, told[name], strict=True)
    return found


def fetch(
    uris: Sequence[str], folder: Path, command: Sequence[str] | None = None
) -> dict[str, str | OSError]:
    """Copy files into `folder`. Each URI gives the path of its copy, or else the error.

    A copy has the name of its original. Each command starts a JVM, so one command copies all the
    files whose names differ.
    """
    calls: list[dict[str, str]] = []
    for uri in dict.fromkeys(uris):
        name = _name(uri)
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


def _name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


def _literal(uri: str) -> str:
    """Escape the characters that Hadoop would take for a glob pattern."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", uri)


def _complaint(done: "subprocess.CompletedProcess[bytes]", name: str) -> str:
    """The line of Hadoop's errors that best explains why it failed on the file `name`."""
    lines = done.stderr.decode(errors="replace").splitlines()
    own = [line.partition(": ")[2] for line in lines if re.match("-?(get|ls): ", line)]
    return [f"status {done.returncode}", *lines, *own, *(x for x in own if name in x)][-1]
