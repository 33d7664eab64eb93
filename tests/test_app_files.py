from pathlib import Path

import pytest

from pycasp_apps.cli.batch import Input, find_inputs
from pycasp_apps.common.files import media_files, replacing, text_lines


@pytest.fixture
def touch(tmp_path, monkeypatch):
    """Makes empty files in a new working folder."""
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return make


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "list").write_bytes(f"Zoë {end}{end}b".encode(encoding))
    assert list(text_lines(tmp_path / "list")) == [(1, "Zoë "), (2, ""), (3, "b")]


def test_text_that_is_not_unicode_is_refused_at_its_line(tmp_path):
    (tmp_path / "list").write_bytes("a\nZoë\n".encode("latin-1"))
    with pytest.raises(ValueError, match=r"line 2.*Save the file as UTF-8"):
        list(text_lines(tmp_path / "list"))


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(TypeError), replacing(tmp_path / "kept") as file:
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
    assert find_inputs([], "set/list") == [
        Input(Path("set/#1.wav"), Path("#1.wav")),
        Input(Path("set/day/am/a.wav"), Path("am/a.wav")),
        Input(Path("set/b c.wav"), Path("b c.wav")),
    ]


@pytest.mark.filterwarnings("error")
def test_a_replacement_character_is_text_like_any_other(tmp_path):
    (tmp_path / "list").write_text("caf\ufffd\n", "utf-8")
    assert list(text_lines(tmp_path / "list")) == [(1, "caf\ufffd")]
