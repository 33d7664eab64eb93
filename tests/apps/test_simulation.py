"""Simulated rooms, telephone lines and codecs, and overlap-add."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycasp
from pycasp_apps.speech import simulation
from pycasp_apps.speech.spectra import overlap_add

RATE = 16000


def tone(hertz):
    return np.sin(2 * np.pi * hertz / RATE * np.arange(RATE)).astype(np.float32) / 4


def test_a_room_s_echoes_have_the_given_strength_and_fall_by_60_decibels():
    response = simulation.room_response(np.ones(8000, np.float32), 0.5)
    assert (response[0], response.dtype) == (1, np.float32)
    assert np.linalg.norm(response[1:]) == pytest.approx(0.5, rel=0.01)
    assert response[-1] / response[1] == pytest.approx(1e-3, rel=0.01)


def test_the_filters_keep_their_bands_and_nothing_else():
    low, middle, high = map(tone, (100, 1000, 5000))
    assert_allclose(simulation.telephone_band(low + middle + high), middle, atol=1e-5)
    assert_allclose(simulation.low_pass(low + middle + high, 4000), low + middle, atol=1e-5)


def test_an_encoded_sound_can_be_read_back_with_some_loss():
    decoded = pycasp.load_audio(simulation.encode(tone(440), "ogg", "libopus", 12_000, 0))
    assert len(decoded) == RATE
    assert 0.9 < np.corrcoef(decoded, tone(440))[0, 1] < 0.99999


@pytest.mark.parametrize("width", [4, 8, 10])
def test_overlap_add_sums_the_frames_that_cover_each_sample(width):
    frames = np.random.default_rng(0).standard_normal((2, 5, width), np.float32)
    expected = sum(np.pad(frames[:, k], [(0, 0), (4 * k, 4 * (4 - k))]) for k in range(5))
    assert_allclose(overlap_add(frames, 4), expected, atol=1e-6)
