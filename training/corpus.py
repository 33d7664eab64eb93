"""The recordings that the networks learn from. README.md credits them."""

import re
import subprocess
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

import pycasp

Samples = NDArray[np.float32]
RATE = 16000
_MAX_SECONDS = 150
_SOUNDS = (".flac", ".g722", ".mp3", ".ogg", ".opus", ".wav")


class Part(NamedTuple):
    """The files of some Debian packages whose paths match one pattern and not the other."""

    kind: str
    weight: float
    """How often it is drawn, among the parts of its kind."""
    packages: tuple[str, ...]
    wanted: str = ""
    unwanted: str = "^$"


_ASTERISK = tuple(f"asterisk-core-sounds-{code}-g722" for code in ("en", "es", "fr", "it", "ru"))
_NOT_WORDS = "silence|beep|tone|monkeys"
_GAMES = ("colobot-common-sounds", "flare-game", "hedgewars-data", "widelands-data")
_HAS_WORDS = "voices|merchant|tavern|inn|Market|Resid|School|Univ|Sports|Shanty|Health|Commune"
_MORE_GAMES = ("btanks-data", "extremetuxracer-data", "naev-data")
_MUSIC_ONLY = ("boswars-data", "fillets-ng-data", "freedroidrpg-data", "xmoto-data")
_ALBUMS = ("asc-music", "asterisk-moh-opsound-g722", "planetblupi-music-ogg", "warzone2100-music")
_IS_MUSIC = "(?i)music|theme|tunes"

PARTS = (
    Part("speech", 3, ("fillets-ng-data-cs", "fillets-ng-data-nl"), r"-(m|v|hs|c)-"),
    Part("speech", 1, _ASTERISK, unwanted=_NOT_WORDS),
    Part("speech", 1, ("tuxpaint-stamps-default",), "_desc"),
    Part("speech", 1, ("ktuberling-data",)),
    Part("speech", 0.3, ("klettres-data",)),
    Part("music", 6, (*_GAMES, *_MORE_GAMES, *_MUSIC_ONLY), _IS_MUSIC),
    Part("music", 1.5, _ALBUMS),
    Part("music", 0.5, ("freedink-data",), r"\.ogg"),
    Part("music", 0.4, ("fretsonfire-songs-muldjord", "fretsonfire-songs-sectoid")),
    Part("music", 0.4, ("scratch",), "Music|Instruments"),
    Part("effect", 3, (*_GAMES, "lincity-ng-data"), "", f"{_IS_MUSIC}|{_HAS_WORDS}|Yoohoo|hell"),
    Part("effect", 1, _MORE_GAMES, "", f"{_IS_MUSIC}|radio|menu"),
    Part("effect", 1, ("sonic-pi-samples",)),
    Part("effect", 0.5, ("bucklespring-data",)),
    Part("effect", 1, ("megaglest-data",), "tilesets"),
    Part("effect", 1.5, ("tuxpaint-stamps-default",), "", "_desc|symbols|seasonal|space"),
    Part("effect", 1.5, ("scratch",), "Animal|Effects|Human|Percussion", "Party"),
)
MORE_PARTS = (
    Part("speech", 0.7, ("festvox-ru",), "ru_0[01]"),
    Part("speech", 0.4, ("pocketsphinx-testdata", "codec2-examples"), "librivox|cards|orig|all.w"),
    Part("music", 2, ("supertuxkart-data", "starfighter-data", "openclonk-data"), "(?i)music"),
    Part("effect", 1.5, ("lugaru-data", "minetest-data", "supertuxkart-data"), "", "(?i)music"),
    Part("effect", 1.5, ("scratch", "tuxpaint-stamps-default"), "(?i)animal|human", "_desc|Party"),
)
"""The speech detector has not learned from these."""


def _people(package: str, pattern: str, names: str, unwanted: str = "^$") -> list[Part]:
    return [Part("speech", 1, (package,), pattern.format(x), unwanted) for x in names.split()]


PEOPLE = (
    *_people("fillets-ng-data-cs", "-{}-", "m v hs"),
    *_people("fillets-ng-data-nl", "-{}-", "m v"),
    # One person recorded both the English and the Spanish prompts.
    *(Part("speech", 1, (x,), "", _NOT_WORDS) for x in _ASTERISK if "-es-" not in x),
    Part("speech", 1, ("asterisk-prompt-it-menardi-wav",), "", _NOT_WORDS),
    Part("speech", 1, ("festvox-ru",), "ru_00"),
    *_people("pocketsphinx-testdata", "/{}/", "librivox"),
    *_people("tuxpaint-stamps-default", r"_desc_{}\.", "fr ru ro ca bg es be el da lt nl"),
    *_people("ktuberling-data", "/sounds/{}/", "en uk de ga wa nn gl sl"),
    *_people("hedgewars-data", "/voices/{}/", "British"),  # Its other voices all sound like this.
)
"""Each of these is taken to be one person."""
MEETING_SOUNDS = (
    Part("music", 1, _ALBUMS[:3]),
    Part("music", 1, ("fillets-ng-data", "flare-game", "hedgewars-data"), _IS_MUSIC),
    Part("effect", 2, ("scratch",), "Cough|Laugh|Sneeze|Slurp|Footsteps"),
    Part("effect", 1, ("scratch",), "Effects|Percussion"),
)

Corpus = dict[str, list[tuple[float, list[Samples]]]]
"""For each kind, the weight and the clips of each part."""


def load(folder: Path, parts: Iterable[Part]) -> Corpus:
    """Packages are unpacked in `folder`."""
    corpus: Corpus = {}
    for part in parts:
        corpus.setdefault(part.kind, []).append((part.weight, clips(files(folder, part))))
    return corpus


def files(folder: Path, part: Part) -> list[Path]:
    return [
        path
        for package in part.packages
        for path in sorted(_unpacked(package, folder).rglob("*"))
        if path.suffix in _SOUNDS and path.is_file()
        if re.search(part.wanted, name := str(path.relative_to(folder / package)))
        if not re.search(part.unwanted, name)
    ]


def _unpacked(package: str, folder: Path) -> Path:
    if not (folder / package).exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
        (archive,) = folder.glob(f"{package}_*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, folder / package], check=True)
    return folder / package


def clips(paths: list[Path]) -> list[Samples]:
    decoded = (_decoded(path)[: _MAX_SECONDS * RATE].copy() for path in paths)
    return [clip for clip in decoded if len(clip) > RATE // 20 and clip.std() > 1e-4]


def _decoded(path: Path) -> Samples:
    if path.suffix == ".g722":  # It has no header, so its format must be named.
        with av.open(str(path), format="g722") as container:
            frames = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
        return np.concatenate([np.empty(0), *frames]).astype(np.float32) / 32768
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pycasp.PyCASPWarning)
        try:
            return pycasp.load_audio(path, RATE)
        except OSError:  # A few files in the packages are empty.
            return np.empty(0, np.float32)
