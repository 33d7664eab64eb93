"""Speaker verification: whether a recording is of someone who has been enrolled."""

from pycasp_apps.verification.speakers import Decision, Speakers

__all__ = ["Decision", "Speakers"]
