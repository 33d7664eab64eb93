"""Neural diarization beside sherpa-onnx, with the same two models, WAV files and cores.

Each side is one whole process for all the recordings, which lie beside their RTTM. sherpa-onnx gets
the best of several thresholds for these very files. The sides take turns and keep their best times.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import soundfile
from common import Table, print_machine
from diarization import labels_of

import pycasp
from pycasp.experimental import describe
from pycasp_apps.diarization import Errors, Turn, der, load_models

THRESHOLDS = (0.7, 0.75, 0.8, 0.85)

# What sherpa-onnx reads from the segmentation model, and the hub's export does not state.
METADATA = {
    "num_speakers": 3,
    "powerset_max_classes": 2,
    "num_classes": 7,
    "sample_rate": 16000,
    "window_size": 160000,
    "receptive_field_size": 991,
    "receptive_field_shift": 270,
}

PEER = """
import pathlib, sys, sherpa_onnx as s, soundfile
segmentation, speaker, threads, threshold, *files = sys.argv[1:]
diarizer = s.OfflineSpeakerDiarization(s.OfflineSpeakerDiarizationConfig(
    s.OfflineSpeakerSegmentationModelConfig(
        s.OfflineSpeakerSegmentationPyannoteModelConfig(segmentation), int(threads)),
    s.SpeakerEmbeddingExtractorConfig(speaker, int(threads)),
    s.FastClusteringConfig(threshold=float(threshold)),
))
for file in files:
    for turn in diarizer.process(soundfile.read(file, dtype="float32")[0]).sort_by_start_time():
        name, length = pathlib.Path(file).stem, turn.end - turn.start
        print(f"SPEAKER {name} 1 {turn.start:.3f} {length:.3f} <NA> <NA> {turn.speaker} <NA> <NA>")
"""


def run(arguments: list[object], files: list[Path], folder: Path) -> tuple[float, float]:
    """The seconds that a Python process takes, and the DER of the RTTM that it prints."""
    command = [sys.executable, *map(str, arguments), *(folder / f"{f.stem}.wav" for f in files)]
    with (rttm := folder / "found.rttm").open("w") as out:
        began = time.perf_counter()
        subprocess.run(
            command, stdout=out, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )
        seconds = time.perf_counter() - began
    found, errors = pycasp.read_rttm(rttm), Errors()
    for file in files:
        reference, regions = labels_of(file)
        errors += der(reference, found.get(file.stem, []), regions=regions)
    return seconds, errors.rate


def join(files: list[Path], folder: Path) -> Path:
    """One recording of them all. Nobody may speak in two of the files."""
    parts, turns = [pycasp.load_audio(file) for file in files], []
    for file, offset in zip(files, np.cumsum([0, *map(len, parts)]) / 16000, strict=False):
        turns += [
            Turn(a + offset, b + offset, f"{file.stem}_{who}") for a, b, who in labels_of(file)[0]
        ]
    soundfile.write(path := folder / "joined.flac", np.concatenate(parts), 16000)
    pycasp.write_rttm(path.with_suffix(".rttm"), {"joined": turns})
    return path


def main(files: list[Path], joined: bool) -> None:
    print_machine()
    models = load_models(required=True)
    with tempfile.TemporaryDirectory() as name:
        folder, audio = Path(name), 0.0
        files = [join(files, folder)] if joined else files
        for file in files:
            soundfile.write(folder / f"{file.stem}.wav", samples := pycasp.load_audio(file), 16000)
            audio += len(samples) / 16000
        segmentation = onnx.load_from_string(models.segmentation.path.read_bytes())
        onnx.helper.set_model_props(segmentation, {k: str(v) for k, v in METADATA.items()})
        onnx.save(segmentation, copy := folder / "segmentation.onnx")

        peer = ["-c", PEER, copy, models.speaker.path, describe()["threads"]]
        ours, theirs = [], []
        for threshold in THRESHOLDS:
            ours.append(run(["-m", "pycasp_apps", "diarize", "--method", "neural"], files, folder))
            theirs.append(run([*peer, threshold], files, folder))

    table = Table(
        f"{audio / 60:.1f} minutes", "side", "DER", "seconds", "x real time", "x the peer"
    )
    fastest = min(seconds for seconds, _ in theirs)
    rows = {f"sherpa-onnx at {t}": result for t, result in zip(THRESHOLDS, theirs, strict=True)}
    for side, (seconds, rate) in (rows | {"PyCASP": min(ours)}).items():
        table.row(
            side, f"{rate:.1%}", seconds, f"{audio / seconds:.1f}", f"{fastest / seconds:.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="ten minutes or more, with no repeats")
    parser.add_argument("--joined", action="store_true", help="as one long recording")
    main(**vars(parser.parse_args()))
