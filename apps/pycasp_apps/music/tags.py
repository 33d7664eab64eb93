"""What a song's file says of it: its tags, its place among the folders, and its cover."""

import contextlib
import re
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tinytag import TinyTag, TinyTagException

from pycasp.io import decode_text
from pycasp_apps.music.names import Tags, clean, fold, is_nobody, is_untitled

_NUMBER = re.compile(r"^(\d-)?(\d{1,3}(\. | - |_-_)|0\d[ _.-])(?=\S)")
_LIKE_A_NUMBER = re.compile(r"^(\d-)?\d\d[ _.-](?=\S)")  # Or like "99 Luftballons".
_DISC = re.compile(r"(cd|dis[ck]) ?\d+")
_SHELVES = re.compile(  # Folders that are named after no artist or album.
    r"(my |new |itunes )?(musi[ck]a?|musique|songs|audio|mp3s?|flac|media|library|collection)|"
    r"downloads?|desktop|documents|compilations|misc|te?mp|mnt|home|data|"
)
_COVER = re.compile(r"(cover|folder|front|album(art)?)\.(jpe?g|png)", re.IGNORECASE)


def read(path: Path, roots: Collection[Path], in_container: Mapping[str, str]) -> Tags:
    """`in_container` is what FFmpeg found, for formats such as Matroska that tinytag lacks."""
    try:
        # Windows-1252 is Latin-1 as taggers really write it.
        found = TinyTag.get(path, duration=False, encoding="cp1252").as_dict()
        mended = dict(_riff_texts(path))
        artists, album_artists, titles, albums = (
            [mended.get(text, text) for text in values] if isinstance(values, list) else []
            for values in map(found.get, ("artist", "albumartist", "title", "album"))
        )
    except TinyTagException:
        artists, album_artists, titles, albums = (
            [in_container.get(key, "")] for key in ("artist", "album_artist", "title", "album")
        )
    artist = "; ".join(dict.fromkeys(name for name in artists if not is_nobody(name)))
    artist, title, album = artist or "".join(album_artists[:1]), titles[:1], albums[:1]
    return completed(path, roots, artist, "".join(title), "".join(album))


def completed(
    path: Path, roots: Collection[Path] = (), artist: str = "", title: str = "", album: str = ""
) -> Tags:
    """What is missing or only a placeholder is taken from "Artist/Album/07 Title.mp3" or from
    "07 - Artist - Title.mp3". `roots` are the folders that were named to be indexed."""
    artist, album = ("" if is_nobody(name) else clean(name) for name in (artist, album))
    title, stem = clean(title), clean(path.stem)
    if artist and not is_untitled(title):
        return Tags(artist, title, album)
    name = _NUMBER.sub("", stem)
    if name == stem and _LIKE_A_NUMBER.match(stem) and any(path.parent.glob("*01[ _.-]*")):
        name = _LIKE_A_NUMBER.sub("", stem)
    is_numbered, (first, dash, rest) = name != stem, name.partition(" - ")
    if not title or (is_untitled(title) and (is_numbered or dash)):
        title = name
        if dash and fold(artist) in ("", fold(first)):
            artist, title = artist or first, _NUMBER.sub("", rest)
    if not artist:
        artist, folder = _from_folders(path, roots, is_numbered)
        album = album or folder
    return Tags(artist, title, album)


def _from_folders(path: Path, roots: Collection[Path], is_numbered: bool) -> tuple[str, str]:
    """An artist and an album. Above the roots, only a track number shows that folders are such."""
    folder, names = path.parent.resolve(), list[str]()
    for each in [folder, *folder.parents][bool(_DISC.fullmatch(fold(folder.name))) :][:2]:
        is_inside = any(root in each.parents for root in roots)
        if _SHELVES.fullmatch(fold(each.name)) or each == Path.home():
            break
        if is_inside or is_numbered:
            names.insert(0, "" if is_nobody(each.name) else clean(each.name))
    if len(names) == 1:
        first, dash, rest = names[0].partition(" - ")
        return (first, rest) if dash else ("", first if is_numbered else "")
    return (names[0], names[1]) if names else ("", "")


def _riff_texts(path: Path) -> Iterator[tuple[str, str]]:
    """Each text of a WAV file's INFO list as tinytag gives it, taken for UTF-8, and as it is."""
    with path.open("rb") as file:
        if file.read(12)[:4] != b"RIFF":
            return
        while len(header := file.read(8)) == 8:
            name, size = struct.unpack("<4sI", header)
            if name == b"LIST":
                file.read(4)  # Its own chunks follow its kind.
            elif name in (b"IART", b"INAM", b"IPRD"):
                text = file.read(size + size % 2).partition(b"\0")[0]
                with contextlib.suppress(ValueError):
                    yield text.decode(errors="replace"), decode_text(text, str(path))
            else:
                file.seek(size + size % 2, 1)


def cover(path: Path) -> bytes | None:
    """The picture in the file, or else the one that lies beside it."""
    with contextlib.suppress(TinyTagException):
        if image := TinyTag.get(path, duration=False, image=True).images.any:
            return image.data
    beside = sorted(file for file in path.parent.iterdir() if _COVER.fullmatch(file.name))
    return beside[0].read_bytes() if beside else None
