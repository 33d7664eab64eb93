# The public names. `__init__.py` reads this file, and imports each when it is first used.
from . import gmm as gmm, io as io, svm as svm
from .backends.device import Transfers as Transfers
from .backends.threads import (
    single_threaded_blas as single_threaded_blas,
    thread_count as thread_count,
)
from .composition.deferred import defer as defer, deferred as deferred
from .composition.fingerprint import fingerprint as fingerprint
from .composition.mapreduce import map as map, map_outcomes as map_outcomes
from .composition.memory import resident as resident, transfers as transfers
from .composition.pipeline import Pipeline as Pipeline
from .composition.workers import Outcome as Outcome
from .config import configure as configure, map_options as map_options, settings as settings
from .errors import (
    BackendError as BackendError,
    CompilerError as CompilerError,
    ConfigurationError as ConfigurationError,
    FormatError as FormatError,
    MapError as MapError,
    PyCASPError as PyCASPError,
    PyCASPWarning as PyCASPWarning,
    how_to_install as how_to_install,
)
from .gmm import GMM as GMM
from .io.audio import load_audio as load_audio
from .io.features import Utterances as Utterances, read_features as read_features
from .io.libsvm import read_libsvm as read_libsvm
from .io.rttm import (
    Turn as Turn,
    format_rttm as format_rttm,
    read_rttm as read_rttm,
    read_uem as read_uem,
    write_rttm as write_rttm,
)
from .io.turns import read_turns as read_turns, write_turns as write_turns
from .specializers.custom.functions import (
    Elementwise as Elementwise,
    Stencil as Stencil,
    elementwise as elementwise,
    stencil as stencil,
)
from .specializers.features.extraction import (
    fbank as fbank,
    lfcc as lfcc,
    mfcc as mfcc,
    spectrogram as spectrogram,
)
from .specializers.gmm.agglomerative import Agglomerative as Agglomerative
from .specializers.hmm.model import HMM as HMM
from .specializers.kmeans.model import KMeans as KMeans
from .specializers.network.model import Network as Network
from .svm import SVM as SVM

__version__: str
