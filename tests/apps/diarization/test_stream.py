"""Diarizing sound as it arrives."""

import functools
import io
import json
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import pycasp
from media_support import zeroed
from pycasp.io import stream_live
from pycasp_apps.diarization import Stream, der, diarize
from pycasp_apps.diarization.live import GMMClusterer
from speech_support import RATE, dialogue, labelled, opening, speakers_of
from support import DEMO
from verification_support import store_with_john


def streamed(samples, rate=RATE, length=1600, **options):
    """The turns, and the longest that any came after its end."""
    stream, turns, delay = Stream(rate, **options), [], 0
    for start in range(0, len(samples), length):
        turns += (new := stream.feed(samples[start : start + length]))
        delay = max([delay, *((start + length) / rate - turn.end for turn in new)])
    turns += (new := stream.close())
    return turns, max([delay, *(len(samples) / rate - turn.end for turn in new)])


def test_turns_come_within_five_seconds_and_are_as_right_as_the_whole_file_s(conversation, method):
    samples, reference = opening(conversation, 4)
    turns, delay = streamed(samples, method=method)
    assert delay < 5
    assert speakers_of(turns) == ["speaker_1", "speaker_2", "speaker_3"]
    assert der(reference, turns).rate < 0.005


@pytest.mark.models
def test_changes_of_speaker_without_a_pause_are_placed_as_in_the_whole_file(conversation, networks):
    """Only the segmentation network shows them. Reading it at the wrong time costs 4 points."""
    samples, reference = dialogue(conversation, ["john", "cori"], turn_seconds=3.3, pause=0)
    live, whole = streamed(samples)[0], diarize(samples, rate=RATE)
    assert der(reference, live).rate <= der(reference, whole).rate + 0.01


@pytest.mark.models
@pytest.mark.parametrize(("name", "most"), [("ami_es2004a", 0.145), ("call_a", 0.123)])
def test_real_conversations_are_within_a_point_of_their_measured_error(data, networks, name, most):
    """They came to 13.5% and 11.3%. In the call, one of the two voices gets a second label."""
    ((file, reference, _),) = labelled([data / f"speech/real/{name}.opus"])
    assert der(reference, streamed(pycasp.load_audio(file))[0]).rate <= most


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_how_the_samples_are_divided_makes_no_difference(conversation, rate):
    samples = resample_poly(conversation[0][: 13 * RATE], rate, RATE)
    first, *others = (streamed(samples, rate, n, method="hmm")[0] for n in (333, 50_001, 10**7))
    assert others == [first, first]
    assert first[-1].end == pytest.approx(13, abs=0.05)


def test_there_are_no_more_speakers_than_were_allowed(conversation):
    turns, _ = streamed(opening(conversation, 3)[0], method="hmm", max_speakers=2)
    assert speakers_of(turns) == ["speaker_1", "speaker_2"]


def test_what_is_kept_does_not_grow(conversation, monkeypatch):
    monkeypatch.setattr(GMMClusterer, "max_pieces", 6)
    stream, sizes = Stream(method="hmm"), []
    for _ in range(2):
        stream.feed(conversation[0][: 28 * RATE])
        sizes.append(len(pickle.dumps(stream)))
    assert max(sizes) < 1.01 * sizes[0]


@pytest.mark.parametrize("n_samples", [0, 100, 2 * RATE + 320, 13 * RATE])
def test_silence_has_no_turns(method, n_samples):
    assert streamed(np.zeros(n_samples), method=method) == ([], 0)


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="whole recording"):
        Stream(method="thesis")
    with pytest.raises(ValueError, match="their rate"):
        Stream(16, method="hmm")
    stream = Stream(method="hmm")
    for samples, cause in ((np.zeros((9, 2)), "mono"), ([np.nan], "NaN"), (DEMO, "takes samples")):
        with pytest.raises(ValueError, match=cause):
            stream.feed(samples)
    assert stream.close() == stream.close() == []
    with pytest.raises(ValueError, match="closed"):
        stream.feed([0])


@pytest.mark.models
def test_an_enrolled_person_is_named_from_their_first_turn(
    conversation, networks, tmp_path_factory
):
    samples, reference = conversation
    turns, _ = streamed(samples[: 45 * RATE], known=store_with_john(tmp_path_factory))
    assert speakers_of(turns) == ["unknown_1", "John", "unknown_2"]
    assert der(reference[:5], turns).rate < 0.01


def piped(path, raw_rate):
    with path.open("rb") as file:
        return np.concatenate(list(stream_live(file.fileno(), RATE, raw_rate)))


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "AU", "MP3"])
def test_a_stream_s_own_rate_overrules_that_for_raw_samples(conversation, tmp_path, format):
    soundfile.write(path := tmp_path / "sound", conversation[0][: 3 * RATE], 24000, format=format)
    with pytest.warns(pycasp.PyCASPWarning, match="its rate is 24000 Hz, so --rate is ignored"):
        np.testing.assert_array_equal(piped(path, 8000), piped(path, None))
    np.testing.assert_array_equal(piped(path, 24000), piped(path, None))


def test_raw_samples_that_begin_like_an_mp3_are_still_raw(conversation, tmp_path):
    samples = np.int16(conversation[0][: 3 * RATE] * 32767)
    samples[:2] = np.frombuffer(b"\xff\xfb\x90\x00", np.int16)
    samples.tofile(tmp_path / "sound")
    np.testing.assert_array_equal(piped(tmp_path / "sound", RATE), samples / 32768)


def test_a_hole_in_a_stream_says_from_when_times_may_be_early(conversation, tmp_path):
    path = tmp_path / "sound.mp3"
    soundfile.write(
        path, conversation[0][: 8 * RATE], RATE, bitrate_mode="CONSTANT", compression_level=0.5
    )
    with pytest.warns(pycasp.PyCASPWarning, match=r"times from (3\.9|4\.0)\d s on may be early"):
        piped(zeroed(path, 0.5, 0.601), None)


def live(*options):
    command = [sys.executable, "-m", "pycasp_apps", "diarize", "--live", "-", "--method", "hmm"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # Under nohup the command would inherit an ignored SIGHUP, and the test would wait for ever.
    hang_up = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    return subprocess.Popen([*command, *options], **pipes, preexec_fn=hang_up)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "signals"),
    [("RAW", [signal.SIGINT]), ("WAV", [signal.SIGTERM] * 2), ("MP3", [signal.SIGHUP])],
)
def test_the_command_prints_a_turn_while_the_pipe_is_open_and_the_rest_when_it_is_stopped(
    conversation, format, signals
):
    """The first turn ends at 9.2 s, and the sound stops 5 s later."""
    samples = conversation[0][: int(14.2 * RATE)]
    soundfile.write(
        sound := io.BytesIO(), samples, RATE, "PCM_16" * (format != "MP3") or None, format=format
    )
    with live("--format", "json", *["--rate", "16000"] * (format == "RAW")) as process:
        process.stdin.write(sound.getvalue())
        process.stdin.flush()
        first = json.loads(process.stdout.readline())
        for number in signals:
            process.send_signal(number)
        rest = [json.loads(line) for line in process.stdout]
        assert (process.wait(), process.stderr.read()) == (0, b"")
    assert (first["speaker"], first["end"]) == ("speaker_1", pytest.approx(9.2, abs=0.2))
    assert rest[0]["start"] == pytest.approx(9.9, abs=0.2)


@pytest.mark.slow
def test_the_command_reads_to_the_end_of_a_stream_or_says_what_it_needs(conversation):
    samples, reference = opening(conversation, 4)
    soundfile.write(sound := io.BytesIO(), samples, RATE, format="OGG")
    output, errors = live().communicate(sound.getvalue())
    turns = pycasp.read_rttm(io.BytesIO(output))["live"]
    assert (errors, der(reference, turns).rate < 0.01) == (b"", True)
    process = live()
    assert b"--rate" in process.communicate(np.int16(conversation[0][:RATE] * 1e4).tobytes())[1]
    assert process.returncode == 1
