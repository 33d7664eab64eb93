"""pycasp denoise"""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

from pycasp_apps.denoising import denoise
from support import encode, invoke

RATE = 16000


def snr(clean, other):
    return 10 * np.log10(np.square(clean).sum() / np.square(other - clean).sum())


def filtered(samples, reduction=20, block=10**9):
    blocks = np.split(samples.astype(np.float32)[:, None], range(block, len(samples), block))
    return np.concatenate(list(denoise(blocks, RATE, reduction)))[:, 0]


@pytest.fixture(scope="module")
def clean(conversation):
    return conversation[0][: 12 * RATE]


@pytest.fixture(scope="module")
def noisy(clean):
    """At 5 dB."""
    return clean + np.random.default_rng(0).normal(0, clean.std() * 10 ** (-5 / 20), len(clean))


def test_the_snr_rises_and_clean_speech_is_left_alone(clean, noisy):
    assert snr(clean, filtered(noisy)) > snr(clean, noisy) + 6
    assert snr(clean, filtered(clean)) > 25


@pytest.mark.parametrize("length", [1, 255, 256, 257, 70_001])
def test_no_reduction_gives_every_sample_back(noisy, length):
    assert_allclose(filtered(noisy[:length], 0), noisy[:length], atol=1e-6)


def test_neither_the_blocks_nor_the_volume_nor_silence_before_it_matter(clean, noisy):
    expected = filtered(noisy)
    assert_allclose(filtered(noisy / 1024, block=999) * 1024, expected, atol=1e-5)
    padded = filtered(np.pad(noisy, (5 * RATE, 0)))
    assert not padded[: 4 * RATE].any()
    assert snr(clean, padded[5 * RATE :]) > snr(clean, expected) - 0.5


def test_the_command_keeps_the_rate_the_channels_and_the_depth(tmp_path, clean, noisy):
    soundfile.write(tmp_path / "in é.wav", np.column_stack([noisy, 0 * noisy]) / 2, 22050, "PCM_24")
    result = invoke("denoise", tmp_path / "in é.wav", tmp_path / "out.FLAC")
    assert (result.exit_code, result.stderr) == (0, "")
    samples, rate = soundfile.read(tmp_path / "out.FLAC")
    assert (rate, samples.shape) == (22050, (len(noisy), 2))
    assert soundfile.info(tmp_path / "out.FLAC").subtype == "PCM_24"
    assert snr(clean, 2 * samples[:, 0]) > 11
    assert not samples[:, 1].any()


def test_the_sound_of_a_video(tmp_path, noisy):
    video = encode(tmp_path / "talk.mkv", noisy[:RATE], RATE, "flac", picture=True)
    assert invoke("denoise", video, tmp_path / "out.wav").exit_code == 0
    assert soundfile.info(tmp_path / "out.wav").frames == RATE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.wav", "./in.wav"], "would overwrite the input"),
        (["in.wav", "out.mp4"], "must end in one of"),
        (["in.wav", "out.opus"], "write a .wav"),
        (["in.wav", "old.wav", "--reduction", "nan"], "0 decibels or more"),
        (["old.wav", "out.wav"], "not audio or video"),
        (["absent.wav", "old.wav", "--force"], "absent.wav"),
        (["in.wav", "old.wav"], "did not write, or what has been changed since: old.wav"),
    ],
)
def test_a_refusal_says_why_and_touches_nothing(tmp_path, monkeypatch, noisy, arguments, message):
    monkeypatch.chdir(tmp_path)
    soundfile.write(tmp_path / "in.wav", noisy[:RATE], 22050)
    (tmp_path / "old.wav").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = invoke("denoise", *arguments)
    assert result.exit_code
    assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
