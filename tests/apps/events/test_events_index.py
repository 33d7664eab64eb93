"""The index of videos, and search."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import pycasp
from events_support import RATE, sound, story, videos, write
from pycasp_apps.common.batch import Batch
from pycasp_apps.events import Detector, Index, moments
from pycasp_apps.events.augmentation import background_pieces
from pycasp_apps.events.index import soundtrack
from pycasp_apps.events.search import find_clusters
from support import ROOT, encode

STORIES = {
    "a.wav": ("beep", 2, "hiss"),
    "b é.flac": (2, "knock", 2, "hiss"),
    "deep/c.wav": ("siren", 3, "knock"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    for name, parts in STORIES.items():
        write(folder / "videos" / name, story(*parts))
    assert Index(folder / "index", create=True).add(folder / "videos") == {}
    return folder


@pytest.fixture
def index(original, tmp_path):
    """A copy of the index, beside a copy of its videos."""
    return Index(shutil.copytree(original, tmp_path, dirs_exist_ok=True) / "index")


def closest(index, kind, **options):
    return index.search(sound(kind, 0), rate=RATE, **options)


@pytest.mark.large
def test_a_soundtrack_is_cut_into_its_sounds(backend):
    samples = np.concatenate([sound(kind, 0, 10) for kind in ("beep", "hiss", "knock")])
    sounds = find_clusters(samples)
    assert sounds.supervectors.shape == (sounds.owners.max() + 1, 120)
    frames = sounds.owners.repeat(np.diff(sounds.turns).ravel())
    beep, hiss, knock = ({*part[150:-150]} for part in np.array_split(frames, 3))
    assert beep & hiss == hiss & knock == knock & beep == set()


@pytest.mark.parametrize("period", [[0], [0.3, 0, -0.3, 0]], ids=["silence", "tone"])
def test_a_long_stretch_that_never_changes_is_one_sound_and_no_cause_for_a_warning(period):
    samples = np.concatenate([sound("hiss", 0, 10), np.resize(np.float32(period), 40 * RATE)])
    sounds = find_clusters(samples)
    frames = sounds.owners.repeat(np.diff(sounds.turns).ravel())
    (steady,) = {*frames[1200:]}
    assert steady not in frames[:800]


@pytest.mark.parametrize("method", ["texture", "thesis"])
def test_search_gives_the_videos_and_times_that_share_a_sound(index, tmp_path, method):
    assert closest(index, "beep", top=1, method=method)[0].path == str(tmp_path / "videos/a.wav")
    itself = index.search(tmp_path / "videos/a.wav", method=method)[0]
    assert itself.score == pytest.approx(1, abs=0.03)
    *matches, other = closest(index, "knock")
    times = sorted(match.times for match in matches)
    np.testing.assert_allclose(times, [[(2, 5)], [(6, 9)]], atol=0.5)
    assert other.path.endswith("a.wav")
    assert [match.is_good for match in (*matches, other)] == [True, True, False]


def test_every_example_counts_and_talk_does_not_hide_a_sound(index, tmp_path):
    talk = background_pieces("speech")[:2].ravel()
    over = write(tmp_path / "over.wav", talk + story(4, "beep", 3) / 4)
    index.add(over, write(tmp_path / "talk.wav", talk))
    found = {Path(match.path).name: match for match in closest(index, "beep")}
    assert {name for name, match in found.items() if match.is_good} >= {"a.wav", "over.wav"}
    assert not found["talk.wav"].is_good
    np.testing.assert_allclose(found["over.wav"].times, [(4, 7)], atol=0.5)
    knock, hiss, siren = (
        write(tmp_path / f"{k}.wav", sound(k, 0)) for k in ("knock", "hiss", "siren")
    )
    assert index.search([knock, hiss])[0].path.endswith("b é.flac")
    assert index.search([knock, siren])[0].path.endswith("c.wav")


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.flac"])
def test_a_moment_is_saved_with_its_picture(tmp_path, name):
    samples, video = story(20, "beep", 10), tmp_path / name
    write(video, samples) if name == "a.flac" else videos.write_video(video, samples.repeat(3))
    clip = tmp_path / moments.name_of(video, 20, 23)
    with clip.open("wb") as file:
        moments.save(video, 20, 23, file, clip)
    assert clip.name == "a_20.0-23.0" + video.suffix.replace("flac", "wav")
    loud = np.flatnonzero(abs(heard := pycasp.load_audio(clip)) > 0.1) / RATE
    assert (np.ptp(loud), len(heard) / RATE - loud[-1]) == pytest.approx((2.9, 0.6), abs=0.25)
    with av.open(str(clip)) as container:
        assert len(container.streams.video) == (name != "a.flac")
        assert all(list(container.decode(picture)) for picture in container.streams.video)


def test_only_new_and_changed_files_are_decoded_and_relearning_needs_none(
    index, tmp_path, monkeypatch
):
    def noting(source, *others):
        decoded.append(source.name)
        return soundtrack(source, *others)

    decoded = []
    monkeypatch.setattr("pycasp_apps.events.index.soundtrack", noting)
    write(tmp_path / "videos/a.wav", story("hiss"))
    write(tmp_path / "videos/new.wav", story("beep"))
    index.add(tmp_path / "videos")
    assert decoded == ["a.wav", "new.wav"]
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "videos")
    index.relearn(3)
    index.remove(tmp_path / "videos/deep")
    assert len(index.paths()) == 3
    assert closest(index, "beep")[0].path.endswith("new.wav")
    with pytest.raises(ValueError, match="Nothing was removed"):
        index.remove(tmp_path / "videos/a.wav", "absent")


def test_a_damaged_file_is_named_and_a_silent_one_is_remembered(tmp_path):
    encode(tmp_path / "mute.mp4", np.zeros(RATE), RATE, None, picture=True)
    (tmp_path / "damaged.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(99))
    write(tmp_path / "short.wav", sound("hiss", 0, 0.2))
    write(tmp_path / "silent.wav", story(3))
    good, files = write(tmp_path / "z.wav", story("beep")), sorted(tmp_path.iterdir())
    index = Index(tmp_path / "index", create=True)
    with pytest.warns(pycasp.PyCASPWarning, match="Leaving out"):
        failures = index.add(*files)
    assert list(failures) == [str(files[0])]
    assert "damaged" in str(failures[str(files[0])]).removeprefix(str(files[0]))
    assert index.paths() == list(map(str, files[1:]))
    assert index._store.add([], files[1:], Batch()) == (0, 0, 4)
    assert [match.path for match in closest(index, "beep")] == [str(good)]


@pytest.mark.slow
def test_a_runner_gives_the_same_index(index, tmp_path):
    other = Index(tmp_path / "other", create=True)
    other.add(tmp_path / "videos", runner="local")
    assert closest(other, "hiss") == closest(index, "hiss")


def test_a_kill_loses_no_finished_video(tmp_path):
    files = [write(tmp_path / f"videos/{k:02}.wav", sound("hiss", k, 10)) for k in range(6)]
    index = Index(path := tmp_path / "index", create=True)
    command = [sys.executable, "-m", "pycasp_apps", "events", "index", path, tmp_path / "videos"]
    with subprocess.Popen(command) as process:
        while not (seen := index.paths()) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert {*seen} <= {match.path for match in closest(index, "hiss", top=99)}
    index.add(*files)
    assert index.paths() == list(map(str, files))


def test_an_index_of_format_1_opens_searches_and_grows(tmp_path):
    index = Index(shutil.copy(ROOT / "tests/stored/events-1.index", tmp_path))
    for method in ("texture", "thesis"):
        assert closest(index, "beep", method=method)[0].path == "/videos/a.wav"
    index.add(write(tmp_path / "new.wav", story("siren")))
    assert len(closest(index, "siren")) == 4


@pytest.mark.parametrize(
    ("name", "use"),
    [("index", lambda path: closest(Index(path, create=True), "beep")), ("model", Detector.load)],
)
def test_a_newer_or_damaged_file_is_refused_and_left_alone(tmp_path, name, use):
    whole, path = (ROOT / f"tests/stored/events-1.{name}").read_bytes(), tmp_path / name
    path.write_bytes(whole)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    cases = {
        path.read_bytes(): "Upgrade PyCASP",
        whole[: len(whole) // 2]: "is damaged",
        whole.replace(b"NUMPY", b"NUMPX"): "is damaged",
        (ROOT / "tests/stored/speakers-1.store").read_bytes(): "is not an event",
    }
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            use(path)
        assert path.read_bytes() == content


@pytest.mark.parametrize(("rate", "hiss"), [(192_000, 1e-3), (384_000, 0.05), (44_100, 0.01)])
def test_an_example_above_the_band_that_is_heard_is_refused(tmp_path, rate, hiss):
    index = Index(shutil.copy(ROOT / "tests/stored/events-3.index", tmp_path))
    t, noise = np.arange(3 * rate) / rate, np.random.default_rng(0).normal(0, hiss, 3 * rate)
    bursts = 0.5 * np.sin(np.pi * (t % 0.4 / 0.02).clip(max=1)) ** 2
    bat, bird = (bursts * np.sin(2 * np.pi * hertz * t) + noise for hertz in (rate / 4, 4000))
    soundfile.write(tmp_path / "bat.wav", bat, rate)
    for given, own in ((tmp_path / "bat.wav", None), (bat, rate)):
        with pytest.raises(ValueError, match="above 8 kHz"):
            index.search(given, rate=own)
    for heard in (bird, bird + bat, noise):
        assert index.search(heard, rate=rate)
