"""What the tests of verification share."""

import functools
import shutil

import pytest

import pycasp
from pycasp_apps.verification import Speakers
from support import DEMO, ROOT

# Made from the demo: turns 0 to 2 are the background, "John Doe" is turn 4 and "Zoë" turn 5.
STORED = ROOT / "tests/stored/speakers-1.store"
# Format 3 has the voiceprints of both methods, the neural one from `onnx_support.embedder`.
TURNS = pycasp.read_rttm(DEMO.with_suffix(".rttm"))["conversation"]
JOHN, CORI, LJSPEECH = 6, 8, 7  # A turn of each, from which nobody is enrolled.

# The tests have no hub, so a store that does not name its method falls back to the thesis's.
without_the_network = pytest.mark.filterwarnings("ignore:Verifying with the thesis method")
without_advice = pytest.mark.filterwarnings("ignore:.*This may be .* but it is rejected")


@functools.cache
def demo():
    return pycasp.load_audio(DEMO)


def turn(number):
    """The samples of one of the demo's turns."""
    return demo()[int(TURNS[number].start * 16000) : int(TURNS[number].end * 16000)]


def stored_copy(folder, version=1):
    return shutil.copyfile(STORED.with_name(f"speakers-{version}.store"), folder / "store")


def store_with_john(tmp_path_factory):
    """A neural store with John from the demo's second half. Tests share it, so only read it."""
    if not (path := tmp_path_factory.getbasetemp() / "john.store").exists():
        speakers = Speakers.create(path, demo(), rate=16000, method="neural")
        speakers.enroll("John", demo(), rate=16000, turns=TURNS[6:], label="john")
    return path
