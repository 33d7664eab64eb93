"""Features on a GPU: their tiling, and the launchers of `spectra` and `trajectories`."""

import math
from dataclasses import dataclass

from pycasp.backends.device import GPU, DeviceArray as Array
from pycasp.backends.gpu import Call
from pycasp.specializers.shapes import parts_of, shared_budget

_MAX_SPACE_BYTES = 1 << 26  # For frames that are too long for shared memory.


def tilings(gpu: GPU, n_fft: int, itemsize: int) -> list[tuple[int]]:
    """The frames that a block may transform together, with the rule's choice first."""
    return [(n,) for n in (16, 8, 4, 2) if _fit_in_shared(gpu, n, n_fft, itemsize)] or [(1,)]


def variables(gpu: GPU, n_fft: int, itemsize: int, frames: int, share: int) -> dict[str, object]:
    return {"frames": frames, "in_shared": _fit_in_shared(gpu, frames, n_fft, itemsize)}


def _fit_in_shared(gpu: GPU, frames: int, n_fft: int, itemsize: int) -> bool:
    """Whether a block has room for so many frames, as `Frames` holds them."""
    return ((frames | 1) * n_fft + frames * gpu.warp) * itemsize <= shared_budget(gpu)


@dataclass(frozen=True)
class SpectraLaunchers:
    n_fft: int
    frames: int

    def spectra(self, call: Call, samples: Array, hop: int, taper: Array, *others: Array) -> None:
        *tables, dct, out = others
        blocks, space = min(parts_of(len(out), self.frames), 8 * call.gpu.full_grid), 0
        itemsize = samples.dtype.itemsize
        if not _fit_in_shared(call.gpu, self.frames, self.n_fft, itemsize):
            space = (self.frames | 1) * self.n_fft
            blocks = min(blocks, call.gpu.full_grid, parts_of(_MAX_SPACE_BYTES, space * itemsize))
        analysis = hop, len(taper), *dct.shape, taper, *tables, dct
        spaces = call.take(blocks * space, samples.dtype)
        call.run("find_spectra", blocks, analysis, samples, spaces, out, *out.shape)


class TrajectoryLaunchers:
    def warp_features(self, call: Call, x: Array, quantiles: Array, out: Array) -> None:
        size, window = math.prod(out.shape), len(quantiles) // 2
        call.run_threads("warp_values", size, x, *x.shape, quantiles, window, out)

    def add_deltas(self, call: Call, x: Array, taps: Array, out: Array) -> None:
        call.run_threads("filter_values", math.prod(out.shape), x, *x.shape, taps, *taps.shape, out)
