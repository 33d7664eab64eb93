"""How often the nearest song is by the same artist, and where indexing spends its time.

Give folders that hold a subfolder for each artist. Only the folders' names are used as labels.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import Table, print_machine
from music_million import N_TIMBRES, generate

import pycasp
from pycasp_apps.common.files import media_files
from pycasp_apps.common.numerics import unit
from pycasp_apps.music import Library, features, index, reading
from pycasp_apps.music.features import Sound
from pycasp_apps.music.model import Model

TURNS = 3


def decode(path: Path) -> int:
    return len(pycasp.load_audio(path, features.RATE))


def show_speed(files: list[Path], folder: Path) -> Path:
    """The library that it made."""
    decoding, indexing, again = [], [], []
    for turn in range(TURNS):
        library, began = folder / f"{turn}.db", time.perf_counter()
        n_samples = sum(pycasp.map(decode, files, options={"workers": "auto"}))
        decoding.append(-began + (began := time.perf_counter()))
        index(library, *files)
        indexing.append(-began + (began := time.perf_counter()))
        index(library, *files)
        again.append(time.perf_counter() - began)
    began = time.perf_counter()
    index(folder / "one.db", *files, options={"workers": 1, "timeout": 3600})
    alone = time.perf_counter() - began

    hours = n_samples / features.RATE / 3600
    table = Table(f"{len(files)} files, {hours:.1f} hours", "work", "seconds", "of indexing")
    for name, seconds in {
        "decoding alone": min(decoding),
        "indexing": min(indexing),
        "indexing again": min(again),
        "indexing, one worker": alone,
    }.items():
        table.row(name, seconds, f"{seconds / min(indexing):.0%}")
    return library


def nearest_is_same(vectors: np.ndarray, labels: np.ndarray) -> float:
    scores = vectors @ vectors.T
    np.fill_diagonal(scores, -np.inf)
    return float(np.mean(labels[scores.argmax(axis=1)] == labels))


def supervectors(cepstra: list[np.ndarray]) -> np.ndarray:
    """As for the Million Song Dataset, with 12 MFCCs for its timbre."""
    nothing = np.empty(0, np.float32)
    songs = [Sound.of(0, frames[:, :N_TIMBRES], nothing, nothing).features for frames in cepstra]
    model = Model.learn(songs, {})
    return unit([model.adapt(song).vector for song in songs])


def overlap(vectors: np.ndarray, labels: np.ndarray) -> list[float]:
    vectors = unit(vectors - vectors.mean(axis=0))
    scores, same = vectors @ vectors.T, labels[:, None] == labels
    within = scores[same & ~np.eye(len(labels), dtype=bool)]
    nearest = np.sort(scores, axis=1)[:, -2].mean()
    return [within.mean(), scores[~same].std(), nearest, nearest_is_same(vectors, labels)]


def show_accuracy(files: list[Path], library: Library) -> None:
    _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    cepstra = [pycasp.mfcc(f, n_coefficients=20, include_c0=True, deltas=1) for f in files]
    plain = np.array([[*frames.mean(axis=0), *frames.std(axis=0)] for frames in cepstra])
    timbre = supervectors(cepstra)
    found = [library.recommend(like=file, top=1)[0].path for file in files]
    sizes = np.bincount(labels)
    table = Table(f"{len(sizes)} artists", "method", "nearest is by the same artist")
    for name, share in {
        "chance": (sizes * (sizes - 1)).sum() / len(files) / (len(files) - 1),
        "statistics of MFCCs": nearest_is_same(
            unit((plain - plain.mean(0)) / plain.std(0)), labels
        ),
        "supervector of 12 MFCCs": nearest_is_same(timbre, labels),
        "pycasp music": np.mean(
            [a.parent.name == b.parent.name for a, b in zip(files, found, strict=True)]
        ),
    }.items():
        table.row(name, f"{share:.1%}")

    columns = "cosine within an artist", "deviation between", "nearest cosine", "same artist"
    table = Table("How far the artists overlap", "supervectors", *columns)
    generated = np.mean([overlap(generate(labels, seed), labels) for seed in range(20)], axis=0)
    table.row("real", *map(float, overlap(timbre, labels)))
    table.row("generated", *map(float, generated))


def main(paths: list[Path]) -> None:
    print_machine()
    files = [file for file in media_files(paths) if reading.kind_of(file) == "audio"]
    with tempfile.TemporaryDirectory() as folder:
        library = Library(show_speed(files, Path(folder)))
        if len({file.parent.name for file in files}) > 1:
            show_accuracy(files, library)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    main(parser.parse_args().paths)
