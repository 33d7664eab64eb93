"""Speaker diarization: who spoke when."""

from pycasp import Turn
from pycasp_apps.diarization.diarizer import diarize
from pycasp_apps.diarization.live import Stream
from pycasp_apps.diarization.people import link
from pycasp_apps.diarization.scoring import Errors, der
from pycasp_apps.speech.methods import Models, load_models

__all__ = ["Errors", "Models", "Stream", "Turn", "der", "diarize", "link", "load_models"]
