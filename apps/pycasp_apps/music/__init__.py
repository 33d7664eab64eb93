"""Music recommendation: the songs of a collection that sound like the ones asked about."""

from pycasp_apps.music.indexing import Changes
from pycasp_apps.music.library import Library, Recommendation, Song, index

__all__ = ["Changes", "Library", "Recommendation", "Song", "index"]
