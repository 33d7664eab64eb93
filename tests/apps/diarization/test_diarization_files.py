"""Whole files, as people have them, through the diarizer."""

import itertools
import struct
import sys

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import pycasp
from pycasp import PyCASPWarning, Turn
from pycasp_apps.diarization import der, diarize
from speech_support import RATE, dialogue, opening, speakers_of, voices
from support import DEMO, command, encode, invoke, python


@pytest.fixture(scope="module")
def talk(conversation):
    """A dialogue's samples, and what the diarizer makes of them."""
    samples, _ = dialogue(conversation, ["john", "cori"], turn_seconds=5, pause=0.3)
    samples = samples[: 6 * int(5.3 * RATE)]
    turns = diarize(samples, rate=RATE, method="hmm")
    assert len(speakers_of(turns)) == 2
    return samples, turns


@pytest.fixture(scope="module")
def wav(conversation, tmp_path_factory):
    """Long enough to be shared between threads, and quicker to decode than the demo's Opus."""
    path = tmp_path_factory.mktemp("wav") / "conversation.wav"
    soundfile.write(path, opening(conversation, 6)[0], RATE)
    return path


def changes(turns):
    """Of who has the floor, which a turn inside another's does not take.

    Each is in the middle of any pause, whose ends move when a band loses a fricative.
    """
    floor = [t for t in turns if not any(u.start < t.start and t.end < u.end for u in turns)]
    pairs = itertools.pairwise(floor)
    return [(before.end + now.start) / 2 for before, now in pairs if now.speaker != before.speaker]


def assert_same_changes(found, expected):
    assert speakers_of(found) == speakers_of(expected)
    assert changes(found) == pytest.approx(changes(expected), abs=0.5)


@pytest.mark.parametrize(
    ("rate", "subtype"), [(8000, "PCM_16"), (8000, "ULAW"), (44100, "PCM_24"), (48000, "FLOAT")]
)
def test_any_rate_gives_the_same_changes(tmp_path, talk, rate, subtype, method):
    soundfile.write(tmp_path / "a.wav", resample_poly(talk[0], rate, RATE), rate, subtype)
    assert_same_changes(diarize(tmp_path / "a.wav", method=method), talk[1])


def test_a_video_gives_the_same_changes(tmp_path, talk):
    assert_same_changes(
        diarize(encode(tmp_path / "a.mp4", talk[0], RATE, "aac", picture=True), method="hmm"),
        talk[1],
    )


@pytest.mark.parametrize("layout", ["opposed", "right only", "centre of six", "one each"])
def test_any_arrangement_of_channels_gives_the_same_changes(tmp_path, talk, layout):
    samples, turns = talk
    is_first = np.arange(len(samples)) // int(5.3 * RATE) % 2 == 0
    gains = {
        "opposed": [1, -1],
        "right only": [0, 1],
        "centre of six": [0, 0, 1, 0, 0, 0],
        "one each": np.column_stack([is_first, ~is_first]),
    }[layout]
    soundfile.write(tmp_path / "a.wav", samples[:, None] * gains, RATE)
    assert_same_changes(diarize(tmp_path / "a.wav", method="hmm"), turns)


def test_two_minutes_of_one_voice_with_pauses_and_a_change_of_level_are_one_speaker(
    conversation, method
):
    speech, rng = voices(conversation, "john"), np.random.default_rng(0)
    pieces = [
        np.pad(piece, (0, rng.integers(RATE, 16 * RATE))) for piece in np.array_split(speech, 10)
    ]
    samples = np.concatenate([*pieces[:5], *(piece / 4 for piece in pieces[5:])])
    samples += rng.normal(0, 1e-4, len(samples))
    first, again = (diarize(samples, rate=RATE, method=method) for _ in range(2))
    assert speakers_of(first) == ["speaker_1"]
    assert again == first


@pytest.mark.slow
def test_four_hours_take_under_2_gb_and_keep_their_labels(tmp_path, talk):
    samples, turns = talk
    length, n_copies = len(samples) / RATE, 4 * 3600 * RATE // len(samples) + 1
    half = resample_poly(samples, 1, 2)
    with soundfile.SoundFile(tmp_path / "long.wav", "w", RATE // 2, 1, "ULAW") as file:
        for _ in range(n_copies):
            file.write(half)
    script = (
        "import resource, pycasp; from pycasp_apps.diarization import diarize\n"
        "pycasp.write_rttm('long.rttm', {'long': diarize('long.wav', method='hmm')})\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    unit = 1 if sys.platform == "darwin" else 1024
    assert int(python("-c", script, cwd=tmp_path).stdout) * unit < 2e9
    ends = [0, (n_copies - 1) * length]
    reference = [Turn(start + t, end + t, who) for t in ends for start, end, who in turns]
    found = pycasp.read_rttm(tmp_path / "long.rttm")["long"]
    assert der(reference, found, regions=[(t, t + length) for t in ends]).rate < 0.05


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_a_file_cut_short_gives_the_turns_that_it_holds(tmp_path, talk, kind, method):
    soundfile.write(path := tmp_path / "cut", talk[0], RATE, format=kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.warns(PyCASPWarning, match="cut is damaged"):
        turns = diarize(path, method=method)
    assert der(talk[1], turns, regions=[(0, turns[-1].end)]).rate < 0.02
    assert 0.5 < turns[-1].end / talk[1][-1].end < 0.7


def test_samples_that_are_not_finite_are_repaired(tmp_path, talk, method):
    samples = talk[0].copy()
    samples[[50_000, 90_000]] = np.nan, np.inf
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    with pytest.warns(PyCASPWarning, match="a.wav is damaged"):
        assert_same_changes(diarize(tmp_path / "a.wav", method=method), talk[1])


def test_it_needs_no_home_and_no_network(wav, tmp_path):
    script = (
        "import socket, sys\n"
        "def refuse(*arguments, **options): raise AssertionError('a socket was made')\n"
        "socket.socket.__init__ = refuse\n"
        "from pycasp_apps.cli import main; main(['diarize', sys.argv[1]])"
    )
    unset = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_OFFLINE"])
    result = python("-c", script, wav, HOME=tmp_path, HF_ENDPOINT="http://127.0.0.1", **unset)
    assert result.stderr.startswith("Warning: Using the hmm method")
    assert (result.returncode, result.stdout) == (
        0,
        pycasp.format_rttm({"conversation": diarize(wav, method="hmm")}),
    )


def test_the_thread_count_changes_nothing(wav, method):
    one, three = (command("diarize", wav, "--method", method, OMP_NUM_THREADS=n) for n in (1, 3))
    assert one.stdout == three.stdout != ""


def write_htk(path, frames, hop_seconds):
    header = struct.pack(">iihh", len(frames), round(hop_seconds * 1e7), 4 * frames.shape[1], 6)
    path.write_bytes(header + frames.astype(">f4").tobytes())


@pytest.mark.parametrize("method", ["hmm", "thesis"])
@pytest.mark.parametrize("hop", [0.005, 0.01, 0.016])
def test_an_htk_file_keeps_its_own_clock(tmp_path, conversation, hop, method):
    samples, reference = opening(conversation, 6)
    write_htk(tmp_path / "a.mfc", pycasp.mfcc(samples, RATE, hop_seconds=hop), hop)
    turns = diarize(tmp_path / "a.mfc", speech=reference, method=method, speakers=3)
    assert der(reference, turns).rate < 0.02


def test_the_command_takes_npy_features_with_a_constant_column_and_given_speech(
    tmp_path, conversation
):
    frames = pycasp.mfcc(conversation[0], RATE)[:, :18]
    np.save(path := tmp_path / "conversation.npy", np.pad(frames, [(0, 0), (1, 0)]).astype(float))
    result = invoke("diarize", path, "--speech", DEMO.with_suffix(".rttm"), "-o", tmp_path)
    assert (result.exit_code, result.stderr) == (0, "")
    turns = pycasp.read_rttm(tmp_path / "conversation.rttm")["conversation"]
    assert der(conversation[1], turns).rate < 0.02


@pytest.mark.parametrize("n_frames", [0, 1, 120])
def test_features_alone_are_all_taken_for_speech_with_a_warning(tmp_path, n_frames):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(n_frames, 19)))
    with pytest.warns(PyCASPWarning, match="--speech"):
        turns = diarize(tmp_path / "a.npy")
    assert sum(end - start for start, end, _ in turns) == pytest.approx(n_frames / 100)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.array([[0.0], [np.inf]]), {}, "Frame 1 has a value"),
        (np.zeros((19, 5000)), {}, "transpose it"),
        (np.zeros((500, 13)), {"dim": 19}, "only 13 features"),
        (np.zeros((500, 13)), {"method": "neural"}, "needs audio"),
    ],
)
def test_unusable_features_are_refused(tmp_path, frames, options, message):
    np.save(tmp_path / "a.npy", frames)
    with pytest.raises(ValueError, match=message):
        diarize(tmp_path / "a.npy", **options)


def test_progress_shows_the_reading_and_each_step(wav, capsys):
    diarize(wav, progress=True, method="hmm")
    shown = capsys.readouterr()
    assert shown.out == ""
    assert all(step in shown.err for step in ("reading", "merging", "placing the changes"))
