"""Seeded damage to every kind of file that we read: a result, or an error of the documented kind.

test_read_features.py does the same to the feature files, byte by byte.
"""

import io
import json
import random
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile

import pycasp
from pycasp_apps.cli.batch import find_inputs
from pycasp_apps.transcripts import Transcript
from pycasp_apps.verification import evaluation
from support import DEMO, ROOT

N_ROUNDS = 300
MAX_BYTES = 1 << 25
SPLICES = [
    *(bytes([byte]) for byte in b'\0\n\r\t ";,#:-[{<'),
    b"&a",
    *(b"\xff\xff\xff\x7f", b"\xef\xbb\xbf", b"\xc3\xa9", b"9" * 30, b"1e999", b"nan", b"null"),
    *(b"[]", b"{}", b"true", b"-1", b"[\n" * 3000, b"x" * 5000),
]


def damaged(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, length = rng.randrange(len(content) + 1), rng.choice([0, 1, 1, 4, 30, len(content)])
        new = rng.choice([b"", rng.randbytes(length % 5), rng.choice(SPLICES), content[:length]])
        content = content[:at] + new + content[at + length :]
    return content


def sound(format):
    soundfile.write(file := io.BytesIO(), np.zeros((20, 2)), 16000, format=format)
    return file.getvalue()


def label(path):
    transcript = Transcript(path)
    for format in ("srt", "vtt", "json", "txt"):
        transcript.label([(0, 1, "a"), (1, 9, "b")], format=format)


WORDS = [{"word": w, "start": t, "end": t + 1} for t, w in enumerate([" One.", " Two"])]
READERS = {
    "rttm": (pycasp.read_rttm, DEMO.with_suffix(".rttm").read_bytes().partition(b"\n")[0]),
    "uem": (pycasp.read_uem, b"talk 1 0 30\ntalk;1;40.5;50\n"),
    "libsvm": (lambda path: pycasp.read_libsvm(path, sparse=True), b"1 1:0.5 3:-2e-1\n-1 2:7\n"),
    "yaml": (pycasp.configure, (ROOT / "configs/components.yaml").read_bytes()),
    "list": (lambda path: find_inputs([], str(path)), b"path\na.wav\n# more\nb.wav\n"),
    "enrolments": (evaluation.read_enrolments, b'"Ann Lee" a.wav\nbo;b.wav\n'),
    "trials": (
        lambda path: evaluation.read_trials(path, "a"),
        b"a a.wav target\na,b.wav,nontarget\n",
    ),
    "srt": (label, b"1\n00:00:00,000 --> 00:00:02,000\n<i>One.</i> Two\n\n"),
    "vtt": (label, b"WEBVTT\n\n00:00.000 --> 00:02.000\n<v A>One.<00:01.000> Two &amp;\n\n"),
    "json": (
        label,
        json.dumps(
            {"segments": [{"id": 0, "end": 2, "text": " One. Two", "words": WORDS}]}
        ).encode(),
    ),
    "gmm": (pycasp.GMM.load, (ROOT / "tests/stored/gmm-1.npz").read_bytes()),
    "svm": (pycasp.SVM.load, (ROOT / "tests/stored/svm-1.npz").read_bytes()),
    "wav": (pycasp.load_audio, sound("WAV")),
    "sphere": (pycasp.load_audio, sound("NIST")),
}


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.slow
def test_damage_gives_a_result_or_an_error_that_names_the_file(kind, tmp_path, monkeypatch):
    (read, content), rng, path = READERS[kind], random.Random(kind), tmp_path / "the-input"
    monkeypatch.chdir(tmp_path)
    for name in ("a.wav", "b.wav"):
        Path(name).touch()
    path.write_bytes(content)
    read(path)

    messages = []
    tracemalloc.start()
    try:
        for _ in range(N_ROUNDS):
            path.write_bytes(damaged(content, rng))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pycasp.PyCASPWarning)
                try:
                    read(path)
                except (ValueError, OSError, pycasp.ConfigurationError) as error:
                    messages.append(str(error))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert messages
    assert [message[:200] for message in messages if "the-input" not in message] == []
    assert peak < MAX_BYTES
