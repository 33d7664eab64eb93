"""Write the textures of sound that is no event, and the space in which search compares textures.

That space is Fisher's discriminant with each effect as a class, so what talk, a room or a codec
does to a sound counts for little in it.
"""

import argparse
from pathlib import Path

import corpus
import numpy as np
import scipy.linalg
import voices
from corpus import RATE, Corpus, Part
from tqdm import tqdm
from tracks import Tracks

from pycasp_apps.events import training
from pycasp_apps.events.augmentation import KINDS, NEGATIVES_FILE, negative_rows, recorder_noise
from pycasp_apps.events.features import SHARES, Features
from pycasp_apps.events.training import Task

N_PIECES = {"speech": 700, "music": 900, "effects": 240, "noise": 200}
N_CLASSES, N_COPIES, N_DIRECTIONS = 500, 6, 128
# The separator has not learned from these, so they leak through it as a user's music does.
UNSEEN_MUSIC = Part(
    "music",
    14,
    (
        *("amoebax-data", "ardentryst", "caveexpress-data", "cube2-data", "freeorion-data"),
        *("frozen-bubble-data", "funnyboat", "gunroar-data", "lincity-ng-data", "lugaru-data"),
        *("neverball-common", "pink-pony-data", "raincat-data", "scorched3d-data"),
        *("tumiki-fighters-data", "tuxmath-data", "warmux-data"),
    ),
    "(?i)music|bgm|zik|intelligence|Trip_on|tuxi|edge_of",
)
RIDGE = 0.5  # Of the mean variance within a class. The effects are few, and all from games.
STEP = 0.9  # Of a deviation. Training adds far more noise than that rounding does.
LENGTH = round(5.5 * RATE)


def pieces(recordings: Corpus, kind: str) -> np.ndarray:
    tracks, rng = Tracks(recordings, seed=0), np.random.default_rng(0)
    rows = []
    for k in tqdm(range(N_PIECES[kind]), kind):
        if kind == "noise":
            sound = recorder_noise(LENGTH, rng)
        else:
            sound = tracks.effect() if kind == "effects" else tracks.track(kind)
        if kind == "speech" and k % 2:  # Real talk has its rustles, breaths and clicks.
            rustle = tracks.track("effect")
            sound += rustle * (sound.std() / rustle.std() * 10 ** rng.uniform(-2, -1))
        if kind == "speech" and k % 3 == 0:
            sound[:LENGTH] += recorder_noise(LENGTH, rng) * (sound.std() * rng.uniform(0.5, 4))
        rows.append(negative_rows(sound[:LENGTH], Features(), k))
    return np.array(rows, np.float32)


def classes(recordings: Corpus) -> list[np.ndarray]:
    """For each effect, the mean row of each copy."""
    tracks = Tracks(recordings, seed=1)
    tasks = (
        Task(tracks.track("effect")[: 3 * RATE].copy(), None, N_COPIES) for _ in range(N_CLASSES)
    )
    return [
        np.array([s.description.rows[s.has_event].mean(axis=0, dtype="f4") for s in samples])
        for task in tqdm(tasks, "copies", N_CLASSES)
        if task.clip.any()
        for samples in training.samples_for([task], features=Features())
    ]


def write(by_kind: list[np.ndarray], by_class: list[np.ndarray]) -> None:
    every = np.concatenate(by_kind)
    means = np.vstack([[own.mean(axis=0) for own in by_class], every.mean(axis=1)[::2]])
    centre, unit = means.mean(axis=0), every.std(axis=(0, 1))
    within = np.cov(np.vstack([own - own.mean(axis=0) for own in by_class]).T / unit[:, None])
    within += RIDGE * within.diagonal().mean() * np.eye(len(within))
    _, directions = scipy.linalg.eigh(np.cov(means.T / unit[:, None]), within)
    steps = STEP * unit
    steps[SHARES] /= 8
    np.savez_compressed(
        NEGATIVES_FILE,
        codes=((every - centre) / steps).round().clip(-127, 127).astype(np.int8),
        steps=steps,
        centre=centre,
        counts=list(map(len, by_kind)),
        projection=(directions[:, -N_DIRECTIONS:] / unit[:, None]).astype(np.float16),
    )


def main(packages: Path) -> None:
    recordings = corpus.load(packages, [*corpus.PARTS, *corpus.MORE_PARTS, UNSEEN_MUSIC])
    recordings["speech"] += voices.parts()
    write([pieces(recordings, kind) for kind in KINDS], classes(recordings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder to unpack Debian's packages in")
    main(**vars(parser.parse_args()))
