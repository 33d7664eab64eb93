"""What the speaker tools share: a recording's spectra, and where its speech is. Not public."""

from pycasp_apps.speech.detector import Speech, detect_speech, given_speech
from pycasp_apps.speech.frames import Source, at_16_khz, frames_in, log_spectra

__all__ = [
    "Source",
    "Speech",
    "at_16_khz",
    "detect_speech",
    "frames_in",
    "given_speech",
    "log_spectra",
]
