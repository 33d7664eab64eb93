"""Accuracy of each method on recordings that lie beside their RTTM, and on variations."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import Table
from degradations import RATE, clean, clipped, from_half_way, hissing, noisy, reverberant, telephone

import pycasp
from pycasp_apps.diarization import Errors, Models, Turn, der, diarize, load_models

Labelled = tuple[np.ndarray, list[Turn]]


def degraded(degrade: Callable, samples: np.ndarray, turns: list[Turn]) -> Labelled:
    return degrade(samples), turns


def with_short_turns(samples: np.ndarray, turns: list[Turn]) -> Labelled:
    """The same speech in pieces of about 1 to 3 s, shuffled, and joined without pauses."""
    rng, pieces = np.random.default_rng(0), []
    for start, end, speaker in turns:
        cuts = start + rng.uniform(1, 3, int(end - start)).cumsum()
        edges = (np.array([start, *cuts[cuts < end - 1], end]) * RATE).astype(int)
        pieces += [(piece, speaker) for piece in np.split(samples, edges)[1:-1]]
    pieces = [pieces[k] for k in rng.permutation(len(pieces))]
    ends = np.cumsum([len(piece) for piece, _ in pieces]) / RATE
    shuffled = [Turn(t - len(x) / RATE, t, name) for t, (x, name) in zip(ends, pieces, strict=True)]
    return np.concatenate([piece for piece, _ in pieces]), shuffled


VARIATIONS = {
    "as they are": functools.partial(degraded, clean),
    "white noise at 15 dB": functools.partial(degraded, noisy),
    "reverberation": functools.partial(degraded, reverberant),
    "telephone band": functools.partial(degraded, telephone),
    "hiss from half-way": functools.partial(degraded, from_half_way(hissing)),
    "clipping from half-way": functools.partial(degraded, from_half_way(clipped)),
    "turns of 1 to 3 s": with_short_turns,
}


def labels_of(file: Path) -> tuple[list[Turn], list[tuple[float, float]] | None]:
    """The true turns, and the regions to score if those are given."""
    (turns,), uem = pycasp.read_rttm(file.with_suffix(".rttm")).values(), file.with_suffix(".uem")
    return turns, pycasp.read_uem(uem)[file.stem] if uem.exists() else None


@functools.cache
def exact_models() -> Models:
    return Models(*(pycasp.Network(network.path) for network in load_models(required=True)))


def scored(file: Path, vary: Callable) -> dict[str, tuple[Errors, bool]]:
    """For each method, its errors, and whether it found as many speakers as there are."""
    turns, regions = labels_of(file)
    samples, reference = vary(pycasp.load_audio(file), turns)
    methods = {
        "neural": {"method": "neural"},
        "neural in float32": {"models": exact_models()},
        "segmentation only": {"models": Models(load_models(required=True).segmentation, None)},
        "hmm": {"method": "hmm"},
        "thesis": {"method": "thesis"},
    }
    results = {}
    for method, options in methods.items():
        found = diarize(samples, rate=RATE, **options)
        n_found, n_true = (len({turn.speaker for turn in side}) for side in (found, reference))
        results[method] = der(reference, found, regions=regions), n_found == n_true
    return results


def main(files: list[Path], as_they_are: bool) -> None:
    columns = "method", "DER", "missed", "false alarm", "confusion", "worst file", "count right"
    table = Table("Diarization", "recordings", *columns)
    for name, vary in list(VARIATIONS.items())[: 1 if as_they_are else None]:
        results = [scored(file, vary) for file in files]
        for method in results[0]:
            errors, rights = zip(*(result[method] for result in results), strict=True)
            total, worst = sum(errors, Errors()), max(each.rate for each in errors)
            parts = np.array([total.missed, total.false_alarm, total.confusion]) / total.speech
            rates = (f"{rate:.1%}" for rate in (total.rate, *parts, worst))
            table.row(name, method, *rates, f"{sum(rights)} of {len(files)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--as-they-are", action="store_true", help="leave out the variations")
    main(**vars(parser.parse_args()))
