"""The list of a batch's failures, in a form that --files-from takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pycasp_apps.cli.batch import Input, cause
from pycasp_apps.cli.common import tell
from pycasp_apps.cli.results import Results

USUAL_NAME = "failures.list"

_TITLE = "# Files on which pycasp failed. Give this list to --files-from to try them again.\n"


def write(
    results: Results, path: Path, files: Sequence[Input], errors: Mapping[Path | str, Exception]
) -> None:
    """With no failures, remove any list that an earlier run left."""
    if not (failed := [file for file in files if file.source in errors]):
        results.remove(path)
        return
    entries = []
    for file in failed:
        line = _marked(file)
        if "\n" in line or "\r" in line:  # It would be read as two other files.
            line = f"# {line!r}"
        entries.append(f"\n# {' '.join(cause(errors[file.source]).split())}\n{line}\n")
    results.write(path, _TITLE + "".join(entries))
    tell(f"{len(failed)} of {len(files)} files failed. They are listed in {path}.")


def is_earlier_list(results: Results, given: Path, path: Path | None) -> bool:
    """Whether a list of inputs is the last run's failures, which may give way to this run's."""
    return path is not None and given.resolve() == path.resolve() and results.is_ours(given)


def _marked(file: Input) -> str:
    """With "/./" before the part that -o mirrors, so that its result goes to the same place."""
    whole, relative = file.uri or file.path.absolute().as_posix(), file.relative.as_posix()
    return f"{whole.removesuffix(relative)}./{relative}" if "/" in relative else whole
