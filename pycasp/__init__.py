"""PyCASP: audio analysis in plain Python, on kernels compiled for your problem and machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pycasp.errors import (
    BackendError,
    CompilerError,
    ConfigurationError,
    FormatError,
    MapError,
    PyCASPError,
    PyCASPWarning,
)

if TYPE_CHECKING:
    from pycasp import gmm, svm
    from pycasp.backends.device import Transfers
    from pycasp.composition.iterator import resident, transfers
    from pycasp.composition.mapreduce.api import map, map_outcomes
    from pycasp.composition.mapreduce.outcome import Outcome
    from pycasp.composition.pipeline import Pipeline
    from pycasp.config import configure
    from pycasp.gmm import GMM
    from pycasp.io.audio import load_audio
    from pycasp.io.features import read_features
    from pycasp.io.libsvm import read_libsvm
    from pycasp.io.rttm import Turn, format_rttm, read_rttm, read_uem, write_rttm
    from pycasp.io.utterances import Utterances
    from pycasp.specializers.custom.elementwise import Elementwise, elementwise
    from pycasp.specializers.custom.stencil import Stencil, stencil
    from pycasp.specializers.features.extraction import fbank, lfcc, mfcc, spectrogram
    from pycasp.specializers.hmm.model import HMM
    from pycasp.specializers.kmeans.model import KMeans
    from pycasp.specializers.network.model import Network
    from pycasp.svm import SVM

__version__ = "0.1.0"

__all__ = [
    "GMM",
    "HMM",
    "SVM",
    "BackendError",
    "CompilerError",
    "ConfigurationError",
    "Elementwise",
    "FormatError",
    "KMeans",
    "MapError",
    "Network",
    "Outcome",
    "Pipeline",
    "PyCASPError",
    "PyCASPWarning",
    "Stencil",
    "Transfers",
    "Turn",
    "Utterances",
    "configure",
    "elementwise",
    "fbank",
    "format_rttm",
    "gmm",
    "lfcc",
    "load_audio",
    "map",
    "map_outcomes",
    "mfcc",
    "read_features",
    "read_libsvm",
    "read_rttm",
    "read_uem",
    "resident",
    "spectrogram",
    "stencil",
    "svm",
    "transfers",
    "write_rttm",
]

# Imported on first use, so that a program pays only for the parts that it calls.
_HOMES = {
    "Elementwise": "specializers.custom.elementwise",
    "GMM": "gmm",
    "HMM": "specializers.hmm.model",
    "KMeans": "specializers.kmeans.model",
    "Network": "specializers.network.model",
    "Outcome": "composition.mapreduce.outcome",
    "Pipeline": "composition.pipeline",
    "SVM": "svm",
    "Stencil": "specializers.custom.stencil",
    "Transfers": "backends.device",
    "Turn": "io.rttm",
    "Utterances": "io.utterances",
    "configure": "config",
    "elementwise": "specializers.custom.elementwise",
    "fbank": "specializers.features.extraction",
    "format_rttm": "io.rttm",
    "lfcc": "specializers.features.extraction",
    "load_audio": "io.audio",
    "map": "composition.mapreduce.api",
    "map_outcomes": "composition.mapreduce.api",
    "mfcc": "specializers.features.extraction",
    "read_features": "io.features",
    "read_libsvm": "io.libsvm",
    "read_rttm": "io.rttm",
    "read_uem": "io.rttm",
    "resident": "composition.iterator",
    "spectrogram": "specializers.features.extraction",
    "stencil": "specializers.custom.stencil",
    "transfers": "composition.iterator",
    "write_rttm": "io.rttm",
}

if not TYPE_CHECKING:  # A type checker would take every misspelt name for valid.

    def __getattr__(name: str) -> Any:
        if name in ("gmm", "svm"):
            value = import_module(f"pycasp.{name}")
        elif name in _HOMES:
            value = getattr(import_module(f"pycasp.{_HOMES[name]}"), name)
        else:
            raise AttributeError(f"module 'pycasp' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
