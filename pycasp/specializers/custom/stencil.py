"""Functions of an element's neighbours."""

import functools
from collections.abc import Callable
from typing import Any, overload

from pycasp.composition.pipeline import producer
from pycasp.specializers.arguments import is_number, one_of
from pycasp.specializers.custom import launches
from pycasp.specializers.custom.function import Function
from pycasp.specializers.custom.operands import Array, Operands

BOUNDARIES = ("mirror", "clamp", "repeat", "constant")


class Stencil(Function):
    """A function that indexes arrays by offsets from an element, compiled to run at every element.

    Beyond the ends of a b c d, `boundary` gives "mirror": c b | a b c d | c b; "clamp": a a | ... |
    d d; "repeat": c d | ... | a b; or "constant": `fill`. Arguments that are not indexed broadcast
    to the shape of those that are. In all else it is as an `Elementwise`.
    """

    _is_stencil = True

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        boundary: str = "mirror",
        fill: float = 0.0,
        backend: str | None = None,
    ) -> None:
        self._boundary = one_of("boundary", boundary, BOUNDARIES)
        if not is_number(fill) or (fill != 0 and boundary != "constant"):
            raise ValueError(
                f'fill is a number that goes with boundary="constant", but it is {fill!r} and the '
                f"boundary is {boundary!r}."
            )
        self._fill = float(fill)
        super().__init__(function, backend)

    @producer
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Array:
        snapshot = self._current()
        out = snapshot.take_output(keywords)
        given, lowered = snapshot.bind(arguments, keywords), snapshot.lowered
        operands, names = Operands.check(given), list(given)
        if len(operands.shape) != snapshot.n_dimensions:
            raise ValueError(
                f"{self.__name__} is a {snapshot.n_dimensions}-D stencil, but is given the shape "
                f"{operands.shape}. Index by one offset for each axis, as a[-1, 0] for two."
            )
        for k in {k for k, _, _ in lowered.program.taps}:
            if operands.arrays[k].shape != operands.shape:
                raise ValueError(
                    f"{names[k]} is indexed, so it must have the shape of the result, "
                    f"{operands.shape}, and not {operands.arrays[k].shape}."
                )
        if out is not None:
            operands.check_output(out)
        backend = operands.backend(self._backend)
        return launches.apply_stencil(backend, lowered, operands, self._boundary, self._fill, out)


@overload
def stencil(
    function: Callable[..., Any],
    /,
    *,
    boundary: str = "mirror",
    fill: float = 0.0,
    backend: str | None = None,
) -> Stencil: ...
@overload
def stencil(
    *, boundary: str = "mirror", fill: float = 0.0, backend: str | None = None
) -> Callable[[Callable[..., Any]], Stencil]: ...
def stencil(
    function: Any = None,
    /,
    *,
    boundary: str = "mirror",
    fill: float = 0.0,
    backend: str | None = None,
) -> Any:
    """Make a function of neighbours a `Stencil`.

    Raises CompilerError, with the file, the line and the reason, if it cannot be compiled.
    """
    one_of("boundary", boundary, BOUNDARIES)
    make = functools.partial(Stencil, boundary=boundary, fill=fill, backend=backend)
    return make if function is None else make(function)
