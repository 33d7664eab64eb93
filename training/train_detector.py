"""Train the speech detector's network, and write its weights into the package."""

import argparse
from pathlib import Path

import corpus
import jax
import numpy as np
import optax
from export_detector import export
from scenes import Scenes
from tqdm import trange

from pycasp_apps.speech import detector
from pycasp_apps.speech.frames import N_FILTERS

WIDTH = 64
LIBRISPEECH_WEIGHT = 5.0
N_SCENES, N_UPDATES, BATCH = 20_000, 12_000, 24
LEARNING_RATE, WEIGHT_DECAY = 3e-3, 0.15
OUTPUT_WEIGHTS = np.array([1, 0.3], np.float32)

Weights = dict[str, np.ndarray]


def first_weights(rng: np.random.Generator) -> Weights:
    n_inputs, n_layers = detector.STEP * N_FILTERS, len(detector.DILATIONS)
    weights = {
        "first": rng.normal(0, n_inputs**-0.5, (n_inputs, WIDTH)),
        "first_bias": np.zeros(WIDTH),
        "taps": rng.normal(0, 0.5 * (3 * WIDTH) ** -0.5, (n_layers, 3, WIDTH, WIDTH)),
        "biases": np.zeros((n_layers, WIDTH)),
        "last": np.zeros((WIDTH, 2 * detector.STEP)),
        "last_bias": np.zeros(2 * detector.STEP),
    }
    return {name: array.astype(np.float32) for name, array in weights.items()}


def loss(weights: Weights, steps: jax.Array, truth: jax.Array) -> jax.Array:
    edge = detector.CONTEXT * detector.STEP
    truth = truth[:, edge:-edge]
    log_odds = detector.forward(weights, steps).reshape(truth.shape)
    return (optax.sigmoid_binary_cross_entropy(log_odds, truth) * OUTPUT_WEIGHTS).mean()


def draw(scenes: Scenes, count: int) -> tuple[np.ndarray, np.ndarray]:
    drawn = (scenes.draw() for _ in trange(count, desc="mixing"))
    steps, truth = zip(*((x.astype(np.float16), y) for x, y in drawn), strict=True)
    return np.array(steps), np.array(truth)


def varied(steps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same scenes, moved in pitch and with a band dulled, so that none is learnt by heart."""
    spectra = steps.reshape(len(steps), -1, N_FILTERS).astype(np.float32)
    for scene in spectra:
        places = (np.arange(N_FILTERS) * rng.uniform(0.93, 1.07)).clip(max=N_FILTERS - 1)
        moves = (1 - abs(np.arange(N_FILTERS)[:, None] - places)).clip(0)
        band = slice(first := rng.integers(N_FILTERS), first + rng.integers(5))
        moves[:, band] = moves.mean(axis=1, keepdims=True)
        scene[:] = scene @ moves.astype(np.float32)
    return spectra.reshape(steps.shape)


def train(steps: np.ndarray, truth: np.ndarray, n_updates: int) -> Weights:
    rng = np.random.default_rng(0)
    rates = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, n_updates // 20, n_updates)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(rates, weight_decay=WEIGHT_DECAY)
    )

    @jax.jit
    def update(weights: Weights, state: optax.OptState, *batch: jax.Array) -> tuple:
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        changes, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state, value

    weights = first_weights(rng)
    state, recent = optimizer.init(weights), 0.0
    for _ in (bar := trange(n_updates, desc="training")):
        chosen = rng.integers(len(steps), size=BATCH)
        weights, state, value = update(weights, state, varied(steps[chosen], rng), truth[chosen])
        recent += (float(value) - recent) / 200
        bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
    return weights


def main(packages: Path, librispeech: Path) -> None:
    utterances = [librispeech.parent / line for line in librispeech.read_text().splitlines()]
    recordings = corpus.load(packages, corpus.PARTS)
    recordings["speech"].insert(0, (LIBRISPEECH_WEIGHT, corpus.clips(utterances)))
    scenes = Scenes(recordings, seed=0)
    weights = train(*draw(scenes, N_SCENES), N_UPDATES)
    export(weights, Path(detector.__file__).with_suffix(".onnx"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder to unpack Debian's packages in")
    parser.add_argument("librispeech", type=Path, help="a list of utterances, one path a line")
    main(**vars(parser.parse_args()))
