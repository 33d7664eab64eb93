"""Bringing a library up to date with files: those that are new, changed, moved or gone.

`update` stores the songs, and then refreshes what is derived from them: the model, each sound's
vector, and the search index. Each step works out from the file what is left to do, so a run that
was killed is finished by the next. A new model is filled in beside the old one, which answers
queries until the new one is ready.
"""

import secrets
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pycasp import PyCASPWarning
from pycasp_apps.common import extras
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.database import FileTable, column, pack, unpack
from pycasp_apps.common.numerics import unit
from pycasp_apps.music import migrations, reading, store
from pycasp_apps.music.features import SUMMARY
from pycasp_apps.music.model import Model
from pycasp_apps.music.reading import Kind
from pycasp_apps.music.searches import Exact, Faiss, Hashes
from pycasp_apps.music.store import FORMAT, Database

_METHODS = ("auto", "exact", "faiss", "lsh")
LARGE = 50_000
"""From so many sounds, "auto" means FAISS."""

_MIN_FOR_FAISS = 1000  # It cannot be trained on many fewer.
_SOUNDS_LEARNED_FROM = 1000
_SOUNDS_PER_TRANSACTION = 500
_STORED: dict[str, type[Faiss | Hashes]] = {"faiss": Faiss, "lsh": Hashes}
_bar = partial(tqdm, unit="song", leave=False)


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
        outdated = migrations.OUTDATED_SONGS if kind == "audio" else "FALSE"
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
    changes.relearned = _refresh(library, relearn=relearn, progress=progress)
    return changes


def _prepare(library: Path, files: Sequence[Path], search: str | None) -> Kind:
    """Make the library if need be, and settle its kind: an empty one takes that of most files."""
    if search not in (None, *_METHODS):
        raise ValueError(f"search must be one of {', '.join(_METHODS)}, not {search!r}.")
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
        if kind in kinds:
            reading.check_readable(kind)
        elif files:
            raise reading.wrong_kind(str(files[0]) if len(files) == 1 else "These files", kind)
        statement = "UPDATE settings SET kind = ?, search = coalesce(?, search)"
        database.execute(statement, [kind, search])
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


# The model, the vectors and the search index.


@dataclass
class Loaded:
    """The search over the vectors of one version of the model, in memory."""

    version: int
    search: Exact | Faiss | Hashes
    last_sound: int = 0
    """The id of the last sound that the search holds."""

    def extend(self, database: Database, report: Callable[[int], object] | None = None) -> None:
        """Give the search the vectors that it lacks. `report` is told the size of each block."""
        for ids, vectors in store.vectors_after(database, self.version, self.last_sound):
            self.search.add(ids, unit(vectors))
            self.last_sound = int(ids[-1])
            if report:
                report(len(ids))


def _refresh(path: Path, *, relearn: bool, progress: bool) -> bool:
    """Returns whether a new model was learned."""
    with FORMAT.transaction(path) as database:
        if not _count(database):
            return False
        is_learned = relearn or _is_outgrown(database)
    if is_learned:
        _learn(path)
    update_search(path, _adapt(path, progress), progress)
    return is_learned


def load_model(database: Database, version: int) -> Model:
    (blob,) = column(database, f"SELECT arrays FROM models WHERE version = {version:d}")
    return Model.from_arrays(unpack(blob, migrations.ARRAYS_IN_1["model"]))


def add_model(database: Database, model: Model) -> None:
    # The digest tells a running server when to load its search again. It is random, because a
    # library that is built again can have the same model and yet number its sounds differently.
    database.execute(
        "INSERT INTO models SELECT NULL, ?, count(*), max(id), FALSE, ? FROM sounds",
        [secrets.token_bytes(16), pack(model.arrays())],
    )


def load_search(database: Database, version: int) -> Loaded:
    """The stored search, or else an empty exact one. Either may lack the latest vectors."""
    if row := database.execute("SELECT * FROM searches WHERE model = ?", [version]).fetchone():
        _, method, last_sound, blob = row
        if method == "faiss" and not extras.is_installed("faiss"):
            _warn_of_exact("FAISS is not installed")
        else:
            arrays = unpack(blob, migrations.ARRAYS_IN_1[method])
            try:
                return Loaded(version, _STORED[method].from_arrays(arrays), last_sound)
            except RuntimeError:
                _warn_of_exact("This FAISS is older than the one that indexed the library")
    return Loaded(version, Exact())


def update_search(path: Path, version: int, progress: bool = False) -> None:
    with FORMAT.transaction(path) as database:
        method, newest = _method(database), store.last_adapted(database, version)
        query = "SELECT method, last_sound FROM searches WHERE model = ?"
        stored, last_sound = database.execute(query, [version]).fetchone() or ("exact", newest)
        if method is None or (stored == method and last_sound >= newest):
            return
        row = None
        if method != "exact":
            loaded = load_search(database, version) if stored == method else None
            if loaded is None or isinstance(loaded.search, Exact):
                loaded = Loaded(version, _new_search(database, version, method))
            with _bar(desc="building the search", disable=not progress) as bar:
                loaded.extend(database, bar.update)
            assert isinstance(loaded.search, Faiss | Hashes)
            row = version, method, loaded.last_sound, pack(loaded.search.arrays())
    with FORMAT.transaction(path, write=True) as database:
        database.execute("DELETE FROM searches WHERE model = ?", [version])
        if row is not None:
            database.execute("INSERT INTO searches VALUES (?, ?, ?, ?)", row)


def _count(database: Database, after: int = 0) -> int:
    return int(database.execute("SELECT count(*) FROM sounds WHERE id > ?", [after]).fetchone()[0])


def _is_outgrown(database: Database) -> bool:
    """Whether the library has doubled. So on average each sound is adapted only twice."""
    query = "SELECT n_sounds, last_sound FROM models ORDER BY version DESC"
    n_sounds, last_sound = database.execute(query).fetchone() or (0, 0)
    return bool(_count(database, last_sound) >= n_sounds)


def _learn(path: Path) -> None:
    with FORMAT.transaction(path, write=True) as database:
        # Fingerprints are hashes, so this is a fair sample, and the same in any order of indexing.
        blobs = column(
            database,
            "SELECT arrays FROM sounds JOIN features ON sound = id"
            f" ORDER BY fingerprint LIMIT {_SOUNDS_LEARNED_FROM}",
        )
        summary = SUMMARY if store.kind(database) == "audio" else {}
        add_model(database, Model.learn(list(map(store.features, blobs)), summary))


def _adapt(path: Path, progress: bool) -> int:
    """Give every sound a vector under the newest model, drop the others, and return its version."""
    with _bar(desc="adapting", disable=not progress) as bar:
        while True:
            with FORMAT.transaction(path, write=True) as database:
                (version,) = column(database, "SELECT max(version) FROM models")
                last_sound = store.last_adapted(database, version)
                bar.total = bar.total or _count(database, last_sound)
                rows = database.execute(
                    "SELECT sound, arrays FROM features WHERE sound > ? ORDER BY sound LIMIT ?",
                    [last_sound, _SOUNDS_PER_TRANSACTION],
                ).fetchall()
                if not rows:
                    _activate(database, version)
                    return int(version)
                newest = load_model(database, version)
                for sound, blob in rows:
                    store.put_vector(database, version, sound, newest.adapt(store.features(blob)))
            bar.update(len(rows))


def _activate(database: Database, version: int) -> None:
    database.execute(
        "UPDATE models SET is_ready = TRUE WHERE version = ? AND NOT is_ready", [version]
    )
    database.execute("DELETE FROM models WHERE version < ?", [version])
    database.execute("DELETE FROM vectors WHERE model < ?", [version])
    database.execute("DELETE FROM searches WHERE model < ?", [version])


def _method(database: Database) -> str | None:
    """The search method to use, or None if that is FAISS and FAISS is not installed."""
    (wanted,), count = column(database, "SELECT search FROM settings"), _count(database)
    if wanted in ("exact", "lsh"):
        return str(wanted)
    if count < (LARGE if wanted == "auto" else _MIN_FOR_FAISS):
        return "exact"
    if extras.is_installed("faiss"):
        return "faiss"
    _warn_of_exact("FAISS is not installed")
    return None


def _new_search(database: Database, version: int, method: str) -> Faiss | Hashes:
    if method == "lsh":
        return Hashes.draw(len(load_model(database, version).centre))
    count = _count(database)
    query = f"SELECT id FROM sounds ORDER BY fingerprint LIMIT {Faiss.sample_size(count)}"
    blocks = store.vectors_of(database, version, np.array(column(database, query)))
    return Faiss.train(np.concatenate([unit(vectors) for _, vectors in blocks]), count)


def _warn_of_exact(cause: str) -> None:
    message = f"{cause}, so every query will scan the whole library. {extras.advice('faiss')}"
    warnings.warn(message, PyCASPWarning, stacklevel=2)
