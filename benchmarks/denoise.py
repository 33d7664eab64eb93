"""How much `pycasp denoise` improves the signal-to-noise ratio of speech with noise added.

    python benchmarks/denoise.py [SPEECH...] [--noise FILE...]

The ratio is that of the clean speech's energy to the energy of all that differs from it, so harm to
the speech counts as noise. Each figure is the mean over the recordings' first minutes.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from common import Table

import pycasp
from pycasp_apps.denoising import denoise

RATE, SECONDS, REDUCTION = 16000, 60, 20
RATIOS = (0, 5, 10, 20)
DEMO = Path(__file__).parent.parent / "demo" / "conversation.opus"


def coloured(n: int, slope: float, rng: np.random.Generator) -> np.ndarray:
    """Its power falls as the frequency to this power, from 50 Hz on."""
    frequencies = np.maximum(np.fft.rfftfreq(n, 1 / RATE), 50)
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(n)) * frequencies ** (-slope / 2), n)


def ratio(clean: np.ndarray, other: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(clean**2.0) / np.sum((other - clean) ** 2.0)))


def filtered(samples: np.ndarray) -> np.ndarray:
    blocks = [samples.astype(np.float32)[:, None]]
    return np.concatenate(list(denoise(blocks, RATE, REDUCTION)))[:, 0]


def gain(clean: np.ndarray, noise: np.ndarray, decibels: float) -> float:
    noise = np.resize(noise, len(clean))
    noisy = clean + noise * 10 ** ((ratio(clean, clean + noise) - decibels) / 20)
    return ratio(clean, filtered(noisy)) - decibels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="*", type=Path, default=[DEMO])
    parser.add_argument(
        "--noise", nargs="+", type=Path, default=[], help="grouped by their folders"
    )
    arguments = parser.parse_args()
    speech = [pycasp.load_audio(path)[: SECONDS * RATE] for path in arguments.speech]

    rng = np.random.default_rng(0)
    slopes = {"white": 0, "pink": 1}
    noises = {
        name: [coloured(SECONDS * RATE, k, rng) for _ in speech] for name, k in slopes.items()
    }
    for path in arguments.noise:
        noises.setdefault(path.parent.name, []).append(pycasp.load_audio(path))

    table = Table("Gain in SNR, in dB", "noise", *(f"from {each} dB" for each in RATIOS))
    for name, takes in noises.items():
        pairs = list(zip(speech, itertools.cycle(takes)))
        gains = (np.mean([gain(*pair, each) for pair in pairs]) for each in RATIOS)
        table.row(name, *(f"{each:+.1f}" for each in gains))
    harm = np.mean([ratio(clean, filtered(clean)) for clean in speech])
    print(f"\nWith no noise added, what the filter changes is {harm:.1f} dB below the speech.")


if __name__ == "__main__":
    main()
