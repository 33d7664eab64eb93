"""What the speaker tools share: spectra, speech detection, segmentation and embeddings."""

from pycasp_apps.speech.embeddings import embed

__all__ = ["embed"]
