"""Write the sounds that a user's events are told apart from, and mixed with, into the package.

They are shipped, so they come only from recordings whose licences ask for no more than credit.
"""

import argparse
from pathlib import Path

import corpus
import numpy as np
import voices
from corpus import RATE, Part, Samples
from tracks import Tracks

from pycasp_apps.events.augmentation import BACKGROUNDS, PIECE_SECONDS
from pycasp_apps.speech.simulation import encode

PIECE = PIECE_SECONDS * RATE
BIT_RATE = 16_000
N_PIECES = 36

READERS = (
    Part("speech", 1, ("festvox-ru",), "ru_000"),
    Part("speech", 1, ("pocketsphinx-testdata",), "librivox|cards"),
)
_CHO = ("gunroar", "mu-cade", "parsec47", "torus-trooper", "tumiki-fighters")
TUNES = (
    Part("music", 1, ("naev-data", "supertuxkart-data"), "ambiphonic|void_sensor|gnu_flute"),
    Part("music", 2, tuple(f"{game}-data" for game in _CHO), r"\.ogg"),
)
EFFECTS = (
    Part("effect", 1, ("endless-sky-data",), "", "heavy rocket hit|explosion huge"),
    Part("effect", 1, ("sonic-pi-samples",), "ambi_|elec_|perc_|misc_|vinyl_", "choir|piano|sauna"),
)


class Pieces(Tracks):
    def talk(self, sentences: list[Samples]) -> Samples:
        self._corpus["speech"] = [(1, sentences)]
        return self._talk()

    def band(self) -> Samples:
        """A recorded tune, or made-up instruments."""
        return sum(self._melody() for _ in range(3)) if self._chance(0.2) else self._music()


def write(kind: str, pieces: list[Samples]) -> None:
    sound = np.concatenate([0.5 * x[:PIECE] / abs(x[:PIECE]).max() for x in pieces], dtype="f4")
    encoded = encode(sound, "opus", "libopus", BIT_RATE)
    (BACKGROUNDS / f"{kind}.opus").write_bytes(encoded.getvalue())


def main(packages: Path) -> None:
    pieces = Pieces(corpus.load(packages, [*TUNES, *EFFECTS]), seed=0)
    readers = [*voices.read_aloud(), *(corpus.clips(corpus.files(packages, p)) for p in READERS)]
    # In runs, so that a fold's voices are mostly not in the others.
    talks = [pieces.talk(readers[k * len(readers) // N_PIECES]) for k in range(N_PIECES)]
    write("speech", talks)
    write("music", [pieces.band() for _ in range(N_PIECES)])
    write("effects", [pieces.effect() for _ in range(N_PIECES)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder to unpack Debian's packages in")
    main(**vars(parser.parse_args()))
