"""Train the network that takes speech and music out of a soundtrack, and write its weights."""

import argparse
from pathlib import Path

import corpus
import numpy as np
import torch
import voices
from corpus import RATE
from tqdm import trange
from tracks import Tracks

from pycasp_apps.events import features
from pycasp_apps.events.features import N_BANDS, TO_MEAN_SQUARE, powers
from pycasp_apps.speech import detector

WIDTH = 192
N_TRACKS = {"speech": 3500, "music": 3000, "effect": 8000, "yelps": 3000}
BATCH = 16
STAGES = {("effect",): 7000, ("effect", "yelps"): 1300}
"""The kinds of foreground, and the number of updates."""
LEARNING_RATE, WEIGHT_DECAY = 2e-3, 0.1
FLOOR = 1e-3  # Of the foreground or the mixture, below which an error does not count.

Weights = dict[str, torch.Tensor]
Pools = dict[str, torch.Tensor]
"""For each kind, the band powers of its tracks."""

_TO_MEAN_SQUARE = torch.from_numpy(TO_MEAN_SQUARE)


def pool(tracks: Tracks, kind: str) -> torch.Tensor:
    """Each track has a level of 1 while it sounds."""
    rows = []
    for _ in trange(N_TRACKS[kind], desc=kind):
        power = powers(tracks.track(kind))[:1200]
        loudness = power @ TO_MEAN_SQUARE
        level = loudness[loudness >= loudness.max() / 100].mean()
        rows.append(torch.from_numpy(power / level).bfloat16())
    return torch.stack(rows)


def uniform(least: float, most: float) -> torch.Tensor:
    return least + (most - least) * torch.rand(BATCH, 1, 1)


def chance(probability: float) -> torch.Tensor:
    return uniform(0, 1) < probability


def colour(decibels: float) -> torch.Tensor:
    knots = torch.randn(BATCH, 1, 7) * uniform(0, decibels)
    return 10 ** (torch.nn.functional.interpolate(knots, N_BANDS, mode="linear") / 10)


def varied(tracks: torch.Tensor, stretch: float, gains: torch.Tensor) -> torch.Tensor:
    """Tracks at random, moved in time and in pitch and recoloured, some cut short."""
    n_frames = tracks.shape[1]
    frames = (torch.arange(n_frames) + torch.randint(n_frames, (BATCH, 1))) % n_frames
    power = tracks[torch.randint(len(tracks), (BATCH, 1)), frames]
    bands = torch.arange(N_BANDS)
    places = (bands * uniform(1 - stretch, 1 + stretch)).clip(max=N_BANDS - 1)
    moves = (1 - abs(bands[:, None] - places)).clip(0) * colour(5) * gains
    times = torch.linspace(0, 1, n_frames)[:, None]
    is_cut = chance(0.25) & ((times > uniform(0.15, 0.85)) ^ chance(0.5))
    return power @ moves.bfloat16() * ~is_cut


def mixtures(pools: Pools) -> tuple[torch.Tensor, torch.Tensor]:
    """The band powers of soundtracks, and of their foregrounds."""

    def gains(probability: float, least: float, most: float) -> torch.Tensor:
        return chance(probability) * 10 ** (uniform(least, most) / 10)

    unwanted = varied(pools["speech"], 0.05, gains(0.55, -10, 8))
    unwanted += varied(pools["music"], 0.08, gains(0.35, -15, 5))
    wanted = varied(pools["effect"], 0.15, gains(0.75, -6, 3))
    hiss = gains(0.6, -60, -20) * colour(10) / _TO_MEAN_SQUARE / N_BANDS
    wanted += varied(pools["hiss"], 0, hiss * torch.linspace(1, 0.1, N_BANDS) ** uniform(0, 3))
    # Powers add only on average. A narrow band is at the mercy of the phases.
    phases = pools["phases"][torch.randint(len(pools["phases"]), (BATCH,))]
    mixture = wanted + unwanted + (wanted * unwanted).sqrt() * phases
    bands, edge = torch.arange(N_BANDS), torch.where(chance(0.25), uniform(42, 62), 99)
    channel = torch.sigmoid((edge - bands) * uniform(1, 5)) + 1e-7
    channel *= torch.where(chance(0.25), torch.sigmoid(bands - uniform(0, 8)), 1)
    return mixture.float().clip(0) * channel + 1e-9, wanted.float() * channel + 1e-9


def loss(weights: Weights, mixture: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Errors in the logarithm of the foreground, and in its cube root, which is like loudness."""
    steps = np.array([detector.relative_steps(each)[0] for each in mixture.log().numpy()])
    halves = {name: each.bfloat16() for name, each in weights.items()}
    # One long recording is quicker than a batch. The frames around its joins are left out.
    odds = features.mask_logits(halves, torch.from_numpy(steps).bfloat16().flatten(0, 1))
    edge = detector.CONTEXT * detector.STEP
    odds = torch.nn.functional.pad(odds, (0, 0, 0, 2 * edge)).view_as(mixture)[:, : -2 * edge]
    mixture, wanted = mixture[:, edge:-edge], wanted[:, edge:-edge]
    floor = FLOOR * (mixture.mean(dim=(1, 2), keepdim=True) / 30 + mixture)
    found = (torch.sigmoid(odds.float()) * mixture + floor).log()
    truth = (wanted.minimum(mixture) + floor).log()
    scale = mixture.mean(dim=(1, 2), keepdim=True).log()
    roots = [((each - scale) / 3).exp() for each in (found, truth)]
    return 0.1 * (found - truth).abs().mean() + (roots[0] - roots[1]).square().mean()


def first_weights() -> Weights:
    n_inputs, n_layers = detector.STEP * N_BANDS, len(detector.DILATIONS)
    return {
        "first": torch.randn(n_inputs, WIDTH) * n_inputs**-0.5,
        "first_bias": torch.zeros(WIDTH),
        "taps": torch.randn(n_layers, 3, WIDTH, WIDTH) * 0.5 * (3 * WIDTH) ** -0.5,
        "biases": torch.zeros(n_layers, WIDTH),
        "last": torch.zeros(WIDTH, N_BANDS + n_inputs),
        "last_bias": torch.zeros(N_BANDS + n_inputs),
    }


def train(first: Weights, pools: Pools, n_updates: int) -> Weights:
    own = {name: each.detach().clone() for name, each in first.items()}
    layers = [taps.flatten(0, 1).clone() for taps in own.pop("taps")]  # Muon takes matrices.
    every = [each.requires_grad_() for each in (*layers, *own.values())]
    optimizers = (
        torch.optim.Muon(layers, LEARNING_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(own.values(), LEARNING_RATE, (0.9, 0.98), weight_decay=WEIGHT_DECAY),
    )

    def weights() -> Weights:
        return own | {"taps": torch.stack(layers).reshape(len(layers), 3, WIDTH, WIDTH)}

    recent = 0.0
    for k in (bar := trange(n_updates, desc="training")):
        (value := loss(weights(), *mixtures(pools))).backward()
        torch.nn.utils.clip_grad_norm_(every, 1)
        for optimizer in optimizers:
            share = min((k + 1) / 100, 1, 1.5 * (1 - k / n_updates))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * share
            optimizer.step()
            optimizer.zero_grad()
        recent += (value.item() - recent) / min(k + 1, 200)
        bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
    return weights()


def noises() -> Pools:
    """White noise with a mean of 1 in each band, and the term by which two such fail to add."""
    pairs = np.random.default_rng(0).standard_normal((64, 2, 13 * RATE), np.float32)
    a, b, both = (
        torch.from_numpy(np.array([powers(x)[:1200] for x in each]))
        for each in (pairs[:, 0], pairs[:, 1], pairs.sum(axis=1))
    )
    hiss, phases = a / a.mean(dim=(0, 1)), (both - a - b) / (a * b).sqrt()
    return {"hiss": hiss.bfloat16(), "phases": phases.bfloat16()}


def save(weights: Weights) -> None:
    halves = {name: each.detach().half().numpy() for name, each in weights.items()}
    np.savez_compressed(features.SEPARATOR_FILE, **halves)


def main(packages: Path) -> None:
    torch.manual_seed(0)
    recordings = corpus.load(packages, [*corpus.PARTS, *corpus.MORE_PARTS])
    recordings["speech"] += voices.parts()
    tracks = Tracks(recordings, seed=0)
    pools, weights = {kind: pool(tracks, kind) for kind in N_TRACKS} | noises(), first_weights()
    for kinds, n_updates in STAGES.items():
        wanted = torch.cat([pools[kind] for kind in kinds])
        weights = train(weights, pools | {"effect": wanted}, n_updates)
    save(weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder to unpack Debian's packages in")
    main(**vars(parser.parse_args()))
