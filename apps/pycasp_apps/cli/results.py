"""Result files, which replace only what PyCASP wrote and nobody has changed since.

Each folder of results has a hidden ledger, with a line for each file that was written there. A line
holds digests: of the file's name, of its content, of its recipe, which is all that it was made
from, and since format 2 of the recording that it is about. The line is added before the file
appears, so a kill leaves no result without one.
"""

import contextlib
import errno
import functools
import hashlib
import os
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import click

from pycasp.io import content_digest, file_digest, is_hdfs, replacing, stamp
from pycasp_apps.cli.batch import Input, cause
from pycasp_apps.cli.common import encoded, tell

LEDGER = ".pycasp-results"

_TITLE = "# Format 2. Digests of the results here, by which PyCASP knows those that it may replace."
_FILES_NAMED = 10


FAILURE_LIST = "failures.list"

_LIST_TITLE = "# Files on which pycasp failed. Give this list to --files-from to try them again.\n"


class Origin(NamedTuple):
    """Digests that tell which recording a result is about. "-" is one that is not known."""

    place: str = "-"
    """Of its path without the ending, which its turns and transcripts share."""
    path: str = "-"
    sound: str = "-"
    """Of its content, so that it may be moved."""

    def may_be(self, other: "Origin") -> bool:
        if "-" in (self.place, other.place) or self.sound == other.sound != "-":
            return True
        return self.place == other.place and (
            self.path == other.path or "-" in (self.path, other.path)
        )


class Entry(NamedTuple):
    content: str
    recipe: str
    origin: Origin


def origin_of(recording: Path | str) -> Origin:
    """A path, or a URI in HDFS."""
    is_on_disk = not is_hdfs(recording)
    path = Path(_identity(Path(recording)) if is_on_disk else recording)
    sound = content_digest(path, stamp(path)) if is_on_disk and path.is_file() else None
    return Origin(_name_digest(path.with_suffix("")), _name_digest(path), sound or "-")


class Results:
    """With `force`, they replace anything."""

    def __init__(self, *, force: bool) -> None:
        self._force = force
        self._ledgers: dict[Path, defaultdict[str, list[Entry]]] = {}
        self._sources: dict[Path, Path | str | Origin] = {}
        self._origin_of = functools.cache(origin_of)

    def claim(
        self, paths: Sequence[Path], recordings: Mapping[Path, Path | str | Origin] = {}
    ) -> None:
        """Make their folders, unless writing them would lose anything.

        `recordings` gives the recording that each is about, if it is about one.
        """
        self._sources |= recordings
        if taken := [path for path in paths if not self._may_replace(path)]:
            edited = [path for path in taken if not self.is_ours(path)]
            what = "what PyCASP did not write, or what has been changed since"
            named = [str(path) for path in edited or taken]
            more = f", and {len(named) - _FILES_NAMED} more" * (len(named) > _FILES_NAMED)
            raise click.UsageError(
                "Nothing was done, since it would replace "
                f"{what if edited else 'the results of another recording'}: "
                f"{', '.join(named[:_FILES_NAMED])}{more}. Write somewhere else, or add --force."
            )
        for folder in {path.parent for path in paths}:
            folder.mkdir(parents=True, exist_ok=True)

    def origin_of_turns(self, file: Path) -> Origin:
        """What PyCASP made them from, if it did. Otherwise the recording is taken to lie beside."""
        known = _known_origins(self._entries(file))
        return known[-1] if known else self._origin_of(file)._replace(path="-")

    def are_finished(self, paths: Sequence[Path], recipe: Callable[[], str | None]) -> bool:
        """Whether this recipe made them all. One that was corrected afterwards still counts."""
        if not all(path.is_file() and self._entries(path) for path in paths):
            return False
        wanted, corrected = recipe(), []
        for path in paths:
            entries, found = self._entries(path), file_digest(path)
            if not any(entry.content == found for entry in entries) and not self._force:
                corrected.append(path)
                found = entries[-1].content
            if not any(entry[:2] == (found, wanted) for entry in entries):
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
                self._enter(path, Entry(file_digest(file.name), recipe or "-", self._origin(path)))

    def write(self, path: Path, text: str, recipe: str | None = None) -> None:
        with self.writing(path, recipe) as file:
            file.write(encoded(text))

    def remove(self, path: Path) -> None:
        """Only if it is an earlier result."""
        if self.is_ours(path):
            path.unlink()

    def earlier(self, folder: Path, recording: Path, prefix: str) -> Iterator[tuple[Path, str]]:
        """The unchanged results of a recording whose names begin so, each with its recipe."""
        for path in sorted(folder.iterdir()):
            for entry in self._matching(path)[-1:] if path.name.startswith(prefix) else ():
                if entry.origin != Origin() and entry.origin.may_be(self._origin_of(recording)):
                    yield path, entry.recipe

    def is_ours(self, path: Path) -> bool:
        return bool(self._matching(path))

    def _may_replace(self, path: Path) -> bool:
        if self._force or not path.is_file() or not path.stat().st_size:
            return True
        entries = self._matching(path)
        known = _known_origins(entries)
        return bool(entries) and (not known or any(map(self._origin(path).may_be, known)))

    def _origin(self, path: Path) -> Origin:
        source = self._sources.get(path, Origin())
        return source if isinstance(source, Origin) else self._origin_of(source)

    def _matching(self, path: Path) -> list[Entry]:
        """The entries that the file's present content has."""
        entries = self._entries(path)
        found = file_digest(path) if entries and path.is_file() else None
        return [entry for entry in entries if entry.content == found]

    def _entries(self, path: Path) -> list[Entry]:
        """The oldest first."""
        folder, name = _place(path)
        if folder not in self._ledgers:
            ledger = self._ledgers[folder] = defaultdict[str, list[Entry]](list)
            with contextlib.suppress(OSError):
                for line in (folder / LEDGER).read_text("latin-1").splitlines():
                    if len(fields := line.split()) in (3, 6):
                        ledger[fields[0]].append(Entry(fields[1], fields[2], Origin(*fields[3:])))
        return self._ledgers[folder][name]

    def _enter(self, path: Path, entry: Entry) -> None:
        folder, name = _place(path)
        if (entries := self._entries(path))[-1:] != [entry]:
            with (folder / LEDGER).open("a", encoding="ascii") as ledger:
                # After a line end, so that a line which was cut short spoils no other.
                line = " ".join([name, entry.content, entry.recipe, *entry.origin])
                ledger.write(f"{'' if ledger.tell() else _TITLE}\n{line}")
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


def _known_origins(entries: Sequence[Entry]) -> list[Origin]:
    return [entry.origin for entry in entries if entry.origin != Origin()]


def _place(path: Path) -> tuple[Path, str]:
    """The folder that a file really lies in, and the digest of its name."""
    real = Path(os.path.realpath(path))
    return real.parent, _name_digest(Path(_identity(real)).name)


def _name_digest(name: Path | str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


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
