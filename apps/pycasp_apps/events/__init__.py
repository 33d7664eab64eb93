"""Video event detection: find videos, and moments in them, by what can be heard."""

from pycasp_apps.events.classifier import Event
from pycasp_apps.events.detector import Detector
from pycasp_apps.events.index import Index
from pycasp_apps.events.search import Match

__all__ = ["Detector", "Event", "Index", "Match"]
