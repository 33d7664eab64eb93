"""`pycasp transcribe` against faster-whisper at its defaults, with the same model.

Each recording lies beside NAME.words.tsv, which has each word's start, end, speaker and text. Both
programs are timed as whole processes. PyCASP decodes for both, as faster-whisper 1.2 cannot open a
file with PyAV 19.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jiwer
from common import Table

import pycasp
from pycasp_apps.transcripts import models

PEER = """
import json, os, sys, pycasp
from faster_whisper import WhisperModel
folder, output, *files = sys.argv[1:]
model = WhisperModel(folder, device="cpu", cpu_threads=len(os.sched_getaffinity(0)))
for file in files:
    segments = [{"text": each.text} for each in model.transcribe(pycasp.load_audio(file))[0]]
    with open(f"{output}/{os.path.basename(file).rpartition('.')[0]}.json", "w") as result:
        json.dump({"segments": segments}, result)
"""
PROGRAMS = "PyCASP", "faster-whisper"
FILLERS = {"um", "umm", "uh", "uhh", "ah", "er", "mm", "hmm", "mhm", "mmhmm", "oh"}
SPELLINGS = {"okay": "ok", "alright": "all right"}

Words = list[tuple[str, str | None]]


def words_in(text: str, speaker: str | None) -> Words:
    """Without case, punctuation or fillers."""
    words = re.sub(r"[^\w\s]", "", text.lower().replace("-", " ")).split()
    return [
        (x, speaker)
        for word in words
        if word not in FILLERS
        for x in SPELLINGS.get(word, word).split()
    ]


def errors(file: Path, result: Path) -> Counter[str]:
    rows = (line.split("\t") for line in file.with_suffix(".words.tsv").read_text().splitlines())
    truth = [x for *_, name, text in rows for x in words_in(text, name)]
    segments = json.loads(result.read_text())["segments"]
    found = [x for each in segments for x in words_in(each["text"], each.get("speaker"))]
    aligned = jiwer.process_words(*(" ".join(word for word, _ in side) for side in (truth, found)))
    pairs = Counter(
        (true[1], ours[1])
        for part in aligned.alignments[0]
        if part.type in ("equal", "substitute")
        for true, ours in zip(
            truth[part.ref_start_idx : part.ref_end_idx],
            found[part.hyp_start_idx : part.hyp_end_idx],
            strict=True,
        )
    )
    names: dict[str | None, str | None] = {}
    for (name, label), _ in pairs.most_common():
        if name not in names and label not in names.values():
            names[name] = label
    wrong = sum(count for (name, label), count in pairs.items() if names.get(name) != label)
    n_errors = aligned.substitutions + aligned.deletions + aligned.insertions
    return Counter(words=len(truth), errors=n_errors, paired=pairs.total(), wrong=wrong)


def main(files: list[Path], model: str, only: str | None) -> None:
    folder, seconds = (
        models.ready(models.chosen(model)),
        sum(len(pycasp.load_audio(x)) for x in files) / 16000,
    )
    columns = "seconds", "times real time", "peak MB", "word errors", "wrong speaker"
    table = Table(f"Transcription with {model}", "program", *columns)
    for name in [only] if only else PROGRAMS:
        with tempfile.TemporaryDirectory() as output:
            # Where they lie, the true turns beside them would be used.
            copies = [shutil.copy(file, output) for file in files]
            command = ["-c", PEER, folder, output, *copies]
            if name == "PyCASP":
                command = [
                    "-m",
                    "pycasp_apps",
                    "transcribe",
                    "--model",
                    model,
                    "-o",
                    output,
                    *copies,
                ]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command]).pid, 0)
            taken = time.perf_counter() - start
            assert status == 0, f"{name} failed."
            total = sum((errors(x, Path(output, f"{x.stem}.json")) for x in files), Counter[str]())
        wrong = f"{total['wrong'] / total['paired']:.2%}" if name == "PyCASP" else ""
        rate = f"{total['errors'] / total['words']:.2%}"
        table.row(name, taken, seconds / taken, usage.ru_maxrss // 1024, rate, wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--only", choices=PROGRAMS)
    main(**vars(parser.parse_args()))
