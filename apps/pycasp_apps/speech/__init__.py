"""What the speaker tools share: a recording's cepstra, and where its speech is. Not public."""

from pycasp_apps.speech.detector import Speech, detect_speech, given_speech
from pycasp_apps.speech.frames import Source, at_16_khz, cepstra, frames_in

__all__ = ["Source", "Speech", "at_16_khz", "cepstra", "detect_speech", "frames_in", "given_speech"]
