"""The list of a batch's failures, in a form that --files-from takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pycasp_apps.cli.batch import Input
from pycasp_apps.cli.common import tell
from pycasp_apps.common.files import replacing

USUAL_NAME = "failures.list"

_TITLE = b"# Files on which pycasp failed. Give this list to --files-from to try them again.\n"


def write(path: Path, files: Sequence[Input], causes: Mapping[Path | str, str]) -> None:
    """With no failures, remove any list that an earlier run left."""
    failed = [file for file in files if file.source in causes]
    if not failed:
        if is_ours(path):
            path.unlink()
        return
    with replacing(path) as out:
        out.write(_TITLE)
        for file in failed:
            cause, line = " ".join(causes[file.source].split()), _marked(file)
            if "\n" in line or "\r" in line:  # It would be read as two other files.
                line = f"# {line!r}"
            out.write(f"\n# {cause}\n{line}\n".encode(errors="backslashreplace"))
    tell(f"{len(failed)} of {len(files)} files failed. They are listed in {path}.")


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_TITLE)) == _TITLE


def _marked(file: Input) -> str:
    """With "/./" before the part that -o mirrors, so that its result goes to the same place."""
    whole, relative = file.uri or file.path.absolute().as_posix(), file.relative.as_posix()
    return f"{whole.removesuffix(relative)}./{relative}" if "/" in relative else whole
