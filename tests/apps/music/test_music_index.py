"""Keeping a library up to date, and what goes wrong on the way."""

import contextlib
import shutil
import sqlite3

import faiss
import h5py
import numpy as np
import pytest

import pycasp
from music_support import ALONE, tune, write_song
from pycasp_apps.common.numerics import unit
from pycasp_apps.music import Changes, Library, index, indexing, store
from pycasp_apps.music.searches import Exact, Faiss, Hashes
from support import python


@pytest.fixture
def path(original, tmp_path):
    """The library and its songs, moved together."""
    return shutil.copytree(original.parent, tmp_path / "moved é") / original.name


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names, load = [], pycasp.load_audio
    monkeypatch.setattr(pycasp, "load_audio", lambda f, rate: names.append(f.name) or load(f, rate))
    return names


def update(path, **options):
    return index(path, path.with_suffix(""), options=ALONE, **options)


def ranking(path):
    return [(s.artist, s.title, s.score) for s in Library(path).recommend(title="Dawn")]


def test_only_new_and_changed_songs_are_decoded(path, decoded):
    assert update(path) == Changes(unchanged=12)
    write_song(path.parent / "songs/new.flac", tune("Bells", 5))
    write_song(path.parent / "songs/Bells/0.flac", tune("The Saws", 5), title="Changed")
    assert update(path) == Changes(added=2, unchanged=11)
    assert sorted(decoded) == ["0.flac", "new.flac"]
    assert Library(path).recommend(title="Changed")[0].artist == "The Saws"


def test_moving_and_retagging_decode_nothing(path, decoded):
    songs = path.with_suffix("")
    (songs / "The Saws").rename(songs / "Saws, The")
    for seed, file in enumerate(sorted((songs / "Bells").iterdir())):
        write_song(file, tune("Bells", seed), artist="Chimes", title=f"Number {seed}" * 50)
    assert (update(path), decoded) == (Changes(recognised=8, unchanged=4), [])
    songs = Library(path).recommend(artist="Björk Flute")
    assert {song.artist for song in songs} == {"Chimes", "The Saws"}
    assert len(Library(path)) == 12
    assert all(song.path.is_file() for song in songs)


def ids(path):
    with store.FORMAT.transaction(path) as database:
        return {song.id: song.tags for song in store.songs(database, "TRUE")}


def test_ids_follow_songs_that_move_or_swap_names_and_outlive_the_library(path):
    before, songs = ids(path), path.with_suffix("")
    (songs / "The Saws").rename(songs / "A")
    a, b = songs / "A/0.flac", songs / "Bells/0.flac"
    update(path)
    assert ids(path) == before

    contents = a.read_bytes(), b.read_bytes()
    b.write_bytes(contents[0])
    a.write_bytes(contents[1])
    update(path)
    with store.FORMAT.transaction(path) as database:
        assert {number: store.song(database, number).tags for number in before} == before
        assert store.song(database, 1) is None

    (library := Library(path)).recommend(artist="Bells")
    path.unlink()
    (songs / "A").rename(songs / "Z")
    update(path)
    assert ids(path) == before
    query = {"artist": "Bells", "title": "Rain", "top": 1}
    assert library.recommend(**query) == Library(path).recommend(**query)


def test_relearning_needs_no_file(path):
    before = ranking(path)
    shutil.rmtree(path.with_suffix(""))
    assert index(path, relearn=True).relearned
    assert ranking(path) == before


def test_songs_are_forgotten_only_when_asked_and_never_all(path):
    shutil.rmtree(path.parent / "songs/Bells")
    assert (update(path).pruned, len(Library(path))) == (0, 12)
    assert (update(path, prune=True).pruned, len(Library(path))) == (4, 8)
    assert "Bells" not in {artist for artist, *_ in ranking(path)}
    shutil.rmtree(path.with_suffix(""))
    with pytest.raises(FileNotFoundError, match="every file is missing"):
        index(path, prune=True)
    assert len(Library(path)) == 8


def test_files_that_are_not_songs_are_named_and_skipped(path):
    songs = path.with_suffix("")
    (songs / "empty.mp3").touch()
    (songs / "text.flac").write_text("not sound " * 50)
    (songs / "other.h5").touch()
    write_song(songs / "short.flac", tune("Bells", 0)[:8000])
    write_song(songs / "silent.flac", np.zeros(64000, np.float32))
    write_song(songs / "good.flac", tune("Bells", 5))
    changes = update(path)
    causes = {"empty": "empty", "text": "known format", "other": "library of their own"}
    causes |= {"short": "too short", "silent": "silent"}
    assert (changes.added, {file.stem for file in changes.failures}) == (1, set(causes))
    for file, error in changes.failures.items():
        assert causes[file.stem] in str(error).replace(str(file), "")


def test_a_library_of_test_tones_is_learned_without_a_warning(tmp_path):
    for period in (8, 16, 32):
        cycle = np.sin(np.arange(period, dtype=np.float32) * 2 * np.pi / period)
        write_song(tmp_path / f"tones/{period}.flac", np.resize(cycle / 3, 160_000))
    changes = update(tmp_path / "tones.db")
    assert (changes.added, changes.failures) == (3, {})


KILLED = """
import os, sys
from pycasp_apps.music import index, store
name, left = sys.argv[1], [int(sys.argv[2])]
write = getattr(store, name)

def write_and_die(*arguments):
    result, left[0] = write(*arguments), left[0] - 1
    return result if left[0] else os.kill(os.getpid(), 9)

setattr(store, name, write_and_die)
index("again.db", "songs", options={"workers": 1})
"""


@pytest.mark.parametrize(("step", "kept"), [("put_song", 4), ("put_vector", 12)])
@pytest.mark.slow
def test_a_kill_loses_no_finished_song(path, decoded, step, kept):
    assert python("-c", KILLED, step, 5, cwd=path.parent).returncode == -9
    again = path.with_name("again.db")
    with pytest.raises(ValueError, match="has not finished"):
        ranking(again)
    changes = index(again, path.with_suffix(""), options=ALONE)
    assert (changes.unchanged, len(decoded)) == (kept, 12 - kept)
    assert ranking(again) == ranking(path)


@pytest.mark.slow
def test_a_runner_gives_the_same_library(path):
    again = path.with_name("again.db")
    assert index(again, path.with_suffix(""), runner="local", options={"tasks": 2}).added == 12
    for found, expected in zip(ranking(again), ranking(path), strict=True):
        assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: b"text", lambda d: d[: len(d) // 2], lambda d: d[4096:]]
)
def test_a_damaged_library_is_reported_and_left_untouched(path, damage):
    path.write_bytes(data := damage(path.read_bytes()))
    for use in (update, ranking):
        with pytest.raises(ValueError, match="is damaged, or is not a music library"):
            use(path)
    assert path.read_bytes() == data


def test_a_library_from_a_newer_version_is_reported_and_left_untouched(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    data = path.read_bytes()
    with pytest.raises(ValueError, match=r"format 99.*Upgrade PyCASP"):
        update(path, prune=True)
    assert path.read_bytes() == data


def write_msd(path, artist, seed, n_segments=200):
    sounds = np.random.default_rng(99).normal(0, 30, (64, 12))  # Each artist bends them all.
    centres = sounds + np.random.default_rng(artist).normal(0, 8, 12)
    rng = np.random.default_rng([artist, seed])
    names = [(key, "S64") for key in ("artist_name", "title", "release")]
    with h5py.File(path, "w") as file:
        file["metadata/songs"] = np.array([(f"é{artist}".encode(), path.stem, "")], names)
        file["analysis/songs"] = np.array([(100.0 + 5 * seed,)], [("duration", "f8")])
        file["analysis/segments_timbre"] = rng.normal(rng.choice(centres, n_segments), 10)


def test_a_library_of_the_million_song_dataset_holds_nothing_else(path, tmp_path):
    (folder := tmp_path / "msd").mkdir()
    for k in range(9):
        write_msd(folder / f"{k}.h5", k % 3, k)
    write_msd(folder / "bare.h5", 0, 0, n_segments=0)
    (folder / "cut.h5").write_bytes((folder / "0.h5").read_bytes()[:5000])
    changes = index(msd := tmp_path / "msd.db", folder, options=ALONE)
    assert sorted(file.stem for file in changes.failures) == ["bare", "cut"]
    songs = Library(msd).recommend(title="1", top=2)
    assert sorted((song.artist, song.title) for song in songs) == [("é1", "4"), ("é1", "7")]

    for library, other in ((msd, path.parent / "songs/Bells/0.flac"), (path, folder / "0.h5")):
        with pytest.raises(ValueError, match="library of their own"):
            index(library, other)
        with pytest.raises(ValueError, match="library of their own"):
            Library(library).recommend(like=other)


def test_files_in_the_data_sets_own_layout_are_read(data, tmp_path):
    files = sorted((data / "music/msd_standin").rglob("*.h5"))
    assert index(tmp_path / "msd.db", *files, options=ALONE).added == 4
    songs = Library(tmp_path / "msd.db").recommend(like=files[0])
    assert {song.artist for song in songs} == {"Maxstack", "Mattias Westlund"}
    assert all(song.seconds > 30 and song.title for song in songs)


def faiss_of_format_2(sample, n_vectors):
    index = faiss.index_factory(64, "PCAR32,IVF55,PQ16x4fs", faiss.METRIC_INNER_PRODUCT)
    index.train(sample)
    return Faiss(index)


@pytest.mark.parametrize(
    "make", [Faiss.train, faiss_of_format_2, lambda sample, n: Hashes.draw(sample.shape[1])]
)
def test_an_approximate_search_finds_the_neighbours_among_few_candidates(make):
    rng = np.random.default_rng(0)
    vectors = unit(rng.normal(size=(100, 64)).repeat(31, axis=0) + rng.normal(size=(3100, 64)))
    queries, vectors = vectors[::31], np.delete(vectors, np.s_[::31], axis=0)
    exact, search = Exact(), make(vectors, len(vectors))
    for each in (exact, search):
        each.add(np.arange(len(vectors)) + 7, vectors)
    search = search.from_arrays(search.arrays())
    found = [(exact.candidates(q, 10), search.candidates(q, 10)) for q in queries]
    assert np.mean([np.isin(*pair).mean() for pair in found]) >= 0.9
    assert np.median([len(candidates) for _, candidates in found]) < 0.6 * len(vectors)


def nearest(library):
    return [song.title for song in library.recommend(title="7", top=5)]


@pytest.mark.slow
def test_a_large_library_takes_faiss_and_does_without_it(tmp_path, monkeypatch):
    for k in range(400):
        write_msd(tmp_path / f"{k}.h5", k % 40, k, n_segments=60)
    *files, late = sorted(tmp_path.glob("*.h5"))
    index(path := tmp_path / "msd.db", *files, options=ALONE)
    exact = nearest(Library(path))
    monkeypatch.setattr(indexing, "LARGE", 300)
    for search, kind, n_found in (("lsh", Hashes, 4), ("auto", Faiss, 5)):  # Hashing misses some.
        index(path, search=search)
        found = nearest(library := Library(path))
        assert len({*found} & {*exact}) >= n_found
        assert isinstance(library._recommender._space.loaded.search, kind)
    index(path, late, options=ALONE)  # The open library follows the file.
    assert late in [song.path for song in library.recommend(title="19", top=9)]
    assert len(library.recommend(title="7", top=39, max_per_artist=1, other_artists=True)) == 39

    monkeypatch.setattr("pycasp_apps.common.extras.is_installed", lambda module: False)
    with pytest.warns(pycasp.PyCASPWarning, match=r"FAISS is not installed.*pip install"):
        assert nearest(Library(path)) == exact
