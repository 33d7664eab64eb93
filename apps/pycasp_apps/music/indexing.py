"""Bringing a library up to date with files: those that are new, changed, moved or gone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pycasp_apps.common import extras
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.filetable import FileTable
from pycasp_apps.music import reading, store, upkeep
from pycasp_apps.music.reading import Kind
from pycasp_apps.music.store import FORMAT, Database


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
    upgraded: int = 0
    """Indexed by an earlier release, and so read once more."""


def update(
    library: Path,
    named: Collection[Path | str],
    files: Sequence[Path],
    batch: Batch,
    *,
    prune: bool,
    force: bool,
    relearn: bool,
    search: str | None,
) -> Changes:
    """`files` are those that were found in what the user `named`."""
    own = {library.absolute(), library.resolve(), Path(f"{library.resolve()}-journal")}
    files = [file for file in map(Path.absolute, files) if file not in own]
    kind, changes = _prepare(library, files, search), Changes()
    with FORMAT.transaction(library, write=True) as database:
        FileTable(database, "songs").prepare(named, files)
    with FORMAT.transaction(library) as database:
        songs = FileTable(database, "songs")
        outdated = "sound NOT IN (SELECT sound FROM landmarks)" if kind == "audio" else "FALSE"
        (work, changes.unchanged), roots = songs.changed(files, outdated), songs.roots()
        whole = "JOIN landmarks ON sound = id" if kind == "audio" else ""
        known = frozenset(n for (n,) in database.execute(f"SELECT fingerprint FROM sounds {whole}"))

    sources = [entry.source for entry in work]
    for k, song in batch.map(reading.read, sources, kind=kind, known=known, roots=roots):
        with FORMAT.transaction(library, write=True) as database:
            is_stored = store.put_song(database, work[k], song)
        if not is_stored:
            lost = OSError("Another run pruned its sound meanwhile. Index it again.")
            batch.fail(work[k].source, lost)
        elif work[k].is_outdated:
            changes.upgraded += 1
        elif song.fingerprint in known:
            changes.recognised += 1
        else:
            changes.added += 1
    changes.failures = {Path(file): error for file, error in batch.failures.items()}

    with FORMAT.transaction(library, write=True) as database:
        songs = FileTable(database, "songs")
        _forget_moved(database, songs)
        changes.pruned = songs.prune(force=force) if prune else 0
        _forget_unused_sounds(database)
    progress = bool(batch.options.get("progress"))
    changes.relearned = upkeep.update(library, relearn=relearn, progress=progress)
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
        FORMAT.ensure(library)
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


def _forget_moved(database: Database, files: FileTable) -> None:
    """A file has moved if it is missing, and another with its sound is not."""
    rows = database.execute(
        "SELECT path, sound FROM songs"
        " WHERE sound IN (SELECT sound FROM songs GROUP BY sound HAVING count(*) > 1)"
    )
    songs = [(path, sound, files.is_missing(path)) for path, sound in rows]
    present = {sound for _, sound, is_missing in songs if not is_missing}
    files.forget(path for path, sound, is_missing in songs if is_missing and sound in present)


def _forget_unused_sounds(database: Database) -> None:
    query = "SELECT id FROM sounds WHERE NOT EXISTS (SELECT 1 FROM songs WHERE sound = sounds.id)"
    unused = database.execute(query).fetchall()
    for statement in (
        "DELETE FROM vectors WHERE model IN (SELECT version FROM models) AND sound = ?",
        "DELETE FROM landmarks WHERE sound = ?",
        "DELETE FROM features WHERE sound = ?",
        "DELETE FROM sounds WHERE id = ?",
    ):
        database.executemany(statement, unused)
