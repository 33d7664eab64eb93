"""`pycasp diarize` as a batch job: runners, the list of failures, and --resume."""

import os

import pytest

from map_support import recordings
from support import command

pytestmark = pytest.mark.slow


@pytest.fixture
def diarize(tmp_path):
    return lambda *arguments: command("diarize", *arguments, "--method", "hmm", cwd=tmp_path)


def test_the_local_runner_prints_what_a_direct_run_does(diarize, tmp_path, conversation):
    recordings(tmp_path, conversation, ["in/a.wav", "in/b c.wav", "in/d.wav"])
    direct, spread = diarize("in"), diarize("in", "--runner", "local", "--workers", "2")
    assert {line.split()[1] for line in direct.stdout.splitlines()} == {"a", "b_c", "d"}
    assert (spread.returncode, spread.stdout, spread.stderr) == (0, direct.stdout, "")


def test_failures_are_listed_to_be_run_again_and_the_rest_are_not(diarize, tmp_path, conversation):
    good, bad = recordings(tmp_path, conversation, ["in/good.wav", "in/day 2/bad é.wav"])
    sound = bad.read_bytes()
    diarize(good)  # So that compiling does not count against the time-out.
    bad.write_text("not sound")
    os.mkfifo(tmp_path / "hangs.wav")
    result = diarize("in", "hangs.wav", "-o", "out", "--runner", "local", "--timeout", "8")
    assert result.returncode == 1
    assert "Error: in/day 2/bad é.wav is not audio" in result.stderr
    assert "Error: hangs.wav: It was stopped after the time-out of 8 s." in result.stderr
    assert "2 of 3 files failed. They are listed in out/failures.list." in result.stderr
    assert "is not audio" in (tmp_path / "out/failures.list").read_text()

    bad.write_bytes(sound)
    (tmp_path / "hangs.wav").unlink()
    (tmp_path / "hangs.wav").write_bytes(sound)
    (tmp_path / "out/good.rttm").write_text("kept")
    assert diarize("--files-from", "out/failures.list", "-o", "out", "--resume").returncode == 0
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("out/**/[!.]*.*")}
    assert written == {"out/good.rttm", "out/hangs.rttm", "out/day 2/bad é.rttm"}

    assert "Skipping 2 of 2" in diarize("in", "-o", "out", "--resume").stderr
    assert (tmp_path / "out/good.rttm").read_text() == "kept"
    (tmp_path / "out/good.rttm").unlink()
    assert "Skipping 1 of 2" in diarize("in", "-o", "out", "--resume").stderr
    assert (tmp_path / "out/good.rttm").read_text().startswith("SPEAKER")


def test_the_list_of_failures_never_replaces_an_input(diarize, tmp_path):
    (tmp_path / "list").write_text("absent.wav\n")
    result = diarize("--files-from", "list", "--failures", "list")
    assert (result.returncode, (tmp_path / "list").read_text()) == (2, "absent.wav\n")
    assert "-o DIR" in diarize("absent.wav", "--resume").stderr
