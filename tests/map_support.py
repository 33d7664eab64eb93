"""What the tests of MapReduce share, on this machine and on real engines."""

import os
import time
from pathlib import Path

import numpy as np
import soundfile

from support import mixture


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    stat = Path(f"/proc/{pid}/stat")
    return not (stat.exists() and ") Z " in stat.read_text())


def recordings(folder, conversation, names):
    """A different half-minute of the demo under each name."""
    paths = [folder / name for name in names]
    for k, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, conversation[0][k * 320_000 :][:480_000], 16000)
    return paths


def feature_files(folder, dtype=np.float64, cvtype="diag"):
    """Files of unequal lengths, one of them empty; all their rows; and a start."""
    x, params = mixture(3000, 4, 3, dtype, cvtype=cvtype)
    x = x[x[:, 0].argsort()]  # So that no file is like another.
    paths = []
    for k, part in enumerate(np.split(x, [1, 700, 700, 2500])):
        np.save(path := folder / f"part {k}.npy", part)
        paths.append(path)
    return paths, x, params
