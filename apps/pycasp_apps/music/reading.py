"""Reading one song's file: its tags, a fingerprint of its encoded sound, and the sound's features.

Real tags are often missing or are placeholders, so they are cleaned, and completed from the names
of the file and its folders. This module does not use the library, so any process can run `read`.
"""

import contextlib
import functools
import io
import re
import stat
import struct
import unicodedata
from collections.abc import Collection, Container, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import av
import numpy as np
import xxhash
from tinytag import TinyTag, TinyTagException, UnsupportedFormatError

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


class Details(NamedTuple):
    """The tags that help to find a song or to tell it from another, but do not name it."""

    album_artist: str = ""
    composer: str = ""
    track: str = ""
    """Such as "7", or "2-7" on a second disc."""

    @property
    def credits(self) -> str:
        return f"{self.album_artist} {self.composer}"


class Reading(NamedTuple):
    tags: Tags
    details: Details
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
    tags, details = read_tags(path, roots, in_container)
    sound = None if fingerprint in known else analyse(pycasp.load_audio(path, RATE), str(path))
    return Reading(tags, details, fingerprint, sound)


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
    return Reading(complete_tags(Path("/", path.name), (), *names), Details(), fingerprint, sound)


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
_FIELDS = "artist", "albumartist", "composer", "title", "movement_name", "album", "disc", "track"
_CHUNK_FIELDS = {
    **{b"IART": "artist", b"INAM": "title", b"IPRD": "album", b"IMUS": "composer"},  # WAV
    **{b"AUTH": "artist", b"NAME": "title"},  # AIFF
}

_Texts = dict[str, list[str]]
"""The values of each of `_FIELDS`."""


def read_tags(
    path: Path, roots: Collection[Path], in_container: Mapping[str, str]
) -> tuple[Tags, Details]:
    """`in_container` is what FFmpeg found, for formats such as Matroska that tinytag lacks."""
    if not any((texts := _decoded_texts(path)).values()):
        others = {key.replace("_", ""): text for key, text in in_container.items()}
        texts = {field: [others.get(field.replace("_", ""), "")] for field in _FIELDS}
    artist, album_artist, composer = (
        _clean("; ".join(dict.fromkeys(name for name in texts[field] if not _is_nobody(name))))
        for field in ("artist", "albumartist", "composer")
    )
    title, movement, album, disc, track = (
        _clean("".join(texts[field][:1]))
        for field in ("title", "movement_name", "album", "disc", "track")
    )
    if fold(movement) not in fold(title):
        title = f"{title}: {movement}" if title else movement
    disc, track = (number.partition("/")[0].lstrip("0") for number in (disc, track))
    if track and disc not in ("", "1"):
        track = f"{disc}-{track}"
    tags = complete_tags(path, roots, artist or album_artist, title, album)
    return tags, Details(album_artist, composer, track)


def _decoded_texts(path: Path) -> _Texts:
    """ID3's "Latin-1", and the texts of WAV and AIFF, are in any encoding that a tagger chose.

    All such texts of a file are decoded together, since one is too short to show its encoding.
    """
    texts = _texts(_tinytag(path, encoding="latin-1"))
    if all(text.isascii() for values in texts.values() for text in values):
        return texts
    chunks = dict(_tag_chunks(path))
    raw = {
        (field, data.decode(errors="replace")): data  # As tinytag has decoded it.
        for name, field in _CHUNK_FIELDS.items()
        if (data := chunks.get(name, b"").rstrip(b"\0"))
    }
    # A text in a Unicode encoding stays the same when tinytag is given another default.
    id3 = chunks.get(b"ID3 ")  # tinytag gives no default to the ID3 inside WAV and AIFF.
    as_latin, as_ascii = (_texts(_tinytag(path, id3, encoding=e)) for e in ("latin-1", "ascii"))
    for field, values in as_latin.items():
        raw |= {(field, t): t.encode("latin-1") for t in values if t not in as_ascii[field]}
    lines = (data.partition(b"\0")[0].replace(b"\n", b" ") for data in raw.values())
    with contextlib.suppress(ValueError):  # A garbled name is no reason to refuse the song.
        mended = dict(zip(raw, decode_text(b"\n".join(lines), str(path)).split("\n"), strict=True))
        return {field: [mended.get((field, t), t) for t in texts[field]] for field in _FIELDS}
    return texts


def _texts(tag: TinyTag | None) -> _Texts:
    found = tag.as_dict() if tag else {}
    return {field: own if isinstance(own := found.get(field), list) else [] for field in _FIELDS}


def _tinytag(path: Path, chunk: bytes | None = None, **options: Any) -> TinyTag | None:
    """The tags of a file, or of one chunk of it. Its name counts only if its content is unknown."""
    with io.BytesIO(chunk) if chunk else path.open("rb") as file:
        with contextlib.suppress(TinyTagException):
            try:
                return TinyTag.get(file_obj=file, duration=False, **options)
            except UnsupportedFormatError:
                return TinyTag.get(path, duration=False, **options)
        return None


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


def _tag_chunks(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk of tags in a WAV or AIFF file: its name in capitals, and its content."""
    with path.open("rb") as file:
        if not (order := {b"RIFF": "<", b"FORM": ">"}.get(file.read(12)[:4])):
            return
        while len(header := file.read(8)) == 8:
            name, size = struct.unpack(f"{order}4sI", header)
            if name == b"LIST":
                file.read(4)  # Its own chunks follow its kind.
            elif name.upper() in (b"ID3 ", *_CHUNK_FIELDS):
                yield name.upper(), file.read(size + size % 2)
            else:
                file.seek(size + size % 2, 1)


def cover(path: Path) -> bytes | None:
    """The picture in the file, or else the one that lies beside it."""
    if (tag := _tinytag(path, image=True)) and (image := tag.images.any):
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
# Not "&", nor the slash of AC/DC, nor the name in "Little Feat and Friends".
_BETWEEN_ARTISTS = re.compile(
    r";| / | [(\[]?(?:feat\.|ft\.|featuring |feat (?!and |with |feat|ft\.)(?=\w))", re.IGNORECASE
)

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
    names = (name if "(" in name or "[" in name else name.rstrip(")]") for name in parts)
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
