"""Result files, which replace only what PyCASP wrote and nobody has changed since.

Each folder of results has a hidden ledger, with a line for each file that was written there. A line
holds three digests: of the file's name, of its content, and of its recipe, which is all that it was
made from. The line is added before the file appears, so a kill leaves no result without one.
"""

import contextlib
import errno
import hashlib
import os
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import click

from pycasp_apps.cli.batch import Input, cause
from pycasp_apps.cli.common import encoded, tell
from pycasp_apps.common.files import replacing
from pycasp_apps.common.stamps import digest

LEDGER = ".pycasp-results"

_TITLE = "# Format 1. Digests of the results here, by which PyCASP knows those that it may replace."
_FILES_NAMED = 10


FAILURE_LIST = "failures.list"

_LIST_TITLE = "# Files on which pycasp failed. Give this list to --files-from to try them again.\n"


class Entry(NamedTuple):
    content: str
    recipe: str


class Results:
    """With `force`, they replace anything."""

    def __init__(self, *, force: bool) -> None:
        self._force = force
        self._ledgers: dict[Path, defaultdict[str, list[Entry]]] = {}

    def claim(self, paths: Sequence[Path]) -> None:
        """Make their folders, unless writing them would lose anything."""
        if taken := [str(path) for path in paths if not self._may_replace(path)]:
            more = f", and {len(taken) - _FILES_NAMED} more" * (len(taken) > _FILES_NAMED)
            raise click.UsageError(
                f"Nothing was done, since it would replace what PyCASP did not write, or what has "
                f"been changed since: {', '.join(taken[:_FILES_NAMED])}{more}. Write somewhere "
                "else, or add --force."
            )
        for folder in {path.parent for path in paths}:
            folder.mkdir(parents=True, exist_ok=True)

    def are_finished(self, paths: Sequence[Path], recipe: Callable[[], str | None]) -> bool:
        """Whether this recipe made them all. One that was corrected afterwards still counts."""
        if not all(path.is_file() and self._entries(path) for path in paths):
            return False
        wanted, corrected = recipe(), []
        for path in paths:
            entries, found = self._entries(path), digest(path)
            if not any(entry.content == found for entry in entries) and not self._force:
                corrected.append(path)
                found = entries[-1].content
            if (found, wanted) not in entries:
                return False
        for path in corrected:
            tell(f"Keeping {path}, which has been changed since it was written.")
        return True

    @contextlib.contextmanager
    def writing(self, path: Path, recipe: str | None = None) -> Iterator[BinaryIO]:
        """The file is complete or untouched. It may have been edited since it was claimed."""
        is_plain = path.is_file() or not path.exists()  # Not a device or a pipe.
        with replacing(path) as file:
            yield file
            if is_plain:
                if not self._may_replace(path):
                    cause = "It was changed during the run, and is left as it is"
                    raise FileExistsError(errno.EEXIST, cause)
                file.flush()
                self._enter(path, Entry(digest(file.name), recipe or "-"))

    def write(self, path: Path, text: str, recipe: str | None = None) -> None:
        with self.writing(path, recipe) as file:
            file.write(encoded(text))

    def remove(self, path: Path) -> None:
        """Only if it is an earlier result."""
        if self.is_ours(path):
            path.unlink()

    def _may_replace(self, path: Path) -> bool:
        return self._force or not path.is_file() or not path.stat().st_size or self.is_ours(path)

    def is_ours(self, path: Path) -> bool:
        contents = [entry.content for entry in self._entries(path)]
        return bool(contents) and path.is_file() and digest(path) in contents

    def _entries(self, path: Path) -> list[Entry]:
        """The oldest first."""
        folder, name = _place(path)
        if folder not in self._ledgers:
            ledger = self._ledgers[folder] = defaultdict[str, list[Entry]](list)
            with contextlib.suppress(OSError):
                for line in (folder / LEDGER).read_text("latin-1").splitlines():
                    if len(fields := line.split()) == 3:
                        ledger[fields[0]].append(Entry(*fields[1:]))
        return self._ledgers[folder][name]

    def _enter(self, path: Path, entry: Entry) -> None:
        folder, name = _place(path)
        if (entries := self._entries(path))[-1:] != [entry]:
            with (folder / LEDGER).open("a", encoding="ascii") as ledger:
                # After a line end, so that a line which was cut short spoils no other.
                ledger.write(f"{'' if ledger.tell() else _TITLE}\n{name} {' '.join(entry)}")
            entries.append(entry)


def check_places(outputs: Iterable[tuple[object, Path]], inputs: Iterable[Path]) -> None:
    """Refuse (source, destination) pairs that would overwrite an input or each other."""
    protected = {_identity(path): path for path in inputs}
    sources: dict[str, object] = {}
    for source, destination in outputs:
        identity = _identity(destination)
        if identity in protected:
            raise click.UsageError(
                f"The result for {source} would overwrite the input {protected[identity]}. "
                "Write it somewhere else."
            )
        if identity in sources:
            raise click.UsageError(
                f"{sources[identity]} and {source} would both be written to {destination}. "
                "Rename one, or give the folder that holds both, whose subfolders are mirrored."
            )
        if destination.is_dir():
            raise click.UsageError(f"{destination} is a folder, and a result needs that name.")
        nearest = next(folder for folder in destination.parents if folder.exists())
        if not nearest.is_dir():
            raise click.UsageError(f"Results need a folder, but {nearest} is a file.")
        sources[identity] = source


def _place(path: Path) -> tuple[Path, str]:
    """The folder that a file really lies in, and the digest of its name."""
    real = Path(os.path.realpath(path))
    return real.parent, hashlib.sha256(os.fsencode(Path(_identity(real)).name)).hexdigest()[:32]


def _identity(path: Path) -> str:
    """The same for two names of one file, even if it does not exist yet."""
    real = os.path.realpath(path)
    if sys.platform in ("darwin", "win32"):  # Their disks usually ignore case.
        real = unicodedata.normalize("NFC", real).casefold()
    return real


def write_failures(
    results: Results, path: Path, files: Sequence[Input], errors: Mapping[Path | str, Exception]
) -> None:
    """As a list that --files-from takes. With no failures, remove any earlier list."""
    if not (failed := [file for file in files if file.source in errors]):
        results.remove(path)
        return
    entries = []
    for file in failed:
        line = _marked(file)
        if "\n" in line or "\r" in line:  # It would be read as two other files.
            line = f"# {line!r}"
        entries.append(f"\n# {' '.join(cause(errors[file.source]).split())}\n{line}\n")
    results.write(path, _LIST_TITLE + "".join(entries))
    tell(f"{len(failed)} of {len(files)} files failed. They are listed in {path}.")


def is_earlier_list(results: Results, given: Path, path: Path | None) -> bool:
    """Whether a list of inputs is the last run's failures, which may give way to this run's."""
    return path is not None and given.resolve() == path.resolve() and results.is_ours(given)


def _marked(file: Input) -> str:
    """With "/./" before the part that -o mirrors, so that its result goes to the same place."""
    whole, relative = file.uri or file.path.absolute().as_posix(), file.relative.as_posix()
    return f"{whole.removesuffix(relative)}./{relative}" if "/" in relative else whole
