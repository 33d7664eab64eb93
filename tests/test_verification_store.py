import contextlib
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from pycasp_apps.verification import Speakers, store
from verification_support import CORI, JOHN, LJSPEECH, STORED, demo, stored_copy, turn

ENROL = """
import sys, time, numpy as np
from pycasp_apps.verification import Speakers, voiceprint
path, name, clips, pause = sys.argv[1:]
train = voiceprint.Voiceprint.train

def slowly(*arguments):
    print("writing", flush=True)
    time.sleep(float(pause))
    return train(*arguments)

voiceprint.Voiceprint.train = slowly
print("ready", flush=True)
input()
Speakers(path).enroll(name, *np.load(clips), rate=16000)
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


def test_a_store_of_format_1_opens_recognises_and_enrols(path):
    speakers = Speakers(path)
    assert list(speakers.enrolled()) == ["John Doe", "Zoë"]
    found = [speakers.identify(turn(k), rate=16000).speaker for k in (JOHN, CORI, LJSPEECH)]
    assert found == ["John Doe", "Zoë", None]
    assert path.read_bytes() == STORED.read_bytes()
    speakers.enroll("Linda", turn(3), rate=16000)
    assert Speakers(path).identify(turn(LJSPEECH), rate=16000).speaker == "Linda"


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


def test_writers_at_once_give_what_they_would_one_after_another(path, writer, tmp_path_factory):
    work = [("Linda", turn(0)), ("Linda", turn(3)), ("Zoë", turn(CORI))]
    in_turn = Speakers(stored_copy(tmp_path_factory.mktemp("other")))
    for name, clip in work:
        in_turn.enroll(name, clip, rate=16000)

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
        speakers.enroll(name, turn(0)[:64_000], rate=16000)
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
        store.create(path, store.Store(path).background())
    with pytest.raises(FileNotFoundError, match="pycasp verify init"):
        Speakers(tmp_path / "absent")
    assert path.read_bytes() == STORED.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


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
