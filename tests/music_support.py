"""Generated songs. An artist has an instrument, a register and a tempo, and a song has a tune."""

import functools

import av
import numpy as np

from pycasp_apps.music import index
from support import serving

RATE = 16000
# The harmonics' strengths, the lowest note in Hz, notes a second, and a note's decay.
ARTISTS = {
    "Björk Flute": ([1, 0.05], 500, 5, 0.5),
    "The Saws": (1 / np.arange(1, 20), 110, 8, 3),
    "Bells": ([1, 0, 0, 0.8, 0, 0, 0, 0, 0.6], 300, 4, 20),
}
TITLES = "Dawn", "Café Noir", "Rain", "Zero"
CODECS = {".flac": "flac", ".mp3": "libmp3lame", ".opus": "libopus", ".m4a": "aac"}
_RARER = {".mka": "flac", ".wma": "wmav2", ".aiff": "pcm_s16be", ".alac.m4a": "alac"}
ALONE = {"workers": 1}


@functools.cache
def tune(artist, seed, seconds=6):
    strengths, lowest, tempo, decay = ARTISTS[artist]
    rng, t = np.random.default_rng([seed, lowest]), np.arange(RATE // tempo) / RATE
    notes = [
        np.exp(-decay * t)
        * sum(a * np.sin(2 * np.pi * k * hertz * t) for k, a in enumerate(strengths, 1))
        for hertz in lowest * 2 ** (rng.integers(10, size=seconds * tempo) / 12)
    ]
    return (0.2 * np.concatenate(notes) + rng.normal(0, 1e-3, seconds * RATE)).astype(np.float32)


def write_song(path, samples, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = (CODECS | _RARER)["".join(path.suffixes)]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        if codec == "wmav2":
            stream.bit_rate = 48000
        container.metadata.update(tags)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def collection(folder):
    """A library, beside a folder `songs` that has four by each artist, one in each format."""
    for artist in ARTISTS:
        for seed, (title, ending) in enumerate(zip(TITLES, CODECS, strict=True)):
            path = folder / "songs" / artist / f"{seed}{ending}"
            write_song(path, tune(artist, seed), artist=artist, title=title, album="First")
    index(folder / "songs.db", folder / "songs", options=ALONE)
    return folder / "songs.db"


def served(library, port=0):
    return serving("music", "serve", library, port=port)
