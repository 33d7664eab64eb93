"""Time and peak memory of the whole `pycasp diarize` process, on an hour of WAV and other lengths.

The recordings are joined, and played as often as need be. The diarizer clusters a replay only once,
so give an hour of different speech to see its full cost.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import Table, print_machine

N_TURNS = 3
CASES = [
    (60, "openmp", "hmm"),
    (60, "numpy", "hmm"),
    (60, "openmp", "thesis"),
    (60, "numpy", "thesis"),
    (6, "openmp", "hmm"),
    (240, "openmp", "hmm"),
]

# In a process of its own, since a child's peak memory is never less than its parent's.
WRITE = """
import sys, numpy, pycasp, soundfile
path, minutes, *files = sys.argv[1:]
samples = numpy.concatenate([pycasp.load_audio(file) for file in files])
soundfile.write(path, numpy.resize(samples, int(minutes) * 60 * 16000), 16000, "PCM_16")
"""


def run(wav: Path, backend: str, method: str) -> tuple[float, float]:
    """Seconds and megabytes."""
    options = "--backend", backend, "--method", method
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "pycasp_apps", "diarize", wav, *options], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"pycasp diarize failed on {backend}.")
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main(files: list[Path]) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        wavs = {minutes: Path(folder, f"{minutes}.wav") for minutes, *_ in CASES}
        for minutes, wav in wavs.items():
            subprocess.run([sys.executable, "-c", WRITE, wav, str(minutes), *files], check=True)
        turns = [[run(wavs[minutes], *rest) for minutes, *rest in CASES] for _ in range(N_TURNS)]
    seconds = dict(zip(CASES, np.min(turns, axis=0)[:, 0], strict=True))
    table = Table(
        "The whole process",
        "minutes",
        "back end",
        "method",
        "seconds",
        "x real time",
        "x NumPy",
        "MB",
    )
    for case, megabytes in zip(CASES, np.max(turns, axis=0)[:, 1], strict=True):
        (minutes, backend, method), own = case, seconds[case]
        twin = seconds.get((minutes, "numpy", method))
        ratios = f"{60 * minutes / own:.0f}", f"{twin / own:.1f}" if twin else ""
        table.row(str(minutes), backend, method, f"{own:.2f}", *ratios, f"{megabytes:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    main(**vars(parser.parse_args()))
