"""What developers bring: arrays of any layout, callbacks, a speaker store, and Kaldi's lists."""

import json

import numpy as np
import pytest
import soundfile

import pycasp
from pycasp import Turn
from pycasp.io import TurnFile
from pycasp_apps.diarization import der, diarize
from pycasp_apps.speech import detect
from speech_support import RATE, opening, speakers_of, stems
from support import DEMO, invoke
from verification_support import store_with_john


@pytest.fixture(scope="module")
def short(conversation):
    return opening(conversation, 3)


def hmm(source, **options):
    return diarize(source, method="hmm", **options)


def test_one_channel_may_lie_along_either_axis(short):
    samples = short[0]
    assert (
        hmm(samples[None], rate=RATE) == hmm(samples[:, None], rate=RATE) == hmm(samples, rate=RATE)
    )


def test_the_channels_of_an_array_are_treated_as_a_file_s(short, tmp_path):
    channels = np.int16(32000 * np.array(stems(short)))
    soundfile.write(tmp_path / "a.wav", channels.T, RATE)
    expected = hmm(tmp_path / "a.wav")
    assert len(speakers_of(expected)) == 3
    for array in channels, channels.T:
        assert der(expected, hmm(array, rate=RATE), collar=0).rate < 0.005
    assert len(speakers_of(hmm(channels, rate=RATE, channels=2))) == 1
    with pytest.raises(ValueError, match="need their rate"):
        hmm(channels)
    with pytest.raises(ValueError, match=r"shape \(500, 39\) is not samples"):
        hmm(np.ones((500, 39)), rate=RATE)


@pytest.mark.parametrize("is_file", [True, False])
def test_a_function_given_as_progress_is_called_and_nothing_is_shown(
    conversation, method, is_file, capsys
):
    calls, source = [], {"source": DEMO} if is_file else {"source": conversation[0], "rate": RATE}
    turns = diarize(**source, method=method, progress=lambda *call: calls.append(call))
    reading = [done for step, done in calls if step == "reading"]
    assert (reading == sorted(reading), 0 < reading[0] < reading[-1] == 1) == (True, True)
    assert calls[-1][0] == "placing the changes"
    assert (turns, capsys.readouterr().err) == (diarize(**source, method=method), "")


@pytest.mark.models
@pytest.mark.usefixtures("networks")
def test_known_speakers_are_named_in_a_file_in_samples_and_in_workers(
    short, tmp_path_factory, tmp_path
):
    store = store_with_john(tmp_path_factory)
    soundfile.write(tmp_path / "a.wav", short[0], RATE, "FLOAT")
    turns = hmm(tmp_path / "a.wav", known=store)
    assert sorted(speakers_of(turns)) == ["John", "unknown_1", "unknown_2"]
    assert hmm(short[0], rate=RATE, known=store) == turns
    assert pycasp.map(diarize, [tmp_path / "a.wav"], runner="local", method="hmm", known=store) == [
        turns
    ]
    with pytest.raises(ValueError, match="path of a speaker store"):
        hmm(tmp_path / "a.wav", known=["John"])


def test_detect_finds_the_speech(conversation):
    found = detect(DEMO)
    assert found == detect(conversation[0], rate=RATE)
    truth = [turn._replace(speaker="") for turn in conversation[1]]
    assert der(truth, [Turn(*span, "") for span in found]).rate < 0.02
    assert detect(np.zeros(RATE), rate=RATE) == []


def test_json_lists_silent_and_failed_files_and_still_reads_as_turns(short, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(RATE), RATE)
    soundfile.write(tmp_path / "b.wav", short[0], RATE)
    (tmp_path / "c.wav").touch()
    printed = invoke("diarize", tmp_path, "--method", "hmm", "--format", "json").stdout
    *turns, silent, failed = json.loads(printed)
    assert silent == {"path": str(tmp_path / "a.wav"), "id": "a", "status": "no speech"}
    assert (failed["id"], failed["status"], "is empty" in failed["error"]) == ("c", "failed", True)
    file = TurnFile(printed.encode(), tmp_path / "all.json")
    assert {id: len(own) for id, own in file.recordings.items()} == {"a": 0, "b": len(turns)}
    corrected = file.with_turns("b", file.recordings["b"][1:], tmp_path / "b.wav")
    assert json.loads(corrected) == [*turns[1:], silent, failed]


@pytest.fixture
def kaldi(short, tmp_path, monkeypatch):
    """A data directory. As in Kaldi's recipes, its paths start from the current folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    soundfile.write("my talk.wav", short[0], RATE)
    (tmp_path / "data/wav.scp").write_text("rec.1 my talk.wav\n\n../rec2\tmy talk.wav\n")
    (tmp_path / "data/segments").write_text("u1 rec.1 1.0 9.0\nu2 rec.1 21 -1\n")
    return tmp_path / "data"


def test_wav_scp_gives_the_ids_and_the_results_names(kaldi):
    invoke("diarize", "data/wav.scp", "-o", "out", "--method", "hmm")
    found = {file.name: [*pycasp.read_turns(file)] for file in kaldi.parent.rglob("*.rttm")}
    assert found == {"rec.1.rttm": ["rec.1"], "_._rec2.rttm": ["../rec2"]}


def test_segments_gives_the_recordings_and_their_speech(kaldi, short):
    printed = invoke("diarize", "data/segments", "--method", "hmm", "--format", "json").stdout
    rows = [(row["id"], row["start"], row["end"]) for row in json.loads(printed)]
    end = pytest.approx(len(short[0]) / RATE, abs=0.05)
    assert rows == [("rec.1", 1, 9), ("rec.1", 21, end)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a touch ran |", "line 1 is a command"),
        ("a touch ran|  ", "line 1 is a command"),
        ("a my talk.wav\na my talk.wav", "the id a has come before"),
        ("", "no recordings"),
    ],
)
def test_a_command_in_wav_scp_is_refused_and_never_run(kaldi, line, message):
    (kaldi / "wav.scp").write_text(line)
    result = invoke("diarize", "--files-from", "data/wav.scp", "--method", "hmm")
    assert (result.exit_code > 0, message in result.stderr, result.stdout) == (True, True, "")
    assert not (kaldi.parent / "ran").exists()


@pytest.mark.parametrize("write", [pycasp.write_turns, pycasp.write_rttm])
def test_writing_a_bare_list_says_that_it_needs_an_id(write, tmp_path):
    with pytest.raises(ValueError, match=r'Give them an id, as in \{"talk": turns\}'):
        write(tmp_path / "a.rttm", [Turn(0, 1, "a")])


@pytest.mark.parametrize("data", [[DEMO], [str(DEMO)], DEMO])
def test_training_on_paths_says_to_compute_features(data):
    with pytest.raises(ValueError, match=r"not a path such as .*pycasp\.mfcc"):
        pycasp.GMM(2, 19).train(data)
