"""Time and peak memory of the whole `pycasp diarize` process, on an hour of WAV and other lengths.

The recordings are joined, and played as often as need be. The hmm method clusters a replay only
once, so give an hour of different speech to see its full cost.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Table, print_machine

N_TURNS = 3
MAX_MINUTES_TIMED_AGAIN = 240
CASES = [
    (60, "openmp", "neural"),
    (600, "openmp", "neural"),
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
        turns: dict[tuple[int, str, str], list[tuple[float, float]]] = {case: [] for case in CASES}
        for _ in range(N_TURNS):
            for (minutes, *rest), results in turns.items():
                if not results or minutes <= MAX_MINUTES_TIMED_AGAIN:
                    results.append(run(wavs[minutes], *rest))
    seconds = {case: min(results)[0] for case, results in turns.items()}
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
    for case, results in turns.items():
        megabytes = max(peak for _, peak in results)
        (minutes, backend, method), own = case, seconds[case]
        twin = seconds.get((minutes, "numpy", method))
        ratios = f"{60 * minutes / own:.0f}", f"{twin / own:.1f}" if twin else ""
        table.row(str(minutes), backend, method, f"{own:.2f}", *ratios, f"{megabytes:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    main(**vars(parser.parse_args()))
