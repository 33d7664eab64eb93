"""Train the diarizer's background GMM, and write it into the package."""

import argparse
from pathlib import Path

import numpy as np

from pycasp import GMM
from pycasp_apps.speech import hmm
from pycasp_apps.speech.methods import DIM, Options, SpeechFeatures

N_COMPONENTS = 32


def main(librispeech: Path) -> None:
    paths = [librispeech.parent / line for line in librispeech.read_text().splitlines()]
    voices = [SpeechFeatures.of(path, None, Options()).frames for path in paths]
    frames = hmm.whitened(np.concatenate([voice - voice.mean(axis=0) for voice in voices]))
    model = GMM(N_COMPONENTS, DIM)
    model.train(hmm.minus_local_mean(frames, slice(None)), max_em_iters=20)
    model.save(Path(hmm.__file__).with_name("background.npz"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("librispeech", type=Path, help="a list of utterances, one path a line")
    main(**vars(parser.parse_args()))
