"""Reading one song's file: its tags, a fingerprint of its encoded sound, and the sound's features.

Real tags are often missing or are placeholders, so they are cleaned, and completed from the names
of the file and its folders. This module does not use the library, so any process can run `read`.
"""

import contextlib
import functools
import re
import stat
import struct
import unicodedata
from collections.abc import Collection, Container, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
import xxhash
from tinytag import TinyTag, TinyTagException

import pycasp
from pycasp.io import decode_text, open_container
from pycasp_apps.common import extras
from pycasp_apps.music.features import RATE, Sound, analyse

Kind = Literal["audio", "msd"]
_KINDS = {"audio": "audio files", "msd": "Million Song Dataset files"}

_N_TIMBRES, _MAX_TIMBRE = 12, 10_000  # The data set's reach some hundreds.


class Tags(NamedTuple):
    """Each is one line of printable text, and empty if it is unknown."""

    artist: str
    title: str
    album: str

    @property
    def artists(self) -> list[str]:
        """Each artist who is credited."""
        return list(_credited(self.artist))

    @property
    def names_one_song(self) -> bool:
        """Whether another file with this artist and title would be the same song."""
        is_shared = _is_untitled(self.title) or _SHARED_TITLE.fullmatch(" ".join(words(self.title)))
        return bool(self.artists) and not is_shared


class Reading(NamedTuple):
    tags: Tags
    fingerprint: int
    """A hash of the encoded sound. The file's name and tags play no part in it."""
    sound: Sound | None
    """None if the fingerprint was known, so that nothing was decoded."""


def kind_of(path: Path) -> Kind:
    return "msd" if path.suffix.lower() in (".h5", ".hdf5") else "audio"


def wrong_kind(subject: str, kind: Kind) -> ValueError:
    other = _KINDS["msd" if kind == "audio" else "audio"]
    return ValueError(
        f"{subject} cannot be used: this is a library of {_KINDS[kind]}, and the features of "
        f"{other} are different. Give those a library of their own."
    )


def check_readable(kind: Kind) -> None:
    if kind == "msd":
        extras.require("h5py", f"Reading {_KINDS[kind]}")


def read(path: Path, *, kind: Kind, known: Container[int], roots: Collection[Path] = ()) -> Reading:
    """Raises OSError or ValueError if the file is not a song of that kind. `roots` are the folders
    that were named to be indexed."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(f"{path} is not a plain file. Name the file of one song.")
    if kind_of(path) != kind:
        raise wrong_kind(str(path), kind)
    if kind == "msd":
        return _read_msd(path)
    in_container, fingerprint = _identify(path)
    names = read_tags(path, roots, in_container)
    sound = None if fingerprint in known else analyse(pycasp.load_audio(path, RATE), str(path))
    return Reading(names, fingerprint, sound)


def _identify(path: Path) -> tuple[dict[str, str], int]:
    """The container's tags and the fingerprint, without decoding."""
    with path.open("rb", buffering=0) as file:
        with contextlib.suppress(av.FFmpegError, OSError, IndexError), open_container(file) as c:
            if (stream := c.streams.best("audio")) and (digest := _hash_packets(c, stream)):
                return {key.lower(): value for key, value in c.metadata.items()}, _signed(digest)
        # load_audio may still read what FFmpeg cannot, or else will say what is wrong with it.
        file.seek(0)
        whole = xxhash.xxh3_64()
        while block := file.read(1 << 20):
            whole.update(block)
    return {}, _signed(whole.digest())


def _hash_packets(container: av.container.InputContainer, stream: av.stream.Stream) -> bytes | None:
    """None if there are no packets. An MP3's last is left out, since it may include tags."""
    digest, last = xxhash.xxh3_64(), b""
    for packet in container.demux(stream):
        if packet.size:
            digest.update(last)
            last = bytes(packet)
    if container.format.name != "mp3":
        digest.update(last)
    return digest.digest() if last else None


def _read_msd(path: Path) -> Reading:
    import h5py

    path.open("rb").close()  # For the usual error, if it cannot be opened.
    try:
        with h5py.File(path, "r", locking=False) as file:
            songs = file["metadata/songs"]
            n_songs, song, keys = len(songs), songs[0], ("artist_name", "title", "release")
            names = [song[key].decode(errors="replace") for key in keys]
            seconds = float(file["analysis/songs"][0]["duration"])
            timbre = np.array(file["analysis/segments_timbre"], np.float64)
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise OSError(
            f"{path} is damaged, or is not a song file of the Million Song Dataset: {error}."
        ) from error
    if n_songs != 1:
        raise ValueError(
            f"{path} holds {n_songs} songs. Use the data set's files of one song each."
        )
    if timbre.shape[1:] != (_N_TIMBRES,) or not len(timbre):
        raise ValueError(
            f"{path} has no timbre: expected rows of {_N_TIMBRES}, not {timbre.shape}."
        )
    if not (np.abs(timbre) < _MAX_TIMBRE).all() or not np.isfinite(seconds):
        raise ValueError(f"{path} is damaged: its timbre or duration is not a plausible number.")
    nothing = np.empty(0, np.float32)
    sound = Sound.of(seconds, timbre.astype(np.float32), nothing, nothing)
    fingerprint = _signed(xxhash.xxh3_64_digest(timbre.data))
    return Reading(complete_tags(Path("/", path.name), (), *names), fingerprint, sound)


def _signed(digest: bytes) -> int:
    """SQLite's integers are signed."""
    return int.from_bytes(digest, "big", signed=True)


# Finding a song's tags and its cover.

_NUMBER = re.compile(r"^(\d-)?(\d{1,3}(\. | - |_-_)|0\d[ _.-])(?=\S)")
_LIKE_A_NUMBER = re.compile(r"^(\d-)?\d\d[ _.-](?=\S)")  # Or like "99 Luftballons".
_DISC = re.compile(r"(cd|dis[ck]) ?\d+")
_SHELVES = re.compile(  # Folders that are named after no artist or album.
    r"(my |new |itunes )?(musi[ck]a?|musique|songs|audio|mp3s?|flac|media|library|collection)|"
    r"downloads?|desktop|documents|compilations|misc|te?mp|mnt|home|data|"
)
_COVER = re.compile(r"(cover|folder|front|album(art)?)\.(jpe?g|png)", re.IGNORECASE)


def read_tags(path: Path, roots: Collection[Path], in_container: Mapping[str, str]) -> Tags:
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
    artist = "; ".join(dict.fromkeys(name for name in artists if not _is_nobody(name)))
    artist, title, album = artist or "".join(album_artists[:1]), titles[:1], albums[:1]
    return complete_tags(path, roots, artist, "".join(title), "".join(album))


def complete_tags(
    path: Path, roots: Collection[Path] = (), artist: str = "", title: str = "", album: str = ""
) -> Tags:
    """Fill in tags that are missing or are placeholders, from a path like "Artist/Album/07
    Title.mp3" or "07 - Artist - Title.mp3". `roots` are the folders that were named to be
    indexed."""
    artist, album = ("" if _is_nobody(name) else _clean(name) for name in (artist, album))
    title, stem = _clean(title), _clean(path.stem)
    if artist and not _is_untitled(title):
        return Tags(artist, title, album)
    name = _NUMBER.sub("", stem)
    if name == stem and _LIKE_A_NUMBER.match(stem) and any(path.parent.glob("*01[ _.-]*")):
        name = _LIKE_A_NUMBER.sub("", stem)
    is_numbered, (first, dash, rest) = name != stem, name.partition(" - ")
    if not title or (_is_untitled(title) and (is_numbered or dash)):
        title = name
        if dash and fold(artist) in ("", fold(first)):
            artist, title = artist or first, _NUMBER.sub("", rest)
    if not artist:
        artist, folder = _from_folders(path, roots, is_numbered)
        album = album or folder
    return Tags(artist, title, album)


def _from_folders(path: Path, roots: Collection[Path], is_numbered: bool) -> tuple[str, str]:
    """An artist and an album. A folder outside the roots counts only if the track has a number."""
    folder, names = path.parent.resolve(), list[str]()
    for each in [folder, *folder.parents][bool(_DISC.fullmatch(fold(folder.name))) :][:2]:
        is_inside = any(root in each.parents for root in roots)
        if _SHELVES.fullmatch(fold(each.name)) or each == Path.home():
            break
        if is_inside or is_numbered:
            names.insert(0, "" if _is_nobody(each.name) else _clean(each.name))
    if len(names) == 1:
        first, dash, rest = names[0].partition(" - ")
        return (first, rest) if dash else ("", first if is_numbered else "")
    return (names[0], names[1]) if names else ("", "")


def _riff_texts(path: Path) -> Iterator[tuple[str, str]]:
    """Each text in a WAV file's INFO list: as tinytag decodes it (UTF-8), and decoded correctly."""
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


# Cleaning names, recognising placeholders, and folding names so that they match what is typed.

_MAX_TAG = 500
_ACCENTS = re.compile("[\u0300-\u036f]")  # Other marks, such as Hindi's vowels, are spelling.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff]")
# What Unicode does not take apart: letters with strokes, ligatures, and typeset punctuation.
_TYPESET = "øłđðħ\u0131\u2018\u2019\u201c\u201d\u2010\u2013\u2014_"
_PLAIN = str.maketrans(
    dict(zip(_TYPESET, "olddhi''\"\"--- ", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_BETWEEN_ARTISTS = re.compile(r";| / | \(?(?:feat\.?|ft\.|featuring) ")  # Not "&", nor AC/DC's.

# What rippers and players write, in several languages, when they do not know.
_UNKNOWN = (
    "unknown|unbekannte?[rs]?|inconnu|desconocido|desconhecido|sconosciuto|onbekende?|no|new|"
    "various|varios|vari|divers|verschiedene|неизвестныи"
)
_ROLE = "artist[aes]?s?|artiest|kunstler|interpret(en)?|album|исполнитель|альбом"
_NOBODY = re.compile(
    f"({_UNKNOWN}) ({_ROLE})( [0-9 ]+)?|({_ROLE}) ({_UNKNOWN})|unknown|various|v ?a|n a|artist|"
    "未知艺术家|不明なアーティスト"
)
_UNTITLED = re.compile(
    "((audio ?|cd ?|unknown )?track|piste|pista|titel|title|traccia|faixa|spur|дорожка|трек|"
    "untitled|unknown( title)?|no title)( no)? ?[0-9]*"
)
# These are real titles, but an artist may give one to many pieces.
_SHARED_TITLE = re.compile(
    r"\D{0,12}\d{1,3}|([ivx]+ )?(intro|outro|interlude|prelude|skit|bonus track|hidden track|"
    "overture|finale|theme|allegro|adagio|andante|largo|presto)"
)


@functools.lru_cache(maxsize=1024)
def _credited(artist: str) -> tuple[str, ...]:
    parts = map(str.strip, _BETWEEN_ARTISTS.split(artist))
    names = (name if "(" in name else name.removesuffix(")") for name in parts)
    return tuple(name for name in names if not _is_nobody(name))


def _is_nobody(name: str) -> bool:
    return not _clean(name) or bool(_NOBODY.fullmatch(" ".join(words(name))))


def _is_untitled(title: str) -> bool:
    return not title or bool(_UNTITLED.fullmatch(" ".join(words(title))))


def words(text: str) -> list[str]:
    """The folded text, cut at spaces and at punctuation."""
    if not (folded := fold(text)).replace(" ", "").isalnum():
        folded = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded)
    return folded.split()


def spellings(text: str) -> list[list[str]]:
    """The words of each piece between spaces. "R.E.M." can be typed as those, or all joined."""
    return [own for piece in fold(text).replace("&", " and ").split() if (own := words(piece))]


def fold(text: str) -> str:
    """A key that is the same for names that differ only in case, accents or spacing."""
    if text.isascii() and text.isprintable():
        return " ".join(text[:_MAX_TAG].lower().replace("_", " ").split())
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", _clean(text)).casefold())
    return " ".join(bare.translate(_PLAIN).split())


def searchable(text: str) -> str:
    """The words under which the full-text index holds a name."""
    return " ".join(dict.fromkeys(w for own in spellings(text) for w in [*own, "".join(own)]))


def _clean(text: str) -> str:
    encodable = text.encode(errors="replace").decode()  # A file's name may not be Unicode.
    return " ".join(_UNPRINTABLE.sub(" ", encodable).split())[:_MAX_TAG]
