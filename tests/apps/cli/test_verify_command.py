import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from scipy.optimize import brentq
from sklearn.metrics import roc_curve

from pycasp import write_rttm
from pycasp_apps.cli import main
from pycasp_apps.verification import evaluation
from pycasp_apps.verification.evaluation import Tradeoff
from verification_support import TURNS, demo, stored_copy, turn

pytestmark = pytest.mark.slow

EVALUATE = "evaluate --background lists/background --enroll lists/enroll --trials lists/trials"
EVALUATE += " --method thesis"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """A store, the demo's turns as files, and lists of them."""
    monkeypatch.chdir(tmp_path)
    stored_copy(tmp_path, 3)
    Path("lists/my clips").mkdir(parents=True)
    for k in range(9):
        soundfile.write(f"lists/my clips/{k}.wav", turn(k), 16000)
        Path(f"{k}.wav").symlink_to(f"lists/my clips/{k}.wav")
    soundfile.write("silent.wav", np.zeros(48_000), 16000)
    Path("lists/background").write_text("".join(f"my clips/{k}.wav\n" for k in range(6)))
    Path("lists/enroll").write_text("john my clips/4.wav\ncori my clips/5.wav\n")
    trials = [
        f"{name} my clips/{k}.wav {'' if TURNS[k].speaker == name else 'non'}target\n"
        for name in ("john", "cori")
        for k in (8, 7, 6)
    ]
    Path("lists/trials").write_text("".join(trials))
    Path("lists/store").write_text(
        "".join(trials).replace("john", "John_Doe").replace("cori", "Zoë")
    )


def verify(line):
    return CliRunner().invoke(main, ["verify", *shlex.split(line)], catch_exceptions=False)


def answer(line):
    result = verify(line)
    assert result.exit_code == 0, result.stderr
    return [row.split("\t")[0] for row in result.stdout.splitlines()]


def test_a_rejection_is_an_answer_and_not_a_failure():
    assert answer("test store 'John Doe' 6.wav") == ["accept"]
    assert answer("test store 'John Doe' 8.wav") == ["reject"]
    assert answer("test store 'John Doe' 6.wav --false-accept 1e-30") == ["reject"]
    assert answer("identify store 8.wav") == ["Zoë"]
    assert answer("identify store 7.wav") == ["nobody"]


def test_many_files_are_answered_in_order_and_a_bad_one_does_not_stop_the_rest():
    result = verify("identify store 8.wav silent.wav 6.wav 7.wav")
    assert (result.exit_code, "silent.wav has no speech" in result.stderr) == (1, True)
    rows = [line.split("\t") for line in result.stdout.splitlines()]
    assert [row[::3] for row in rows] == [
        ["Zoë", "8.wav"],
        ["John Doe", "6.wav"],
        ["nobody", "7.wav"],
    ]
    assert verify("identify store 8.wav").stdout == "\t".join(rows[0][:3]) + "\n"


@pytest.mark.parametrize("runner", ["inline", "local"])
def test_a_folder_gives_a_json_row_for_each_file(runner):
    line = f"test store Zoë 'lists/my clips' --json --threshold 2.5 --runner {runner}"
    rows = json.loads(verify(line).stdout)
    assert [row["path"] for row in rows] == [f"lists/my clips/{k}.wav" for k in range(9)]
    assert [row["speaker"] == "Zoë" for row in rows] == [t.speaker == "cori" for t in TURNS[:9]]
    assert all(row["accepted"] == (row["score"] > row["threshold"] == 2.5) for row in rows)


def test_a_forced_clip_is_listed_and_can_be_removed():
    before = verify("list store Zoë").stdout
    assert "Added" in verify("enroll store Zoë 0.wav --force").stderr
    assert "Added nothing" in verify("enroll store Zoë 0.wav").stderr
    assert "\t0.wav\n" in verify("list store Zoë").stdout
    assert answer("remove store Zoë --clip 0.wav") == []
    assert verify("list store Zoë").stdout == before


def test_everyone_who_is_named_in_an_rttm_is_enrolled_in_one_call():
    soundfile.write("a;b.wav", demo()[: 35 * 16000], 16000)
    names = {"john": "John_Doe", "ljspeech": "Linda", "cori": "unknown_1"}
    write_rttm("a.rttm", {"a_b": [t._replace(speaker=names[t.speaker]) for t in TURNS[:4]]})
    told = verify("enroll store 'a;b.wav' --rttm a.rttm").stderr
    assert re.findall("speech to (.*), who", told) == ["John Doe", "Linda"]
    assert "Taking" not in told


def test_an_old_store_says_how_to_keep_its_voiceprints_until_that_is_done():
    stored_copy(Path(), 1)
    assert "pycasp verify update" in verify("identify store 8.wav").stderr
    assert answer("update store") == []
    assert verify("identify store 8.wav --method thesis").stderr == ""


def test_calibrate_sets_the_thresholds_that_evaluate_and_test_then_use():
    def thresholds():
        report = verify("evaluate store --trials lists/store --false-accept 0.2 --scores s").stdout
        test = verify("test store Zoë 7.wav --false-accept 0.2").stdout
        return re.search("at (.*), set for 20%", report)[1], test.split()[2]

    before = thresholds()
    assert verify("calibrate store --trials lists/store --false-accept 0.2").exit_code == 0
    scores = sorted(float(line.split()[-1]) for line in Path("s").read_text().splitlines())
    highest = f"{scores[3]:.2f}"  # Of the four nontargets.
    assert before != thresholds() == (f"the threshold {highest}", highest)
    assert answer("calibrate store --reset") == []
    assert thresholds() == before


def test_init_uses_its_good_files_and_says_how_little_few_voices_support():
    result = verify("init new --method thesis absent.wav silent.wav --files-from lists/background")
    assert (result.exit_code, result.stdout) == (1, "")
    error, silent, made, warning = result.stderr.splitlines()
    assert error.startswith("Error: absent.wav")
    assert silent.startswith("Warning: silent.wav has little or no speech")
    assert "about 3 voices" in made
    assert "rough guide" in warning
    assert answer("list new") == []


def test_a_speaker_is_enrolled_from_an_rttm_listed_and_removed():
    soundfile.write("episode 1.wav", demo()[: 35 * 16000], 16000)
    write_rttm("all.rttm", {"other": TURNS[1:2], "episode_1": TURNS[:4]})
    assert answer("enroll store Linda 'episode 1.wav' --rttm all.rttm --label ljspeech") == []
    assert answer("identify store 7.wav --threshold 2") == ["Linda"]
    assert answer("remove store Zoë") == []
    assert answer("list store") == ["John Doe", "Linda"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("init store 0.wav", 1, "already exists"),
        ("init absent/new 0.wav", 1, "no folder absent"),
        ("init new", 2, "give files"),
        ("list absent", 1, "pycasp verify init"),
        ("list 0.wav", 1, "not a speaker store"),
        ("test store Zoe 8.wav", 1, "Did you mean 'Zoë'"),
        ("test store Zoë silent.wav", 1, "silent.wav has no speech"),
        ("identify store 8.wav --false-accept 5", 2, "--false-accept"),
        ("enroll store Ann 0.wav absent.wav", 1, "absent.wav"),
        ("enroll store Ann 0.wav --label x", 2, "--turns"),
        ("enroll store Ann 0.wav 3.wav --rttm x", 2, "one recording"),
        ("enroll store Ann --rttm x", 2, "add its FILE"),
        ("enroll store Zoë 6.wav", 1, "6.wav does not sound like Zoë"),
        ("remove store Zoë --clip 6.wav", 1, "no clips called '6.wav'"),
        ("identify store 8.wav --threshold 3 --false-accept 0.1", 2, "only one"),
        ("identify store 8.wav --threshold nan", 2, "finite"),
        ("identify store 8.wav --method neural", 1, "pycasp models download"),
        ("calibrate store", 2, "--trials"),
        ("calibrate store --trials lists/store", 1, "4 nontarget trials cannot show"),
        ("evaluate --trials lists/trials", 2, "either a STORE"),
        (f"{EVALUATE} store", 2, "either a STORE"),
        ("evaluate store --trials lists/store --scores store", 2, "overwrite the input"),
        (f"{EVALUATE} --scores lists/trials", 2, "overwrite the input"),
        (f"{EVALUATE} --scores 0.wav", 2, "0.wav"),
        (f"{EVALUATE} --plot det.txt", 2, ".png"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(line, status, words):
    before = Path("store").read_bytes()
    result = verify(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
    assert Path("store").read_bytes() == before


def test_evaluate_prints_the_rates_and_writes_scores_in_the_order_of_the_trials():
    result = verify(f"{EVALUATE} --scores scores --plot det.png")
    assert (result.exit_code, result.stderr) == (0, "")
    eer, cost, *_ = result.stdout.splitlines()
    assert eer.split()[:2] == ["EER", "0.00%"]
    assert "Cmiss 10, Cfa 1 and Ptarget 0.01" in cost
    scores, trials = (
        [line.rsplit(" ", 1) for line in Path(name).read_text().splitlines()]
        for name in ("scores", "lists/trials")
    )
    assert [row[0] for row in scores] == [row[0] for row in trials]
    assert Path("det.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_names_a_file_that_it_cannot_score_and_rejects_it():
    with Path("lists/trials").open("a") as file:
        file.write("john ../silent.wav target\n")
    result = verify(f"{EVALUATE} --scores scores")
    assert result.exit_code == 1
    assert "silent.wav has no speech" in result.stderr
    *others, silent = (float(line.split()[-1]) for line in Path("scores").read_text().splitlines())
    assert silent < min(others)


def test_a_plot_without_matplotlib_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = verify("evaluate --background no --enroll such --trials lists --plot det.png")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, 'pip install ".[plot]"' in line) == (1, True)


@pytest.mark.parametrize("decimals", [0, 1, 9])  # Rounding makes ties.
def test_the_error_rates_are_those_of_scikit_learns_curve(decimals):
    rng = np.random.default_rng(decimals)
    is_target = rng.random(3000) < 0.1
    scores = rng.normal(2.5 * is_target).round(decimals)
    false_accepts, hits, _ = roc_curve(is_target, scores)
    tradeoff = Tradeoff.of(scores, is_target)
    eer = brentq(lambda rate: 1 - rate - np.interp(rate, false_accepts, hits), 0, 1)
    assert tradeoff.equal_error_rate == pytest.approx(eer)
    assert tradeoff.min_dcf == pytest.approx(min(1 - hits + 9.9 * false_accepts))


@pytest.mark.parametrize(
    ("line", "speaker"),
    [
        ("ann   my clips/0.wav  TARGET ", "ann"),
        ("Ann Lee\tmy clips/0.wav\ttarget", "Ann Lee"),
        ('"Ann Lee" "my clips\\0.wav" target', "Ann Lee"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_is_read_as_people_type_and_save_it(line, speaker, encoding):
    file = Path("lists/trials")
    file.write_bytes(f"# Mine\r\n{line}\r\n\r\nann ../1.wav nontarget".encode(encoding))
    first, _ = evaluation.read_trials(file, {"ann", "Ann Lee"})
    assert (first.speaker, first.path, first.is_target) == (
        speaker,
        Path("lists/my clips/0.wav"),
        True,
    )


def test_a_listed_path_is_found_however_its_accents_are_encoded():
    Path("é.wav").touch()
    Path("list").write_bytes("e\u0301.wav".encode())
    assert evaluation.read_background(Path("list"))[0].samefile("é.wav")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lists nothing"),
        ("john my clips/0.wav", "line 1: expected `speaker path target|nontarget`"),
        ("\njohn absent.wav target", "line 2: there is no file 'absent.wav'"),
        ("ann my clips/0.wav target", "line 1: 'ann' is not enrolled"),
        ("john my clips/0.wav target", "both target and nontarget"),
    ],
)
def test_a_faulty_list_is_refused_with_its_line(text, words):
    Path("lists/trials").write_text(text)
    result = verify(EVALUATE)
    assert (result.exit_code, words in result.stderr) == (1, True)
