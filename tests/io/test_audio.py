import os
import threading

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

from pycasp import PyCASPWarning, load_audio, mfcc
from support import DEMO, encode


def beep(rate, seconds=3):
    """440 Hz at half of full scale, from 1 s to 2 s."""
    t = np.arange(seconds * rate) / rate
    return 0.5 * np.sin(2 * np.pi * 440 * t) * ((t >= 1) & (t < 2))


def assert_is_beep(samples, rate=16000, start=1.0, slack=0.002):
    assert samples.dtype == np.float32
    sounding = np.flatnonzero(np.abs(samples) > 0.25)
    assert_allclose(sounding[[0, -1]] / rate, [start, start + 1], atol=slack)
    assert samples[sounding[0] : sounding[-1]].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 96000])
@pytest.mark.parametrize(
    ("kind", "subtype", "endian"),
    [
        ("WAV", "PCM_16", "FILE"),
        ("WAV", "PCM_24", "BIG"),
        ("WAV", "PCM_U8", "FILE"),
        ("WAV", "ULAW", "FILE"),
        ("RF64", "DOUBLE", "FILE"),
        ("AIFF", "PCM_16", "FILE"),
        ("NIST", "PCM_16", "FILE"),
        ("FLAC", "PCM_24", "FILE"),
        ("OGG", "VORBIS", "FILE"),
    ],
)
def test_any_rate_and_format_gives_the_same_sound_whatever_its_name(
    tmp_path, rate, kind, subtype, endian
):
    path = tmp_path / "misnamed.raw"
    soundfile.write(path, beep(rate), rate, subtype, endian, kind)
    samples = load_audio(path)
    assert_is_beep(samples)
    # FFmpeg ends a short Vorbis stream at a whole block.
    assert abs(len(samples) - 48000) <= (512 if kind == "OGG" else 0)


@pytest.mark.parametrize(
    ("name", "codec", "picture"),
    [
        ("a.mp3", "libmp3lame", False),
        ("a.m4a", "aac", False),
        ("a.opus", "libopus", False),
        ("a.mp4", "aac", True),
        ("a.mkv", "flac", True),
        ("a.avi", "pcm_s16le", True),
    ],
)
def test_compressed_and_video_files_keep_their_times(tmp_path, name, codec, picture):
    path = encode(tmp_path / name, [beep(48000)] * 2, 48000, codec, picture=picture)
    assert_is_beep(load_audio(path, 22050), 22050, slack=0.005)  # Codecs smear an edge.


def test_sound_that_starts_after_the_picture_keeps_the_picture_s_times(tmp_path):
    path = encode(tmp_path / "late.mkv", beep(16000), 16000, "flac", picture=True, delay=2)
    assert_is_beep(load_audio(path), start=3)


def test_the_rate_may_change_within_a_file(tmp_path):
    first = encode(tmp_path / "a.aac", np.zeros(2 * 44100), 44100, "aac").read_bytes()
    second = encode(tmp_path / "b.aac", [beep(22050)] * 2, 22050, "aac").read_bytes()
    (tmp_path / "joined.aac").write_bytes(first + second)
    assert_is_beep(load_audio(tmp_path / "joined.aac"), start=3, slack=0.15)  # Encoders' padding.


def test_a_file_s_frames_share_one_converter(tmp_path, monkeypatch):
    """Making one for each frame of integers would take most of the time."""
    soundfile.write(tmp_path / "a.flac", beep(16000), 16000)
    made, real = [], av.AudioResampler
    monkeypatch.setattr(av, "AudioResampler", lambda *given: made.append(given) or real(*given))
    assert_is_beep(load_audio(tmp_path / "a.flac"))
    assert len(made) == 1


@pytest.mark.parametrize("name", ["eight.wav", "eight.flac", "eight.ogg"])
def test_channels_are_averaged(tmp_path, name):
    gains = np.array([0.5, 1.5, 1, 1, 1.8, 0.2, 1, 1])
    soundfile.write(tmp_path / name, beep(16000)[:, None] * gains, 16000)
    lossy = name.endswith("ogg")  # Vorbis keeps only the bass of one of eight channels.
    assert_allclose(
        load_audio(tmp_path / name)[17000:31000],
        beep(16000)[17000:31000],
        atol=0.08 if lossy else 1e-4,
    )


def test_resampling_lets_nothing_fold_back(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(np.arange(48000) * 2 * np.pi / 4), 48000)
    assert np.abs(load_audio(tmp_path / "a.wav")[100:-100]).max() < 1e-3


@pytest.mark.parametrize("n_samples", [0, 1, 5])
def test_a_very_short_file_keeps_its_length(tmp_path, n_samples):
    soundfile.write(tmp_path / "a.wav", np.full(n_samples, 0.5), 8000)
    assert len(load_audio(tmp_path / "a.wav")) == 2 * n_samples


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_file_cut_short_gives_its_readable_part_with_a_warning(tmp_path, name):
    path, noise = tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 160_000)
    soundfile.write(path, noise, 16000)
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    with pytest.warns(PyCASPWarning, match=f"{name} is damaged.*shorter"):
        samples = load_audio(path)
    assert 5.5 < len(samples) / 16000 <= 6
    assert_allclose(samples, noise[: len(samples)], atol=1e-4)


def test_a_recording_whose_length_was_never_filled_in_is_read_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", beep(16000), 16000)
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[4:8], content[40:44] = (36).to_bytes(4, "little"), bytes(4)
    (tmp_path / "a.wav").write_bytes(content)
    assert_is_beep(load_audio(tmp_path / "a.wav"))


def test_samples_that_are_not_finite_are_repaired_with_a_warning(tmp_path):
    samples = beep(44100)
    samples[[10, 20]] = np.nan, np.inf
    soundfile.write(tmp_path / "a.wav", samples, 44100, "FLOAT")
    with pytest.warns(PyCASPWarning, match=r"a\.wav.*NaN"):
        assert_is_beep(load_audio(tmp_path / "a.wav"))


def test_what_holds_no_sound_is_an_error_that_names_the_file_and_the_cause(tmp_path):
    soundfile.write(tmp_path / "whole.wav", beep(8000), 8000)
    (tmp_path / "header.wav").write_bytes((tmp_path / "whole.wav").read_bytes()[:44])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("These are the minutes of the meeting.\n" * 50)
    encode(tmp_path / "mute.mp4", beep(8000), 8000, None, picture=True)
    (tmp_path / "folder").mkdir()
    causes = {
        "header.wav": "shorter than its header",
        "empty.wav": "is empty",
        "text.mp3": "not audio",
        "mute.mp4": "no sound track",
        "folder": "Is a directory",
        "absent.wav": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(OSError, match=cause) as caught:
            load_audio(tmp_path / name)
        assert name in str(caught.value)


def test_a_name_is_never_a_protocol_and_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.flac", "concat:b|c.flac"):
        soundfile.write(name, beep(16000), 16000)
    assert_is_beep(load_audio("concat:b|c.flac"))
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile a.flac\n")
    with pytest.raises(OSError, match="list is not audio"):
        load_audio("list")


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
@pytest.mark.parametrize("name", ["-i", "-", "two\nlines", "%03d é", os.fsdecode(b"caf\xe9")])
def test_any_name_can_be_read(tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    soundfile.write("plain", beep(16000), 16000, format=kind)
    (tmp_path / "plain").rename(name)
    assert_is_beep(load_audio(name))
    assert_array_equal(mfcc(name), mfcc(load_audio(name), 16000))


@pytest.mark.parametrize(("defaults", "used"), [((), 0), ((1,), 1), ((0, 1, 2), 0)])
def test_of_several_sound_tracks_the_main_one_is_used_with_a_warning(tmp_path, defaults, used):
    with av.open(str(tmp_path / "film.mkv"), "w") as container:
        video = container.add_stream("mpeg4", 5, width=32, height=32)
        tracks = [container.add_stream("flac", 16000, layout="mono") for _ in range(3)]
        for number in defaults:
            tracks[number].disposition = av.stream.Disposition.default
        container.mux(
            video.encode(av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p"))
        )
        for number, track in enumerate(tracks):
            samples = np.float32([beep(16000) * (number == used)])
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux(track.encode(frame) + track.encode(None))
    with pytest.warns(PyCASPWarning, match=f"3 sound tracks, and only track {used + 1} is used"):
        assert_is_beep(load_audio(tmp_path / "film.mkv"))


def test_tags_in_another_encoding_are_no_obstacle(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.flac", "w", 16000, 1) as file:
        file.title = "Zo?"
        file.write(beep(16000))
    content = (tmp_path / "a.flac").read_bytes()
    (tmp_path / "a.flac").write_bytes(content.replace(b"Zo?", "Zoë".encode("latin-1")))
    assert_is_beep(load_audio(tmp_path / "a.flac"))


def test_a_pipe_can_be_read(tmp_path, conversation):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[DEMO.read_bytes()]).start()
    assert_array_equal(load_audio(tmp_path / "pipe"), conversation[0])


@pytest.mark.parametrize("rate", [0, 16, 16000.5, None])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="rate must be"):
        load_audio(DEMO, rate)


@pytest.mark.parametrize(
    "name",
    [
        "scipy_8000Hz-be-3ch-5S-24bit.wav",
        "scipy_44100Hz-le-1ch-4bytes-rf64.wav",
        "tinytag_24bit_pcm_extended.wav",
    ],
)
@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_unusual_real_wav_files_read_as_scipy_reads_them(data, name):
    rate, integers = wavfile.read(data / "formats/wav" / name)
    expected = integers.reshape(len(integers), -1).mean(axis=1) / 2**31
    assert_allclose(load_audio(data / "formats/wav" / name, rate), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("formats/wav/speech_streamed.wav", 3),
        ("formats/sphere/speech_ulaw.sph", 3),
        ("formats/compressed/speech_id3.mp3", 5.4),
        ("formats/compressed/speech_aac.m4a", 5.4),
        ("events/video/hello.webm", 8.3),
    ],
)
def test_real_files_open_whole_and_without_a_warning(data, name, seconds):
    samples = load_audio(data / name)
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.05)
    assert 0.1 < np.abs(samples).max() < 1
