"""Any arrangement of channels keeps the voice, and ordinary ones give the plain average."""

import tracemalloc

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from pycasp import PyCASPWarning, load_audio, mfcc
from pycasp.io.audio import stream_audio
from support import encode

RATE = 16000


@pytest.fixture
def voice(conversation):
    return conversation[0][: 15 * RATE] / 2


@pytest.fixture
def mix(tmp_path):
    def write_and_load(*channels):
        soundfile.write(tmp_path / "a.wav", np.column_stack(channels), RATE, "FLOAT")
        return load_audio(tmp_path / "a.wav")

    return write_and_load


def hiss(n_samples, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, n_samples).astype(np.float32)


@pytest.mark.parametrize(
    "gains",
    [
        (1, -1),
        (-1, 1),
        (1, -0.6),
        (0.1, -1),
        (0, 1),
        (1, 0),
        (0, 1, -1),
        (1, -2, 1),
        (1, 1, -1, -1),
        (0, 0, 1, 0, 0, 0),
        (1, -1) * 16,
    ],
    ids=lambda gains: str(gains[:6]),
)
def test_the_channels_of_one_voice_add_up_whatever_their_signs(mix, voice, gains):
    voice = voice[: 7 * RATE]  # Three whole windows, and a part of one.
    gain = np.abs(gains).mean() * np.sign(next(filter(None, gains)))
    assert_allclose(mix(*np.outer(gains, voice)), gain * voice, atol=1e-6)


def test_ordinary_stereo_is_exactly_the_average(mix, voice):
    is_first = np.arange(len(voice)) // (3 * RATE) % 2 == 0
    for left, right in [
        (voice, 0.5 * voice + hiss(len(voice), 0.01)),
        (voice * is_first, voice * ~is_first),
        (voice, voice[::-1]),
        (hiss(len(voice), 1e-3) + 0.1, hiss(len(voice), 1e-3, 1) - 0.1),
        *((voice, np.roll(voice, delay)) for delay in (4, 8, 16, 40)),
    ]:
        assert_array_equal(mix(left, right), (left + right) / 2)


@pytest.mark.parametrize("seconds", [60, 61.3])
@pytest.mark.parametrize("level", [0, 1e-4])
def test_opposite_phase_is_found_from_the_first_word_after_a_long_silence(
    mix, voice, seconds, level
):
    late = np.pad(voice, (int(seconds * RATE), 0))
    left, right = late + hiss(len(late), level), hiss(len(late), level, 1) - late
    assert_allclose(mix(left, right), late, atol=20 * level)  # What is lost in the hiss may cancel.


def test_a_loud_opening_in_phase_does_not_outweigh_what_follows(mix, voice):
    opening = hiss(30 * RATE, 0.3)
    mono = mix(np.r_[opening, voice / 10], np.r_[opening, -voice / 10])
    assert_array_equal(mono[: 29 * RATE], opening[: 29 * RATE])
    assert_array_equal(mono[30 * RATE :], voice / 10)


def test_each_of_two_opposed_pairs_is_mended(mix, voice):
    other = voice[::-1]
    assert_allclose(mix(voice, other, -voice, -other), (voice + other) / 2, atol=1e-6)


def test_a_pause_leaves_a_channel_inverted(mix, voice):
    left, right = hiss(9 * RATE, 1e-3), hiss(9 * RATE, 1e-3, 1)
    mono = mix(np.r_[voice, left, voice], np.r_[-voice, right, -voice])
    assert_array_equal(mono, np.r_[voice, (left - right) / 2, voice])


def test_inverting_a_channel_makes_no_click(mix):
    t = np.arange(24 * RATE) / RATE
    left = 0.5 * np.cos(2 * np.pi * 100 * t)
    right = left * np.cos(2 * np.pi * t / 12)  # It drifts out of phase and back, twice.
    mono = mix(left, right)
    assert np.abs(mono[5 * RATE : 7 * RATE]).max() == pytest.approx(0.5, rel=0.01)
    assert np.abs(np.diff(mono)).max() < 1.1 * np.abs(np.diff(left)).max()


def test_a_sample_that_is_not_finite_does_not_hide_the_phase(mix, voice):
    right = -voice
    right[:50] = np.nan
    with pytest.warns(PyCASPWarning, match="NaN"):
        assert_array_equal(mix(voice, right)[50:], voice[50:])


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.m4a", "aac")])
def test_compressed_files_and_their_features_are_mended_too(tmp_path, voice, name, codec):
    path = encode(tmp_path / name, [voice, -voice], RATE, codec)
    mono = load_audio(path)
    assert (mono[: len(voice)] - voice).std() < 0.1 * voice.std()
    assert_array_equal(mfcc(path), mfcc(mono, RATE))


def test_a_long_file_is_mixed_a_piece_at_a_time(tmp_path, voice):
    soundfile.write(tmp_path / "a.wav", np.tile(np.c_[voice, -voice], (20, 1)), RATE)
    tracemalloc.start()
    n_samples = sum(map(len, stream_audio(tmp_path / "a.wav", RATE)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * n_samples * 4
