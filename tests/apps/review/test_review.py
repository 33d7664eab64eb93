"""The server of `pycasp review`, and its saving."""

import contextlib
import io
import json
import os
import resource
import shutil
import signal
import stat
import time
import urllib.error
import urllib.request
import webbrowser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pycasp
from pycasp import Turn, read_turns, write_turns
from pycasp.io.turns import TURN_SUFFIXES
from pycasp_apps.cli.review import _open_in_browser
from pycasp_apps.common.turns import with_clock
from pycasp_apps.review.document import ConflictError, Document
from pycasp_apps.review.session import Playback
from pycasp_apps.transcripts import Transcript
from speech_support import RATE, stems, write_tracks
from support import DEMO, encode, serving

FIRST, SECOND = [Turn(0, 4, "a"), Turn(5, 6, "b")], [Turn(0, 4, "Ann Lee")]


@pytest.mark.parametrize("ending", TURN_SUFFIXES.values())
def test_saving_keeps_the_format_and_the_first_version(tmp_path, ending):
    write_turns(path := tmp_path / f"talk{ending}", {"talk": FIRST})
    path.chmod(0o600)
    original, document = path.read_bytes(), Document(path, tmp_path / "talk.wav")
    version, written, _, backup = document.save(FIRST[:1], document.read().digest)
    assert document.save(SECOND, version, written).backup is None
    assert (read_turns(path), path.read_bytes()[:1]) == ({"talk": SECOND}, original[:1])
    assert (backup.name, backup.read_bytes()) == (f"{path.name}.orig", original)
    assert backup.stat().st_mode == path.stat().st_mode


def test_other_recordings_in_the_file_are_kept(tmp_path):
    rows = [{"path": f"{id}.mp3", "id": id, **FIRST[0]._asdict()} for id in ("other", "talk")]
    (path := tmp_path / "all.json").write_text(json.dumps(rows))
    document = Document(path, tmp_path / "talk.mp3")
    document.save(SECOND, document.read().digest)
    assert json.loads(path.read_text()) == [rows[0], rows[1] | {"speaker": "Ann Lee"}]


def test_a_change_made_meanwhile_is_never_lost(tmp_path):
    write_turns(path := tmp_path / "talk.rttm", {"talk": FIRST})
    document = Document(path, tmp_path / "talk.wav")
    version = document.save(FIRST[:1], document.read().digest).version
    write_turns(path, {"talk": FIRST[1:]})
    with pytest.raises(ConflictError):
        document.save(SECOND, version)
    assert read_turns(document.save_copy(SECOND)) == {"talk": SECOND}
    document.save(SECOND, document.read().digest)
    assert {each.name: read_turns(each)["talk"] for each in tmp_path.iterdir()} == {
        "talk.rttm": SECOND,
        "talk.copy.rttm": SECOND,
        "talk.rttm.orig": FIRST,
        "talk.rttm.2.orig": FIRST[1:],
    }


def test_what_another_browser_saved_is_kept(tmp_path):
    write_turns(path := tmp_path / "talk.rttm", {"talk": FIRST})
    document = Document(path, tmp_path / "talk.wav")
    mine = document.save(FIRST[:1], document.read().digest)
    theirs = document.save(FIRST[1:], mine.version)
    backup = document.save(SECOND, theirs.version, mine.written).backup
    assert [read_turns(each)["talk"] for each in (theirs.backup, backup)] == [FIRST[:1], FIRST[1:]]


@contextlib.contextmanager
def full_disk(room):
    """No file can grow beyond so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_leaves_no_file_behind(tmp_path):
    write_turns(path := tmp_path / "talk.rttm", {"talk": FIRST})
    document = Document(path, tmp_path / "talk.wav")
    version = document.read().digest
    with pytest.raises(OSError, match=r"Cannot write talk.rttm.orig .* Make room"), full_disk(0):
        document.save(SECOND, version)
    with pytest.raises(OSError, match=r"Cannot write talk.copy.rttm"), full_disk(0):
        document.save_copy(SECOND)
    assert (list(tmp_path.iterdir()), read_turns(path)) == ([path], {"talk": FIRST})
    assert document.save(SECOND, version).backup.name == "talk.rttm.orig"
    with pytest.raises(OSError, match=r"copy of the sound .* TMPDIR"), full_disk(10_000):
        Playback.of([DEMO], tmp_path)


def test_the_browser_s_command_line_does_not_show_the_secret(monkeypatch, tmp_path):
    opened, address = [], "http://127.0.0.1:8001/secret/"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(webbrowser, "get", lambda: SimpleNamespace(open=opened.append))
    with contextlib.ExitStack() as stack:
        _open_in_browser(address, stack)
        for _ in range(1000):
            time.sleep(0.01 * (not opened))
        link = Path(opened[0].removeprefix("file://"))
        assert ("secret/" in opened[0], f"url={address}" in link.read_text()) == (False, True)
        assert stat.S_IMODE(link.parent.stat().st_mode) == 0o700
    assert not link.parent.exists()


def test_everyone_is_heard_when_each_has_a_track(conversation, tmp_path):
    tracks = [stem[: 21 * RATE] for stem in stems(conversation)[:2]]
    playback = Playback.of([write_tracks(tmp_path / "talk.mkv", *tracks)], tmp_path)
    np.testing.assert_allclose(pycasp.load_audio(playback.path), np.mean(tracks, 0), atol=1e-4)
    assert (playback.seconds, len(playback.peaks)) == (21, 21 * 50)


def test_sound_and_words_are_on_the_turns_clock_when_the_sound_starts_late(conversation, tmp_path):
    samples = conversation[0][: 5 * RATE]
    video = encode(tmp_path / "talk.mkv", samples, RATE, "flac", picture=True, delay=3)
    playback = Playback.of([video], tmp_path)
    assert playback.seconds == pytest.approx(8, abs=0.01)
    transcript = Transcript({"segments": [{"start": 1, "end": 2, "text": " Hello there."}]})
    turns = with_clock([Turn(4, 8, "a")], playback.clock)
    (word,) = transcript.words(turns)
    assert word[:4] == (pytest.approx(4), pytest.approx(5), " Hello there.", "a")


def fetch(address, path, body=None, **headers):
    data, method = (None, "GET") if body is None else (json.dumps(body).encode(), "PUT")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = urllib.request.Request(f"http://{address}{path}", data, headers, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


@pytest.mark.slow
def test_it_diarizes_first_serves_only_its_own_page_and_leaves_no_sound_behind(tmp_path):
    recording, temporary = shutil.copy(DEMO, tmp_path), tmp_path / "temporary"
    temporary.mkdir()
    with serving("review", recording, env=os.environ | {"TMPDIR": str(temporary)}) as address:
        assert address.startswith("127.0.0.1:")
        about = json.loads(fetch(address, "/api/turns")[1])
        turns = read_turns(tmp_path / "conversation.rttm")["conversation"]
        assert [Turn(*row) for row in about["turns"]] == turns != []
        sound = pycasp.load_audio(io.BytesIO(fetch(address, "/api/sound")[1]))
        np.testing.assert_allclose(sound, pycasp.load_audio(DEMO).clip(-1, 1), atol=1e-4)
        assert fetch(address, "/api/sound", Range="bytes=0-3") == (206, b"RIFF")

        edit = about | {"turns": SECOND}
        for status, path, body, headers in [
            (404, "/conversation.opus", None, {}),
            (404, "/../server.py", None, {}),
            (400, "/api/turns", None, {"Host": "other.example"}),
            (403, "/api/sound", None, {"Sec_Fetch_Site": "cross-site"}),
            (403, "/api/turns", edit, {"Origin": "http://other.example"}),
            (403, "/api/turns", edit, {"Origin": "null"}),
            (400, "/api/turns", edit | {"key": "of another recording"}, {}),
            (400, "/api/turns", edit | {"turns": [[2, 1, "a"]]}, {}),
            (400, "/api/turns", edit | {"turns": [["2", None]]}, {}),
            (409, "/api/turns", edit | {"version": "older"}, {}),
        ]:
            assert fetch(address, path, body, **headers)[0] == status, (path, body, headers)
        host, secret = address.split("/")
        paths = "/", "/page.js", "/api/turns", "/api/sound", "/api/peaks", "/api/transcript"
        for root in (host, f"{host}/{secret[:-1]}", f"{host}/{secret[::-1]}", f"{host}/%C3%A9"):
            answers = [fetch(root, path) for path in paths] + [fetch(root, "/api/turns", edit)]
            assert {(status, secret.encode() in text) for status, text in answers} == {(403, False)}
        assert fetch(address, "", Sec_Fetch_Site="cross-site") == fetch(address, "/")
        assert read_turns(tmp_path / "conversation.rttm") == {"conversation": turns}
        assert fetch(address, "/api/turns", edit, Origin=f"http://{host}")[0] == 200
        assert list(temporary.iterdir())
    assert read_turns(tmp_path / "conversation.rttm") == {"conversation": SECOND}
    assert not list(temporary.iterdir())
