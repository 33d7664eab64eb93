"""pycasp events"""

import json

import pytest

from events_support import labelled, story, write
from support import invoke

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    labelled(folder := tmp_path_factory.mktemp("events"))
    write(folder / "long é.wav", story(2, "beep", 3, "knock", 1))
    (folder / "bad.mp4").write_text("not a video")
    return folder


@pytest.fixture(scope="module")
def report(folder):
    (labels := folder / "labels.csv").write_text(labels.read_text().replace(",beep,", ",<beep>,"))
    return events(folder, "train", "model", "labels.csv").stdout


def events(folder, *arguments, status=0):
    result = invoke("events", *arguments, cwd=folder)
    assert result.exit_code == status, result.stderr
    return result


def test_train_prints_its_accuracy_and_confusion(report):
    assert "accuracy: 100.0% (12 of 12 clips, in 2 folds)" in report
    assert report.splitlines()[-2].split() == ["2", "hiss", "0", "4", "0", "100%"]


@pytest.mark.parametrize("more", [[], ["hiss/1.wav"]])
def test_detect_says_that_the_model_is_missing(folder, more):
    assert "model is missing" in events(folder, "detect", "hiss/0.wav", *more, status=2).stderr


def test_detect_goes_on_past_a_bad_file(folder, report):
    result = events(folder, "detect", "model", "bad.mp4", "hiss/0.wav", status=1)
    assert result.stdout.split("\t")[:2] == ["hiss/0.wav", "hiss"]
    assert result.stderr.startswith("Error: bad.mp4 is not audio or video")


def test_a_timeline_as_json_webvtt_and_a_picture(folder, report):
    rows = json.loads(
        events(folder, "detect", "model", "long é.wav", "--timeline", "--json").stdout
    )
    assert [(row["label"], round(row["start"])) for row in rows] == [("<beep>", 2), ("knock", 8)]
    events(folder, "detect", "model", "long é.wav", "--format", "vtt", "-o", "out", "--plot", "out")
    header, first, _ = (folder / "out/long é.vtt").read_text().split("\n\n")
    assert (header, first.splitlines()[1]) == ("WEBVTT", "[&lt;beep&gt;]")
    assert (folder / "out/long é.png").read_bytes().startswith(b"\x89PNG")


def test_index_search_and_upkeep(folder, report):
    files = "long é.wav", "hiss", "bad.mp4"
    assert (
        "5 indexed, 0 unchanged, 1 failed" in events(folder, "index", "i", *files, status=1).stderr
    )
    (best,) = json.loads(
        events(folder, "search", "i", "--like", "knock/0.wav", "--top", "1", "--json").stdout
    )
    assert best["times"] == [pytest.approx([8, 11], abs=0.5)]
    both = "--like", "knock/0.wav", "--like", "beep/0.wav", "--good-only", "--export", "clips"
    assert events(folder, "search", "i", *both).stdout.split("\t")[::3] == [best["path"], "good\n"]
    assert len(list(folder.glob("clips/01_long_é_*.wav"))) == 2
    lines = events(folder, "detect", "model", "i").stdout.splitlines()
    assert sorted(line.split("\t")[1] for line in lines) == ["<beep>", *["hiss"] * 4, "knock"]
    assert "Learned 2 words" in events(folder, "relearn", "i", "--words", "2").stderr
    events(folder, "remove", "i", "hiss")
    assert events(folder, "list", "i").stdout == f"{best['path']}\n"
