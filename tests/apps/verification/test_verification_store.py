import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
from pathlib import PureWindowsPath

import numpy as np
import pytest

from onnx_support import embedder, save
from pycasp import PyCASPError, PyCASPWarning
from pycasp_apps.common import database, pretrained
from pycasp_apps.verification import Speakers, gallery, store
from pycasp_apps.verification.thesis import Thesis
from verification_support import (
    CORI,
    JOHN,
    LJSPEECH,
    STORED,
    demo,
    stored_copy,
    turn,
    without_advice,
    without_the_network,
)

pytestmark = [without_advice, without_the_network]

ENROL = """
import sys, time, numpy as np
from pycasp_apps.verification import Speakers, thesis
path, name, clips, pause = sys.argv[1:]
train = thesis.Thesis.voiceprint

def slowly(*arguments):
    print("writing", flush=True)
    time.sleep(float(pause))
    return train(*arguments)

speakers = Speakers(path, method="thesis")
speakers.scores(np.load(clips)[0], rate=16000)  # It works out the others' voiceprints.
thesis.Thesis.voiceprint = slowly
print("ready", flush=True)
input()
speakers.enroll(name, *np.load(clips), rate=16000, force=True)
"""


@pytest.fixture
def path(tmp_path):
    return stored_copy(tmp_path)


@pytest.fixture
def writer(path, tmp_path_factory):
    """Starts a process that enrols when it is sent a line, and dawdles inside its transaction."""
    with contextlib.ExitStack() as stack:

        def start(name, clips, pause):
            file = tmp_path_factory.mktemp("clips") / "clips.npy"
            np.save(file, clips)
            command = [sys.executable, "-c", ENROL, path, name, file, str(pause)]
            child = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield start


def edit(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def identified(speakers):
    """The samples are too small for the thesis's method to vouch for its default thresholds."""
    options = {"threshold": 2} if speakers.method == "thesis" else {}
    clips = map(turn, (JOHN, CORI, LJSPEECH))
    return [speakers.identify(clip, rate=16000, **options).speaker for clip in clips]


def forbid_training(monkeypatch):
    monkeypatch.setattr(Thesis, "voiceprint", None)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("method", ["thesis", pytest.param("neural", marks=pytest.mark.models)])
def test_a_store_of_any_format_opens_recognises_and_enrols(tmp_path, version, method, request):
    if method == "neural":
        request.getfixturevalue("networks")
    content = (path := stored_copy(tmp_path, version)).read_bytes()
    speakers = Speakers(path)
    assert (speakers.method, list(speakers.enrolled())) == (method, ["John Doe", "Zoë"])
    assert identified(speakers) == ["John Doe", "Zoë", None]
    assert path.read_bytes() == content
    speakers.enroll("Linda", turn(3), rate=16000)
    assert identified(Speakers(path)) == ["John Doe", "Zoë", "Linda"]


def test_three_voices_and_seconds_of_speech_do_not_always_support_one_percent_with_gmms(path):
    speakers = Speakers(path, method="thesis")
    assert speakers.identify(turn(CORI), rate=16000).speaker == "Zoë"
    with pytest.warns(PyCASPWarning, match="may be John Doe, but it is rejected.*Enrol more"):
        assert not speakers.test("John Doe", turn(9), rate=16000)


def test_an_upgrade_keeps_all_the_speech_and_saves_the_new_voiceprints(path, monkeypatch):
    def speech():
        tables = "spaces", "voices", "clips"
        with contextlib.closing(sqlite3.connect(path)) as database:
            return [database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]

    speakers = Speakers(path)
    before = speech(), speakers.enrolled(), speakers.scores(turn(JOHN), rate=16000)
    speakers.update()
    forbid_training(monkeypatch)
    assert (speech(), speakers.enrolled(), Speakers(path).scores(turn(JOHN), rate=16000)) == before


def test_stored_voiceprints_are_still_what_their_models_name_stands_for(tmp_path, monkeypatch):
    """If this fails after a change to a method, give it a new `model`."""
    path = stored_copy(tmp_path, 3)
    monkeypatch.setenv("PYCASP_SPEAKER_MODEL", str(embedder(tmp_path / "model.onnx")))
    edit(
        path,
        f"UPDATE records SET model = '{gallery.Gallery(path).method.model}' WHERE model LIKE 'n%'",
    )
    edit(path, "UPDATE records SET model = 'thesis-2' WHERE model = 'thesis-1'")  # Same scores.
    stored = [Speakers(path, method=m).scores(turn(JOHN), rate=16000) for m in ("thesis", "neural")]
    edit(path, "DELETE FROM records")
    for method, scores in zip(("thesis", "neural"), stored, strict=True):
        anew = Speakers(path, method=method).scores(turn(JOHN), rate=16000)
        assert anew == pytest.approx(scores, abs=0.1)  # The fitted channel varies with rounding.


@pytest.mark.slow
def test_vectors_of_two_models_are_never_compared(tmp_path, monkeypatch):
    def scores(path, model):
        monkeypatch.setenv("PYCASP_SPEAKER_MODEL", str(model))
        return Speakers(path).scores(turn(JOHN), rate=16000)

    nodes = [("Relu", "x", "rises"), ("ReduceMax", "rises", "y", {"axes": [1], "keepdims": 0})]
    first = embedder(tmp_path / "first.onnx")
    second = save(tmp_path / "second.onnx", nodes, {"x": ["N", 200, 80]}, {"y": ["N", 80]})
    path = stored_copy(tmp_path, 3)
    by_second, by_first = scores(path, second), scores(path, first)
    assert by_first != pytest.approx(by_second, abs=0.1)
    Speakers(path).calibrate([(turn(0), "Zoë")], rate=16000, false_accept=0.5)
    assert scores(path, second) == by_second
    assert gallery.Gallery(path).verifier().calibration == (0, 0)

    # A change under one model must not leave another's voiceprint as it was.
    Speakers(path).enroll("John Doe", turn(JOHN), rate=16000, force=True)
    assert scores(path, first)["John Doe"] != pytest.approx(by_first["John Doe"], abs=0.01)


def test_only_auto_falls_back_and_it_says_so_once(path, monkeypatch):
    monkeypatch.setattr(pretrained, "_announced", set())
    with pytest.raises(PyCASPError, match="pycasp models download"):
        Speakers(path, method="neural").scores(turn(JOHN), rate=16000)
    with pytest.warns(PyCASPWarning, match="Verifying with the thesis method") as warnings:
        assert [Speakers(path).method for _ in range(2)] == ["thesis"] * 2
    assert len(warnings) == 1
    with pytest.raises(ValueError, match="method must be"):
        Speakers(path, method="hmm")


@pytest.mark.slow
def test_a_kill_during_enrolment_leaves_the_store_as_it_was(path, writer):
    expected = Speakers(path).scores(turn(JOHN), rate=16000)
    child = writer("Zoë", [demo(), demo() / 2, demo() / 3], pause=100)  # More than SQLite caches.
    child.stdin.write("\n")
    assert [child.stdout.readline() for _ in range(2)] == ["ready\n", "writing\n"]
    child.kill()
    child.wait()
    assert path.read_bytes() != STORED.read_bytes()

    assert Speakers(path).scores(turn(JOHN), rate=16000) == expected
    assert path.read_bytes() == STORED.read_bytes()
    Speakers(path).enroll("Zoë", turn(CORI), rate=16000)


@pytest.mark.slow
def test_writers_at_once_give_what_they_would_one_after_another(path, writer, tmp_path_factory):
    work = [("Linda", turn(0)), ("Linda", turn(3)), ("Zoë", turn(CORI))]
    in_turn = Speakers(stored_copy(tmp_path_factory.mktemp("other")))
    for name, clip in work:
        in_turn.enroll(name, clip, rate=16000, force=True)

    children = [writer(name, [clip], pause=0.3) for name, clip in work]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    for child in children:
        child.stdin.write("\n")
    assert [child.wait(100) for child in children] == [0] * 3
    assert Speakers(path).enrolled() == in_turn.enrolled()
    clip = turn(LJSPEECH)
    assert Speakers(path).scores(clip, rate=16000) == pytest.approx(
        in_turn.scores(clip, rate=16000)
    )


def test_a_store_that_stays_locked_is_not_called_damaged(path, monkeypatch):
    monkeypatch.setattr("pycasp_apps.common.database.PATIENCE_SECONDS", 0)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(OSError, match="Another program is holding"):
            Speakers(path).remove("Zoë")


@pytest.mark.filterwarnings("ignore:This speech of")
def test_names_are_only_text(path):
    names = ["../up", "a/b\\c", "'); DROP TABLE speakers; --", "007", "7", "%", "zoë", "李 雷"]
    speakers = Speakers(path)
    for name in names:
        speakers.enroll(name, turn(0)[:48_000], rate=16000, force=True)
    speakers.remove("%")
    speakers.remove("Zoe\u0308")  # As a Mac spells it.
    assert set(speakers.enrolled()) == {*names, "John Doe"} - {"%"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\tb", "\udcff", "nobody", "unknown_1", 7])
def test_a_name_that_would_be_misread_is_refused(path, name):
    with pytest.raises(ValueError, match="name"):
        Speakers(path).enroll(name, turn(0), rate=16000)


def test_removing_a_speaker_wipes_them_from_the_file(path):
    speakers = Speakers(path)
    with pytest.raises(ValueError, match=r"not enrolled\. Did you mean 'John Doe'"):
        speakers.remove("john Doe")
    speakers.remove("John Doe")
    assert b"John Doe" not in path.read_bytes()
    speakers.remove("Zoë")
    with pytest.raises(ValueError, match="Nobody is enrolled"):
        speakers.identify(turn(JOHN), rate=16000)


def test_creating_never_overwrites_and_opening_never_creates(path, tmp_path):
    with pytest.raises(FileExistsError, match="never replaces"):
        Speakers.create(path, demo(), rate=16000)
    with pytest.raises(FileExistsError, match="never replaces"):  # It came during the training.
        gallery.create(path, store.Store(path).background(), "thesis", None)
    with pytest.raises(FileNotFoundError, match="pycasp verify init"):
        Speakers(tmp_path / "absent")
    assert path.read_bytes() == STORED.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes_below(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.usefixtures("usual_umask")
def test_a_new_store_its_draft_and_its_journal_are_private(tmp_path):
    background = store.Store(stored_copy(tmp_path, 3)).background()
    (new := tmp_path / "new" / "store").parent.mkdir()
    with store.creation(new, background, "thesis"):
        assert {mode & 0o077 for mode in modes_below(new.parent).values()} == {0}
    with store.Store(new).transaction(write=True) as tables:
        tables.add_clip("Zoë", store.StoredClip.of(None, background.voices[0]))
        assert modes_below(new.parent) == {"store": 0o600, "store-journal": 0o600}


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o640), (0o664, 0o660), (0o600, 0o600)])
def test_a_change_closes_an_older_store_to_all_but_its_owner_and_group(path, before, after):
    path.chmod(before)
    opened = store.Store(path)
    assert modes_below(path.parent) == {"store": before}
    with opened.transaction(write=True):  # Which upgrades it.
        assert modes_below(path.parent) == {"store": after, "store-journal": after}


@pytest.mark.parametrize("name", [r"\\server\share\voices é.db", r"C:\My 100%\a#b.db"])
def test_sqlite_is_given_a_windows_path_as_it_is(path, name, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.rename(name)  # Here the whole path is one file's name.
    address = database._address(PureWindowsPath(name))
    with contextlib.closing(sqlite3.connect(address, uri=True)) as opened:
        assert database.version_of(opened) == 1


def test_a_store_may_have_any_file_name(path):
    assert Speakers(path.rename(path.with_name("é ?mode=ro#%41"))).enrolled()


def test_a_store_that_is_replaced_while_open_is_not_mixed_with_the_old_one(path):
    speakers = Speakers(path)
    edit(path, "UPDATE spaces SET models = (SELECT models FROM spaces WHERE number = 1)")
    with pytest.raises(ValueError, match="Open it again"):
        speakers.enroll("Linda", turn(0), rate=16000)


def flip(data):
    return data[:150_000] + bytes([data[150_000] ^ 1]) + data[150_001:]


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: b"text", lambda d: d[: len(d) // 2], lambda d: d[4096:], flip],
    ids=["empty", "text", "cut", "headless", "one bit"],
)
def test_a_damaged_store_is_reported_and_left_untouched(path, damage):
    path.write_bytes(data := damage(path.read_bytes()))
    with pytest.raises(ValueError, match="is damaged, or is not a speaker store"):
        Speakers(path).enroll("Linda", turn(0), rate=16000)
    assert path.read_bytes() == data


def test_a_store_from_a_newer_version_is_reported_and_left_untouched(path):
    edit(path, "PRAGMA user_version = 99")
    data = path.read_bytes()
    with pytest.raises(ValueError, match=r"format 99.*Upgrade PyCASP"):
        Speakers(path).remove("Zoë")
    assert path.read_bytes() == data
