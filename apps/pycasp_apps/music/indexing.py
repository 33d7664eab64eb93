"""Bringing a library up to date with files: those that are new, changed, moved or gone."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pycasp
from pycasp import Outcome
from pycasp_apps.music import extras, reading, store, upkeep
from pycasp_apps.music.reading import Kind
from pycasp_apps.music.store import FORMAT, Database, Folder

Stamp = tuple[int, int]
"""A file's size and time."""


@dataclass
class Changes:
    """What one run of `index` did, in numbers of files."""

    added: int = 0
    recognised: int = 0
    """Moved, copied or retagged, and so not decoded."""
    unchanged: int = 0
    pruned: int = 0
    relearned: bool = False
    failures: dict[Path, Exception] = field(default_factory=dict)


def update(
    library: Path,
    files: Sequence[Path],
    *,
    prune: bool,
    relearn: bool,
    search: str | None,
    runner: str | None,
    options: Mapping[str, Any],
    report: Callable[[Outcome], object],
) -> Changes:
    """`report` is given each file's outcome, once any song from it is safely in the library."""
    own = {library.absolute(), library.resolve(), Path(f"{library.resolve()}-journal")}
    files = [file for file in map(Path.absolute, files) if file not in own]
    kind, folder, changes = _prepare(library, files, search), Folder(library), Changes()
    with FORMAT.transaction(library) as database:
        rows = database.execute("SELECT path, size, modified_ns FROM songs")
        stored = {path: (size, modified) for path, size, modified in rows}
        known = frozenset(value for (value,) in database.execute("SELECT fingerprint FROM sounds"))
    # Stamps are taken first, so a file that changes while it is read is read again next time.
    found = {folder.relative(file): (file, _stamp(file)) for file in files}
    work = [(path, *entry) for path, entry in found.items() if stored.get(path) != entry[1]]
    changes.unchanged = len(found) - len(work)

    outcomes = pycasp.map_outcomes(
        reading.read,
        [file for _, file, _ in work],
        runner=runner,
        options={"workers": "auto", **options},
        kind=kind,
        known=known,
    )
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            path, file, stamp = work[outcome.index]
            if outcome.error is None:
                with FORMAT.transaction(library, write=True) as database:
                    if not store.put_song(database, path, stamp, outcome.value):
                        lost = OSError("Another run pruned its sound meanwhile. Index it again.")
                        outcome = replace(outcome, error=lost)
            if outcome.error is not None:
                changes.failures[file] = outcome.error
            elif outcome.value.fingerprint in known:
                changes.recognised += 1
            else:
                changes.added += 1
            report(outcome)

    with FORMAT.transaction(library, write=True) as database:
        _forget_moved(database, folder)
        changes.pruned = _prune(database, folder) if prune else 0
        _forget_unused_sounds(database)
    changes.relearned = upkeep.update(
        library, relearn=relearn, progress=bool(options.get("progress"))
    )
    return changes


def _prepare(library: Path, files: Sequence[Path], search: str | None) -> Kind:
    """Make the library if need be, and settle its kind: an empty one takes that of most files."""
    if search not in (None, *upkeep.METHODS):
        raise ValueError(f"search must be one of {', '.join(upkeep.METHODS)}, not {search!r}.")
    if search == "faiss":
        extras.require("faiss", "That search")
    if library.is_dir():
        raise IsADirectoryError(
            f"{library} is a folder, and a library is one file. Name the library first, as in "
            "`pycasp music index songs.db ~/Music`."
        )
    kinds = list(map(reading.kind_of, files))
    kind: Kind = "msd" if kinds.count("msd") > kinds.count("audio") else "audio"
    if files and not library.exists():
        reading.check_readable(kind)
        with FORMAT.creation(library):
            pass
    with FORMAT.transaction(library, write=True) as database:
        if not files or database.execute("SELECT 1 FROM sounds").fetchone():
            kind = store.kind(database)
        if files and kind not in kinds:
            raise reading.wrong_kind(str(files[0]) if len(files) == 1 else "These files", kind)
        if files:
            reading.check_readable(kind)
        database.execute(
            "UPDATE settings SET kind = ?, search = coalesce(?, search)", [kind, search]
        )
    return kind


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:  # Reading it will say why.
        return -1, -1
    return status.st_size, status.st_mtime_ns


def _is_gone(file: Path) -> bool:
    try:
        file.stat()
    except OSError as error:  # One that is forbidden, or on a failing disk, may yet come back.
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _forget_moved(database: Database, folder: Folder) -> None:
    """A file has moved if it is gone, and another with its sound is not."""
    rows = database.execute(
        "SELECT id, sound, path FROM songs"
        " WHERE sound IN (SELECT sound FROM songs GROUP BY sound HAVING count(*) > 1)"
    )
    songs = [(song, sound, _is_gone(folder.absolute(path))) for song, sound, path in rows]
    present = {sound for _, sound, is_gone in songs if not is_gone}
    moved = ([song] for song, sound, is_gone in songs if is_gone and sound in present)
    database.executemany("DELETE FROM songs WHERE id = ?", moved)


def _prune(database: Database, folder: Folder) -> int:
    songs = database.execute("SELECT id, path FROM songs").fetchall()
    gone = [[song] for song, path in songs if _is_gone(folder.absolute(path))]
    if gone and len(gone) == len(songs):
        raise FileNotFoundError(
            f"Nothing was pruned, because every song is missing, such as "
            f"{folder.absolute(songs[0][1])}. Connect their disk, or index the folder "
            "that they are in now."
        )
    database.executemany("DELETE FROM songs WHERE id = ?", gone)
    return len(gone)


def _forget_unused_sounds(database: Database) -> None:
    query = "SELECT id FROM sounds WHERE NOT EXISTS (SELECT 1 FROM songs WHERE sound = sounds.id)"
    unused = database.execute(query).fetchall()
    for statement in (
        "DELETE FROM vectors WHERE model IN (SELECT version FROM models) AND sound = ?",
        "DELETE FROM features WHERE sound = ?",
        "DELETE FROM sounds WHERE id = ?",
    ):
        database.executemany(statement, unused)
