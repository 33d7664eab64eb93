"""How much of some recordings without speech is taken for speech."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import Table

import pycasp
from pycasp_apps.diarization import diarize
from pycasp_apps.speech.frames import frames_in


def main(folders: list[Path], method: str) -> None:
    table = Table("Taken for speech", "recordings", "files", "with any speech", "time")
    for folder in folders:
        kinds = defaultdict(list)
        for file in sorted(folder.glob("*/*.opus")):
            samples = pycasp.load_audio(file)
            turns = diarize(samples, rate=16000, method=method)
            kinds[file.parent.name].append(frames_in(turns, len(samples) // 160))
        kinds[f"all of {folder.name}"] = [mask for masks in kinds.values() for mask in masks]
        for kind, masks in kinds.items():
            n_wrong = sum(mask.any() for mask in masks)
            table.row(kind, str(len(masks)), str(n_wrong), f"{np.concatenate(masks).mean():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each holds KIND/*.opus")
    parser.add_argument("--method", default="neural")
    main(**vars(parser.parse_args()))
