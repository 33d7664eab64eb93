"""Getting the neural method's two networks, or as many of them as can be had."""

from typing import NamedTuple

from pycasp import Network
from pycasp_apps.common.pretrained import SEGMENTATION, SPEAKER, load, load_if_possible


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
        return Models(load(SEGMENTATION), load(SPEAKER))
    fallback = "Using the hmm method, which is less accurate (choose it by name to skip this)."
    segmentation = load_if_possible(SEGMENTATION, fallback)
    # Without the first the second is of no use, but a mistake in naming it should still show.
    fallback = "Telling voices apart with GMMs, which is less accurate."
    speaker = load_if_possible(SPEAKER, fallback, may_download=segmentation is not None)
    return Models(segmentation, speaker)
