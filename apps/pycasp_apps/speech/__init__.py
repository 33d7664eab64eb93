"""What diarization and verification share: speech detection, embeddings and clustering."""

from pycasp_apps.speech.detector import detect
from pycasp_apps.speech.embeddings import embed

__all__ = ["detect", "embed"]
