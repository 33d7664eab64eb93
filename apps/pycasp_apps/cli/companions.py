"""Matching each recording to what comes with it: its regions of speech, and its transcript."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from pycasp.io import one_word, read_regions
from pycasp_apps.cli.batch import Input
from pycasp_apps.cli.common import warn
from pycasp_apps.cli.results import Results

Regions = list[tuple[float, float]]

# Best first: JSON most often has the times of words, and VTT sometimes.
_ENDINGS = (".json", ".vtt", ".srt")
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][A-Za-z0-9]{2,8})*")


class SpeechFile:
    """The regions in an RTTM or UEM file."""

    def __init__(self, path: Path, n_recordings: int) -> None:
        _require_file(path)
        self._path, self._is_alone = path, n_recordings == 1
        self._regions = {_as_id(name): found for name, found in read_regions(path).items()}
        if not self._regions:
            raise ValueError(f"There are no regions in {path}. Leave out --speech to detect them.")

    def regions(self, recording: str, file: Path) -> Regions:
        for name in map(_as_id, (recording, file.name)):
            if name in self._regions:
                return self._regions[name]
        first = next(iter(self._regions))
        if self._is_alone and len(self._regions) == 1:
            warn(f"Taking {first} in {self._path} to be the recording {file}.")
            return self._regions[first]
        raise ValueError(
            f"{self._path} has no regions with the id {recording}; its first id is {first}. Make "
            "the ids agree, or leave out --speech."
        )


class TranscriptFinder:
    """The one file that was named, or the files of a folder that are named like the recordings."""

    def __init__(self, source: Path, recordings: Sequence[Input], results: Results) -> None:
        self._source, self._results = source, results
        self._stems = Counter(_composed(file.path.stem) for file in recordings)
        self._listing = functools.cache(_transcripts_by_stem)
        if not source.is_dir():
            _require_file(source)
            if len(recordings) > 1:
                raise click.UsageError(
                    f"There are {len(recordings)} recordings and one transcript. Give "
                    "--transcript a folder of transcripts that are named like the recordings."
                )

    def matches(self, file: Input) -> list[Path]:
        """Best first: by folder, name and format. An earlier result is a last resort."""
        if not self._source.is_dir():
            return [self._source]
        name, stem = _composed(file.path.name), _composed(file.path.stem)
        ranked = [
            (depth, bool(language), base != name, _ENDINGS.index(path.suffix.lower()), path)
            for depth, folder in enumerate(self._folders(file))
            for base in {name, stem}
            for language, path in self._listing(folder).get(base, [])
            # talk.two.srt is not a translation if there is a talk.two.wav.
            if not (language and f"{base}.{language}" in self._stems)
        ]
        paths = list(dict.fromkeys(path for *_, path in sorted(ranked)))
        return [path for path in paths if not self._results.is_ours(path)] or paths

    def best(self, file: Input) -> Path:
        if not (matches := self.matches(file)):
            raise ValueError(
                f"There is no transcript for {file.path} in {self._source}. Name it "
                f"{self._source / file.relative.parent / file.path.stem}.srt, .vtt or .json."
            )
        best = matches[0]
        if rivals := [path for path in matches[1:] if path.stem != best.stem]:
            warn(f"Taking {best} as the transcript of {file.path}, and not {rivals[0]}.")
        return best

    def _folders(self, file: Input) -> list[Path]:
        """Those that mirror the end of the recording's path, the deepest first."""
        if self._stems[_composed(file.path.stem)] > 1:  # Any other could hold a namesake's.
            return [self._source / file.relative.parent]
        parts = file.path.absolute().parent.parts[1:]
        tails = (parts[n:] for n in range(len(parts) + 1))
        return [self._source.joinpath(*tail) for tail in tails if ".." not in tail]


def _transcripts_by_stem(folder: Path) -> dict[str, list[tuple[str, Path]]]:
    """(language, path) for each way to read a name: talk.en.srt is of `talk` or of `talk.en`."""
    found = defaultdict(list)
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.suffix.lower() in _ENDINGS and path.is_file():
            stem = _composed(path.stem)
            found[stem].append(("", path))
            base, _, language = stem.rpartition(".")
            if _LANGUAGE.fullmatch(language):
                found[base].append((language, path))
    return found


def _as_id(name: str) -> str:
    return one_word(_composed(name))


def _composed(name: str) -> str:
    """macOS may spell the accents of a file's name differently from the text that is typed."""
    return unicodedata.normalize("NFC", name)


def _require_file(path: Path) -> None:
    path.stat()
    if not path.is_file() and not path.is_dir():
        raise ValueError(f"{path} is a pipe or a device. Save it to a file, and name that.")
