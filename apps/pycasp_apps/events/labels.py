"""Which clips have which label: from a table, from folders, or from files of turns."""

import contextlib
import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import PyCASPWarning
from pycasp.io import (
    TurnsByRecording,
    has_columns,
    looks_like_turns,
    parse_table,
    parse_times,
    parse_turns,
    read_recording_paths,
    read_text,
    resolve_listed_path,
    rttm_id,
)
from pycasp_apps.common.files import may_be_media, media_files
from pycasp_apps.common.turns import any_turn_files
from pycasp_apps.events.classifier import NONE

Missing = Callable[[Path, Exception], None]
"""A function that is called for each recording that is not there."""


class Span(NamedTuple):
    start: float
    end: float


class Clip(NamedTuple):
    path: Path
    label: str
    fold: str = ""
    """It is empty if the list gives no folds."""
    span: Span | None = None
    beside: tuple[str, ...] = ()
    """The other labels that the recording has during the span."""

    @property
    def name(self) -> Path | str:
        return self.path if self.span is None else f"{self.path} from {self.span.start:g} s"


Listed = tuple[str, Clip]
"""Where a clip was listed, for error messages, and the clip."""


def read_labels(sources: Sequence[Path], missing: Missing) -> list[Clip]:
    """The clips in the order of their paths and times, each once."""
    clips: dict[tuple[Path, Span | None, str], Listed] = {}
    spellings = {NONE: NONE}  # Labels that differ only in case are one, as it is first written.
    for where, clip in (each for source in sources for each in _read(source)):
        label = " ".join(unicodedata.normalize("NFC", clip.label).split())
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise ValueError(f"{where}: the label {label!r} has a control character. Retype it.")
        clip = clip._replace(label=spellings.setdefault(label.casefold(), label))
        key = clip.path, clip.span, clip.label if clip.span else ""
        first, earlier = clips.setdefault(key, (where, clip))
        if earlier != clip:
            raise ValueError(
                f"{where}: {clip.path.name} has another label or fold in {first}. Keep one."
            )
    if not clips:
        raise ValueError(f"{sources[0]} lists no clips. Put one on each row, below the header.")
    if len({bool(clip.fold) for _, clip in clips.values()}) > 1:
        where = next(where for where, clip in clips.values() if not clip.fold)
        raise ValueError(f"{where}: the fold is empty. Give every clip a fold, or none of them.")

    by_path: dict[Path, list[Listed]] = {}
    for where, clip in clips.values():
        by_path.setdefault(clip.path, []).append((where, clip))
    advice = "A path is relative to the list's own folder."
    absent = {
        path: FileNotFoundError(f"{own[0][0]}: there is no file {path}. {advice}")
        for path, own in by_path.items()
        if not os.path.lexists(path)
    }
    if len(absent) == len(by_path):
        raise next(iter(absent.values()))
    for path, error in absent.items():
        missing(path, error)
    present = sorted(by_path.keys() - absent.keys())
    return [clip for path in present for clip in _with_neighbours(c for _, c in by_path[path])]


def _with_neighbours(of_one_recording: Iterable[Clip]) -> Iterator[Clip]:
    clips = sorted(of_one_recording, key=lambda clip: (clip.span or (), clip.label))
    spans = [(clip.span, clip.label) for clip in clips if clip.span]
    for clip in clips:
        start, end = clip.span or (0, float("inf"))
        labels = {label for span, label in spans if span.start < end and start < span.end}
        yield clip._replace(beside=tuple(sorted(labels - {clip.label})))


def _read(source: Path) -> Iterator[Listed]:
    if source.is_dir():
        return _in_folder(source)
    text = read_text(source)
    if has_columns(text, ["path", "label"]) or not looks_like_turns(text):
        return _in_table(source, text)
    return _in_turns(source, parse_turns(text, str(source)))


def _in_table(file: Path, text: str) -> Iterator[Listed]:
    rows = parse_table(text, str(file), ["path", "label"], ["fold", "start", "end", "duration"])
    timed = {}
    for where, (path, label, _, start, end, length) in rows.items():
        needed = {"path": path, "label": label}
        if start or end or length:
            needed |= {"start": start, "end": end or length}
            timed[where] = [start, end or length]
        for name, value in needed.items():
            if not value:
                raise ValueError(f"{where}: the {name} is empty. Fill it in, or delete the row.")
    times = dict(zip(timed, parse_times(timed), strict=True))
    for where, (path, label, fold, _, end, _) in rows.items():
        span = None
        if where in times:
            first, other = times[where]
            if not 0 <= first < (span := Span(first, other if end else first + other)).end:
                raise ValueError(f"{where}: a clip needs 0 <= start < end. Correct its times.")
        yield where, Clip(Path(resolve_listed_path(file, path)), label, _fold(fold), span)


def _fold(written: str) -> str:
    """A spreadsheet may write 1 as 1.0 or 1,0."""
    try:
        return repr(float(written.replace(",", "."))).removesuffix(".0")
    except ValueError:
        return written.casefold()


def _in_folder(folder: Path) -> Iterator[Listed]:
    """Files of turns label their recordings. Any other recording takes its subfolder's name."""
    files = any_turn_files(folder)
    timed = [each for file, own in files.items() for each in _in_turns(file, own)]
    yield from timed
    # A recording whose file of turns is empty has been listened to, and has no events.
    labelled, stems = {clip.path.resolve() for _, clip in timed}, {f.with_suffix("") for f in files}
    subfolders: dict[str, list[Path]] = {}
    with contextlib.suppress(ValueError):  # The recordings may all lie elsewhere.
        for path in media_files([folder]):
            if path.parent != folder:
                subfolders.setdefault(path.relative_to(folder).parts[0], []).append(path)
    if not (files or subfolders):
        raise ValueError(
            f"{folder} has no labels. Put each label's clips in a subfolder of that name, or put a "
            "file of turns beside each recording, or name a table with the columns path and label."
        )
    labels = {_plain(clip.label) for _, clip in timed}
    for label, paths in subfolders.items():
        whole = [p for p in paths if p.resolve() not in labelled and p.with_suffix("") not in stems]
        if 0 < len(whole) < len(paths) and _plain(label) not in labels:
            message = (
                f"Giving the label {label!r} to the recordings in {folder / label} that have no "
                f"turns, such as {whole[0].name}. To leave them out, name the files of turns "
                "instead of the folder."
            )
            warnings.warn(message, PyCASPWarning, stacklevel=2)
        yield from ((str(path.parent), Clip(path, label)) for path in whole)


def _in_turns(file: Path, recordings: TurnsByRecording) -> Iterator[Listed]:
    """A recording is the file that JSON names, or the one beside the turns of the same name."""
    named, beside = read_recording_paths(file), dict[str, Path]()
    for path in sorted(file.parent.iterdir(), reverse=True):
        if may_be_media(path) and path != file and path.is_file():
            beside |= dict.fromkeys(map(_plain, (path.stem, path.name)), path)
    for id, turns in recordings.items():
        found = beside.get(_plain(id)) or (len(recordings) == 1 and beside.get(_plain(file.stem)))
        if id in named and Path(own := resolve_listed_path(file, str(named[id]))).is_file():
            found = Path(own)
        for start, end, label in turns:
            yield str(file), Clip(found or file.parent / rttm_id(id), label, span=Span(start, end))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", rttm_id(name)).casefold()
