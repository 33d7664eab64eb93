"""Video event detection: find videos, and moments in them, by what can be heard."""

from pycasp_apps.events.detector import Detector
from pycasp_apps.events.index import Index
from pycasp_apps.events.search import Match
from pycasp_apps.events.timeline import Event

__all__ = ["Detector", "Event", "Index", "Match"]
