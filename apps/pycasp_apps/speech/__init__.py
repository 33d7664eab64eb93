"""What diarization and verification share: speech detection, embeddings and clustering."""

from pycasp_apps.speech.embeddings import embed

__all__ = ["embed"]
