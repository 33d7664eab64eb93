"""Speed of indexing videos against the NumPy back end, and how it grows with the collection.

The videos are assembled from pieces of these files, in a random order and at random speeds.
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import Table, best_times, print_machine
from events_videos import RATE, assemble, write_video

import pycasp
from pycasp_apps.common.files import media_files
from pycasp_apps.events.features import Features
from pycasp_apps.events.index import soundtrack
from pycasp_apps.events.search import Vocabulary

LENGTHS = {5: 24, 60: 4, 120: 3, 300: 2}  # Seconds, and the number of such videos.
SIZES = 25, 50, 100
N_DISTINCT = 25  # Of the videos in those collections. The rest are links to them.
PIECE_SECONDS, PIECES_A_MINUTE = 5, 10


def sound(files: list[Path], seconds: int, seed: int) -> np.ndarray:
    rng, pieces = np.random.default_rng([seconds, seed]), []
    for _ in range(max(seconds * PIECES_A_MINUTE // 60, 1)):
        samples = load(files[rng.integers(len(files))])
        places = np.arange(PIECE_SECONDS * RATE) * rng.uniform(0.7, 1.4) + rng.integers(1 << 24)
        pieces.append((samples.take(places.astype(int), mode="wrap"), ""))
    return assemble(pieces, rng, seconds)[0]


@functools.lru_cache(maxsize=32)
def load(path: Path) -> np.ndarray:
    return pycasp.load_audio(path, RATE)


def index(backend: str, decoded: list[np.ndarray]) -> None:
    """All that `pycasp events index` computes from the samples."""
    os.environ["PYCASP_BACKEND"] = backend
    Vocabulary.learn([soundtrack(samples, 16000, Features()).clusters for samples in decoded], None)


def against_numpy(files: list[Path], folder: Path) -> None:
    print_machine()
    table = Table("Indexing, decoding aside", "seconds in a video", "x real time", "x NumPy")
    for seconds, count in LENGTHS.items():
        videos = (write_video(folder / "one.mp4", sound(files, seconds, k)) for k in range(count))
        decoded = list(map(pycasp.load_audio, videos))
        sides = (functools.partial(index, backend, decoded) for backend in ("openmp", "numpy"))
        own, twin = best_times(*sides, peers=True)
        table.row(str(seconds), f"{seconds * count / own:.0f}", f"{twin / own:.1f}")
    for k in range(N_DISTINCT):
        write_video(folder / f"{k}.mp4", sound(files, 60, k))


def run(*arguments: object) -> tuple[float, float]:
    """Seconds and megabytes, of the whole process."""
    command = [sys.executable, "-m", "pycasp_apps", "events", *map(str, arguments)]
    began = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def growth(folder: Path) -> None:
    table = Table(
        "The whole process, on one-minute MP4 files, with one worker",
        "videos",
        *("index, s", "each, ms", "peak MB", "file, MB", "search, s", "peak MB"),
    )
    (videos := folder / "videos").mkdir()
    for size in SIZES:
        for k in range(len(list(videos.iterdir())), size):
            (videos / f"{k}.mp4").symlink_to(folder / f"{k % N_DISTINCT}.mp4")
        file = folder / f"{size}.index"
        seconds, megabytes = run("index", file, videos, "--workers", 1)
        search, search_megabytes = run("search", file, "--like", folder / "0.mp4")
        each, stored = f"{1e3 * seconds / size:.0f}", file.stat().st_size / 1e6
        table.row(size, seconds, each, round(megabytes), stored, search, round(search_megabytes))


def main(paths: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory is never less than its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(against_numpy, [media_files(paths), Path(folder)])
        growth(Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    main(**vars(parser.parse_args()))
