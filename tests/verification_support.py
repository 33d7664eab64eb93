"""What the tests of verification share."""

import functools
import shutil

import pycasp
from support import DEMO, ROOT

# Made from the demo: turns 0 to 2 are the background, "John Doe" is turn 4 and "Zoë" turn 5.
STORED = ROOT / "tests/stored/speakers-1.store"
TURNS = pycasp.read_rttm(DEMO.with_suffix(".rttm"))["conversation"]
JOHN, CORI, LJSPEECH = 6, 8, 7  # A turn of each, from which nobody is enrolled.


@functools.cache
def demo():
    return pycasp.load_audio(DEMO)


def turn(number):
    """The samples of one of the demo's turns."""
    return demo()[int(TURNS[number].start * 16000) : int(TURNS[number].end * 16000)]


def stored_copy(folder):
    return shutil.copyfile(STORED, folder / "store")
