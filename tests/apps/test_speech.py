"""The speech detector, and the speaker network's input."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from scipy.signal import lfilter

from pycasp import Turn, load_audio
from pycasp_apps.common import pretrained
from pycasp_apps.common.numerics import moving_sums
from pycasp_apps.common.pretrained import shipped
from pycasp_apps.diarization import der
from pycasp_apps.speech import detector, embed, embeddings
from pycasp_apps.speech.detector import detect_speech
from pycasp_apps.speech.frames import log_spectra, mask_of, reduce_runs, runs, start_seconds
from speech_support import RATE, voices


def found_in(samples):
    turns = detect_speech(log_spectra(samples, RATE)).turns
    return [
        Turn(start_seconds(start), start_seconds(stop), "") for start, stop in runs(turns).tolist()
    ]


def tune(n_samples):
    """Plucked notes with harmonics, in the range of a voice."""
    t = np.arange(n_samples) / RATE
    hertz = 196 * 2 ** (np.array([0, 4, 7, 12, 9, 5, 2])[(t * 3).astype(int) % 7] / 12)
    return sum(np.sin(2 * np.pi * k * hertz * t) / k for k in range(1, 9)) * np.exp(
        -(t * 3 % 1) * 2
    )


@pytest.mark.parametrize(
    "kind", ["zeros", "offset", "hiss", "rumble", "hum", "clicks", "gusts", "tune"]
)
def test_other_sounds_are_not_speech(kind):
    noise, t = np.random.default_rng(0).normal(0, 1e-3, 20 * RATE), np.arange(20 * RATE) / RATE
    samples = {
        "zeros": 0 * t,
        "offset": 0 * t + 0.5,
        "hiss": noise * (t > 5),
        "rumble": lfilter([1], [1, -0.995], noise),
        "hum": noise + 0.1 * np.sin(2 * np.pi * 50 * t),
        "clicks": noise + (t % 0.5 == 0),
        "gusts": noise + 50 * lfilter([1], [1, -0.9], noise) * np.sin(2 * t) ** 8,
        "tune": noise + 0.1 * tune(len(t)),
    }[kind]
    assert found_in(samples) == []


def test_speech_is_found_over_music_that_goes_on_without_it(conversation):
    samples = np.pad(conversation[0], 20 * RATE)
    music = tune(len(samples))
    reference = [Turn(start + 20, end + 20, "") for start, end, _ in conversation[1]]
    assert der(reference, found_in(samples + music * samples.std() / music.std() / 3)).rate < 0.03


def test_a_quiet_voice_is_kept_and_a_murmur_is_not(conversation):
    loud, other = voices(conversation, "john"), voices(conversation, "cori")[: 10 * RATE]

    def seconds_of_other(decibels):
        samples = np.concatenate([loud, np.zeros(3 * RATE), other * 10 ** (decibels / 20)])
        samples += np.random.default_rng(0).normal(0, loud.std() / 300, len(samples))
        return sum(end - start for start, end, _ in found_in(samples) if start > len(loud) / RATE)

    assert seconds_of_other(-25) > 9
    assert seconds_of_other(-50) == 0


@pytest.mark.parametrize(("kind", "most"), [("music", 0.05), ("events", 0.03)])
def test_little_of_real_music_and_noise_is_taken_for_speech(data, kind, most):
    files = sorted((data / kind).glob("*/*.opus"))
    assert len(files) > 80
    masks = [detect_speech(log_spectra(load_audio(file), RATE)).turns for file in files]
    assert np.concatenate(masks).mean() <= most


def test_the_logits_depend_neither_on_loudness_nor_on_where_the_work_is_cut(
    conversation, monkeypatch
):
    samples = conversation[0][: 20 * RATE + 333]
    whole = detector.voice_activity(log_spectra(samples, RATE))
    monkeypatch.setattr(detector, "_STEPS_AT_ONCE", 37)
    parts = detector.voice_activity(log_spectra(samples * 100, RATE))
    np.testing.assert_allclose(
        parts.logits, whole.logits, atol=0.02
    )  # float32, through eight layers
    np.testing.assert_allclose(parts.decibels, whole.decibels + 40, atol=0.01)


@pytest.mark.parametrize("name", ["openmp", "numpy"])
def test_the_shipped_file_computes_what_was_trained(conversation, monkeypatch, name):
    monkeypatch.setenv("PYCASP_BACKEND", name)
    stored = onnx.load(detector._FILE).graph.initializer
    weights = {each.name: onnx.numpy_helper.to_array(each).astype(np.float32) for each in stored}
    spectra = log_spectra(conversation[0], RATE)[:1500]
    steps, _ = detector.relative_steps(
        np.pad(spectra, [(detector.MARGIN,) * 2, (0, 0)], "symmetric")
    )
    wanted = detector.forward(weights, steps[50:-50]).reshape(-1, 2).T
    np.testing.assert_allclose(detector.voice_activity(spectra)[:2], wanted, atol=1e-3)
    assert shipped(detector._FILE).engine == ("compiled" if name == "openmp" else "onnxruntime")


@pytest.mark.parametrize("width", [1, 2, 25, 200, 203])
def test_moving_sums_are_those_of_each_window(width):
    rows = np.random.default_rng(0).normal(size=(203, 3)).astype(np.float32)
    wanted = np.lib.stride_tricks.sliding_window_view(rows, width, 0).sum(axis=2)
    np.testing.assert_allclose(moving_sums(rows, width), wanted, atol=1e-4)


@pytest.mark.parametrize("text", ["", "0", "1", "0110", "1001", "110101"])
def test_masks_and_intervals_convert_both_ways(text):
    mask = np.array([each == "1" for each in text], bool)
    assert mask_of(runs(mask), len(mask)).tolist() == mask.tolist()
    assert reduce_runs(np.add, mask, runs(mask)).tolist() == [
        len(run) for run in text.split("0") if run
    ]


def gated(samples):
    """With digital silence in place of its quietest quarter."""
    hops = samples[: len(samples) // 800 * 800].reshape(-1, 800)
    return (hops * (hops.std(axis=1) > np.quantile(hops.std(axis=1), 0.25))[:, None]).ravel()


@pytest.mark.parametrize("path", ["stretches", "pieces"])
def test_the_network_gets_nothing_under_its_training_floor_at_any_level(
    conversation, monkeypatch, path
):
    """Verification and `embed` give it stretches, also from a store, and diarization pieces."""
    inputs, stand_in = [], SimpleNamespace(inputs={"x": (None, None, 80)})
    monkeypatch.setattr(
        pretrained, "run", lambda _, __, rows: [inputs.append(row) or row[0] for row in rows]
    )
    samples = gated(voices(conversation, "john")[: 3 * RATE])
    for gain in (1, 1e-3):
        banks = embeddings.filter_banks(samples * gain)[:200]
        assert banks.min() < -36
        if path == "stretches":
            embeddings.embed_stretches([banks], stand_in)
        else:
            embeddings.embed_pieces(banks, [np.arange(200)], stand_in)
    loud, quiet = inputs
    highest = embeddings.filter_banks(samples).max()
    assert np.ptp(loud, axis=0).max() < highest - np.log(np.finfo(np.float32).eps) + 1
    np.testing.assert_allclose(quiet, loud, atol=0.05)  # The banks are in half precision.


@pytest.mark.models
def test_a_noise_gate_hardly_moves_a_voice(conversation, networks):
    samples = voices(conversation, "john")[: 12 * RATE]
    assert embed(samples, rate=RATE) @ embed(gated(samples), rate=RATE) > 0.9
