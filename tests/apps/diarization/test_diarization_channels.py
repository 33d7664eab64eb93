"""Recordings with a channel, a track or a file for each person."""

import io
import os
import threading

import numpy as np
import pytest
import soundfile
from scipy import signal

import pycasp
from pycasp import PyCASPWarning, Turn
from pycasp.io import audio
from pycasp_apps.diarization import der, diarize
from pycasp_apps.diarization.diarizer import keeping_sound
from pycasp_apps.speech.microphones import Microphone, chosen, mix, read, separate
from pycasp_apps.verification import Speakers
from pycasp_apps.verification.verifier import Verifier
from speech_support import RATE, labelled, leaked, opening, speakers_of, stems, write_tracks
from support import invoke
from verification_support import store_with_john

SECONDS = 54  # The demo's first six turns end here.


@pytest.fixture(scope="module")
def talk(conversation):
    """Each of three speakers' samples alone, and their turns. They have one each."""
    samples, turns = opening(conversation, 3)
    return stems((samples, turns)), turns


@pytest.fixture(scope="module")
def long_talk(conversation):
    """The same, with two turns each."""
    return [stem[: SECONDS * RATE] for stem in stems(conversation)], conversation[1][:6]


@pytest.fixture(scope="module")
def hiss():
    return np.float32(np.random.default_rng(0).normal(0, 2e-4, 140 * RATE))


@pytest.fixture
def write(tmp_path, hiss):
    def write(*channels, name="talk.wav", rate=RATE):
        samples = np.transpose(channels)
        samples = samples + hiss[: samples.size].reshape(samples.shape)
        soundfile.write(tmp_path / name, samples, rate, "FLOAT")
        return tmp_path / name

    return write


def assert_right(turns, reference, most=0.02):
    assert len(speakers_of(turns)) == len(speakers_of(reference))
    assert der(reference, turns).rate <= most


def test_one_voice_on_two_channels_at_once_is_two_people_who_overlap(talk, write, method):
    """No mono method could tell these apart."""
    (a, _, _), reference = talk
    own = [turn for turn in reference if turn.speaker == "ljspeech"]
    later = [Turn(start + 6, end + 6, "other") for start, end, _ in own]
    assert_right(diarize(write(a, np.roll(a, 6 * RATE)), method=method), own + later)


@pytest.mark.parametrize(("decibels", "delay"), [(-10, 0.004), (-25, 0.004), (-15, 0.25)])
def test_crosstalk_at_any_gain_and_two_people_on_one_channel(
    long_talk, write, method, decibels, delay
):
    (a, b, c), reference = long_talk
    path = write(a + b + leaked(c, decibels, delay), (c + leaked(a + b, decibels, delay)) / 8)
    assert len(separate([path]).microphones) == 2
    assert_right(diarize(path, method=method), reference)


def test_someone_between_two_microphones_is_one_person(talk, write, method):
    (a, b, c), reference = talk
    path = write(a + leaked(b, -15) + 0.6 * c, b + leaked(a, -15) + 0.6 * c)
    assert_right(diarize(path, method=method), reference, 0.03)  # A gap of 0.7 s may split a turn.


def test_people_who_swap_channels_keep_their_labels(long_talk, write, method):
    (a, b, c), reference = long_talk
    is_early = np.arange(len(a)) < 29 * RATE
    path = write(np.where(is_early, a, b + c), np.where(is_early, b + c, a))
    assert_right(diarize(path, method=method), reference)


@pytest.mark.parametrize(
    "gains",
    [
        [(1, 1, 1), (1, 1, 1)],
        [(1, 1, 1), (-0.2, -0.2, -0.2)],
        [(1, 0.5, 0.8), (0.5, 1, 0.8)],
        [(1, 1, 1), (0, 0, 0)],
    ],
    ids=["dual mono", "inverted", "panned", "one side"],
)
def test_ordinary_stereo_gives_what_its_mix_gives(talk, write, gains):
    path = write(*(np.array(gains) @ talk[0]))
    mixed = diarize(pycasp.load_audio(path), rate=RATE, method="hmm")
    assert diarize(path, method="hmm") == mixed


@pytest.fixture
def decodings(monkeypatch):
    """An entry for each time that a file is decoded."""
    calls, real = [], audio._decoded_audio
    monkeypatch.setattr(audio, "_decoded_audio", lambda *given: calls.append(1) or real(*given))
    return calls


@pytest.mark.parametrize("kind", ["mono", "stereo", "a channel each"])
def test_a_recording_is_decoded_once_even_to_name_its_speakers(
    talk, write, method, decodings, kind, monkeypatch
):
    (a, b, c), reference = talk
    path = write(*{"mono": [a + b + c], "stereo": [a + b + c] * 2}.get(kind, [a + c, b]))
    given = []
    monkeypatch.setattr(Verifier, "name_turns", lambda _, x, turns, *__: given.append(x) or turns)
    turns = diarize(path, known=Verifier(None, {}, None), method=method)
    assert_right(turns, reference)
    assert len(decodings) == 1
    np.testing.assert_allclose(given[0], pycasp.load_audio(path), atol=1e-6)


@pytest.mark.parametrize("then", ["apart", "alike"])
def test_channels_are_judged_by_the_whole_recording_and_not_by_its_opening(
    talk, write, method, then
):
    """A jingle on both channels, or a noise on one, may come first."""
    (a, b, c), reference = talk
    noise = np.random.default_rng(1).normal(0, 0.002, 30 * RATE) * (
        np.arange(30 * RATE) // RATE % 2
    )
    first, rest = (
        ([noise] * 2, [a + c, b]) if then == "apart" else ([noise, 0 * noise], [a + b + c] * 2)
    )
    turns = diarize(write(*np.hstack([first, rest])), method=method)
    assert len(turns.microphones) == (2 if then == "apart" else 0)
    assert_right(turns, [Turn(start + 30, end + 30, who) for start, end, who in reference])


def test_channels_can_be_chosen_mixed_or_kept_apart(talk, write):
    (a, b, _), reference = talk
    assert_right(diarize(path := write(a, b), method="hmm", channels=2), reference[1::3])
    mixed = diarize(pycasp.load_audio(path), rate=RATE, method="hmm")
    assert diarize(path, method="hmm", channels="mix") == mixed != diarize(path, method="hmm")
    path = write(a + 0.6 * b, b + 0.6 * a)
    assert (separate([path]), len(separate([path], force=True).microphones)) == (None, 2)
    turns = diarize(path, method="hmm", channels="separate")
    assert_right(turns, [turn for turn in reference if turn.speaker != "cori"], 0.05)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_count_holds_for_all_the_channels_together(talk, write, count):
    (a, b, c), _ = talk
    assert len(speakers_of(diarize(write(a + b, c), method="hmm", speakers=count))) == count


def test_given_speech_is_covered_exactly(long_talk, write):
    (a, b, c), reference = long_talk
    turns = diarize(write(a + b, c), method="hmm", speech=[(0, 30)])
    assert sum(end - start for start, end, _ in turns) == pytest.approx(30, abs=0.03)
    assert der(reference, turns, regions=[(0, 30)]).confusion == 0


def test_a_track_for_each_person(talk, tmp_path, method):
    path = write_tracks(tmp_path / "talk.mkv", *talk[0])
    assert_right(diarize(path, method=method), talk[1])
    assert_right(diarize(path, method=method, track=3), talk[1][2::3])


def test_speech_is_found_when_the_main_track_has_none(talk, tmp_path):
    path = write_tracks(tmp_path / "talk.mkv", 0 * talk[0][0], sum(talk[0]))
    assert_right(diarize(path, method="hmm"), talk[1])


@pytest.mark.parametrize("kind", ["dub", "marked", "copy"])
def test_a_dubbed_track_is_not_a_second_person(talk, tmp_path, kind):
    mixed = sum(talk[0])
    tracks = {
        "dub": (mixed, np.roll(mixed, 10 * RATE)),
        "marked": (talk[0][0], talk[0][1]),
        "copy": (mixed / 2, mixed),
    }[kind]
    path = write_tracks(tmp_path / "t.mkv", *tracks, languages=["eng", "fra"] * (kind == "marked"))
    with pytest.warns(PyCASPWarning, match="only track 1 is used.*--track"):
        turns = diarize(path, method="hmm")
    assert turns == diarize(path, method="hmm", track=1)


def test_a_dub_or_an_empty_track_beside_two_people_s_tracks_is_left_out(talk, tmp_path):
    (a, b, c), reference = talk
    path = write_tracks(tmp_path / "talk.mkv", a + b, c, np.roll(a + b, RATE), a[:0])
    assert_right(diarize(path, method="hmm"), reference)


def test_a_file_for_each_microphone_at_any_rate_and_length(talk, write, tmp_path):
    (a, b, c), reference = talk
    files = [
        write((a + leaked(b + c, -15))[: 20 * RATE], name="host.wav"),
        write(*[np.repeat(b + leaked(a + c, -15), 2)] * 2, name="guest.wav", rate=2 * RATE),
        write(c + leaked(a + b, -15), name="other.wav"),
    ]
    result = invoke("diarize", "--together", *files, "--method", "hmm")
    ((id, turns),) = pycasp.read_rttm(io.StringIO(result.stdout)).items()
    assert (id, result.stderr) == ("host", "")
    assert_right(turns, reference)


def late(samples, seconds):
    """As a recorder has them that was started so much earlier. The length stays the same."""
    n = round(seconds * RATE)
    return np.pad(samples, (max(n, 0), max(-n, 0)))[max(-n, 0) :][: len(samples)]


def lag_seconds(samples, original):
    return (signal.correlate(samples, original, method="fft").argmax() - len(original) + 1) / RATE


@pytest.fixture(scope="module")
def brief(talk):
    """Three seconds of each speaker alone, with 1.2 s of silence at either end."""
    speech = [stem[int(turn.start * RATE) :][: 3 * RATE] for stem, turn in zip(*talk, strict=True)]
    return np.pad(np.kron(np.eye(3), np.ones(3 * RATE)) * np.hstack(speech), [(0,), (19200,)])


@pytest.mark.parametrize(("kind", "seconds"), [("files", -1), ("files", 0.4), ("channels", -0.7)])
def test_tracks_that_are_out_of_step_give_the_times_of_the_first(talk, write, kind, seconds):
    (a, b, c), reference = talk
    tracks = a + c + leaked(b, -12), late(b + leaked(a + c, -12), seconds) / 4
    files = [write(x, name=f"{n}.wav") for n, x in enumerate(tracks)]
    assert_right(diarize(files if kind == "files" else write(*tracks), method="hmm"), reference)


@pytest.mark.parametrize(
    ("kind", "there", "back", "moved"),
    [
        ("channels", 0.3, -0.3, -0.3),  # An offset shows in both directions.
        ("channels", -0.3, None, 0.3),  # No echo comes before its source.
        ("channels", 0.3, None, 0),  # A telephone line has an echo.
        ("channels", 0.9, None, -0.9),  # That is too late for an echo.
        ("channels", None, None, 0),
        ("files", 0.3, None, -0.3),
        ("files", 0.7, -0.3, -0.5),  # Each also hears the other 0.2 s late.
        ("files", None, None, 0),
    ],
)
def test_the_delays_of_the_leakage_tell_an_offset_from_an_echo(
    brief, write, kind, there, back, moved
):
    a, b, _ = brief
    first = a if back is None else a + late(leaked(b, -15), back)
    second = b if there is None else b + late(leaked(a, -15), there)
    if kind == "files":
        files = [write(first, name="first.wav"), write(second)]
        samples = read(files, chosen(files, None, None))
    else:
        samples = read([write(first, second)], [Microphone(0, 1, 1), Microphone(0, 1, 2)])
    assert lag_seconds(samples[0], first) == 0
    assert lag_seconds(samples[1], second) == pytest.approx(moved, abs=0.011)  # One frame.


def test_a_microphone_is_aligned_through_another_even_if_the_first_is_not_wanted(brief, write):
    a, b, c = brief
    tracks = a, late(b + leaked(a + c, -15), 0.8), late(c, -0.2)
    files = [write(x, name=f"{n}.wav") for n, x in enumerate(tracks)]
    samples = read(files, chosen(files, None, None)[1:])
    lags = [lag_seconds(*pair) for pair in zip(samples, (b, c), strict=True)]
    assert lags == pytest.approx([0, 0], abs=0.011)  # One frame.


def test_the_same_sound_out_of_step_is_mixed_without_an_echo(brief, write):
    sound = brief.sum(axis=0)
    files = [write(sound, name="first.wav"), write(late(sound, 0.5))]
    mixes = [np.concatenate(list(mix(files, None, None, False)))]
    for source in (files, write(sound, late(sound, -0.5), name="stereo.wav")):
        with keeping_sound() as kept:
            diarize(source, method="hmm", speakers=1)
        mixes.append(kept.samples())
    np.testing.assert_allclose(mixes, [sound] * 3, atol=2e-3)  # The files have hiss.


@pytest.fixture(scope="module")
def unrelated(conversation):
    """Two stretches of talk that have no sound in common."""
    half = len(conversation[0]) // 2
    return conversation[0][:half], conversation[0][half : 2 * half]


def test_unrelated_recordings_are_refused_unless_they_are_kept_apart(unrelated, write):
    files = [write(samples, name=f"{n}.wav") for n, samples in enumerate(unrelated)]
    with pytest.raises(ValueError, match=r"0\.wav and .*1\.wav are not microphones.*--together"):
        diarize(files, method="hmm")
    assert len(diarize(files, method="hmm", channels="separate", speakers=2).microphones) == 2


def test_an_unrelated_file_is_found_among_true_microphones(long_talk, conversation, write):
    (a, b, c), _ = long_talk
    stray = conversation[0][SECONDS * RATE :]
    files = [write(x, name=f"{n}.wav") for n, x in enumerate([a + b, c, stray])]
    with pytest.raises(ValueError, match=r"0\.wav and .*2\.wav are not microphones"):
        diarize(files, method="hmm")


def test_recordings_too_short_to_be_sure_of_get_a_warning(unrelated, write):
    files = write(unrelated[0], name="long.wav"), write(unrelated[1][: 15 * RATE])
    with pytest.warns(PyCASPWarning, match="may not be microphones"):
        assert diarize(files, method="hmm", speakers=1)


@pytest.mark.parametrize(
    "kind", ["no crosstalk", "one room", "leaves early", "hardly speaks", "faint television"]
)
def test_true_microphones_are_not_refused_even_a_second_out_of_step(
    talk, conversation, write, kind
):
    (a, b, c), _ = talk
    word = c * (np.arange(len(c)) < np.flatnonzero(c)[0] + 2 * RATE)
    television = np.resize(conversation[0][SECONDS * RATE :], len(c)) / 30
    host, guest = {
        "no crosstalk": lambda: (a + b, c),
        "one room": lambda: (a + b + c, leaked(a + b + c, -3)),
        "leaves early": lambda: (a + c + leaked(b, -10), (b + leaked(a + c, -10))[: 22 * RATE]),
        "hardly speaks": lambda: (a + b + c - word, word + np.roll(word, 12 * RATE)),
        "faint television": lambda: (a + b + c - word, word + television),
    }[kind]()
    assert diarize([write(host, name="host.wav"), write(guest[RATE:])], method="hmm", speakers=1)


def test_resume_notices_a_change_in_any_of_the_files(talk, write, tmp_path):
    (a, b, c), _ = talk
    files = write(a, name="host.wav"), write(b, name="guest.wav")
    arguments = "diarize", "--together", *files, "--method", "hmm", "-o", tmp_path, "--resume"
    invoke(*arguments)
    assert "Skipping 1 of 1" in invoke(*arguments).stderr
    write(c, name="guest.wav")
    assert "Skipping" not in invoke(*arguments).stderr


def test_a_pipe_is_read_once_and_damage_is_told_once(talk, write, tmp_path):
    (a, b, c), reference = talk
    content = write(a + b, c).read_bytes()[:-4000]
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    with pytest.warns(PyCASPWarning, match="pipe is damaged") as caught:
        assert_right(diarize(pipe, method="hmm"), reference)
    assert len(caught) == 1


@pytest.mark.models
def test_an_enrolled_person_is_named_on_any_track(long_talk, networks, tmp_path, tmp_path_factory):
    speakers = Speakers(store_with_john(tmp_path_factory))
    path = write_tracks(tmp_path / "talk.mkv", *long_talk[0])
    named = speakers.name_turns(path, diarize(path))
    assert speakers_of(named) == ["unknown_1", "John", "unknown_2"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"channels": 3}, "has no channel 3. It has 2"),
        ({"track": 2}, "has no sound track 2. It has 1"),
        ({"channels": "left"}, "channels must be"),
        ({"track": 0}, "track must be"),
    ],
)
def test_a_channel_or_a_track_that_is_not_there_is_refused(write, options, cause):
    with pytest.raises(ValueError, match=cause):
        diarize(write(*np.zeros((2, RATE))), method="hmm", **options)


@pytest.mark.parametrize("n_samples", [0, 5, 3000, RATE])
def test_a_moment_of_stereo_has_no_turns(write, n_samples):
    clicks = np.zeros((2, n_samples))
    clicks[0, : n_samples // 4], clicks[1, n_samples // 2 :: 2] = np.arange(n_samples // 4) % 2, 1
    assert diarize(write(*clicks), method="hmm", channels="separate") == []


def test_real_calls_and_tracks_meet_the_target(data, method):
    calls = labelled(sorted(data.glob("speech/real/call_*.opus")))
    cases = [(data / "speech/two_channels" / file.name, turns) for file, turns, _ in calls]
    cases += [each[:2] for each in labelled([data.parent / "cases/diarization/track_each.mkv"])]
    assert len(cases) == 4
    for file, reference in cases:
        assert_right(diarize(file, method=method), reference, 0.03)


def test_a_microphone_that_hears_the_system_sound_early_adds_no_speaker(data, method):
    ((file, reference, _),) = labelled([data.parent / "cases/voices/echo_first_mic.opus"])
    turns = diarize([file, file.with_name("echo_first_system.opus")], method=method)
    assert_right(turns, reference, 0.07)  # The reference counts pauses within a turn as speech.
    assert der(reference, turns).confusion == 0
