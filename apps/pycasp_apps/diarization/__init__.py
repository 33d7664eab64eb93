"""Speaker diarization: who spoke when."""

from pycasp import Turn
from pycasp_apps.diarization.diarizer import diarize, load_models
from pycasp_apps.diarization.live import Stream
from pycasp_apps.diarization.recording import Models
from pycasp_apps.diarization.scoring import Errors, der

__all__ = ["Errors", "Models", "Stream", "Turn", "der", "diarize", "load_models"]
