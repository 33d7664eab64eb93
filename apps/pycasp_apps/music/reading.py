"""The work on one file, which any process can do: its tags, its fingerprint and its sound."""

import contextlib
import stat
from collections.abc import Collection, Container
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
import xxhash

import pycasp
from pycasp.io import open_container
from pycasp_apps.common import extras
from pycasp_apps.music import features, tags
from pycasp_apps.music.names import Tags
from pycasp_apps.music.sound import Sound

Kind = Literal["audio", "msd"]
KINDS = {"audio": "audio files", "msd": "Million Song Dataset files"}

_N_TIMBRES, _MAX_TIMBRE = 12, 10_000  # The data set's reach some hundreds.


class Reading(NamedTuple):
    tags: Tags
    fingerprint: int
    """A hash of the encoded sound. The file's name and tags play no part in it."""
    sound: Sound | None
    """None if the fingerprint was known, so that nothing was decoded."""


def kind_of(path: Path) -> Kind:
    return "msd" if path.suffix.lower() in (".h5", ".hdf5") else "audio"


def wrong_kind(subject: str, kind: Kind) -> ValueError:
    other = KINDS["msd" if kind == "audio" else "audio"]
    return ValueError(
        f"{subject} cannot be used: this is a library of {KINDS[kind]}, and the features of "
        f"{other} are different. Give those a library of their own."
    )


def check_readable(kind: Kind) -> None:
    if kind == "msd":
        extras.require("h5py", f"Reading {KINDS[kind]}")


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
    names = tags.read(path, roots, in_container)
    if fingerprint in known:
        return Reading(names, fingerprint, None)
    samples = pycasp.load_audio(path, features.RATE)
    return Reading(names, fingerprint, features.analyse(samples, str(path)))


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
    """None if there are none. An MP3's last is left out, since tags after it can cling to it."""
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

    with path.open("rb"):  # For the usual error, if it cannot be opened.
        pass
    try:
        with h5py.File(path, "r", locking=False) as file:
            songs = file["metadata/songs"]
            n_songs, song = len(songs), songs[0]
            names = [
                song[key].decode(errors="replace") for key in ("artist_name", "title", "release")
            ]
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
    return Reading(tags.completed(Path("/", path.name), (), *names), fingerprint, sound)


def _signed(digest: bytes) -> int:
    """As SQLite's integers are."""
    return int.from_bytes(digest, "big", signed=True)
