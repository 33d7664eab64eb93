"""Sizes past the documented limits are refused before any work."""

import struct

import av
import numpy as np
import pytest

import pycasp
from pycasp import GMM, ConfigurationError, KMeans, limits


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: GMM(10**9, 1), "1,000,000,000 components or clusters"),
        (lambda: GMM(1, 10**9), "1,000,000,000 features"),
        (lambda: GMM(4, 10**5, cvtype="full"), "40,000,000,000 parameters"),
        (lambda: KMeans(10**9), "1,000,000,000 components or clusters"),
        (lambda: KMeans(10**6).train(np.ones((1, 10**4))), "10,000,000,000 parameters"),
    ],
)
def test_a_model_that_is_too_large(make, words):
    with pytest.raises(ValueError, match=f"{words}, and the limit is"):
        make()


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k},' * 9}]\n" for k in range(9))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- " * 2000, "cannot be read as YAML"),
        (ALIASES, "unknown key 'a0'"),  # A billion values, which are never written out.
        ("#" * 2**21, "1,048,576 bytes"),
    ],
    ids=["deep", "aliases", "long"],
)
def test_yaml_that_is_too_large(text, words, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=words):
        pycasp.configure(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("n_channels", "n_frames", "words"),
    [(1, 1000 * 3600 * 201, "200 hours"), (2000, 1, "2,000 channels|header is damaged")],
)
def test_a_recording_that_is_too_long_or_too_wide(n_channels, n_frames, words, tmp_path):
    size = n_channels * n_frames
    fields = 16, 1, n_channels, 1000, 1000 * n_channels, n_channels, 8
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(b"RIFF%bWAVEfmt " % struct.pack("<I", 36 + size))
        file.write(struct.pack("<IHHIIHH4sI", *fields, b"data", size))
        file.truncate(44 + size)  # A hole, which takes no room.
    with pytest.raises(OSError, match=words):
        pycasp.load_audio(tmp_path / "a.wav")


def test_a_small_file_cannot_stand_for_endless_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HOURS_OF_GAPS", 0.01)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        for seconds in range(0, 100, 20):
            frame = av.AudioFrame.from_ndarray(np.ones((1, 80), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, seconds * 8000
            container.mux(stream.encode(frame))
    with pytest.raises(OSError, match="gaps"):
        pycasp.load_audio(tmp_path / "a.mkv")
