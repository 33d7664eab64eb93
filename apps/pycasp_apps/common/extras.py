"""The optional packages that parts of the applications need."""

import importlib.util

from pycasp import PyCASPError, how_to_install

_EXTRAS = {
    "docx": "asr",
    "faiss": "faiss",
    "faster_whisper": "asr",
    "h5py": "msd",
    "matplotlib": "plot",
    "pyannote.core": "pyannote",
    "starlette": "web",
    "uvicorn": "web",
}


def is_installed(module: str) -> bool:
    package = module.rpartition(".")[0]  # Looking inside one that is missing would raise.
    return (not package or is_installed(package)) and importlib.util.find_spec(module) is not None


def advice(module: str) -> str:
    return how_to_install(_EXTRAS[module])


def require(module: str, purpose: str) -> None:
    if not is_installed(module):
        raise PyCASPError(f"{purpose} needs {module}. {advice(module)}")
