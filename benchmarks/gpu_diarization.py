"""Diarization on a GPU against the CPU: its two networks, an hour of WAV, and a batch of files.

The recording is anything that libsndfile reads, in mono at 16 kHz, and is repeated to fill an hour.
On `cuda`, the networks are also timed against PyTorch if it is installed. The run fails unless the
GPU's turns are within 1% DER of the CPU's. Compiling is not timed.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from common import Table, best_times, milliseconds, print_machine

import pycasp
from pycasp.experimental import backend as open_backend
from pycasp_apps.common import pretrained
from pycasp_apps.diarization import der, diarize
from pycasp_apps.speech import embeddings, segmentation

RATE, HOUR, N_ROWS = 16000, 3600, 512
BATCH_FILES, BATCH_SECONDS, BATCH_CORES = 12, 1800, 4

timed = partial(best_times, seconds=0.3)


def on_pytorch(role: str, rows: np.ndarray) -> dict[str, Callable[[], object]]:
    import torch
    import torch_networks

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")

    def side(dtype: "torch.dtype") -> Callable[[], object]:
        module = getattr(torch_networks, role.title())().to("cuda", dtype).eval()
        x = torch.tensor(rows, dtype=dtype, device="cuda")
        return torch.inference_mode()(lambda: module(x).cpu())

    return {"PyTorch, TF32": side(torch.float32), "PyTorch, float16": side(torch.float16)}


def networks(samples: np.ndarray, backend: str) -> None:
    windows = samples[: N_ROWS * 7 * RATE + 3 * RATE]
    windows = np.lib.stride_tricks.sliding_window_view(windows, 10 * RATE)[:: 7 * RATE]
    inputs = [
        [segmentation._levelled(each) for each in windows],
        [embeddings._normalised(embeddings.filter_banks(each)[:200]) for each in windows],
    ]
    for model, rows in zip(pretrained.MODELS, map(np.array, inputs), strict=True):
        path, on_card = pretrained.load(model).path, open_backend(backend).upload(rows)
        cpu, card = (pycasp.Network(path, backend=b, precision="int8") for b in ("openmp", backend))
        sides = {
            "openmp": lambda network=cpu, rows=rows: list(network.map_rows(rows)),
            f"{backend}, with upload": lambda network=card, rows=rows: list(network.map_rows(rows)),
            backend: partial(card, on_card),
            f"{backend}, float32": partial(pycasp.Network(path, backend=backend), on_card),
        }
        exact = pycasp.Network(path, backend="numpy")(rows[:8])
        errors = [np.linalg.norm(side()[:8] - exact) for side in sides.values()]
        if backend == "cuda" and importlib.util.find_spec("torch"):
            sides |= on_pytorch(model.role, rows)
        times = timed(*sides.values())
        table = Table(f"The {model.role} network", f"{N_ROWS} rows", "time", "x openmp", "error")
        for k, (name, seconds) in enumerate(zip(sides, times, strict=True)):
            error = [f"{each / np.linalg.norm(exact):.1e}" for each in errors[k : k + 1]]
            table.row(name, milliseconds(seconds), times[0] / seconds, *error)


def command(*arguments: object, n_cores: int | None = None) -> float:
    """The seconds that a new process takes to diarize."""
    cores, began = sorted(os.sched_getaffinity(0))[:n_cores], time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pycasp_apps", "diarize", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        check=True,
    )
    return time.perf_counter() - began


def hour(samples: np.ndarray, backend: str) -> None:
    settings = {
        "openmp": {"backend": "openmp"},
        "auto": {},
        f"{backend}, networks only": {"Network": {"backend": backend}},
        backend: {"backend": backend},
    }
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(wav := Path(folder, "hour.wav"), samples, RATE, "PCM_16")

        def run(name: str) -> list[pycasp.Turn]:
            pycasp.configure(settings[name])
            return diarize(wav, method="neural")

        errors = [der(run("openmp"), turns).rate for turns in map(run, settings)]
        times = best_times(*(partial(run, name) for name in settings), seconds=0)
        table = Table("An hour of WAV", "back end", "warm", "x openmp", "new process", "DER, %")
        for name, seconds, error in zip(settings, times, errors, strict=True):
            cold = "" if "," in name else min(command(wav, "--backend", name) for _ in range(2))
            table.row(name, seconds, times[0] / seconds, cold, 100 * error)
    pycasp.configure(None)
    if max(errors) > 0.01:
        raise SystemExit("The turns differ from openmp's by over 1%.")


def batch(samples: np.ndarray, backend: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for k in range(BATCH_FILES):
            part = np.roll(samples, k * len(samples) // BATCH_FILES)[: BATCH_SECONDS * RATE]
            soundfile.write(Path(folder, f"{k}.wav"), part, RATE, "PCM_16")
        title = f"{BATCH_FILES} files of {BATCH_SECONDS // 60} minutes on {BATCH_CORES} cores"
        table, times = Table(title, "back end", "seconds", "x openmp"), []
        for name in ("openmp", "auto" if backend == "cuda" else backend):
            times.append(command(folder, "--backend", name, n_cores=BATCH_CORES))
            table.row(name, times[-1], times[0] / times[-1])


PARTS = {part.__name__: part for part in (networks, hour, batch)}


def main(recording: Path, backend: str, only: list[str]) -> None:
    print_machine()
    print(open_backend(backend).describe()["device"])
    samples, rate = soundfile.read(recording, dtype="float32")
    if (rate, samples.ndim) != (RATE, 1):
        raise SystemExit(f"{recording} must be in mono, at {RATE} Hz.")
    for name in only:
        PARTS[name](np.resize(samples, HOUR * RATE), backend)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--backend", choices=["cuda", "opencl"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    main(**vars(parser.parse_args()))
