"""Generated events of three kinds, and the benchmarks' way of making videos of them."""

import runpy

import numpy as np
import onnx
import soundfile

from support import ROOT

videos = type("Videos", (), runpy.run_path(str(ROOT / "benchmarks/events_videos.py")))
RATE = 16000
KINDS = "beep", "hiss", "knock"


def sound(kind, seed, seconds=2.0):
    rng, t = np.random.default_rng([seed, len(kind)]), np.arange(int(seconds * RATE)) / RATE
    noise, pace = rng.standard_normal(len(t)), rng.uniform(3, 5)
    shapes = {
        "beep": np.sin(2 * np.pi * rng.uniform(900, 1100) * t) * (t * pace % 1 < 0.7),
        "hiss": np.diff(noise, prepend=0) / pace,
        "knock": np.convolve(noise, np.ones(20) / 8, "same") * np.exp(-12 * (t * pace % 1)),
        "siren": np.sign(np.sin(2 * np.pi * 3000 * t + 900 * np.sin(2 * np.pi * t))),
    }
    return (0.3 * shapes[kind] + 1e-4 * noise).astype(np.float32)


def story(*parts):
    """Each part is a kind, which lasts 3 s, or the seconds of a pause."""
    pieces = [sound(p, 99, 3) if isinstance(p, str) else np.zeros(p * RATE) for p in parts]
    return np.concatenate(pieces, dtype=np.float32)


def write(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE)
    return path


def labelled(folder, count=4):
    """A labels.csv, beside so many clips of each kind in two folds."""
    clips = [(f"{kind}/{k}.wav", kind, k % 2) for kind in KINDS for k in range(count)]
    for seed, (name, kind, _) in enumerate(clips):
        write(folder / name, sound(kind, seed))
    return videos.write_list(folder / "labels.csv", clips)


def embedder(path, n_bands=24, shape=("batch", "samples")):
    """An ONNX network that gives each frame's log power in so many narrow bands."""
    angles = 2 * np.pi * np.outer(np.geomspace(60, 7500, n_bands), np.arange(128)) / RATE
    filters = (np.cos(angles) * np.hanning(128))[:, None].astype(np.float32)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        bands (float[{",".join(map(str, shape))}] x) => (float[batch, frames, {n_bands}] y)
        <int64[3] form = {{0, 1, -1}}, float least = {{1e-4}}> {{
            channel = Reshape(x, form)
            waves = Conv<strides = [37]>(channel, filters)
            squares = Mul(waves, waves)
            powers = AveragePool<kernel_shape = [32], strides = [32]>(squares)
            floored = Add(powers, least)
            logs = Log(floored)
            y = Transpose<perm = [0, 2, 1]>(logs)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(filters, "filters"))
    onnx.save(model, path)
    return path
