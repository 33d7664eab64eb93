"""Commands replace only their own results, and --resume keeps only those that are current."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from events_support import story, write
from pycasp import Turn
from pycasp.io import Diarization
from pycasp_apps.cli import main
from support import ROOT

MODEL = shlex.quote(str(ROOT / "tests/stored/events-3.model"))
DIARIZE = "diarize m -o m --method hmm"


@pytest.fixture(autouse=True)
def diarized(tmp_path, monkeypatch):
    """The names of the recordings that a stand-in for the diarizer has been given."""
    names = []

    def diarize(path, **options):
        names.append(path.name)
        Path(path).stat()
        return Diarization([Turn(0, 2, f"speaker_{options['speakers']}")])

    monkeypatch.setattr("pycasp_apps.diarization.diarize", diarize)
    monkeypatch.chdir(tmp_path)
    write(Path("m/a.wav"), story("beep"))
    write(Path("m/b.wav"), story("hiss"))
    return names


def run(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (DIARIZE, "m/b.rttm"),
        (f"{DIARIZE} --format json", "m/b.json"),
        (f"{DIARIZE} --plot m", "m/b.png"),
        (f"events detect {MODEL} m -o m --format vtt", "m/b.vtt"),
        (f"events detect {MODEL} m/a.wav --plot photo.png", "photo.png"),
        ("denoise m/a.wav m/b.wav", "m/b.wav"),
    ],
)
def test_a_result_replaces_only_an_unchanged_result(line, name, diarized):
    def assert_refused():
        before = tree(), diarized.copy()
        assert f"changed since: {name}. " in run(line, 2).stderr
        assert (tree(), diarized) == before

    Path(name).write_text("precious")
    assert_refused()
    run(f"{line} --force")
    written = Path(name).read_bytes()
    assert written != b"precious"
    run(line)
    Path(name).write_bytes(written[:-1] + bytes([written[-1] ^ 1]))
    assert_refused()


def test_results_are_still_known_after_a_copy_but_not_under_another_name():
    run(DIARIZE)
    shutil.copytree("m", "copy")
    run("diarize copy -o copy --method hmm")
    shutil.copy("m/a.rttm", "m/b.rttm")
    run(DIARIZE, 2)


@pytest.mark.parametrize(
    "line",
    [
        "diarize {} -o res --method hmm",
        "diarize {} -o res --method hmm --resume",
        "diarize {} -o res/a.csv --method hmm",
        f"events detect {MODEL} {{}} -o res",
        "denoise {} res/a.wav",
        "cut {} a.rttm -o res",
    ],
)
@pytest.mark.parametrize("other", ["tue/a.wav", "m/a.flac"])
def test_a_result_replaces_only_that_of_the_same_recording(line, other):
    Path("a.rttm").write_text("SPEAKER a 1 0 1 <NA> <NA> x <NA> <NA>\n")
    write(Path(other), story("knock"))
    run(line.format("m/a.wav"))
    before = tree()
    assert "results of another recording: res/a" in run(line.format(other), 2).stderr
    assert tree() == before
    write(Path("m/a.wav"), story("hiss"))  # It may be edited where it is, and then be moved.
    run(line.format("m/a.wav"))
    Path("m").rename("moved")
    run(line.format("moved/a.wav"))
    run(f"{line.format(other.replace('m/', 'moved/'))} --force")


@pytest.mark.parametrize("turns", ["m/a.rttm", "out/a.rttm"])
def test_diarize_points_to_corrected_turns_and_convert_may_then_replace_its_result(turns):
    Path("m/a.srt").write_text("00:00,000 --> 00:01,000\nOne")
    run("diarize m/a.wav -o out --method hmm")
    labelling = "diarize m/a.wav -o out --method hmm --transcript m/a.srt --format txt"
    assert run(labelling).stderr == ""
    Path(turns).write_text("SPEAKER a 1 0 2 <NA> <NA> Ann <NA> <NA>\n")
    command = run(labelling).stderr.partition("run: pycasp ")[2]
    run(command.replace("OUTPUT", "out/a.txt"))
    assert Path("out/a.txt").read_text() == "[00:00] Ann: One\n"
    Path("a.rttm").write_text("SPEAKER a 1 0 2 <NA> <NA> Bo <NA> <NA>\n")
    assert "another recording" in run("convert a.rttm out/a.txt --transcript m/a.srt", 2).stderr


def test_an_output_with_a_result_s_ending_is_a_file():
    run("diarize m/a.wav -o out.csv --method hmm")
    run("diarize m/a.wav -o out.v2 --method hmm")
    assert Path("out.csv").read_text().startswith("id,start")
    assert Path("out.v2/a.rttm").is_file()
    for line in ("diarize m", "cut m/a.wav out.csv", f"events detect {MODEL} m"):
        assert "folder" in run(f"{line} -o all.rttm", 2).stderr
    assert not Path("all.rttm").exists()
    run("diarize m --method hmm -o all.rttm/")
    assert Path("all.rttm/b.rttm").is_file()
    assert "File exists" in run("diarize m -o all.rttm/b.rttm/", 2).stderr


def test_a_result_beside_its_transcript_is_not_taken_for_one():
    for word in ("One", "Two"):
        Path("m/a.srt").write_text(f"00:00,000 --> 00:01,000\n{word}")
        run("diarize m/a.wav -o m --method hmm --transcript m --format json")
        assert word in Path("m/a.json").read_text()


@pytest.mark.parametrize(("version", "status"), [(1, 0), (2, 2)])
def test_a_stored_ledger_is_understood(version, status):
    """The second knows that its result is of another recording."""
    shutil.copy(ROOT / f"tests/stored/results-{version}.ledger", "m/.pycasp-results")
    Path("m/a.rttm").write_text("SPEAKER a 1 0.000 2.000 <NA> <NA> speaker_None <NA> <NA>\n")
    result = run(f"{DIARIZE} --speakers 2", status)
    assert ("speaker_2" in Path("m/a.rttm").read_text()) != ("another recording" in result.stderr)


def test_a_result_that_is_corrected_during_the_run_is_kept(monkeypatch):
    run(DIARIZE)
    monkeypatch.setattr(
        "pycasp_apps.diarization.diarize",
        lambda *_, **__: Diarization(Path("m/b.rttm").write_text("mine") * []),
    )
    assert "m/b.rttm: It was changed during the run" in run(DIARIZE, 1).stderr
    assert Path("m/b.rttm").read_text() == "mine"


@pytest.mark.parametrize("inputs", ["m", "m absent.wav"])
def test_the_list_of_failures_never_takes_the_place_of_notes(inputs):
    Path("notes.txt").write_text("precious")
    assert "notes.txt" in run(f"diarize {inputs} --method hmm --failures notes.txt", 2).stderr
    assert Path("notes.txt").read_text() == "precious"


def test_a_list_of_failures_that_was_added_to_is_neither_replaced_nor_removed():
    run("diarize absent.wav --method hmm --failures list", 1)
    run("diarize --files-from list --method hmm --failures list", 1)
    Path("list").write_text(edited := Path("list").read_text() + "# Ask for it again.\n")
    run(f"{DIARIZE} --failures list", 2)
    assert Path("list").read_text() == edited


def another_recording_with_the_same_size_and_time():
    status = Path("m/b.wav").stat()
    write(Path("m/b.wav"), story("knock"))
    os.utime("m/b.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Path("m/b.wav").stat().st_size == status.st_size


@pytest.mark.parametrize(
    ("change", "options", "again"),
    [
        (lambda: None, "", ""),
        (lambda: os.utime("m/a.wav"), "--timeout 99", ""),
        (lambda: Path("m/a.rttm").write_text("corrected"), "", ""),
        (lambda: Path("m/a.rttm").write_text("corrected"), "--force", "a"),
        (lambda: Path("m/a.rttm").unlink(), "", "a"),
        (another_recording_with_the_same_size_and_time, "", "b"),
        (lambda: None, "--speakers 3", "ab"),
        (lambda: None, "--method thesis", "ab"),
        (lambda: None, "--plot m", "ab"),
        (lambda: Path("uem").write_text("a 1 0 2\nb 1 0 1"), "", "b"),
    ],
)
def test_resume_keeps_only_what_the_same_input_and_options_made(diarized, change, options, again):
    Path("uem").write_text("a 1 0 2\nb 1 0 2")
    run(f"{DIARIZE} --speech uem")
    change()
    diarized.clear()
    run(f"{DIARIZE} --speech uem --resume {options}")
    assert diarized == [f"{stem}.wav" for stem in again]


def test_resume_notices_another_transcript_encoding_or_model(diarized, monkeypatch):
    def again():
        diarized.clear()
        run("diarize m -o out --method hmm --transcript m --resume")
        return diarized

    for stem in "ab":
        Path(f"m/{stem}.srt").write_text("00:00,000 --> 00:01,000\nOne")
    assert (again().copy(), again()) == (["a.wav", "b.wav"], [])
    Path("m/b.srt").write_text("00:00,000 --> 00:01,000\nTwo")
    assert again() == ["b.wav"]
    monkeypatch.setenv("PYCASP_ENCODING", "windows-1251")
    assert again() == ["a.wav", "b.wav"]
    for weights in (b"first", b"second"):
        monkeypatch.setattr(
            "pycasp_apps.diarization.diarizer.prepare_map", lambda *_, w=weights: {"models": w}
        )
        assert (again().copy(), again()) == (["a.wav", "b.wav"], [])


def test_a_recording_that_changes_while_it_is_read_is_done_again(monkeypatch):
    monkeypatch.setattr(
        "pycasp_apps.diarization.diarize",
        lambda path, **_: Diarization() if write(path, story(1)) else None,
    )
    run(DIARIZE)
    assert "Skipping" not in run(f"{DIARIZE} --resume").stderr


def test_no_name_breaks_a_line_or_reaches_the_terminal_as_an_escape_code():
    name, shown = "a\tb\nc\x1b[2J\x9b.wav", r"a\tb\nc\u001b[2J\u009b.wav"
    quoted = shlex.quote(str(Path("m/a.wav").rename(name)))
    run(f"events index index {quoted}")
    for line in (f"detect {MODEL} {quoted}", "list index", f"search index --like {quoted}"):
        (row,) = run(f"events {line}").stdout.splitlines()
        assert row.split("\t")[0].endswith(shown)
    assert shown in run(f"events detect {MODEL} {quoted} --json").stdout
    Path(name).write_text("not sound")
    assert not set(run(f"events detect {MODEL} {quoted}", 1).stderr) & set("\x1b\x9b")
