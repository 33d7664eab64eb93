"""Live diarization beside that of the whole file, on recordings that lie beside their RTTM.

With --hours, it streams the recordings one after another for so long, and shows its memory instead.
"""

import argparse
import itertools
import re
import time
from pathlib import Path

from common import Table
from degradations import RATE
from diarization import labels_of

import pycasp
from pycasp_apps.diarization import Errors, Stream, der, diarize

BLOCK = RATE // 10


def accuracy(files: list[Path], method: str) -> list[object]:
    live, whole, delay, busy, seconds = Errors(), Errors(), 0.0, 0.0, 0.0
    for file in files:
        samples, (reference, regions) = pycasp.load_audio(file), labels_of(file)
        stream, turns, began = Stream(method=method), [], time.perf_counter()
        for start in range(0, len(samples), BLOCK):
            arrived = time.perf_counter()
            turns += (new := stream.feed(samples[start : start + BLOCK]))
            now = (start + BLOCK) / RATE + time.perf_counter() - arrived
            delay = max([delay, *(now - turn.end for turn in new if start > 10 * RATE)])
        turns += stream.close()
        busy, seconds = busy + time.perf_counter() - began, seconds + len(samples) / RATE
        live += der(reference, turns, regions=regions)
        whole += der(reference, diarize(samples, rate=RATE, method=method), regions=regions)
    return [f"{whole.rate:.1%}", f"{live.rate:.1%}", f"{delay:.1f} s", round(seconds / busy)]


def endurance(files: list[Path], method: str, hours: int) -> None:
    table = Table(f"{method}, streamed", "minutes", "memory", "speakers")
    stream, seconds, shown, speakers = Stream(method=method), 0.0, 0, set()
    for file in itertools.cycle(files):
        samples = pycasp.load_audio(file)
        speakers |= {turn.speaker for turn in stream.feed(samples)}
        seconds += len(samples) / RATE
        del samples
        if seconds >= (shown + 1) * hours * 360:
            memory = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
            table.row(round(seconds / 60), f"{int(memory[1]) // 1024} MB", len(speakers))
            if (shown := shown + 1) == 10:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", default=["neural", "hmm"])
    parser.add_argument("--hours", type=int)
    arguments = parser.parse_args()
    if not arguments.hours:
        table = Table("DER", "method", "whole file", "live", "longest delay", "times real time")
    for method in arguments.methods:
        if arguments.hours:
            endurance(arguments.files, method, arguments.hours)
        else:
            table.row(method, *accuracy(arguments.files, method))
