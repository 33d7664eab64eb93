"""What the music library and the event index share: their files' places, and their formats."""

import contextlib
import io
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from events_support import RATE, sound, story, write
from music_support import ALONE, tune, write_song
from pycasp import PyCASPWarning
from pycasp_apps import music
from pycasp_apps.events import Detector, Index
from pycasp_apps.events.index import soundtrack
from pycasp_apps.music import features
from pycasp_apps.verification import Speakers
from support import ROOT
from verification_support import CORI, turn, without_the_network

pytestmark = without_the_network

STORED = ROOT / "tests/stored"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def query(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return [value for (value,) in database.execute(sql, values)]


def never(source, *rate):
    """Only a query comes with a rate."""
    return soundtrack(source, *rate) if rate else pytest.fail(f"{source} was decoded again")


def songs(*names):
    for seed, name in enumerate(names):
        write_song(Path(f"{name}.flac"), tune("Bells", seed, 2))


def index(*paths, **options):
    return music.index("library", *paths, options=ALONE, **options)


@pytest.mark.parametrize("leaves_its_folder", [True, False])
def test_pruning_keeps_the_songs_of_a_disk_that_is_unplugged(leaves_its_folder):
    songs("home/a", "home/album/b", "media/usb/c", "media/usb/album/d")
    index("home", "media/usb")
    shutil.rmtree("home/album")
    shutil.rmtree("media/usb")
    if leaves_its_folder:
        Path("media/usb").mkdir()
    with pytest.warns(PyCASPWarning, match="media/usb is missing or empty.* 2 of the missing"):
        assert index("home", prune=True).pruned == 1
    assert len(music.Library("library")) == 3
    assert index(prune=True, force=True).pruned == 2


def test_a_disk_that_was_mounted_within_the_collection_is_known(monkeypatch):
    songs("home/a", "home/usb/b")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: Path(path).name == "usb")
        index("home")
    Path("home/usb/b.flac").unlink()
    with pytest.warns(PyCASPWarning, match="home/usb is missing"):
        assert index("home", prune=True).pruned == 0


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("moved", ["index videos", "index"])
def test_an_index_can_be_moved_with_its_videos_or_without(moved, version, monkeypatch):
    """And a video on another disk stays where it is."""
    files = [write(Path(name), story("beep")) for name in ("old/videos/a.wav", "disk/b.wav")]
    if version == 1:
        shutil.copy(STORED / "events-1.index", "old/index")
        for n, file in enumerate(files, 1):
            stamp = f"{file.stat().st_size} bytes, changed at {file.stat().st_mtime_ns} ns"
            row = bytes(file.absolute()), stamp, n
            query("old/index", "UPDATE videos SET path = ?, stamp = ? WHERE rowid = ?", *row)
        query("old/index", "DELETE FROM videos WHERE rowid > 2")
    assert Index("old/index", create=True).add("old/videos", "disk") == {}

    Path("new/place").mkdir(parents=True)
    for name in moved.split():
        shutil.move(f"old/{name}", "new/place")
    videos = "new/place/videos" if "videos" in moved else "old/videos"
    expected = [str(Path(name).absolute()) for name in ("disk/b.wav", f"{videos}/a.wav")]
    monkeypatch.setattr("pycasp_apps.events.index.soundtrack", never)
    collection = Index("new/place/index")
    for _ in range(2):
        assert collection.paths() == expected
        assert sorted(m.path for m in collection.search(sound("beep", 0), rate=RATE)) == expected
        assert collection.add(videos, "disk") == {}


def test_a_library_can_be_moved_without_its_songs():
    songs("home/a", "home/b")
    index("home")
    Path("elsewhere").mkdir()
    library = shutil.move("library", "elsewhere")
    (song,) = music.Library(library).recommend(title="a")
    assert song.path == Path("home/b.flac").absolute()
    assert music.index(library, "home", prune=True) == music.Changes(unchanged=2)


def test_first_runs_that_race_share_one_index():
    with ThreadPoolExecutor(8) as pool:
        for n in range(20):
            found = pool.map(lambda _, n=n: Index(f"{n}", create=True).paths(), range(8))
            assert list(found) == [[]] * 8
    assert len(list(Path().iterdir())) == 20


USES = {
    "events-{}.index": lambda path: Index(path).search(sound("beep", 0), rate=RATE)[0].path[-5:],
    "events-{}.model": lambda path: Detector.load(path).detect(story("hiss"), rate=RATE).label,
    "music-{}.library": lambda path: (
        music.Library(path).recommend(artist="Bells", title="Dawn")[0].title
    ),
    "speakers-{}.store": lambda path: Speakers(path).identify(turn(CORI), rate=16000).speaker,
}


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "expected"), [*zip(USES, ["a.wav", "hiss", "Rain", "Zoë"], strict=True)]
)
def test_every_format_opens_and_reading_changes_nothing(name, expected, version):
    path = Path(shutil.copy(STORED / name.format(version), "file"))
    before = path.read_bytes()
    assert USES[name](path) == expected
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("events-{}.index", lambda path: Index(path).relearn()),
        ("music-{}.library", lambda path: music.index(path, relearn=True)),
        ("speakers-{}.store", lambda path: Speakers(path).remove("John Doe")),
    ],
)
def test_the_first_change_upgrades_format_1_to_what_a_new_file_has(name, change):
    def columns(path):
        sql = "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        return sorted(query(path, sql)), query(path, "SELECT name FROM extractor")

    version = max(int(file.stem[-1]) for file in STORED.glob(name.format("?")))
    old, new = (shutil.copy(STORED / name.format(n), f"{n}") for n in (1, version))
    before = USES[name](old)
    change(old)
    assert (USES[name](old), query(old, "PRAGMA user_version")) == (before, [version])
    assert columns(old) == columns(new)


@pytest.mark.parametrize("name", USES)
def test_other_features_are_refused_and_not_misread(name):
    query(shutil.copy(STORED / name.format(2), "file"), "UPDATE extractor SET name = 'other-9'")
    with pytest.raises(ValueError, match="holds the features 'other-9', and this PyCASP makes"):
        USES[name]("file")


def add_video(path):
    Index(path).add(write(Path("again.wav"), story("beep", 2, "hiss")))


def add_song(path):
    music.index(path, write_song(Path("again.flac"), tune("Bells", 0) * 0.999), options=ALONE)


@pytest.mark.parametrize(
    ("name", "add", "column", "array"),
    [
        ("events-3.index", add_video, "description FROM videos", "rows"),
        ("events-3.index", add_video, "description FROM videos", "foreground"),
        ("music-2.library", add_song, "arrays FROM features", "frames"),
        (
            "speakers-2.store",
            lambda path: Speakers(path).enroll("Al", turn(4), rate=16000),
            "pieces FROM clips",
            "piece_0",
        ),
        (
            "speakers-3.store",
            lambda path: Speakers(path).enroll("Al", turn(4), rate=16000),
            "pieces FROM clips",
            "banks_0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:This speech of Al passes")
def test_the_features_are_still_those_that_their_name_stands_for(name, add, column, array):
    """If this fails after a change to them, give the extractor a new name, and migrate."""
    add(shutil.copy(STORED / name, "file"))
    blobs = query("file", f"SELECT {column} ORDER BY rowid")
    then, now = (np.load(io.BytesIO(blobs[n]))[array].astype(float) for n in (0, -1))
    assert len(blobs) > len(query(STORED / name, f"SELECT {column}"))
    assert np.abs(now - then).mean() < 0.02 * then.std()  # Half precision, on any processor.


def test_landmarks_are_still_those_that_are_stored():
    with music.store.FORMAT.transaction(STORED / "music-3.library") as database:
        (stored := features.Recordings()).add(music.store.landmarks(database)(1))
    assert features.find_landmarks(tune("Bells", 0), RATE) in stored
