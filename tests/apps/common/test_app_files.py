from pathlib import Path

import pytest

from pycasp.io import atomic_write
from pycasp_apps.cli.batch import find_inputs
from pycasp_apps.common.files import media_files


@pytest.fixture
def touch(tmp_path, monkeypatch):
    """Makes empty files in a new working folder."""
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return make


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(TypeError), atomic_write(tmp_path / "kept") as file:
        file.writelines([b"new", None])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_gives_its_recordings_in_order_and_nothing_that_lies_beside_them(touch):
    recordings = ["in/a/deep/x.MP4", "in/b.htk", "in/b.wav", "in/no ending"]
    touch(*recordings, "in/b.rttm", "in/b.en.SRT", "in/README", "in/._b.wav", "in/.git/y.wav")
    Path("in/a/loop").symlink_to("..")
    assert media_files(["in"]) == list(map(Path, recordings))


def test_a_file_that_is_named_is_always_taken_and_only_once(touch):
    touch("in/a.wav", "in/.b.txt")
    found = media_files(["in/.b.txt", "absent", "in/a.wav", "in"])
    assert found == list(map(Path, ["in/.b.txt", "absent", "in/a.wav"]))


def test_a_folder_without_recordings_is_an_error(touch):
    touch("in/notes.txt")
    with pytest.raises(ValueError, match="no audio, video or feature files in the folder in"):
        media_files(["in"])


def test_a_list_holds_files_and_folders_relative_to_itself(touch):
    touch("set/#1.wav", "set/day/am/a.wav", "set/b c.wav")
    Path("set/list").write_text('# Takes\n#1.wav\n\n  day \n"b c.wav"\n')
    assert [file[:2] for file in find_inputs([], "set/list")] == [
        (Path("set/#1.wav"), Path("#1.wav")),
        (Path("set/day/am/a.wav"), Path("am/a.wav")),
        (Path("set/b c.wav"), Path("b c.wav")),
    ]
