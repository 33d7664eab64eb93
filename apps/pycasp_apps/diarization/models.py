"""Getting the neural method's two networks, or as many of them as can be had."""

import warnings
from typing import NamedTuple

from pycasp import BackendError, Network, PyCASPWarning
from pycasp_apps.common import pretrained
from pycasp_apps.common.pretrained import SEGMENTATION, SPEAKER, Pretrained

_WITHOUT = {
    SEGMENTATION: "Using the hmm method, which is less accurate (choose it by name to skip this).",
    SPEAKER: "Telling voices apart with GMMs, which is less accurate.",
}

_announced: set[str] = set()
"""The fallbacks that this process has warned of. The hub is not asked again after one."""


class Models(NamedTuple):
    """The networks that `diarize` runs. None stands for one that could not be had."""

    segmentation: Network | None
    speaker: Network | None


def load_models(*, required: bool = False) -> Models:
    """Find the networks, downloading them if need be.

    If the hub does not give one, this warns once and goes on without it, or raises PyCASPError if
    they are `required`. A model that is damaged, or was named and is missing, is always an error.
    """
    if required:
        return Models(pretrained.load(SEGMENTATION), pretrained.load(SPEAKER))
    segmentation = _best_effort(SEGMENTATION, may_download=True)
    # Without the first the second is of no use, but a mistake in naming it should still show.
    return Models(segmentation, _best_effort(SPEAKER, may_download=segmentation is not None))


def _best_effort(model: Pretrained, *, may_download: bool) -> Network | None:
    if (_WITHOUT[model] in _announced or not may_download) and pretrained.locate(model) is None:
        return None
    try:
        return pretrained.load(model)
    except pretrained.NotDownloadedError as error:
        _announce(_WITHOUT[model], error)
        return None
    except BackendError as error:  # The kernels may still have their GPU.
        _announce("Running the networks on the CPU.", error)
        return pretrained.load(model, backend="auto")


def _announce(fallback: str, cause: Exception) -> None:
    if fallback not in _announced:
        _announced.add(fallback)
        warnings.warn(f"{fallback} {cause}", PyCASPWarning, stacklevel=4)
