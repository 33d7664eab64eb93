"""Any feature file, known by its first bytes and its size."""

import os
from pathlib import Path

from pycasp.errors import FormatError
from pycasp.io import ark, htk, npy, scp
from pycasp.io.binary import bytes_left, open_regular
from pycasp.io.utterances import Utterances

_HEAD_BYTES = 4096


def read_features(path: str | os.PathLike[str]) -> Utterances:
    """The utterances of an HTK file, a NumPy .npy file, or a Kaldi archive or script.

    The content decides the format, and the values are read only when they are asked for. Raises
    FormatError for any other kind of file, such as audio, and ValueError for one that is damaged.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"read_features needs a path, not {type(path).__name__}, since it opens the file again "
            "for each utterance. Save it to a file first."
        )
    path = Path(path).absolute()
    with open_regular(path) as file:
        size, head = bytes_left(file), file.read(_HEAD_BYTES)
    if npy.recognises(head):
        return npy.read(path)
    if ark.recognises(head):
        return ark.read(path)
    if _is_sphinx(head, size):
        raise ValueError(
            f"{path} holds CMU Sphinx cepstra, which do not say how many values make a frame. "
            "Save them as an array of (frames, features) with np.save."
        )
    if htk.recognises(head, size):
        return htk.read(path)
    if scp.recognises(head, path):
        return scp.read(path)
    raise FormatError(
        f"{path} is {'not' if size else 'empty, and so not'} a feature file: HTK, .npy, or Kaldi "
        "ark or scp. For audio, use pycasp.mfcc."
    )


def _is_sphinx(head: bytes, size: int) -> bool:
    """Such a file is a count, and then that many floats. Its ending, .mfc, is also HTK's."""
    counts = int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")
    return any(count and 4 + 4 * count == size for count in counts)
