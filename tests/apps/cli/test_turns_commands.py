"""pycasp convert, stats, cut and der."""

import csv
import json
import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile

import pycasp
from pycasp import Turn, read_turns, write_turns
from pycasp.io.turns import TURN_SUFFIXES
from speech_support import RATE, stems, write_tracks
from support import DEMO, invoke, python

TURNS = [Turn(0, 4, "a"), Turn(1, 1.5, "b"), Turn(3, 6, "b"), Turn(7, 8, "a"), Turn(7.9, 9, "c")]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_turns("talk.rttm", {"talk": TURNS})


def run(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_turns_go_through_every_format_in_a_row():
    names = [f"talk{ending}" for ending in TURN_SUFFIXES.values()][1:]
    run("convert", "talk.rttm", names[0], "--rename", "a=Ann = Lee", "--rename", "c=a")
    for source, destination in zip(names, [*names[1:], "back.RTTM"], strict=True):
        run("convert", source, destination)
    renamed = [t._replace(speaker={"a": "Ann = Lee", "c": "a"}.get(t.speaker, "b")) for t in TURNS]
    assert read_turns("back.RTTM") == {"talk": renamed}


def test_two_speakers_with_one_name_are_merged():
    printed = run("convert", "talk.rttm", "-", "--format", "audacity", "--rename", "b=a")
    assert printed == "0.000\t6.000\ta\n7.000\t8.000\ta\n7.900\t9.000\tc\n"


def test_a_folder_gets_a_file_for_each_recording_and_none_outside_it():
    write_turns("two.json", {"x": TURNS, "../y": TURNS[:1]})
    run("convert", "two.json", "grids", "--format", "textgrid")
    assert sorted(path.name for path in Path().rglob("*.TextGrid")) == [
        "_._y.TextGrid",
        "x.TextGrid",
    ]
    run("convert", "grids", "again.csv")
    assert read_turns("again.csv") == {"_._y": TURNS[:1], "x": TURNS}


def test_a_transcript_is_labelled_from_corrected_turns():
    segments = [{"start": 0, "end": 2, "text": " Hello."}, {"start": 4, "end": 6, "text": " Hi."}]
    Path("words.json").write_text(json.dumps({"segments": segments}))
    run("convert", "talk.rttm", "said.txt", "--transcript", "words.json", "--rename", "a=Ann Lee")
    assert Path("said.txt").read_text() == "[00:00] Ann Lee: Hello.\n\n[00:04] b: Hi.\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("convert talk.rttm talk.rttm --force", "overwrite the input"),
        ("convert talk.rttm mine.csv", "add --force"),
        ("convert talk.rttm o.csv --rename d=Ann", "No speaker is called 'd'"),
        ("convert talk.rttm o.csv --rename a", "OLD=NEW"),
        ("convert talk.rttm o.csv --rename a=x --rename a=y", "two names"),
        ("convert talk.rttm o.srt", "Add --transcript"),
        ("convert talk.rttm o.rttm --transcript t.srt", "but not rttm"),
        ("convert talk.rttm o.doc", "names no format"),
        ("diarize a.wav b.wav --format textgrid", "Add -o DIR"),
        ("diarize a.wav --format audacity --transcript t.srt", "cannot hold a transcript"),
        ("diarize a.wav --channels 0", "from 1"),
        ("diarize a.wav --live", "standard input"),
        ("diarize - --live --plot p.png", "--plot cannot be used with --live"),
        ("diarize a.wav --rate 8000", "with --live"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(arguments, cause):
    Path("mine.csv").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = invoke(*arguments.split())
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("format", TURN_SUFFIXES)
def test_diarize_writes_every_format(format, conversation):
    run("diarize", DEMO, "--method", "hmm", "--format", format, "-o", "out")
    (score,) = run(
        "der", DEMO.with_suffix(".rttm"), f"out/conversation{TURN_SUFFIXES[format]}"
    ).split()[1:2]
    assert float(score[:-1]) < 1


def test_a_folder_of_transcripts_is_labelled_from_a_folder_of_turns():
    for folder, word in [("mon", "One"), ("tue", "Two")]:
        for top in ("turns", "words"):
            Path(top, folder).mkdir(parents=True)
        write_turns(f"turns/{folder}/the call.rttm", {"the_call": [Turn(0, 2, folder)]})
        Path(f"words/{folder}/the call.en.srt").write_text(f"00:00,000 --> 00:01,000\n{word}")
    write_turns("turns/alone.csv", {"alone": TURNS})
    result = invoke("convert", "turns", "out", "--transcript", "words", "--format", "txt")
    assert (result.exit_code, "no transcript for turns/alone" in result.stderr) == (1, True)
    assert {str(path): path.read_text() for path in Path("out").rglob("*.txt")} == {
        "out/mon/the call.txt": "[00:00] mon: One\n",
        "out/tue/the call.txt": "[00:00] tue: Two\n",
    }


def test_elan_is_given_its_recording_s_path_as_it_is():
    run("convert", "talk.rttm", "notes/talk.eaf", "--recording", "my é/talk.wav")
    (link,) = ElementTree.parse("notes/talk.eaf").iter("MEDIA_DESCRIPTOR")
    assert link.attrib == {
        "MEDIA_URL": f"file://{Path.cwd()}/my é/talk.wav",
        "RELATIVE_MEDIA_URL": "../my é/talk.wav",
        "MIME_TYPE": "audio/x-wav",
    }


def test_a_total_joins_only_names_and_counts_each_recording_once():
    Path("all").mkdir()
    turns = [Turn(0, 1, "speaker_1"), Turn(1, 4, "Ann")]
    rows = [turn._asdict() for turn in turns]
    write_turns("all/a.rttm", {"a": turns})
    write_turns("all/a.copy.rttm", {"a": turns})
    Path("all/a.words.tsv").write_text("0\t1\tAnn\tHello\n")
    Path("all/b.tsv").write_text("start\tend\tspeaker\n0\t1\tspeaker_1\n1\t4\tAnn\n")
    Path("all/c.json").write_text(json.dumps([{"scores": {"x": [1]}, **row} for row in rows]))
    Path("all/d.json").write_text(json.dumps([{**row, "text": "Hello."} for row in rows]))
    totals = json.loads(run("stats", "all", "--total", "--format", "json"))
    assert [list(row.values())[:4] for row in totals] == [
        ["all", "Ann", 12, 0.75],
        *([id, "speaker_1", 1, 0.0625] for id in "abcd"),
    ]


def test_der_takes_the_regions_of_every_uem_file():
    Path("uem").mkdir()
    write_turns("truth.rttm", {"talk": [Turn(0, 20, "a")]})
    write_turns("guess.rttm", {"talk": [Turn(10, 20, "a")]})
    for name, region in [("first", "0 10"), ("second", "10 20")]:
        Path(f"uem/{name}.uem").write_text(f"talk 1 {region}\n")
    assert "DER           50.00%" in run("der", "truth.rttm", "guess.rttm", "--uem", "uem")


def test_stats_by_hand():
    """At 1 s, b only says "mm". At 3 s, b interrupts. At 7.9 s, c is merely quick."""
    rows = json.loads(run("stats", "talk.rttm", "--format", "json"))
    assert [list(row.values())[1:] for row in rows] == [
        ["a", 5, 0.5208, 2, 4, 1.6, 0, 1],
        ["b", 3.5, 0.3646, 2, 3, 1.5, 1, 0],
        ["c", 1.1, 0.1146, 1, 1.1, 0.1, 0, 0],
    ]
    assert run("stats", "talk.rttm").splitlines()[:2] == [
        "Recording  Speaker    Time  Share  Turns  Longest  Overlap  Interruptions  Interrupted",
        "talk       a        0:05.0  52.1%      2   0:04.0   0:01.6              0            1",
    ]


def test_a_folder_is_counted_once_whatever_lies_beside_its_turns():
    Path("may").mkdir()
    write_turns("may/talk.csv", {"talk": [Turn(0, 2, "=a"), Turn(2, 8, "a")]})
    write_turns("talk.eaf", {"talk": TURNS[:1]})
    os.utime("talk.eaf", (0, 0))
    Path("talk.json").write_text('{"segments": [{"start": 0, "end": 1, "speaker": "x"}]}')
    Path("notes.txt").write_text("[00:01] a: Hello.\n")
    Path("table.csv").write_text(run("stats", "talk.rttm", "--format", "csv"))
    result = invoke("stats", ".", "--format", "csv")
    assert "not the older talk.eaf" in result.stderr
    rows = [row[:3] for row in csv.reader(result.stdout.splitlines())]
    assert rows[1:4] == [["may/talk", "'=a", "2.0"], ["may/talk", "a", "6.0"], ["talk", "a", "5.0"]]
    totals = json.loads(run("stats", ".", "--total", "--format", "json"))
    assert [(r["seconds"], r["turns"], r["longest"]) for r in totals if r["speaker"] == "a"] == [
        (11, 3, 6)
    ]


def test_der_takes_folders_and_gives_a_row_for_each_recording():
    for folder in ("truth", "guess/deep"):
        Path(folder).mkdir(parents=True)
    write_turns("truth/all.rttm", {"p": [Turn(0, 10, "a"), Turn(10, 12, "b")], "q": TURNS})
    write_turns("guess/p.TextGrid", {"p": [Turn(0, 12, "x")]})
    write_turns("guess/deep/q.txt", {"q": TURNS})
    assert run("der", "truth", "guess", "--per-file", "--collar", 0).splitlines() == [
        "Recording     DER  Missed  False alarm  Confusion     JER",
        "p          16.67%   0.00%        0.00%     16.67%  58.33%",
        "q           0.00%   0.00%        0.00%      0.00%   0.00%",
        "Total       9.26%   0.00%        0.00%      9.26%  23.33%",
    ]


@pytest.fixture
def sound():
    samples = np.random.default_rng(0).integers(-(2**23), 2**23, (10 * 44100, 2), np.int32) << 8
    soundfile.write("talk.flac", samples, 44100, "PCM_24")
    return lambda *spans: np.vstack(
        [samples[round(a * 44100) : round(b * 44100)] for a, b in spans]
    )


def clips(folder):
    found = {p.name: soundfile.read(p, dtype="int32") for p in sorted(Path(folder).glob("[!.]*"))}
    assert {rate for _, rate in found.values()} == {44100}
    return {name: samples for name, (samples, _) in found.items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"a": [(0, 4), (7, 8)], "b": [(1, 1.5), (3, 6)], "c": [(7.9, 9)]}),
        ("--skip-overlap", {"a": [(0, 1), (1.5, 3), (7, 7.9)], "b": [(4, 6)], "c": [(8, 9)]}),
        ("--by turn", {f"000{n}_{t.speaker}": [t[:2]] for n, t in enumerate(TURNS, 1)}),
    ],
)
def test_cut_keeps_the_recording_s_own_samples(sound, options, expected):
    run("cut", "talk.flac", "talk.rttm", "-o", "clips", *options.split())
    wanted = {f"talk_{name}.wav": sound(*spans) for name, spans in expected.items()}
    np.testing.assert_equal(clips("clips"), wanted)


def test_cut_makes_safe_and_distinct_files_of_any_names(sound):
    names = ["../up", "Ann Lee", "ann/lee", "李" * 200]
    write_turns("talk.csv", {"talk": [Turn(k, k + 1, name) for k, name in enumerate(names)]})
    run("cut", "talk.flac", "talk.csv", "-o", "clips", "--format", "flac")
    expected = ["Ann_Lee", "_._up", "ann_lee_", "李" * 26]
    assert list(clips("clips")) == [f"talk_{name}.flac" for name in expected]


def test_cutting_again_leaves_no_clip_of_turns_that_have_changed(sound):
    Path("other").mkdir()
    soundfile.write("other/talk_2.flac", sound((0, 9.5)), 44100)
    for recording, by in [
        ("talk.flac", "turn"),
        ("talk.flac", "speaker"),
        ("other/talk_2.flac", "speaker"),
    ]:
        run("cut", recording, "talk.rttm", "-o", "clips", "--by", by)
    assert len(clips("clips")) == 11
    soundfile.write("clips/talk_c.wav", sound((0, 1)), 44100)  # Now it is the user's own.
    write_turns("talk.rttm", {"talk": [Turn(0, 10.2, "Ann")]})
    run("cut", "talk.flac", "talk.rttm", "-o", "clips")
    assert list(clips("clips")) == [
        f"talk_{name}.wav" for name in ("2_a", "2_b", "2_c", "Ann", "c")
    ]


TERMINATED = """
import os, signal
from pycasp_apps.cli import main
from pycasp_apps.diarization import cutting
def blocks(given):
    yield 0, next(iter(given))[:99]
    assert any(name.endswith(".partial") for name in os.listdir("clips"))
    os.kill(os.getpid(), signal.SIGTERM)
cutting._with_offsets = blocks
main(["cut", "talk.flac", "talk.rttm", "-o", "clips"])
"""


def test_a_command_that_is_terminated_leaves_no_half_written_file(sound):
    assert python("-c", TERMINATED).returncode == -signal.SIGTERM
    assert list(Path("clips").iterdir()) == []


@pytest.mark.parametrize("later", ["a", "b"])
def test_cut_fails_if_the_turns_are_of_a_longer_recording(sound, later):
    write_turns("long.txt", {"talk": [Turn(9, 12, "a"), Turn(20, 30, later)]})
    result = invoke("cut", "talk.flac", "long.txt", "-o", "clips")
    assert (result.exit_code, "ends before" in result.stderr) == (1, True)
    np.testing.assert_equal(clips("clips"), {"talk_a.wav": sound((9, 10))})


def test_cut_takes_each_speaker_from_their_own_track(conversation):
    first, second, _ = (stem[: 21 * RATE] for stem in stems(conversation))
    write_tracks("talk.mkv", first, second)
    write_turns("talk.rttm", {"talk": conversation[1][:2]})
    run("cut", "talk.mkv", "talk.rttm", "-o", "clips")
    for (start, end, name), stem in zip(conversation[1], (first, second), strict=False):
        clip = pycasp.load_audio(f"clips/talk_{name}.wav")
        np.testing.assert_allclose(clip, stem[round(start * RATE) : round(end * RATE)], atol=1e-4)
