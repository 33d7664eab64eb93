"""What goes with a recording: its turns, and the files that hold those, its regions of speech and
its transcript. The files are matched to recordings by their names and ids.
"""

import functools
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pycasp import PyCASPWarning, Turn, read_turns
from pycasp.io import (
    TURN_SUFFIXES,
    Diarization,
    TurnsByRecording,
    looks_like_turns,
    looks_like_turns_with_words,
    read_regions,
    read_text,
    rttm_id,
)
from pycasp_apps.common.batch import RefusalError
from pycasp_apps.common.files import Input
from pycasp_apps.common.results import Results

if TYPE_CHECKING:  # The command imports this module before NumPy may be loaded.
    from pycasp.io import MediaClock


def with_clock(
    turns: Iterable[Turn], clock: "MediaClock | None", microphones: Sequence[Any] = ()
) -> Diarization:
    """Turns that know how their recording was read. Few recordings have a clock of their own."""
    timed = Diarization.of(turns)
    timed.clock, timed.microphones = clock or None, microphones
    return timed


def clock_of(turns: Iterable[Turn]) -> "MediaClock | None":
    return turns.clock if isinstance(turns, Diarization) else None


# Speakers' labels.

NOBODY = "nobody"
LINKED_PREFIX = "person_"
VOICES_FILE = ".pycasp-voices"
"""It lies at the top of a folder of linked results."""


def is_anonymous(label: str) -> bool:
    """Whether it is a label that a diarizer gives, ours or another, and so nobody's name."""
    numbered = rf"{NOBODY}|(speaker|spk|unknown|s)?[-_\s]?\d+|<na>"
    return is_linked(label) or bool(re.fullmatch(numbered, label.lower()))


def is_linked(label: str) -> bool:
    """Whether it is a label that means one person in all the recordings that were linked."""
    return bool(re.fullmatch(rf"{LINKED_PREFIX}[0-9]{{1,9}}", label))


def linked_folder(file: Path) -> Path | None:
    """The folder of linked results that the file lies in, if any."""
    return next((each for each in file.resolve().parents if (each / VOICES_FILE).exists()), None)


# Files of turns.

# The endings that only files of turns have, and those that notes and transcripts have too.
_OURS, _ANYONES = (".rttm", ".textgrid", ".eaf"), (".txt", ".csv", ".tsv", ".json", ".jsonl")
_COPY = re.compile(r"(.+)\.copy(\.\d+)?")


class FoundTurns(NamedTuple):
    """One recording's turns, and where they are."""

    file: Path
    relative: Path
    """The file's place below the folder in which it was found."""
    id: str
    turns: list[Turn]
    shares_file: bool = False

    def as_input(self) -> Input:
        """Its recording, which is named like the file of turns unless others share that file."""
        name = f"{self.id.replace('/', '_')}.rttm" if self.shares_file else self.file.name
        return Input(self.file.parent / name, self.relative.parent / name)


def find_turns(paths: Sequence[Path]) -> dict[str, FoundTurns]:
    """The recordings in files and folders of turns, by id, or by path where two share an id."""
    found = []
    for path in dict.fromkeys(paths):
        files = _turn_files(path) if path.is_dir() else {path: read_turns(path)}
        for file, recordings in files.items():
            relative = file.relative_to(path if path.is_dir() else path.parent)
            for id, turns in recordings.items():
                place = place_of(id, relative) if path.is_dir() else path.as_posix()
                found.append((place, FoundTurns(file, relative, id, turns, len(recordings) > 1)))
    counts, result = Counter(each.id for _, each in found), dict[str, FoundTurns]()
    for place, each in found:
        if (name := each.id if counts[each.id] == 1 else place) in result:
            raise ValueError(
                f"{each.file} has turns for {each.id}, as another file does. Leave one out."
            )
        result[name] = each
    return result


def place_of(id: str, relative: Path) -> str:
    """The name of a recording whose id is not unique: the id, below its file's subfolder."""
    return (relative.parent / id.replace("/", "_")).as_posix()


def _turn_files(folder: Path) -> dict[Path, TurnsByRecording]:
    if not (found := any_turn_files(folder)):
        raise ValueError(f"There are no files of turns in the folder {folder}.")
    return found


def any_turn_files(folder: Path) -> dict[Path, TurnsByRecording]:
    """The files of turns in a folder and below it. Notes beside them are left out.

    A recording's turns are often there in two formats. Then the newer file is taken. A transcript
    with speakers, such as talk.words.tsv, is taken only if there is no plain file of turns for it.
    """
    plain, worded = dict[Path, list[Path]](), list[Path]()
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or path.suffix.lower() not in (*_OURS, *_ANYONES) or not path.is_file():
            continue
        if path.suffix.lower() in _OURS:
            plain.setdefault(path.with_suffix(""), []).append(path)
        elif looks_like_turns_with_words(text := read_text(path)):
            worded.append(path)
        elif looks_like_turns(text):
            plain.setdefault(path.with_suffix(""), []).append(path)
    has_plain = set(plain)
    for path in worded:
        if not has_plain & {base := path.with_suffix(""), base.with_suffix("")}:
            plain.setdefault(base, []).append(path)

    found: dict[Path, TurnsByRecording] = {}
    for base, paths in sorted(plain.items()):
        if (original := original_of(base.name)) and base.with_name(original) in plain:
            _warn(
                f"Leaving out {paths[0]}, a second version that a review saved. To count it in "
                "place of the first, move the first away."
            )
            continue
        newest, *older = sorted(paths, key=lambda path: -path.stat().st_mtime_ns)
        for path in older:
            _warn(f"Taking {newest}, and not the older {path.name}.")
        found[newest] = read_turns(newest)
    return found


def original_of(stem: str) -> str | None:
    """If a review's copy has this stem, that of the file beside which it was saved."""
    copied = _COPY.fullmatch(stem)
    return copied[1] if copied else None


def turns_beside(recording: Path) -> list[Path]:
    """The files of turns that are named like it, the newest first."""
    beside = (recording.with_suffix(ending) for ending in TURN_SUFFIXES.values())
    texts = {path: read_text(path) for path in beside if path.is_file()}
    found = [path for path, text in texts.items() if looks_like_turns(text)]
    # An export of the transcript has the turns too, but is not where they are corrected.
    if recording.with_suffix(".rttm") in found and transcripts_beside(recording):
        results = Results(force=False)
        found = [x for x in found if x.suffix == ".rttm" or not results.is_export(x)]
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


def turns_of(recording: Path, file: Path) -> list[Turn]:
    recordings = read_turns(file)
    return recordings.get(id_of(recording, recordings, file), [])


def id_of(recording: Path, recordings: TurnsByRecording, file: Path) -> str:
    """The id under which a file of turns has this recording, or would have it if it is empty."""
    own = rttm_id(recording.stem)
    for id in recordings:
        if _as_id(id) in (_as_id(own), _as_id(recording.name)):
            return id
    if len(recordings) > 1:
        raise ValueError(f"{file} has no turns whose id is {own}. Add them, or correct the id.")
    only = next(iter(recordings), own)
    if only not in (own, rttm_id(file.stem)):
        _warn(f"Taking {only} in {file} to be the recording {recording}.")
    return only


# Regions of speech, and transcripts.

Regions = list[tuple[float, float]]

# Best first: JSON most often has the times of words, and VTT sometimes.
_TRANSCRIPT_ENDINGS = (".json", ".vtt", ".srt")
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][A-Za-z0-9]{2,8})*")


def transcripts_beside(recording: Path) -> list[Path]:
    """The files that are named like it and may be its transcript, the best first."""
    return [path for path in map(recording.with_suffix, _TRANSCRIPT_ENDINGS) if path.is_file()]


def transcripts_below(folder: Path) -> list[list[Path]]:
    """For each name in a folder and below it, the files that may be transcripts, the best first."""
    by_name = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _TRANSCRIPT_ENDINGS and not is_hidden and path.is_file():
            by_name[path.with_suffix("")].append(path)
    return [
        sorted(own, key=lambda x: _TRANSCRIPT_ENDINGS.index(x.suffix.lower()))
        for own in by_name.values()
    ]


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
            _warn(f"Taking {first} in {self._path} to be the recording {file}.")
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
                raise RefusalError(
                    f"There are {len(recordings)} recordings and one transcript. Give "
                    "--transcript a folder of transcripts that are named like the recordings."
                )

    def matches(self, file: Input) -> list[Path]:
        """Best first: by folder, name and format. An earlier result is a last resort."""
        if not self._source.is_dir():
            return [self._source]
        name, stem = _composed(file.path.name), _composed(file.path.stem)
        ranked = [
            (
                depth,
                bool(language),
                base != name,
                _TRANSCRIPT_ENDINGS.index(path.suffix.lower()),
                path,
            )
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
            _warn(f"Taking {best} as the transcript of {file.path}, and not {rivals[0]}.")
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
        if path.suffix.lower() in _TRANSCRIPT_ENDINGS and path.is_file():
            stem = _composed(path.stem)
            found[stem].append(("", path))
            base, _, language = stem.rpartition(".")
            if _LANGUAGE.fullmatch(language):
                found[base].append((language, path))
    return found


def _composed(name: str) -> str:
    """macOS may spell the accents of a file's name differently from the text that is typed."""
    return unicodedata.normalize("NFC", name)


def _require_file(path: Path) -> None:
    path.stat()
    if not path.is_file() and not path.is_dir():
        raise ValueError(f"{path} is a pipe or a device. Save it to a file, and name that.")


def _as_id(name: str) -> str:
    return rttm_id(_composed(name))


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)
