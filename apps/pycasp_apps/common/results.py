"""Writing result files safely, and resuming a batch of them.

A result replaces only a file that PyCASP wrote and that nobody has changed since. To know which
those are, each folder of results has a hidden ledger, with a line for each file that was written
there. A line holds digests of the file's name, of its content, of its recipe (all that it was made
from) and, since format 2, of the recording that it is about. The line is added before the file
appears, so a run that is killed leaves no result without one.

`Build` uses the recipes as make uses dates, to skip the recordings whose results are up to date.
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

import pycasp
from pycasp.io import atomic_write, content_digest, file_digest, file_stamp, file_stamps, is_hdfs
from pycasp_apps.common.batch import RefusalError, explain
from pycasp_apps.common.files import Input

LEDGER = ".pycasp-results"
EXPORT = "export"
"""In place of a recipe, for a transcript that is made from its JSON and its turns."""
FAILURE_LIST = "failures.list"

_TITLE = "# Format 2. Digests of the results here, by which PyCASP knows those that it may replace."
_FILES_NAMED = 10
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


def _origin_of(recording: Path | str) -> Origin:
    """The recording is a path, or a URI in HDFS."""
    is_on_disk = not is_hdfs(recording)
    path = Path(_identity(Path(recording)) if is_on_disk else recording)
    sound = content_digest(path, file_stamp(path)) if is_on_disk and path.is_file() else None
    return Origin(_name_digest(path.with_suffix("")), _name_digest(path), sound or "-")


class Results:
    """The result files of one command. With `force`, they replace anything."""

    def __init__(self, *, force: bool) -> None:
        self.is_forced = force
        self._ledgers: dict[Path, defaultdict[str, list[Entry]]] = {}
        self._sources: dict[Path, Path | str | Origin] = {}
        self._origin_of = functools.cache(_origin_of)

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
            raise RefusalError(
                "Nothing was done, since it would replace "
                f"{what if edited else 'the results of another recording'}: "
                f"{', '.join(named[:_FILES_NAMED])}{more}. Write somewhere else, or add --force."
            )
        for folder in {path.parent for path in paths}:
            folder.mkdir(parents=True, exist_ok=True)

    def origin_of_turns(self, file: Path) -> Origin:
        """The recording that PyCASP made these turns from, or else the one that lies beside."""
        known = _known_origins(self._entries(file))
        return known[-1] if known else self._origin_of(file)._replace(path="-")

    def are_finished(
        self, paths: Sequence[Path], recipe: Callable[[], str | None], tell: Callable[[str], None]
    ) -> bool:
        """Whether this recipe made all these files. One that was corrected since still counts."""
        if not all(path.is_file() and self._entries(path) for path in paths):
            return False
        wanted, corrected = recipe(), []
        for path in paths:
            entries, content = self._entries(path), file_digest(path)
            if not self.is_forced and not any(entry.content == content for entry in entries):
                corrected.append(path)
                content = entries[-1].content
            if not any(entry[:2] == (content, wanted) for entry in entries):
                return False
        for path in corrected:
            tell(f"Keeping {path}, which has been changed since it was written.")
        return True

    @contextlib.contextmanager
    def writing(self, path: Path, recipe: str | None = None) -> Iterator[BinaryIO]:
        """The file ends up complete or untouched. An edit since it was claimed is kept."""
        is_plain = path.is_file() or not path.exists()  # Not a device or a pipe.
        with atomic_write(path) as file:
            yield file
            if is_plain:
                if not self._may_replace(path):
                    cause = "It was changed during the run, and is left as it is"
                    raise FileExistsError(errno.EEXIST, cause)
                file.flush()
                self._enter(path, Entry(file_digest(file.name), recipe or "-", self._origin(path)))

    def write(self, path: Path, text: str | bytes, recipe: str | None = None) -> None:
        with self.writing(path, recipe) as file:
            file.write(encoded(text))

    def remove(self, path: Path) -> None:
        """Delete the file, but only if it is an unchanged result."""
        if self.is_ours(path):
            path.unlink()

    def earlier(self, folder: Path, recording: Path, prefix: str) -> Iterator[tuple[Path, str]]:
        """The unchanged results of a recording whose names begin so, each with its recipe."""
        for path in sorted(folder.iterdir()):
            for entry in self._matching(path)[-1:] if path.name.startswith(prefix) else ():
                if entry.origin != Origin() and entry.origin.may_be(self._origin_of(recording)):
                    yield path, entry.recipe

    def is_ours(self, path: Path) -> bool:
        """Whether PyCASP wrote the file, and nobody has changed it since."""
        return bool(self._matching(path))

    def has_recipe(self, path: Path) -> bool:
        """Whether the file is an unchanged result that a batch could make again."""
        return any(entry.recipe != "-" for entry in self._matching(path))

    def is_export(self, path: Path) -> bool:
        """Whether the file is an unchanged copy of a transcript in another format."""
        return any(entry.recipe == EXPORT for entry in self._matching(path))

    def was_changed(self, path: Path) -> bool:
        """Whether PyCASP wrote the file, and someone has changed it since."""
        return path.is_file() and bool(self._entries(path)) and not self.is_ours(path)

    def must_keep(self, path: Path) -> bool:
        """Whether the file is a result that has been corrected, and may not be replaced."""
        return not self.is_forced and self.was_changed(path)

    def _may_replace(self, path: Path) -> bool:
        if self.is_forced or not path.is_file() or not path.stat().st_size:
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
        """The ledger's entries for a file, the oldest first."""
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


class Rule(NamedTuple):
    """How one recording's results are made."""

    outputs: Sequence[Path]
    sources: Sequence[Path | str]
    """The files whose content they depend on. With none, they can never be resumed."""
    details: object
    """Any other values that they depend on."""


class Build:
    """The results of a batch of recordings. A recording that has no rule is bound to fail.

    Every result also depends on the `shared` files, and on what `method` gives: the function that
    does the work, with its options and its models. `tell` is given each message for the user.
    """

    def __init__(
        self,
        results: Results,
        rules: Mapping[Input, Rule | None],
        shared: Sequence[Path],
        method: Callable[[], object],
        tell: Callable[[str], None],
    ) -> None:
        self._results, self._inputs, self._shared = results, list(rules), shared
        self._rules = {file: rule for file, rule in rules.items() if rule}
        self._method, self._tell = method, tell
        # Stamped before any work, so that a result is never put down to a file's later content.
        read = [*shared, *(source for rule in self._rules.values() for source in rule.sources)]
        self._stamps = dict(zip(read, file_stamps(read), strict=True))

    def unfinished(self) -> list[Input]:
        """The recordings whose results are missing, or were made from something else."""
        files = [file for file in self._inputs if not self._is_finished(file)]
        if n_skipped := len(self._inputs) - len(files):
            self._tell(f"Skipping {n_skipped} of {len(self._inputs)} files, which are finished.")
        return files

    def claim(
        self,
        files: Iterable[Input],
        read: Iterable[Path],
        files_from: Path | None,
        failure_list: Path | None,
    ) -> None:
        """Make the folders for these recordings' results, unless a result would lose anything.

        No result may replace a recording or a file that is `read`. The list of inputs may give way
        to this run's failures only if it is the last run's list of them.
        """
        kept = [*read, *(file.path for file in self._inputs)]
        if files_from and not (
            failure_list
            and files_from.resolve() == failure_list.resolve()
            and self._results.is_ours(files_from)
        ):
            kept.append(files_from)
        written = [(str(file.path), path) for file in self._inputs for path in self.outputs(file)]
        check_places(written + ([("the failures", failure_list)] if failure_list else []), kept)
        wanted = {path: file.source for file in files for path in self.outputs(file)}
        self._results.claim([*wanted, *filter(None, [failure_list])], wanted)

    def recipe(self, file: Input) -> str | None:
        """A digest of all that a recording's results depend on, or None if a part is unknown."""
        if not (rule := self._rules[file]).sources:
            return None
        parts = [self._shared_recipe, *map(self.content, rule.sources)]
        return pycasp.fingerprint(parts, rule.details) if all(parts) else None

    def list_failures(self, path: Path, errors: Mapping[Path | str, Exception]) -> None:
        """Write a list that --files-from takes. With no failures, remove any earlier list."""
        if not (failed := [file for file in self._inputs if file.source in errors]):
            self._results.remove(path)
            return
        entries = []
        for file in failed:
            line = _marked(file)
            if "\n" in line or "\r" in line:  # It would be read as two other files.
                line = f"# {line!r}"
            entries.append(f"\n# {' '.join(explain(errors[file.source]).split())}\n{line}\n")
        self._results.write(path, _LIST_TITLE + "".join(entries))
        self._tell(f"{len(failed)} of {len(self._inputs)} files failed. They are listed in {path}.")

    def _is_finished(self, file: Input) -> bool:
        paths, recipe = self.outputs(file), functools.partial(self.recipe, file)
        return bool(paths) and self._results.are_finished(paths, recipe, self._tell)

    def outputs(self, file: Input) -> Sequence[Path]:
        return self._rules[file].outputs if file in self._rules else []

    @functools.cached_property
    def _shared_recipe(self) -> str | None:
        """The fingerprint of a function covers PyCASP's own code too."""
        contents = list(map(self.content, self._shared))
        return pycasp.fingerprint(contents, self._method()) if all(contents) else None

    def content(self, source: Path | str) -> str | None:
        """A digest of a file that results depend on, as it was at the start."""
        return content_digest(source, self._stamps[source]) if source in self._stamps else None


def encoded(text: str | bytes) -> bytes:
    """A file name's bytes that are not UTF-8 become \\udcXX, which JSON reads back as they were."""
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


def check_places(outputs: Iterable[tuple[object, Path]], inputs: Iterable[Path]) -> None:
    """Refuse (source, destination) pairs that would overwrite an input or each other."""
    protected = {_identity(path): path for path in inputs}
    sources: dict[str, object] = {}
    for source, destination in outputs:
        identity = _identity(destination)
        if identity in protected:
            raise RefusalError(
                f"The result for {source} would overwrite the input {protected[identity]}. "
                "Write it somewhere else."
            )
        if identity in sources:
            raise RefusalError(
                f"{sources[identity]} and {source} would both be written to {destination}. "
                "Rename one, or give the folder that holds both, whose subfolders are mirrored."
            )
        if destination.is_dir():
            raise RefusalError(f"{destination} is a folder, and a result needs that name.")
        nearest = next(folder for folder in destination.parents if folder.exists())
        if not nearest.is_dir():
            raise RefusalError(f"Results need a folder, but {nearest} is a file.")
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


def _marked(file: Input) -> str:
    """Its path, with "/./" before the part that -o mirrors, so its result goes where it would."""
    whole, relative = file.uri or file.path.absolute().as_posix(), file.relative.as_posix()
    return f"{whole.removesuffix(relative)}./{relative}" if "/" in relative else whole
