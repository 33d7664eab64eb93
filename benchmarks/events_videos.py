"""Videos that are assembled from labelled clips, so that every event's time is known."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

import pycasp

RATE, FRAME = 48000, 2400
CODECS = {".mp4": ("mpeg4", "aac"), ".webm": ("libvpx", "libopus")}
NOISE_DECIBELS = -55


class Placed(NamedTuple):
    start: float
    end: float
    label: str


def clips_of(folder: Path) -> list[tuple[Path, str, str]]:
    """(path, label, fold) for each row of labels.csv."""
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        return [(folder / r["path"], r["label"], r["fold"]) for r in csv.DictReader(file)]


def write_list(path: Path, clips: Sequence[tuple[Path, str, str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label", "fold"), *clips])
    return path


def trimmed(path: Path) -> np.ndarray:
    """From the first to the last 50 ms that are within 30 dB of the loudest. Clips are padded."""
    samples = pycasp.load_audio(path, RATE)
    power = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).var(axis=1)
    loud = np.flatnonzero(power > power.max() / 1000)
    return samples[loud[0] * FRAME : (loud[-1] + 1) * FRAME]


def assemble(
    clips: Sequence[tuple[np.ndarray, str]], rng: np.random.Generator, seconds: float = 60
) -> tuple[np.ndarray, list[Placed]]:
    """The clips over pink noise, with random pauses that fill the time. With no time, no pauses."""
    spare = max(round(seconds * RATE) - sum(len(samples) for samples, _ in clips), 0)
    pauses = (spare * rng.dirichlet(np.full(len(clips) + 1, 8))).astype(int) + 1
    parts, truth, place = [np.zeros(pauses[0])], [], pauses[0]
    for (samples, label), pause in zip(clips, pauses[1:], strict=True):
        truth.append(Placed(place / RATE, (place + len(samples)) / RATE, label))
        parts += [samples, np.zeros(pause)]
        place += len(samples) + pause
    sound = np.concatenate(parts)
    hertz = np.fft.rfftfreq(10 * RATE, 1 / RATE)
    noise = np.fft.irfft(np.exp(2j * np.pi * rng.random(len(hertz))) / np.sqrt(hertz.clip(20)))
    sound += np.resize(noise * 10 ** (NOISE_DECIBELS / 20) / noise.std(), len(sound))
    return sound.astype(np.float32), truth


def level(samples: np.ndarray) -> float:
    """While it sounds: over the 50 ms that are within 20 dB of the loudest."""
    power = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).var(axis=1)
    return float(np.sqrt(power[power >= power.max() / 100].mean()))


def under(
    pieces: Sequence[np.ndarray],
    clips: Sequence[tuple[np.ndarray, str]],
    rng: np.random.Generator,
    seconds: float = 60,
) -> tuple[np.ndarray, list[Placed]]:
    """The clips under unbroken talk or music, which is drawn from the pieces and is as loud."""
    sound, truth = assemble([(0.05 * x / level(x), label) for x, label in clips], rng, seconds)
    drawn = []
    while sum(map(len, drawn)) < len(sound):
        drawn.append(0.05 * (piece := pieces[rng.integers(len(pieces))]) / level(piece))
    return sound + np.concatenate(drawn)[: len(sound)], truth


def write_video(path: Path, sound: np.ndarray) -> Path:
    """An MP4 with AAC, or a WebM with Opus, and a black picture."""
    picture_codec, sound_codec = CODECS[path.suffix]
    with av.open(str(path), "w") as container:
        picture = container.add_stream(picture_codec, 1, width=32, height=32)
        quickly = {"aac_coder": "fast"} if sound_codec == "aac" else {"compression_level": "0"}
        track = container.add_stream(sound_codec, RATE, quickly, layout="mono", bit_rate=64000)
        black = np.zeros((32, 32, 3), np.uint8)
        for first in range(0, len(sound), RATE):
            frame = av.AudioFrame.from_ndarray(sound[None, first : first + RATE], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, first
            container.mux(picture.encode(av.VideoFrame.from_ndarray(black)) + track.encode(frame))
        container.mux(picture.encode(None) + track.encode(None))
    return path


def overlaps(event: Placed, others: Sequence[Placed]) -> bool:
    return any(
        o.label == event.label and o.start < event.end and event.start < o.end for o in others
    )


def is_found(event: Placed, found: Sequence[Placed], tolerance: float = 1.0) -> bool:
    """Whether any has its label, and both its ends to within the tolerance."""
    return any(
        other.label == event.label
        and max(abs(other.start - event.start), abs(other.end - event.end)) <= tolerance
        for other in found
    )


def average_precision(relevant: Sequence[bool]) -> float:
    """Of a whole ranking, best first."""
    ranks = np.flatnonzero(relevant) + 1
    return float(np.mean(np.arange(1, len(ranks) + 1) / ranks))
