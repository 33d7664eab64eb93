"""A stand-in for pyannote.audio's diarization pipeline. It needs pyannote.core, and no PyTorch."""

from pycasp_apps.common import extras

extras.require("pyannote.core", "pycasp_apps.pyannote")

from pycasp_apps.pyannote.pipeline import DiarizeOutput, Pipeline  # noqa: E402

__all__ = ["DiarizeOutput", "Pipeline"]
