"""The whole `pycasp diarize` process against that of another revision, from this clone's history.

The recordings are joined into an hour of WAV, the same as stereo MP3, and a clip of 30 s. Each side
starts with an empty cache. They then take turns, and keep their best times and their most memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import Table, print_machine
from hour import WRITE, run

N_TURNS = 5
ROOT = Path(__file__).parent.parent
TO_MP3 = "-af", "pan=stereo|c0=c0|c1=0.8*c0", "-ar", "44100", "-b:a", "128k"


def main(revision: str, files: list[Path]) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clip, wav, mp3 = (folder / each for each in ("30 s.wav", "hour.wav", "hour.mp3"))
        subprocess.run([sys.executable, "-c", WRITE, wav, "60", *files], check=True)
        for made, options in [(clip, ("-t", "30")), (mp3, TO_MP3)]:
            subprocess.run(["ffmpeg", "-v", "error", "-i", wav, *options, made], check=True)
        subprocess.run(["git", "archive", "-o", folder / "old.tar", revision], cwd=ROOT, check=True)
        subprocess.run(["tar", "-xf", "old.tar"], cwd=folder, check=True)

        def both(recording: Path) -> list[tuple[float, float]]:
            results = []
            for number, tree in enumerate([folder, ROOT.absolute()]):
                os.chdir(tree)
                os.environ["PYTHONPATH"] = str(tree / "apps")
                os.environ["PYCASP_CACHE_DIR"] = str(folder / f"cache{number}")
                results.append(run(recording, "openmp", "neural"))
            return results

        turns = {"the first run, on 30 s": [both(clip)]}
        turns |= {each.name: [both(each) for _ in range(N_TURNS)] for each in (clip, wav, mp3)}
    table = Table("The whole process", "", f"{revision}, s", "MB", "now, s", "MB", "times as fast")
    for case, results in turns.items():
        sides = list(zip(*results, strict=True))
        before, now = (min(seconds for seconds, _ in side) for side in sides)
        peaks = [f"{max(megabytes for _, megabytes in side):.0f}" for side in sides]
        table.row(case, before, peaks[0], now, peaks[1], before / now)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("files", nargs="+", type=Path, help="an hour of speech, with no repeats")
    main(**vars(parser.parse_args()))
