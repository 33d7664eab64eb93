"""Read English that belongs to nobody: Piper's public-domain voices, reading our own manual."""

import re
from pathlib import Path

import numpy as np
from corpus import RATE, Samples
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly

VOICES = (
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "en/en_US/john/medium/en_US-john-medium.onnx",
    "en/en_GB/cori/high/en_GB-cori-high.onnx",
)
WEIGHT, SECONDS = 0.5, 150  # Of each.


def parts() -> list[tuple[float, list[Samples]]]:
    return [(WEIGHT, own) for own in read_aloud()]


def read_aloud() -> list[list[Samples]]:
    """For each voice, sentences that last `SECONDS` in all."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = " ".join(" ".join(page.read_text() for page in pages).split())
    sentences = iter(re.findall(r"(?<=\. )[A-Z][a-z ,']{30,150}\.", text))
    rng, readers = np.random.default_rng(0), []
    for name in VOICES:
        hf_hub_download("rhasspy/piper-voices", f"{name}.json")
        voice, clips = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", name)), []
        while sum(map(len, clips)) < SECONDS * RATE:
            pace = SynthesisConfig(length_scale=rng.uniform(0.8, 1.3))
            for said in voice.synthesize(next(sentences), pace):
                clips.append(resample_poly(said.audio_float_array, RATE, said.sample_rate))
        readers.append(clips)
    return readers
