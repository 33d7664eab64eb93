"""The background GMM, a model of speech sounds in anyone's voice, and the frames that it takes."""

import functools
from importlib import resources

import numpy as np

from pycasp import GMM
from pycasp_apps.common.vectors import moving_sums, n_distinct
from pycasp_apps.speech.frames import Frames

LOCAL_FRAMES = 200  # Long enough to average the sounds out, and mostly within one turn.
OWN_COMPONENTS = 16  # More would each learn one voice.

_MAX_FRAMES_SAMPLED = 50_000


def background_for(frames: Frames, *, is_mfcc: bool) -> GMM:
    """The model that is shipped if it suits these whitened frames, or else one trained on them."""
    if is_mfcc and frames.shape[1] == _shipped().n_features:
        return _shipped()
    sample = _local_sample(frames)
    model = GMM(n_distinct(sample, OWN_COMPONENTS), frames.shape[1], variance_floor=0.01)
    model.train(sample)
    return model


def whitened(frames: Frames) -> Frames:
    """The frames, in units in which they vary by 1 in every direction about their local mean.

    That is how one voice varies, so what sets voices apart is not shrunk with it.
    """
    frames = frames - frames.mean(axis=0, dtype=float).astype(np.float32)
    sample = _local_sample(frames).astype(float)
    covariance = sample.T @ sample / len(sample)
    # Columns may repeat, or be constant.
    covariance += np.diag(1e-3 * covariance.diagonal() + 1e-20)
    return np.asarray(frames @ np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32))


def less_local_mean(frames: Frames, rows: slice) -> Frames:
    """These rows, each less the mean of the frames around it."""
    start, stop, _ = rows.indices(len(frames))
    width = min(LOCAL_FRAMES, len(frames))
    firsts = (np.arange(start, stop) - width // 2).clip(0, len(frames) - width)
    around = frames[firsts[0] : firsts[-1] + width]
    return np.asarray(frames[rows] - moving_sums(around, width)[firsts - firsts[0]] / width)


def _local_sample(frames: Frames) -> Frames:
    """Stretches from all over the recording, less their local means."""
    length = 5 * LOCAL_FRAMES
    starts = range(0, len(frames), length * (len(frames) // _MAX_FRAMES_SAMPLED + 1))
    return np.concatenate([less_local_mean(frames, slice(s, s + length)) for s in starts])


@functools.cache
def _shipped() -> GMM:
    """`training/train_background.py` makes it."""
    with resources.as_file(resources.files("pycasp_apps.diarization") / "background.npz") as path:
        return GMM.load(path)
