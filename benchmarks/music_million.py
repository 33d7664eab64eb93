"""Queries to `pycasp music serve` on a generated library, beside an exact scan and LSH.

A generated supervector is its artist's centre plus its own noise, both Gaussian with variances that
fall as a power of the column. `music.py` prints how far these overlap, beside real songs. The
queries are further songs of the same artists: they are in the file, so that the server can be asked
about them, but no search was trained on them, and none is its own neighbour.

A million songs need 3 GB in the temporary folder, and 6 GB of memory for the peers.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import Table, milliseconds, print_machine

from pycasp import GMM
from pycasp_apps.common.numerics import unit
from pycasp_apps.music import indexing, store
from pycasp_apps.music.model import N_COMPONENTS, Adapted, Model
from pycasp_apps.music.reading import Tags
from pycasp_apps.music.searches import Hashes

N_TIMBRES = 12
LENGTH = N_COMPONENTS * N_TIMBRES
SONGS_PER_ARTIST = 22  # The Million Song Dataset has 44,745 artists.
ARTIST_SHARE, POWER = 0.11, 0.85  # Of the variance, and of its fall. Both are fitted to real songs.
N_QUERIES, TOP, BLOCK = 200, 10, 10_000
HASHES = {"LSH, the thesis's": (8, 11, 1.291), "LSH, retuned": (12, 80, 3.5)}


def generate(artists: np.ndarray, seed: int = 0) -> np.ndarray:
    """A song for each of these artists' numbers."""
    rng = np.random.default_rng(seed)
    deviations = np.arange(1, LENGTH + 1, dtype=np.float32) ** (-POWER / 2)
    centres = rng.standard_normal((artists.max() + 1, LENGTH), np.float32) * ARTIST_SHARE**0.5
    songs = np.empty((len(artists), LENGTH), np.float32)
    for first in range(0, len(songs), BLOCK):
        own = centres[artists[first : first + BLOCK]]
        own += rng.standard_normal(own.shape, np.float32) * (1 - ARTIST_SHARE) ** 0.5
        songs[first : first + BLOCK] = unit(own * deviations)
    return songs


def write(path: Path, songs: np.ndarray, artists: np.ndarray, numbers: range) -> None:
    """As indexing would leave them, but for the frames, which only relearning reads."""
    rng, counts = np.random.default_rng(numbers.start), np.full(N_COMPONENTS, 14.0)
    with store.FORMAT.transaction(path, write=True) as database:
        database.execute("PRAGMA cache_size = -500000")
        for k in numbers:
            sound = k + 1, int(rng.integers(2**63)), 240.0, rng.bytes(32)
            database.execute("INSERT INTO sounds VALUES (?, ?, ?, ?)", sound)
            names = f"artist {artists[k]}", f"song {k}", ""
            song = k + 1, f"{k}.h5".encode(), 0, 0, k + 1, *names, *names
            database.execute("INSERT INTO songs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", song)
            store.put_words(database, k + 1, Tags(*names))
            store.put_vector(database, 1, k + 1, Adapted(counts, songs[k]))
        if not numbers.start:
            indexing.add_model(database, plain_model())
            database.execute("UPDATE models SET is_ready = TRUE")
            database.execute("UPDATE settings SET kind = 'msd'")


def plain_model() -> Model:
    shape, ones = (N_COMPONENTS, N_TIMBRES), np.ones(LENGTH, np.float32)
    parameters = np.full(N_COMPONENTS, 1 / N_COMPONENTS), np.zeros(shape), np.ones(shape)
    none = np.empty((0, LENGTH), np.float32)
    return Model(GMM(*shape, parameters), ones[:N_TIMBRES], 0 * ones, ones, none, ones[:0])


@contextlib.contextmanager
def served(path: Path) -> Iterator[tuple[http.client.HTTPConnection, int]]:
    """A connection to the server, and its process id."""
    command = [sys.executable, "-m", "pycasp_apps", "music", "serve", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline()
            if not (address := re.search(r"http://(\S+)/ ", line)):
                raise SystemExit(line)
            yield http.client.HTTPConnection(address[1]), server.pid
        finally:
            server.terminate()


def peak_memory(pid: int) -> str:
    status = Path(f"/proc/{pid}/status")
    peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return f"{int(peak[1]) * 1024 / 1e9:.2f} GB" if peak else ""


def best(scores: np.ndarray) -> np.ndarray:
    return np.argpartition(scores, -TOP)[-TOP:] if len(scores) > TOP else np.arange(len(scores))


def timed(answer: Callable[[int], np.ndarray], count: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each query's seconds, and its rows. Each is asked once, after another has warmed things."""
    answer(N_QUERIES)
    seconds, rows = [], []
    for query in range(count):
        began = time.perf_counter()
        rows.append(answer(query))
        seconds.append(time.perf_counter() - began)
    return np.array(seconds), rows


def main(n_songs: int, folder: Path, with_hashes: bool) -> None:
    print_machine()
    artists = np.random.default_rng(1).integers(
        max(n_songs // SONGS_PER_ARTIST, 1), size=n_songs + N_QUERIES + 1
    )
    songs, path = generate(artists), folder / f"generated-{n_songs}.db"
    queries = songs[n_songs:]
    if not path.exists():
        with store.FORMAT.creation(path):
            pass
        write(path, songs, artists, range(n_songs))
        began = time.perf_counter()
        indexing.update_search(path, 1)
        print(f"Building the search took {time.perf_counter() - began:.0f} s.")
        write(path, songs, artists, range(n_songs, len(songs)))

    scores = queries @ songs.T
    np.fill_diagonal(scores[:, n_songs:], -1)
    truth = list(map(best, scores))
    del scores
    table = Table(
        f"{n_songs:,} generated songs in a file of {path.stat().st_size / 1e9:.2f} GB",
        *("search", "median", "95th", "speed-up", f"recall at {TOP}", "memory"),
    )
    scan, _ = timed(lambda k: best(songs @ queries[k]), 40)

    def show(name: str, seconds: np.ndarray, rows: list[np.ndarray], memory: str = "") -> None:
        recall = np.mean([np.isin(t, found).mean() for t, found in zip(truth, rows, strict=False)])
        times = map(milliseconds, np.percentile(seconds, [50, 95]))
        table.row(name, *times, np.median(scan) / np.median(seconds), f"{recall:.3f}", memory)

    show("NumPy scan, in process", scan, truth, f"{songs.nbytes / 1e9:.2f} GB")
    time.sleep(0.5)  # For BLAS's threads to rest.
    with served(path) as (connection, pid):

        def ask(k: int) -> np.ndarray:
            connection.request("GET", f"/api/recommend?title=song+{n_songs + k}&top={TOP}")
            return np.array([song["id"] - 1 for song in json.load(connection.getresponse())])

        with path.open("rb") as file:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                show("the server, file on disk", *timed(ask, N_QUERIES), peak_memory(pid))
            while file.read(1 << 24):  # Into the system's cache, as the scan's rows are in memory.
                pass
        connection.close()  # The server may have given up on it meanwhile. It opens again.
        show("the server, file cached", *timed(ask, N_QUERIES), peak_memory(pid))

    for name, settings in HASHES.items() if with_hashes else []:
        hashes = Hashes.draw(LENGTH, *settings)
        for first in range(0, n_songs, BLOCK):
            rows = np.arange(first, min(first + BLOCK, n_songs))
            hashes.add(rows, songs[rows])

        def look_up(k: int, hashes: Hashes = hashes) -> np.ndarray:
            rows = hashes.candidates(queries[k], TOP)
            parts = np.array_split(rows, len(rows) // 256 + 1)  # Each copy stays in the cache.
            return rows[best(np.concatenate([songs[part] @ queries[k] for part in parts]))]

        show(f"{name}, in process", *timed(look_up, 40))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--songs", type=int, default=1_000_000)
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="for the library, to use again")
    parser.add_argument("--no-lsh", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(given.songs, given.keep or Path(temporary), not given.no_lsh)
