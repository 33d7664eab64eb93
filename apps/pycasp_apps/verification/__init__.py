"""Speaker verification: whether a recording is of someone who has been enrolled."""

from pycasp_apps.verification.gallery import Clip, Speakers
from pycasp_apps.verification.verifier import Decision

__all__ = ["Clip", "Decision", "Speakers"]
