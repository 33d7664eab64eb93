"""Sound keeps its file's times, and damage is told from what is only unusual."""

import functools
import io
import re
import shutil
import signal
import threading
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from media_support import RATE, film, tick_times, ticks, with_one_bad_timestamp, zeroed
from pycasp import PyCASPWarning, load_audio
from pycasp.io.containers import open_container
from support import DEMO

SOUND, TIMES = ticks(30), np.arange(1, 30, 5)


def assert_ticks(path, times=TIMES, slack=0.05):
    """The slack is a codec's delay, which these containers do not record."""
    assert_allclose(tick_times(load_audio(path)), times, atol=slack)


@pytest.fixture
def recorded(tmp_path, tmp_path_factory):
    """Gives a copy of the ticks in a format, with no picture. Each format is encoded only once."""

    def copy(name, codec):
        if not (original := tmp_path_factory.getbasetemp() / f"{codec}-{name}").exists():
            film(original, SOUND, codec, picture=None)
        return Path(shutil.copy(original, tmp_path / name))

    return copy


@pytest.mark.parametrize("seconds", [770, 3, 0.5])
def test_one_bad_timestamp_moves_nothing(tmp_path, seconds):
    assert_ticks(with_one_bad_timestamp(film(tmp_path / "a.ts", SOUND, "mp2"), seconds))


def test_a_broadcast_that_was_spliced_goes_straight_on(tmp_path):
    def clock(t):
        return t + 1803 * (t > 13)

    assert_ticks(film(tmp_path / "a.ts", SOUND, "mp2", sound=clock, picture=clock))
    first = film(tmp_path / "b.ts", SOUND[: 15 * RATE], "mp2").read_bytes()
    (tmp_path / "twice.ts").write_bytes(first * 2)
    assert_ticks(tmp_path / "twice.ts")


@pytest.mark.parametrize(
    ("name", "codec", "picture"),
    [("a.ts", "mp2", float), ("a.mkv", "flac", float), ("a.opus", "libopus", None)],
)
def test_a_pause_in_the_sound_is_kept_and_is_no_damage(tmp_path, name, codec, picture):
    path = tmp_path / name
    film(path, SOUND, codec, sound=lambda t: None if 8 < t < 23 else t, picture=picture)
    assert_ticks(path, [1, 6, 26])


@pytest.mark.parametrize(
    ("name", "codec", "hole", "times"),
    [
        ("a.ts", "mp2", (0.4, 0.65), [1, 6, 11, 21, 26]),
        ("a.ts", "mp2", (0.25, 0.8), [1, 6, 26]),
        ("a.opus", "libopus", (0.42, 0.47), TIMES),
        ("a.opus", "libopus", (0.42, 0.421), TIMES),
        ("a.opus", "libopus", (0.8, 1), TIMES[:-1]),
        ("a.webm", "libopus", (0.42, 0.47), TIMES),
        ("a.flac", "flac", (0.42, 0.421), TIMES),
        ("a.flac", "flac", (0.8, 1), TIMES[:-1]),
        ("a.m4a", "aac", (0.42, 0.421), TIMES),
    ],
)
def test_a_hole_gives_a_warning_and_what_follows_keeps_its_time(recorded, name, codec, hole, times):
    path = zeroed(recorded(name, codec), *hole)
    with pytest.warns(PyCASPWarning, match=f"{name} is damaged"):
        assert_ticks(path, times)


@functools.cache
def mp3(mode, rate=RATE, *, header=True):
    """Its bit rate is "CONSTANT" or "VARIABLE", and its first frame states its length."""
    # Silence after 14 s makes a variable rate vary, so that no count of bytes can give the time.
    sound = (SOUND * ((np.arange(len(SOUND)) < 14 * RATE) | (abs(SOUND) > 0.06)))[:: RATE // rate]
    soundfile.write(
        file := io.BytesIO(), sound, rate, format="MP3", bitrate_mode=mode, compression_level=0.5
    )
    return file.getvalue() if header else re.sub(b"Xing|Info", bytes(4), file.getvalue(), count=1)


def holed(data, kind, start, stop):
    first, last = int(start * len(data)), int(stop * len(data))
    n = last - first
    filling = {"zeros": bytes(n), "noise": np.random.default_rng(0).bytes(n), "nothing": b""}
    return data[:first] + filling[kind] + data[last:]


def read_damaged(data):
    """The times of the ticks, and the one warning."""
    with pytest.warns(PyCASPWarning, match="is damaged") as caught:
        times = tick_times(load_audio(io.BytesIO(data)))
    (warning,) = caught
    return times, str(warning.message)


@pytest.mark.parametrize(
    ("mode", "rate", "header", "kinds"),
    [
        ("CONSTANT", 16000, False, ["zeros", "noise"]),
        ("CONSTANT", RATE, True, ["zeros", "nothing"]),
        ("VARIABLE", 16000, True, ["zeros", "noise", "nothing"]),
    ],
)
def test_a_hole_in_an_mp3_moves_nothing_if_its_bit_rate_or_header_gives_the_length(
    mode, rate, header, kinds
):
    data = mp3(mode, rate, header=header)
    whole = tick_times(load_audio(io.BytesIO(data)))
    for kind in kinds:
        times, message = read_damaged(holed(data, kind, 0.0611, 0.1777))
        assert_allclose(times[-5:], whole[-5:], atol=0.002)
        assert "early" not in message


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp3", "libmp3lame", 44100),
        ("a.wav", "libmp3lame", 22050),
        ("a.mp2", "mp2", RATE),
        ("a.ac3", "ac3", 44100),
        ("a.eac3", "eac3", RATE),
    ],
)
def test_holes_at_a_constant_bit_rate_move_nothing(tmp_path, name, codec, rate):
    path = film(tmp_path / name, SOUND[: 17 * RATE], codec, rate=rate, picture=None)
    whole = tick_times(load_audio(path))
    times, message = read_damaged(zeroed(zeroed(path, 0.1, 0.25), 0.45, 0.55).read_bytes())
    assert_allclose(times, whole, atol=0.002)
    assert "early" not in message


@pytest.mark.parametrize(("name", "codec"), [("a.aac", "aac"), ("a.avi", "libmp3lame")])
def test_a_hole_of_unknown_length_says_from_when_times_may_be_early(tmp_path, name, codec):
    path = film(tmp_path / name, SOUND[: 17 * RATE], codec, picture=None)
    times, message = read_damaged(zeroed(path, 0.45, 0.55).read_bytes())
    start = float(re.search(r"times from (\S+) s on may be early", message)[1])
    assert times[1] < start < times[2] < 10


@pytest.mark.parametrize("kind", ["no header", "cut short too", "whole frames dropped"])
def test_no_length_is_made_up_for_a_hole_in_an_mp3(kind):
    data = mp3("VARIABLE", 16000, header=kind != "no header")
    starts = [packet.pos for packet in av.open(io.BytesIO(data)).demux()]
    damaged = {
        "no header": holed(data, "zeros", 0.1, 0.2),
        "cut short too": holed(data, "zeros", 0.1, 0.2)[: starts[400]],
        "whole frames dropped": data[: starts[60]] + data[starts[140] :],
    }[kind]
    times, message = read_damaged(damaged)
    assert float(re.search(r"times from (\S+) s on may be early", message)[1]) < times[1] < 5


def test_times_are_in_doubt_only_between_two_holes_whose_total_is_known():
    data = holed(holed(mp3("VARIABLE", 16000), "zeros", 0.1, 0.2), "zeros", 0.3, 0.35)
    times, message = read_damaged(data)
    start, stop = re.search(r"times from (\S+) to (\S+) s may be early or late", message).groups()
    assert 1 < float(start) < float(stop) < 11
    assert_allclose(times[-4:], TIMES[-4:], atol=0.002)


def test_an_mp3_that_lacks_its_end_says_so_and_its_times_are_not_in_doubt():
    data = mp3("CONSTANT", 16000)
    for damaged in (data[: len(data) // 2 + 7], holed(data, "zeros", 0.501, 1)):
        times, message = read_damaged(damaged)
        assert_allclose(times, TIMES[:3], atol=0.002)
        assert "shorter than its header says" in message
        assert "early" not in message


def test_tags_between_joined_mp3s_are_no_hole():
    """This tag is as long as 100 frames would be."""
    data = mp3("CONSTANT", 16000, header=False)
    size = 100 * next(av.open(io.BytesIO(data)).demux()).size - 10
    tag = b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)
    once = len(load_audio(io.BytesIO(data)))
    assert len(load_audio(io.BytesIO((tag + data + b"TAG" + bytes(125)) * 2))) == 2 * once


def test_a_broadcast_goes_on_after_a_hole_of_many_megabytes(tmp_path):
    data = film(tmp_path / "a.ts", SOUND, "mp2").read_bytes()
    half = len(data) // 376 * 188
    (tmp_path / "a.ts").write_bytes(data[:half] + bytes(20_000_000) + data[half:])
    with pytest.warns(PyCASPWarning, match="is damaged"):
        assert_ticks(tmp_path / "a.ts")


def test_every_link_of_a_chained_ogg_file_is_read(tmp_path):
    links = []
    for codec, n_channels in [("OPUS", 1), ("OPUS", 1), ("OPUS", 2), ("VORBIS", 1)]:
        samples = np.tile(SOUND[: 5 * RATE, None], n_channels)
        soundfile.write(link := io.BytesIO(), samples, RATE, codec, format="OGG")
        links.append(link.getvalue())
    (tmp_path / "radio.ogg").write_bytes(b"".join(links))
    assert_ticks(tmp_path / "radio.ogg", TIMES[:4])


@pytest.mark.parametrize("pace", [1.001, 0.999])
@pytest.mark.slow
def test_sound_whose_clock_is_off_stays_with_the_picture_and_loses_no_event(tmp_path, pace):
    sound = ticks(300, every=20, rate=8000)
    path = film(tmp_path / "a.mkv", sound, "flac", rate=8000, sound=lambda t: t * pace)
    samples = load_audio(path)
    assert_allclose(tick_times(samples), np.arange(1, 300, 20) * pace, atol=0.05)  # Of 0.28 s.
    assert (abs(samples) > 0.25).sum() == pytest.approx(2 * (abs(sound) > 0.25).sum(), rel=0.2)


def test_timestamps_that_are_far_off_cost_no_sound(tmp_path):
    path = film(tmp_path / "a.mkv", SOUND, "flac", sound=lambda t: t * 0.9, seconds=27)
    assert len(load_audio(path)) / 16000 > 29.6


@pytest.mark.parametrize(
    ("name", "codec", "options", "start"),
    [
        ("a.wmv", "wmav2", {"video": "wmv2", "seconds": 36}, 0),
        ("a.mkv", "flac", {"sound": lambda t: t + 100, "seconds": 150}, 100),
        ("a.mkv", "pcm_s16le", {"sound": lambda t: t + 8, "seconds": 38}, 8),
        ("a.mkv", "aac", {"sound": lambda t: t + 7, "picture": lambda t: t + 7}, 0),
        ("a.mp4", "aac", {"sound": lambda t: t + 7, "seconds": 45}, 7),
    ],
)
def test_sound_that_is_shorter_than_its_picture_is_no_damage(tmp_path, name, codec, options, start):
    assert_ticks(film(tmp_path / name, SOUND, codec, **options), TIMES + start)


def test_a_video_that_is_cut_short_says_so(tmp_path):
    path = film(tmp_path / "a.mkv", SOUND, "aac")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.warns(PyCASPWarning, match="shorter than its header says"):
        assert_ticks(path, TIMES[:4])


def test_ctrl_c_is_never_lost_inside_ffmpeg(recorded):
    """Opening an Ogg file seeks many times, so most of these signals come during a seek or read."""
    path = recorded("a.opus", "libopus")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def open_until_interrupted(timer):
        timer.start()
        while timer.is_alive():
            with path.open("rb", buffering=0) as file:
                open_container(file).close()

    try:
        for n in range(100):
            timer = threading.Timer(0.002 + n * 1e-5, signal.raise_signal, [signal.SIGINT])
            with pytest.raises(KeyboardInterrupt):
                open_until_interrupted(timer)
            timer.join()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_file_object_reads_as_its_path_does(tmp_path):
    path = film(tmp_path / "a.opus", SOUND[: 3 * RATE], "libopus", picture=None)
    (file := io.BytesIO()).write(path.read_bytes())
    assert_array_equal(load_audio(file), load_audio(path))
    assert file.tell() == path.stat().st_size
    with path.open("rb") as opened:
        assert_array_equal(pycasp.mfcc(opened), pycasp.mfcc(path))


def test_what_is_wrong_with_a_file_object_is_named():
    with pytest.raises(OSError, match="<BytesIO> is not audio"):
        load_audio(io.BytesIO(b"minutes " * 50))
    with DEMO.open() as text, pytest.raises(ValueError, match=r"opus is open as text"):
        load_audio(text)
    with pytest.raises(ValueError, match="has been closed"):
        load_audio(text)
    with pytest.raises(ValueError, match=r"not bytes.*io\.BytesIO"):
        load_audio(DEMO.read_bytes())
    with pytest.raises(ValueError, match="needs a path, not BytesIO"):
        pycasp.read_features(io.BytesIO())
