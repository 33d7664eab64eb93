"""The transcript that is being corrected.

A correction gives a word its whole new text, and a word is known by its start. So corrections can
be put into any version of the file, and none of them depends on who the speakers are.
"""

import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pycasp import Turn
from pycasp_apps.review.document import free_path, write_like
from pycasp_apps.transcripts import Transcript

Corrections = Mapping[str, str]


class Words:
    def __init__(self, path: Path, transcript: Transcript) -> None:
        self.path, self.transcript, self._lock = path, transcript, threading.Lock()
        self._latest, self._is_backed_up = path.read_bytes(), False

    def corrected(self, corrections: Corrections) -> Transcript:
        ids = enumerate(ids_of(self.transcript))
        return self.transcript.corrected({k: corrections[id] for k, id in ids if id in corrections})

    def refresh(self) -> None:
        """Start from what another program has written, if any has."""
        with self._lock:
            self._refresh()

    def save(self, corrections: Corrections, turns: list[Turn]) -> Path | None:
        """The file that was written, if there was anything to write. Others' versions are kept.

        Subtitles cannot hold a word's own time, so corrected ones are saved beside them as JSON.
        """
        with self._lock:
            self._refresh()
            is_json = self.transcript.format == "json"
            has_speakers = is_json and self.transcript.has_speakers
            if not (corrections or has_speakers or self._is_backed_up):
                return None
            content = self.corrected(corrections).export("json", turns if has_speakers else None)
            if not is_json:
                if not self._is_backed_up:
                    self._copy = free_path(self.path, self.path.stem, ".json", content)
                write_like(self.path, self._copy, content)
                self._is_backed_up = True
                return self._copy
            if content == self._latest:
                return None
            if not self._is_backed_up:
                backup = free_path(self.path, self.path.name, ".orig", self._latest)
                write_like(self.path, backup, self._latest)
            write_like(self.path, self.path, content)
            self._latest, self._is_backed_up = content, True
            return self.path

    def _refresh(self) -> None:
        if self.path.is_file() and (content := self.path.read_bytes()) != self._latest:
            self.transcript, self._latest, self._is_backed_up = (
                Transcript(self.path),
                content,
                False,
            )


def ids_of(transcript: Transcript) -> list[str]:
    """For each word, its start, and its number among any others that start then."""
    seen, ids = Counter[float](), []
    for word in transcript.words():
        ids.append(f"{word.start:.3f} {seen[word.start]}")
        seen[word.start] += 1
    return ids
