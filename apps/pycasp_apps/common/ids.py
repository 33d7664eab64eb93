"""Names that fit RTTM, where each must be one word, and different things must keep apart."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pycasp.io import one_word


def recording_ids(files: Sequence[Path]) -> list[str]:
    """A file's stem as one word or, if stems are equal, the part of its path that differs."""
    namesakes = defaultdict(list)
    for file in files:
        namesakes[one_word(file.stem)].append(file.absolute().parent)
    shared = {name: os.path.commonpath(folders) for name, folders in namesakes.items()}
    ids: dict[str, None] = {}  # An ordered set.
    for file in files:
        name = one_word(file.stem)
        if len(namesakes[name]) > 1:
            name = one_word("_".join(file.absolute().relative_to(shared[name]).parts))
        while name in ids:
            name += "_"
        ids[name] = None
    return list(ids)
