"""Who said what: the speakers of a diarization, written into a Whisper transcript."""

from pycasp_apps.transcripts.transcript import Transcript

__all__ = ["Transcript"]
