"""Finding the recordings in folders, and giving each a name."""

import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from pycasp import PyCASPWarning
from pycasp.io import (
    File,
    hdfs_files,
    is_hdfs,
    is_path_or_file,
    read_path_list,
    read_regions,
    resolve_listed_path,
    rttm_id,
)

# What lies beside recordings. Sound comes under too many endings to list those instead, and a
# recording that is skipped in silence is worse than a stray file that is named in an error.
_NOT_MEDIA = frozenset(
    ending
    for kind in (
        "rttm uem stm ctm mdtm lab seg textgrid eaf trs cha phn wrd",  # Annotations.
        "srt vtt ass ssa sub sbv lrc ttml",  # Subtitles.
        "txt text md rst log nfo html htm xml pdf rtf doc docx odt ppt pptx",  # Documents.
        "csv tsv xls xlsx ods json jsonl yaml yml toml ini cfg conf db sqlite npz",  # Data.
        "lst list scp m3u m3u8 pls cue md5 sha1 sha256 sfv",  # Lists of files.
        "png jpg jpeg gif bmp tif tiff webp heic svg ico",  # Pictures.
        "zip gz tgz bz2 xz zst tar 7z rar",  # Archives.
        "py pyc ipynb sh bat exe lnk url",  # Programs.
        "aup aup3 rpp reapeaks pkf sfk asd bak orig tmp part lock",  # From editors and downloads.
        "segments utt2spk spk2utt utt2dur reco2dur reco2file_and_channel",  # Kaldi's.
        "readme license licence copying notice makefile",  # Whole names.
    )
    for ending in kind.split()
)


class Input(NamedTuple):
    """A recording of a batch."""

    path: Path
    relative: Path
    """Its place below the folder in which it was found, or else just its name."""
    uri: str | None = None
    """For a file in HDFS, whose `path` only gives it a name."""
    named: str = ""
    """The argument or the line of a list that led to it."""
    id: str | None = None
    """The id that a list gave it."""

    @property
    def source(self) -> Path | str:
        return self.uri or self.path

    def mirrored(self, folder: Path, ending: str) -> Path:
        """Where its result goes in a folder, below the same subfolders as the recording."""
        return folder / self.relative.parent / f"{self.relative.stem}.{ending}"


def inputs_in(given: str, in_hdfs_too: bool) -> Iterator[Input]:
    """The recordings that one argument stands for: a file, or those below a folder."""
    if is_kaldi_list(Path(given)):
        yield from _kaldi_inputs(Path(given))
        return
    # As for rsync, what follows "/./" is the part of a path that is mirrored.
    top, mark, _ = given.rpartition("/./")
    sources: Sequence[Path | str]
    if not is_hdfs(given):
        sources = media_files([given])
    elif in_hdfs_too:
        sources = hdfs_media_files(given.replace("/./", "/"))
    else:
        raise ValueError(f"{given} is in HDFS, and this command needs files on a disk.")
    for source in sources:
        path, root = Path(source), Path(top + mark if mark else given)
        relative = Path(path.name) if path == root else path.relative_to(root)
        yield Input(path, relative, source if isinstance(source, str) else None, given)


def is_kaldi_list(path: Path) -> bool:
    """Whether it is a `wav.scp`, or the `segments` beside one. Any other scp file has features."""
    name = path.name.lower()
    return ("wav" in name and name.endswith(".scp")) or is_kaldi_segments(path)


def is_kaldi_segments(path: Path) -> bool:
    return path.name.lower() == "segments" and os.path.isfile(path)  # noqa: PTH113


def _kaldi_inputs(given: Path) -> list[Input]:
    """Each line is an id and a path, which starts from the current folder or else the list's."""
    listing, found = given.with_name("wav.scp") if is_kaldi_segments(given) else given, {}
    for where, text, cells in read_path_list(listing, before=1):
        if text.rstrip().endswith("|") or cells[-1].startswith("|"):
            raise ValueError(
                f"{where} is a command, and PyCASP never runs one. Give the path of the recording "
                "itself, which may be in any format, such as SPHERE, FLAC or MP3."
            )
        if len(cells) != 2:
            raise ValueError(f"{where}: expected an id and a path, but found {text!r}.")
        id, written = rttm_id(cells[0]), cells[1]
        if id in found:
            raise ValueError(f"{where}: the id {id} has come before. Give each recording its own.")
        path = Path(written if os.path.lexists(written) else resolve_listed_path(listing, written))
        name = re.sub(r"[/\\:]|^\.", "_", id) + (path.suffix or ".wav")
        found[id] = Input(path, Path(name), None, str(given), id)
    if not found:
        raise ValueError(
            f"There are no recordings in {listing}. Put an id and a path on each line."
        )
    if is_kaldi_segments(given):
        wanted = {rttm_id(id) for id in read_regions(given)}
        if missing := wanted - found.keys():
            raise ValueError(
                f"{given} has the recording {min(missing)}, which {listing} lacks. Add it."
            )
        return [file for id, file in found.items() if id in wanted]
    return [*found.values()]


def media_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The paths in order, each once, with a folder replaced by the recordings below it, sorted.

    Hidden files, and those that are plainly not audio, video or features, are left out of a
    folder. A path that is not a folder is always taken, even if there is no such file.
    """
    files: list[Path] = []
    for path in map(Path, paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises if the name is too long.)
        found = list(_below(path, frozenset())) if is_folder else [path]
        if not found:
            raise ValueError(
                f"There are no audio, video or feature files in the folder {path}. "
                "To use one that is hidden or oddly named, name the file itself."
            )
        files += found
    return list(dict.fromkeys(files))


def files_in(source: object) -> list[File]:
    """The files of a recording that is given as one file or a list of them. Samples have none."""
    each = source if isinstance(source, list | tuple) else [source]
    files = list(itertools.takewhile(is_path_or_file, each))
    return cast(list[File], files) if len(files) == len(each) else []


def hdfs_media_files(uri: str) -> list[str]:
    """`media_files` for HDFS. A name with an ending is taken for a file, without asking HDFS."""
    if Path(uri).suffix and not uri.endswith("/"):
        return [uri]
    found = [file for file in hdfs_files(uri) if file == uri or may_be_media(Path(file))]
    if not found:
        raise ValueError(f"There are no audio, video or feature files in the folder {uri}.")
    return found


def may_be_media(path: Path) -> bool:
    return path.name[0] != "." and path.name.rpartition(".")[2].lower() not in _NOT_MEDIA


def _below(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link that leads back up.
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            message = f"Skipping the folder {path}, which you have no permission to read."
            warnings.warn(message, PyCASPWarning, stacklevel=2)
        elif path.is_dir():
            yield from _below(path, ancestors | {real})
        elif may_be_media(path):
            yield path


def recording_ids(files: Sequence[Path]) -> list[str]:
    """An id for each, to use in RTTM: its stem as one word, or more of its path if stems clash."""
    namesakes = defaultdict(list)
    for file in files:
        namesakes[rttm_id(file.stem)].append(file.absolute().parent)
    shared = {name: os.path.commonpath(folders) for name, folders in namesakes.items()}
    ids: dict[str, None] = {}  # An ordered set.
    for file in files:
        name = rttm_id(file.stem)
        if len(namesakes[name]) > 1:
            name = rttm_id("_".join(file.absolute().relative_to(shared[name]).parts))
        while name in ids:
            name += "_"
        ids[name] = None
    return list(ids)
