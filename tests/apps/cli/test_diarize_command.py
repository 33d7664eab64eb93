"""What `pycasp diarize` reads and writes, around a stand-in for the diarizer."""

import json
import os
import shlex
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pycasp import PyCASPWarning, Turn, read_rttm
from pycasp.io import Diarization
from pycasp_apps.cli import main
from pycasp_apps.diarization.plot import save_timeline, timeline
from pycasp_apps.verification import Speakers
from verification_support import stored_copy

TURNS = [Turn(0, 2, "speaker_1"), Turn(2, 4.5, "speaker_2")]
SRT = "1\n00:00:00,000 --> 00:00:01,000\n{}\n\n"


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """The options that the diarizer got for each path."""
    made = {}

    def diarize(path, **options):
        made[str(path)] = options
        if "odd" in path.name:
            warnings.warn("It is odd.", PyCASPWarning, stacklevel=1)
        turns = Diarization([] if "silent" in path.name else TURNS)
        known = options["known"]
        return known.name_turns(path, turns, None, options["false_accept"]) if known else turns

    monkeypatch.setattr("pycasp_apps.diarization.diarize", diarize)
    monkeypatch.chdir(tmp_path)
    return made


def run(line):
    return CliRunner().invoke(main, ["diarize", *shlex.split(line)], catch_exceptions=False)


def make(*names, text=SRT):
    """Files that are each a transcript of their own name."""
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.format(path), errors="replace")


def tree(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_options_reach_the_diarizer_and_there_is_no_progress_off_a_terminal(calls):
    assert run("a.wav b.wav --min-speakers 2 --max-speakers 3 --method thesis").stderr == ""
    assert calls["a.wav"] == {
        "known": None,
        "false_accept": 0.01,
        **{"speakers": None, "min_speakers": 2, "max_speakers": 3},
        **{"method": "thesis", "speech": None, "progress": False},
        **{"channels": "auto", "track": None},
    }


def test_results_and_pictures_mirror_a_folder():
    make("in/a.wav", "in/day 2/a.mp3", "in/a.rttm")
    assert run("in -o out --plot pictures.d/new").exit_code == 0
    assert {name: list(read_rttm(name)) for name in tree("out")} == {
        "out/a.rttm": ["a.wav"],
        "out/day 2/a.rttm": ["day_2_a.mp3"],
    }
    assert {name: data[:4] for name, data in tree("pictures.d").items()} == {
        "pictures.d/new/a.png": b"\x89PNG",
        "pictures.d/new/day 2/a.png": b"\x89PNG",
    }


def test_json_is_one_array_that_keeps_any_file_s_name():
    names = ["-é\n.wav", os.fsdecode(b"\xff.wav")]
    rows = json.loads(run(f"--format json -- silent.wav {shlex.join(names)}").stdout_bytes)
    assert [row["path"] for row in rows[::2]] == [*names, "silent.wav"]
    assert rows[1] == {
        "path": names[0],
        "id": "-é_",
        "start": 2,
        "end": 4.5,
        "speaker": "speaker_2",
    }

    run(f"--format json -o out -- silent.wav {shlex.quote(names[0])}")
    written = {name: json.loads(data) for name, data in tree("out").items()}
    assert written == {"out/silent.json": [], "out/-é\n.json": rows[:2]}


def test_a_warning_in_a_batch_names_its_file():
    assert run("a.wav odd.wav").stderr == "Warning: odd.wav: It is odd.\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("a.wav --speakers 2 --max-speakers 3", 2, "exact number"),
        ("a.wav --min-speakers 3 --max-speakers 2", 2, "is more than"),
        ("a.wav --format txt", 2, "add --transcript"),
        ("a.wav --transcript a.srt --format rttm", 2, "cannot hold a transcript"),
        ("a.wav b.wav --transcript a.srt -o out", 2, "one transcript"),
        ("a.wav b.wav --transcript .", 2, "Add -o DIR"),
        ("a.wav b.wav --plot out.png", 2, "Give --plot a folder"),
        ("a.wav --plot out.svg", 2, "FILE.png or a folder"),
        ("a.wav in/a.mp3 -o out", 2, "both be written to out/a.rttm"),
        ("a.wav in/a.mp3 --plot out", 2, "both be written to out/a.png"),
        ("a.wav -o a.srt/out", 2, "a.srt is a file"),
        ("a.wav --transcript a.srt -o .", 2, "overwrite the input a.srt"),
        ("a.wav --transcript a.srt -o link", 2, "overwrite the input a.srt"),
        ("a.wav --transcript . -o . --format srt", 2, "overwrite the input a.srt"),
        ("a.wav --speech a.rttm -o .", 2, "overwrite the input a.rttm"),
        ("a.png --plot a.png", 2, "overwrite the input a.png"),
        ("a.wav --transcript absent.srt", 1, "absent.srt: No such file"),
        ("a.wav --transcript a.rttm", 1, "must be SRT, VTT or Whisper's JSON"),
        ("a.wav --speech a.srt", 1, "a.srt, line 1: expected"),
        ("a.wav --speech empty", 1, "no regions in empty"),
        ("a.wav --speech /dev/null", 1, "Save it to a file"),
        ("a.wav --known absent -o out", 1, "absent"),
        ("a.wav --known a.srt", 1, "a.srt"),
        ("--files-from empty", 1, "no paths in empty"),
        ("--files-from absent", 1, "absent: No such file"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_done(calls, line, status, message):
    make("a.wav", "a.png", "a.srt", "a.json", "in/a.mp3")
    make("a.rttm", text="SPEAKER a 1 0 1 <NA> <NA> x <NA> <NA>")
    make("empty", text="")
    Path("link").symlink_to(".")
    before = tree(), sorted(Path().iterdir())
    result = run(line)
    assert (result.exit_code, result.stdout, calls) == (status, "", {})
    assert message in result.stderr
    assert (tree(), sorted(Path().iterdir())) == before


def test_a_missing_matplotlib_is_told_in_one_line_before_any_work(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("a.wav --plot a.png")
    assert (result.exit_code, calls, result.stderr.count("\n")) == (1, {}, 1)
    assert 'pip install ".[plot]"' in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        ";; Regions\nmy_talk 1 1 3\nb.wav 1 0 9\nmy_talk 1 5 6\n",
        "SPKR-INFO b 1 <NA> <NA> <NA> unknown x <NA> <NA>\nSPEAKER b 1 0 9 <NA> <NA> x <NA> <NA>\n"
        "SPEAKER my_talk 1 1 2 <NA> <NA> x <NA> <NA>\nSPEAKER my_talk 1 5 1 <NA> <NA> y <NA> <NA>",
    ],
)
def test_speech_is_matched_by_id_and_a_recording_without_any_fails_alone(calls, text):
    make("regions", text=text)
    result = run("'my talk.wav' c.wav b.wav --speech regions")
    assert {path: options["speech"] for path, options in calls.items()} == {
        "my talk.wav": [(1, 3), (5, 6)],
        "b.wav": [(0, 9)],
    }
    assert result.exit_code == 1
    assert "c.wav: regions has no regions with the id c" in result.stderr


def test_the_only_regions_go_to_the_only_recording_whatever_their_id(calls):
    make("regions", text="other 1 1 3")
    assert "Taking other in regions" in run("a.wav --speech regions").stderr
    assert calls["a.wav"]["speech"] == [(1, 3)]


def test_transcripts_are_matched_by_folder_then_name_then_format():
    best_first = ["t/day/talk.en.srt", "t/talk.mp3.srt", "t/talk.json", "t/talk.VTT", "t/talk.srt"]
    best_first += ["t/talk.de.srt", "t/talk.pt-BR.srt"]
    make(*best_first, "t/talks.srt", "t/talk.info.json", "t/talk.txt")
    for name in best_first:
        assert run("day/talk.mp3 --transcript t").stdout == SRT.format(f"[speaker_1]: {name}")
        Path(name).unlink()
    assert "no transcript for day/talk.mp3 in t" in run("day/talk.mp3 --transcript t").stderr


def test_a_recording_never_takes_the_transcript_of_another(calls):
    make("in/a.wav", "in/x/a.wav", "in/y/a.wav", "in/b.wav", "in/b.two.wav", "in/x/Zoe\u0308.wav")
    make("t/a.srt", "t/x/a.srt", "t/b.two.srt", "t/Zoë.srt")
    result = run("in --transcript t -o out --format txt")
    assert {name: data.split()[-1].decode() for name, data in tree("out").items()} == {
        "out/a.txt": "t/a.srt",
        "out/x/a.txt": "t/x/a.srt",
        "out/b.two.txt": "t/b.two.srt",
        "out/x/Zoe\u0308.txt": "t/Zoë.srt",
    }
    assert (result.exit_code, result.stderr.count("no transcript"), len(calls)) == (1, 2, 4)


def test_a_transcript_keeps_the_format_of_its_content_even_without_speech():
    text = "WEBVTT\n\n00:00.000 --> 00:01.000\nHello\n\n"
    make("silent.srt", text=text)
    result = run("silent.wav --transcript silent.srt -o out")
    assert (result.exit_code, tree("out")) == (0, {"out/silent.vtt": text.encode()})
    assert "no speech" in result.stderr


@pytest.fixture
def store(monkeypatch):
    """The names in a stand-in for a store, of which the first two are found in any recording."""
    names = ["Ann Lee", "Zoë\n<B>"]

    def name_turns(source, turns, rate, false_accept):
        found = names if false_accept > 1e-9 else ["unknown_1", "unknown_2"]
        return turns.renamed(dict(zip(["speaker_1", "speaker_2"], found, strict=False)))

    verifier = SimpleNamespace(voiceprints=names, name_turns=name_turns)
    monkeypatch.setattr("pycasp_apps.cli.diarize.open_verifier", lambda *_: verifier)
    return names


def test_known_names_are_whole_except_in_rttm_where_they_stay_distinct(store):
    store.append("Ann_Lee")
    make("a.srt")
    rttm = run("a.wav --known store").stdout
    assert [line.split()[7] for line in rttm.splitlines()] == ["Ann_Lee_", "Zoë_<B>"]
    rows = json.loads(run("a.wav --known store --format json").stdout)
    assert [row["speaker"] for row in rows] == store[:2]
    assert "[Ann Lee]: " in run("a.wav --known store --transcript a.srt").stdout


def test_the_false_accept_rate_reaches_the_naming(store):
    rttm = run("a.wav --known store --false-accept 1e-10").stdout
    assert [line.split()[7] for line in rttm.splitlines()] == ["unknown_1", "unknown_2"]


def test_a_store_with_nobody_in_it_is_refused_before_any_work(calls):
    speakers = Speakers(stored_copy(Path()))
    for name in speakers.enrolled():
        speakers.remove(name)
    result = run("a.wav b.wav --known store")
    assert (result.exit_code, calls, result.stderr.count("Nobody is enrolled")) == (1, {}, 1)


@pytest.mark.parametrize(("seconds", "n_panels"), [(30, 1), (4 * 3600, 8), (24 * 3600, 8)])
def test_a_timeline_has_a_row_for_each_speaker_and_folds_when_long(seconds, n_panels):
    panels = timeline([Turn(20, seconds, "Bo"), Turn(1, 9, "Ann")], "talk").axes
    assert len(panels) == n_panels
    assert (panels[0].get_xlim()[0], panels[-1].get_xlim()[1]) == (0, seconds)
    assert [label.get_text().split()[0] for label in panels[-1].get_yticklabels()] == ["Ann", "Bo"]


@pytest.mark.parametrize("turns", [[], [Turn(0, 1, r"$\unknown{$ _x^")]])
def test_a_timeline_draws_any_text_as_it_is(turns):
    with Path("a.png").open("wb") as file:
        save_timeline(turns, file, title=os.fsdecode(b"$^$\n\xff.wav"))
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
