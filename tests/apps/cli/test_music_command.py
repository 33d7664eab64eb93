"""pycasp music, and the server's API."""

import http.client
import json
import re
from pathlib import Path

import pytest

from music_support import ALONE, collection, served, tune, write_song
from pycasp_apps.music import Library, index
from support import command, invoke, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return collection(tmp_path_factory.mktemp("music"))


def test_a_batch_with_a_bad_file_is_done_and_fails(path, tmp_path):
    (tmp_path / "bad.mp3").write_text("not sound")
    result = command("music", "index", "new.db", path.with_suffix(""), "bad.mp3", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "bad.mp3 is not audio" in result.stderr
    assert "new.db has 12 songs: 12 added; 1 failed." in result.stderr


def test_a_table_json_and_a_playlist_give_the_same_songs(path):
    expected = Library(path).recommend(artist="Bells", top=3)
    table, array, playlist = (
        invoke("music", "recommend", path, "--artist", "bells", "--top", 3, *form).stdout
        for form in ([], ["--json"], ["--m3u"])
    )
    paths = [str(song.path) for song in expected]
    assert [line[line.index("/") :] for line in table.splitlines()[1:]] == paths
    assert [(row["path"], row["score"]) for row in json.loads(array)] == [
        (str(song.path), round(song.score, 4)) for song in expected
    ]
    first = f"#EXTINF:6,{expected[0].artist} - {expected[0].title}"
    assert (playlist.splitlines()[:2], playlist.splitlines()[2::2]) == (["#EXTM3U", first], paths)


def test_list_prints_the_songs_that_match(path):
    result = invoke("music", "list", path, "cafe", "--artist", "saws", "--album", "first")
    header, row = (re.split("  +", line)[:3] for line in result.stdout.splitlines())
    assert (header, row) == (["Artist", "Album", "Title"], ["The Saws", "First", "Café Noir"])
    assert len(json.loads(invoke("music", "list", path, "--json").stdout)) == 12


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["recommend", "songs.db"], 2, "give --artist, --album, --title or --like"),
        (["recommend", "songs.db", "--artist", "Bels"], 1, 'Did you mean "Bells"'),
        (["recommend", "absent.db", "--artist", "Bells"], 1, "pycasp music index"),
        (["index", "songs"], 1, "Name the library first"),
        (["index", "songs/Bells/0.flac", "songs/Bells/1.mp3"], 1, "not a music library"),
    ],
)
def test_mistakes_get_one_message(path, arguments, status, message):
    result = invoke("music", *arguments, cwd=path.parent)
    assert (result.exit_code, result.stdout, message in result.stderr) == (status, "", True)


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [("uvicorn", ["serve", "songs.db"], "web"), ("h5py", ["index", "new.db", "a.h5"], "msd")],
)
def test_a_missing_extra_is_named(path, module, arguments, extra):
    script = f"import sys, pycasp_apps.cli as c; sys.modules[{module!r}] = None; c.main()"
    result = python("-c", script, "music", *arguments, cwd=path.parent)
    assert result.stderr.endswith(f'pip install ".[{extra}]"\n')
    assert result.stderr.count("\n") == 1


@pytest.fixture(scope="module")
def address(path):
    with served(path) as address:
        yield address


def get(address, target, **headers):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", target, headers=headers)
    response = connection.getresponse()
    is_json = response.getheader("Content-Type") == "application/json"
    return response.status, json.load(response) if is_json else response.read()


def test_the_server_listens_on_this_machine_only(address, path):
    assert address.startswith("127.0.0.1:")
    assert get(address, "/api/library", Host="example.org")[0] == 400
    second = command("music", "serve", path, "--port", address.split(":")[1])
    assert (second.returncode, "Choose another" in second.stderr) == (1, True)


def test_the_api_searches_and_recommends(address, path):
    _, (song,) = get(address, "/api/songs?q=CAFE+bjork")
    assert (song["artist"], song["title"]) == ("Björk Flute", "Café Noir")
    _, found = get(address, f"/api/recommend?song={song['id']}&top=5&max_per_artist=2")
    expected = Library(path).recommend(like=path.parent / song["path"], top=5, max_per_artist=2)
    assert [path.parent / row["path"] for row in found] == [song.path for song in expected]
    assert get(address, "/api/songs?q=%25") == (200, [])


def test_a_playlist_and_a_queue_do_without_a_song_that_has_left(address, path):
    _, (song,) = get(address, "/api/songs?q=bells+dawn")
    asked = f"song=999&song={song['id']}&song={10**30}"
    assert get(address, f"/api/queue?{asked}") == (200, [None, song | {"has_file": True}, None])
    status, playlist = get(address, f"/api/playlist?{asked}")
    assert (status, playlist.decode().splitlines()[2:]) == (200, [str(path.parent / song["path"])])


def test_a_song_is_served_whole_or_from_any_byte(address, path):
    _, (song,) = get(address, "/api/songs?q=bells+dawn")
    target, content = f"/api/songs/{song['id']}/audio", (path.parent / song["path"]).read_bytes()
    assert (
        get(address, target) == get(address, target.replace("audio", "playable")) == (200, content)
    )
    assert get(address, target, Range="bytes=1000-1999") == (206, content[1000:2000])


@pytest.mark.parametrize(
    ("target", "status"),
    [
        ("/songs.db", 404),
        ("/songs/Bells/0.flac", 404),
        ("/api/songs/..%2Fsongs.db/audio", 404),
        ("/api/songs/999/audio", 404),
        (f"/api/songs/{10**30}/audio", 404),
        ("/api/recommend?artist=nobody", 404),
        ("/api/recommend", 400),
        ("/api/recommend?artist=Bells&top=-1", 400),
        ("/api/recommend?song=x", 400),
        ("/api/songs?offset=-1", 400),
        (f"/api/songs?offset={10**30}", 200),
        ("/api/songs/999/cover", 404),
        ("/api/playlist?song=999", 404),
        ("/api/songs/999/playable", 404),
        ("/api/queue?song=x", 400),
        ("/api/songs?limit=99999", 400),
    ],
)
def test_nothing_else_is_served(address, target, status):
    assert get(address, target)[0] == status


def test_a_song_indexed_while_serving_is_recommended(address, path, tmp_path):
    late = write_song(tmp_path / "late.flac", tune("Bells", 8))
    index(path, late, options=ALONE)
    _, (song,) = get(address, "/api/recommend?artist=Bells&top=1")
    assert Path(song["path"]).name == "late.flac"
    late.unlink()
    assert "has gone" in get(address, f"/api/songs/{song['id']}/audio")[1]["error"]
    index(path, prune=True)
