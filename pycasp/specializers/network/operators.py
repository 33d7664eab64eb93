"""ONNX's operators, in terms of NumPy's interface, and the walk through a graph.

An operator takes its inputs by position and its attributes by name. What was an attribute in one
opset and an input in a later one is therefore one parameter. Given only constants, most operators
are plain NumPy, which folds the shape arithmetic of an export. Given a tensor, they record stages.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pycasp.specializers.network.layers import Convolution, Layers
from pycasp.specializers.network.spec import Unsupported
from pycasp.specializers.network.tensors import ROWS, Tensor, concatenate
from pycasp.specializers.shapes import parts_of

Value = Any
"""A NumPy array, which is a constant, or a Tensor."""

_MIN_OPSET = 7  # Broadcasting was different before.
_UFUNCS = {
    **{"Add": np.add, "Sum": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative},
    **{"Max": np.maximum, "Min": np.minimum, "Abs": np.absolute, "Sqrt": np.sqrt, "Exp": np.exp},
    **{"Log": np.log, "Tanh": np.tanh, "Sin": np.sin, "Cos": np.cos, "Floor": np.floor},
    **{"Ceil": np.ceil, "Less": np.less, "LessOrEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Not": np.logical_not},
    **{"And": np.logical_and, "Or": np.logical_or},
}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
# The operators that may be given the batch's length, and as which of their inputs.
_SHAPE_ARITHMETIC = {
    **dict.fromkeys(["Gather", "Slice", "Squeeze", "Unsqueeze", "Split", "Shape", "Size"], (0,)),
    **dict.fromkeys(["Identity", "Cast", "ReduceProd", "ConstantOfShape"], (0,)),
    **dict.fromkeys(["Reshape", "Expand", "Mul", "Div", "Equal"], (0, 1)),
    **{"Where": (1, 2), "Tile": (1,), "Concat": range(64)},
}


def trace(model: onnx.ModelProto, inputs: dict[str, Tensor], layers: Layers) -> list[Value]:
    """The model's outputs. Raises Unsupported, which names the operator."""
    opset = max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=0)
    if opset < _MIN_OPSET:
        raise Unsupported(f"opset {opset} is too old to compile", is_final=True)
    operators, values = Operators(layers, opset), dict[str, Value](inputs)
    n_readers = _readers(model.graph)

    def run(graph: onnx.GraphProto) -> list[Value]:
        values.update((each.name, numpy_helper.to_array(each)) for each in graph.initializer)
        for node in graph.node:
            given: list[Value] = [values[name] if name else None for name in node.input]
            attributes = {each.name: _attribute(each) for each in node.attribute}
            if node.op_type == "If" and not isinstance(given[0], Tensor):
                results = run(attributes["then_branch" if given[0].item() else "else_branch"])
            else:
                results = operators.apply(node, given, attributes)
            for name, result in zip(node.output, results, strict=False):
                is_shared = isinstance(result, Tensor) and n_readers[name] > 1
                values[name] = result.stored() if is_shared else result
        return [values[each.name] for each in graph.output]

    return run(model.graph)


def _readers(graph: onnx.GraphProto) -> Counter[str]:
    """How many nodes read the elements of each value. Only one branch of an `If` will run."""
    counts = Counter(each.name for each in graph.output)
    for node in graph.node:
        branches = (_readers(each.g) for each in node.attribute if each.HasField("g"))
        counts.update(functools.reduce(operator.or_, branches, Counter[str]()))
        counts.update(set(node.input) if node.op_type != "Shape" else ())
    return counts


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _counts_rows(value: Value) -> bool:
    """Whether it is a constant that holds the length of the batch, or a multiple of that."""
    is_whole = isinstance(value, np.ndarray) and value.dtype == np.int64
    return is_whole and any(n and not n % ROWS for n in value.ravel().tolist())


def _ints(values: Value) -> list[int]:
    return [int(n) for n in np.ravel(values)]


def _axes(axes: Value, ndim: int) -> list[int]:
    return [range(ndim)[k] for k in _ints(axes)]


def _moved(x: Value, source: int, destination: int) -> Value:
    order = [k for k in range(x.ndim) if k != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return x.transpose(order)


def _sliced(x: Value, axis: int, *bounds: int | None) -> Value:
    return x[tuple(slice(*bounds) if k == axis % x.ndim else slice(None) for k in range(x.ndim))]


def _by_channel(values: Value, x: Value) -> Value:
    return values.reshape([-1, *[1] * (x.ndim - 2)])


class Operators:
    """A method for each operator, under ONNX's name for it."""

    def __init__(self, layers: Layers, opset: int) -> None:
        self._layers, self._graph, self._opset = layers, layers.graph, opset

    def apply(
        self, node: onnx.NodeProto, inputs: list[Value], attributes: dict[str, Any]
    ) -> list[Value]:
        name = node.op_type
        try:
            function = self._named(name) if node.domain in ("", "ai.onnx") else None
            if function is None:
                raise Unsupported("the compiler does not have it", is_final=True)
            allowed = _SHAPE_ARITHMETIC.get(name, ())
            if any(_counts_rows(x) for k, x in enumerate(inputs) if k not in allowed):
                raise Unsupported("it computes with the length of the batch")
            if name == "Split":
                attributes["num_outputs"] = len(node.output)
            with np.errstate(all="ignore"):
                result = function(*inputs, **attributes)
            results = result if isinstance(result, list) else [result]
            if any(node.output[len(results) :]):
                raise Unsupported("only its first output is compiled")
        except Unsupported as error:
            reason = f"the operator {name} is not compiled, because {error}"
            raise Unsupported(reason, is_final=error.is_final) from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise Unsupported(
                f"the operator {name} is not compiled for these inputs and attributes ({error})"
            ) from error
        return [each if isinstance(each, Tensor) else np.asarray(each) for each in results]

    def _named(self, name: str) -> Callable[..., Value] | None:
        if ufunc := _UFUNCS.get(name):
            return ufunc if ufunc.nin == 1 else lambda *values: functools.reduce(ufunc, values)
        if reduction := _REDUCTIONS.get(name):
            return functools.partial(self._reduce, reduction)
        return getattr(self, name, None) if name[:1].isupper() else None

    # ---- Constants and shapes ----

    def Constant(self, **attribute: Any) -> Value:
        ((kind, value),) = attribute.items()
        return np.asarray(value, np.float32 if "float" in kind else None)

    def Shape(self, x: Value, *, start: int = 0, end: int | None = None) -> Value:
        return np.array(x.shape[start:end], np.int64)

    def Size(self, x: Value) -> Value:
        return np.int64(math.prod(x.shape))

    def ConstantOfShape(self, shape: Value, *, value: Value = None) -> Value:
        return self.Expand(np.asarray(np.float32(0) if value is None else value.flat[0]), shape)

    def Range(self, start: Value, limit: Value, delta: Value) -> Value:
        return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)

    def Identity(self, x: Value) -> Value:
        return x

    def Dropout(
        self, x: Value, ratio: Value = 0, training: Value = False, *, seed: int = 0
    ) -> Value:
        if np.any(training):
            raise Unsupported("it is set for training")
        return x

    def Cast(self, x: Value, *, to: int, saturate: int = 1) -> Value:
        dtype = helper.tensor_dtype_to_np_dtype(to)
        if isinstance(x, Tensor) and dtype == np.float32:
            return x  # A tensor of truth values holds ones and zeros.
        if isinstance(x, Tensor) or (_counts_rows(x) and dtype != np.int64):
            raise Unsupported(f"it makes {dtype} of what is not a constant")
        return x.astype(dtype)

    def CastLike(self, x: Value, like: Value, *, saturate: int = 1) -> Value:
        dtype = np.dtype(np.float32) if isinstance(like, Tensor) else like.dtype
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))

    # ---- Moving elements ----

    def Reshape(self, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
        return x.reshape([n if n or allowzero else x.shape[k] for k, n in enumerate(_ints(shape))])

    def Flatten(self, x: Value, *, axis: int = 1) -> Value:
        return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])

    def Squeeze(self, x: Value, axes: Value = None) -> Value:
        if axes is None and any(n == ROWS for n in x.shape):
            raise Unsupported("it would drop a batch of one row")
        ones = [k for k, n in enumerate(x.shape) if n == 1]
        dropped = ones if axes is None else _axes(axes, x.ndim)
        return x.reshape([n for k, n in enumerate(x.shape) if k not in dropped])

    def Unsqueeze(self, x: Value, axes: Value) -> Value:
        shape = list(x.shape)
        for k in sorted(_axes(axes, x.ndim + np.size(axes))):
            shape.insert(k, 1)
        return x.reshape(shape)

    def Transpose(self, x: Value, *, perm: Sequence[int] | None = None) -> Value:
        return x.transpose(perm or list(reversed(range(x.ndim))))

    def Expand(self, x: Value, shape: Value) -> Value:
        full = np.broadcast_shapes(x.shape, tuple(_ints(shape)))
        if isinstance(x, Tensor) or (_counts_rows(shape) and x.dtype in (np.float32, bool)):
            return self._graph.tensor(x).broadcast_to(full)
        if _counts_rows(shape):
            raise Unsupported("it makes whole numbers for each row of the batch")
        return np.broadcast_to(x, full)

    def Tile(self, x: Value, repeats: Value) -> Value:
        pairs = np.column_stack([repeats, x.shape])
        tiled = self.Expand(x.reshape([m for n in x.shape for m in (1, n)]), pairs.ravel())
        return tiled.reshape(_ints(pairs.prod(axis=1)))

    def Slice(
        self, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None
    ) -> Value:
        axes = range(len(starts)) if axes is None else _axes(axes, x.ndim)
        steps = [1] * len(starts) if steps is None else steps
        for axis, *bounds in zip(axes, *map(_ints, (starts, ends, steps)), strict=True):
            x = _sliced(x, axis, *bounds)
        return x

    def Gather(self, x: Value, indices: Value, *, axis: int = 0) -> Value:
        if not isinstance(x, Tensor):
            return np.take(x, indices, axis)
        axis, places = axis % x.ndim, np.asarray(indices) % x.shape[axis]
        first, step = int(places.flat[0]), int(np.diff(places.ravel())[:1].sum() or 1)
        if step < 0 or (places.ravel() != first + step * np.arange(places.size)).any():
            raise Unsupported("its indices are not evenly spaced")
        taken = _sliced(x, axis, first, int(places.max()) + 1, step)
        return taken.reshape([*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]])

    def Split(self, x: Value, split: Value = None, *, axis: int = 0, num_outputs: int) -> Value:
        sizes = [parts_of(x.shape[axis], num_outputs)] * num_outputs if split is None else split
        edges = itertools.pairwise([0, *itertools.accumulate(_ints(sizes))])
        return [_sliced(x, axis, *each) for each in edges]

    def Concat(self, *values: Value, axis: int) -> Value:
        if any(isinstance(each, Tensor) for each in values):
            return concatenate(self._graph, values, axis % values[0].ndim)
        return np.concatenate(values, axis)

    def Pad(
        self,
        x: Value,
        pads: Value,
        value: Value = None,
        axes: Value = None,
        *,
        mode: str = "constant",
    ) -> Value:
        amounts = np.zeros((x.ndim, 2), np.int64)
        amounts[slice(None) if axes is None else _axes(axes, x.ndim)] = np.reshape(pads, (2, -1)).T
        for axis in np.flatnonzero((amounts < 0).any(axis=1)).tolist():
            before, after = amounts[axis].clip(max=0).tolist()
            x = _sliced(x, axis, -before, after or None)
        widths, fill = amounts.clip(0).tolist(), 0 if value is None else np.asarray(value).item()
        if mode == "constant":
            return self._padded(x, widths, fill)
        for axis, (before, after) in enumerate(widths):
            if not (before or after):  # The batch's axis must not be sliced.
                continue
            if mode == "edge":
                parts = [_sliced(x, axis, 1)] * before + [x] + [_sliced(x, axis, -1, None)] * after
            elif mode == "reflect" and max(before, after) < x.shape[axis]:
                parts = [_sliced(x, axis, before, 0, -1)] if before else []
                parts += [x, _sliced(x, axis, -2, -2 - after, -1)] if after else [x]
            else:
                raise Unsupported(f"its mode is {mode}")
            x = self.Concat(*parts, axis=axis)
        return x

    def _padded(self, x: Value, pads: Sequence[tuple[int, int]], fill: float) -> Value:
        if not isinstance(x, Tensor):
            return np.pad(x, pads, constant_values=fill)
        return x.padded(pads, fill, x.order(), "float32") if any(map(any, pads)) else x

    # ---- Elementwise ----

    def Div(self, a: Value, b: Value) -> Value:
        if isinstance(a, Tensor) or isinstance(b, Tensor) or a.dtype.kind == "f":
            return a / b
        if (_counts_rows(a) or _counts_rows(b)) and np.any(a % b):
            raise Unsupported("it computes with the length of the batch")
        return np.sign(a) * np.sign(b) * (abs(a) // abs(b))

    def Equal(self, a: Value, b: Value) -> Value:
        """An export may compare the batch's length with -1, which it can never be."""
        for rows, other in [(a, b), (b, a)]:
            if _counts_rows(rows):
                are_rows = (rows != 0) & (rows % ROWS == 0)
                if (are_rows & (np.sign(rows) == np.sign(other)) & (other % ROWS != 0)).any():
                    raise Unsupported("it asks how long the batch is")
        return np.equal(a, b)

    def Mod(self, a: Value, b: Value, *, fmod: int = 0) -> Value:
        return (np.fmod if fmod else np.mod)(np.asarray(a), np.asarray(b))

    def Pow(self, x: Value, power: Value) -> Value:
        if not isinstance(x, Tensor) and not isinstance(power, Tensor):
            return np.power(x, power).astype(x.dtype)
        if not isinstance(power, Tensor) and power.size == 1 and power.ndim <= x.ndim:
            if power.item() in (1, 2, 3):
                return functools.reduce(np.multiply, [x] * int(power.item()))
            if power.item() == 0.5:
                return np.sqrt(x)
        return np.power(x, power)

    def Reciprocal(self, x: Value) -> Value:
        return 1 / x

    def Where(self, condition: Value, a: Value, b: Value) -> Value:
        if not any(isinstance(each, Tensor) for each in (condition, a, b)):
            return np.where(condition, a, b)
        if not isinstance(a, Tensor) and a.dtype != np.float32:
            raise Unsupported(f"it makes {a.dtype} of what is not a constant")
        return self._graph.apply("where", condition, a, b)

    def Clip(self, x: Value, min: Value = None, max: Value = None) -> Value:
        x = x if min is None else np.maximum(x, min)
        return x if max is None else np.minimum(x, max)

    def Relu(self, x: Value) -> Value:
        return np.maximum(x, 0)

    def LeakyRelu(self, x: Value, *, alpha: float = 0.01) -> Value:
        return np.maximum(x, alpha * x) if alpha <= 1 else np.minimum(x, alpha * x)

    def PRelu(self, x: Value, slope: Value) -> Value:
        return np.maximum(x, 0) + slope * np.minimum(x, 0)

    def Elu(self, x: Value, *, alpha: float = 1.0) -> Value:
        return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))

    def Sigmoid(self, x: Value) -> Value:
        return self._graph.apply("sigmoid", x)

    def HardSigmoid(self, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
        return self.Clip(alpha * x + beta, 0, 1)

    def HardSwish(self, x: Value) -> Value:
        return x * self.HardSigmoid(x, alpha=1 / 6)

    def Softplus(self, x: Value) -> Value:
        return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))

    def Erf(self, x: Value) -> Value:
        return self._graph.apply("erf", x)

    def Gelu(self, x: Value, *, approximate: str = "none") -> Value:
        if approximate == "tanh":
            return x * self.Sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * x * (1 + self.Erf(x * math.sqrt(0.5)))

    # ---- Reductions and normalisation ----

    def _reduce(
        self,
        reduction: str,
        x: Value,
        axes: Value = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if axes is not None and np.size(axes):
            axes = _axes(axes, x.ndim)
        else:
            axes = [] if noop_with_empty_axes else list(range(x.ndim))
        if isinstance(x, Tensor):
            result = x.reduce(reduction, axes)
        else:
            result = getattr(x, reduction)(tuple(axes), keepdims=True).astype(x.dtype)
        return result if keepdims else self.Squeeze(result, axes)

    def ReduceProd(self, x: Value, *axes: Value, **attributes: Any) -> Value:
        return self._reduce("prod", np.asarray(x), *axes, **attributes)

    def ReduceSumSquare(self, x: Value, *axes: Value, **attributes: Any) -> Value:
        return self._reduce("sum", x * x, *axes, **attributes)

    def ReduceL1(self, x: Value, *axes: Value, **attributes: Any) -> Value:
        return self._reduce("sum", abs(x), *axes, **attributes)

    def ReduceL2(self, x: Value, *axes: Value, **attributes: Any) -> Value:
        return np.sqrt(self.ReduceSumSquare(x, *axes, **attributes))

    def Softmax(self, x: Value, *, axis: int | None = None) -> Value:
        shifted, axes = self._less_greatest(x, axis)
        powers = np.exp(shifted).stored()
        return powers * (1 / powers.reduce("sum", axes))

    def LogSoftmax(self, x: Value, *, axis: int | None = None) -> Value:
        shifted, axes = self._less_greatest(x, axis)
        return shifted - np.log(np.exp(shifted).reduce("sum", axes))

    def _less_greatest(self, x: Value, axis: int | None) -> tuple[Value, Sequence[int]]:
        """Before opset 13, a softmax spans all the axes from `axis` on."""
        is_old, x = self._opset < 13, self._graph.tensor(x).stored()
        first = (axis if axis is not None else 1 if is_old else -1) % x.ndim
        axes = range(first, x.ndim if is_old else first + 1)
        return x - x.reduce("max", axes), axes

    def BatchNormalization(
        self,
        x: Value,
        scale: Value,
        bias: Value,
        mean: Value,
        variance: Value,
        *,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        spatial: int = 1,
        training_mode: int = 0,
    ) -> Value:
        if training_mode or not spatial:
            raise Unsupported("it is set for training, or is not spatial")
        gain = scale / np.sqrt(variance + epsilon)
        return x * _by_channel(gain, x) + _by_channel(bias - mean * gain, x)

    def InstanceNormalization(
        self, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
    ) -> Value:
        centred, gain = self._standardised(x, range(2, x.ndim), epsilon)
        return centred * (gain * _by_channel(scale, x)) + _by_channel(bias, x)

    def LayerNormalization(
        self,
        x: Value,
        scale: Value,
        bias: Value = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Value:
        centred, gain = self._standardised(x, range(axis % x.ndim, x.ndim), epsilon)
        return centred * gain * scale if bias is None else centred * gain * scale + bias

    def _standardised(self, x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
        x = self._graph.tensor(x).stored()
        centred = x - x.reduce("mean", axes)
        return centred, 1 / np.sqrt((centred * centred).reduce("mean", axes) + epsilon)

    # ---- Pooling ----

    def GlobalAveragePool(self, x: Value) -> Value:
        return self._reduce("mean", x, range(2, x.ndim))

    def GlobalMaxPool(self, x: Value) -> Value:
        return self._reduce("max", x, range(2, x.ndim))

    def MaxPool(
        self, x: Value, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
    ) -> Value:
        pool, _ = _geometry(x, kernel_shape, **geometry)
        return self._over_windows("max", self._windows(x, kernel_shape, pool, -math.inf))

    def AveragePool(
        self, x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
    ) -> Value:
        """What `ceil_mode` adds beyond the padding is never counted."""
        pool, beyond = _geometry(x, kernel_shape, **geometry)
        means = self._over_windows("mean", self._windows(x, kernel_shape, pool, 0))
        for k, (size, step, dilation, pads) in enumerate(zip(kernel_shape, *pool, strict=True)):
            n, first = x.shape[2 + k], 0 if count_include_pad else pads[0]
            stop = n + sum(pads) - beyond[k] if count_include_pad else first + n
            places = np.arange(means.shape[2 + k])[:, None] * step + np.arange(size) * dilation
            counts = ((first <= places) & (places < stop)).sum(axis=1)
            if (counts < size).any():
                means = means * (size / counts).reshape([-1, *[1] * (x.ndim - 3 - k)])
        return means

    def _windows(self, x: Value, sizes: Sequence[int], geometry: Convolution, fill: float) -> Value:
        """(N, channels, *positions, *taps)"""
        x = self._padded(self._graph.tensor(x), [(0, 0), (0, 0), *geometry.pads], fill)
        if any(step < size for step, size in zip(geometry.strides, sizes, strict=True)):
            x = x.stored()
        for axis, window in enumerate(zip(sizes, *geometry[:2], strict=True), 2):
            x = x.windows(axis, *window)
        return x

    def _over_windows(self, reduction: str, windows: Value) -> Value:
        taps = range(1 + windows.ndim // 2, windows.ndim)
        return self._reduce(reduction, windows, taps, keepdims=0)

    # ---- Products ----

    def MatMul(self, a: Value, b: Value) -> Value:
        if not isinstance(b, Tensor) and not isinstance(a, Tensor):
            return a @ b
        if not isinstance(b, Tensor) and b.ndim == 2:
            return self._layers.linear(a, b.T)
        if not isinstance(a, Tensor) and a.ndim == 2 and b.ndim > 1:
            return _moved(self._layers.linear(_moved(b, -2, -1), a), -1, -2)
        raise Unsupported("neither of its inputs is a constant matrix")

    def Gemm(
        self,
        a: Value,
        b: Value,
        c: Value = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: int = 0,
        transB: int = 0,
    ) -> Value:
        a, b = (self.Transpose(x) if turned else x for x, turned in [(a, transA), (b, transB)])
        product = self.MatMul(a, b if alpha == 1 else alpha * b)
        return product if c is None else product + beta * c

    def Conv(
        self,
        x: Value,
        weights: Value,
        bias: Value = None,
        *,
        group: int = 1,
        kernel_shape: Sequence[int] = (),
        **attributes: Any,
    ) -> Value:
        x, weights = self._graph.tensor(x), np.asarray(weights)
        taps, n_channels = weights.shape[2:], x.shape[1]
        geometry, _ = _geometry(x, taps, **attributes)
        if x.batch_axis not in (0, None) or n_channels != group * weights.shape[1]:
            raise Unsupported(f"its weights take {group * weights.shape[1]} channels")
        if 1 < group == n_channels == len(weights):  # Depthwise: no sum runs over channels.
            each = weights.reshape([-1, *[1] * len(taps), *taps])
            by_tap = self._graph.tensor(np.ascontiguousarray(np.moveaxis(each, 0, -1)))
            products = self._windows(x, taps, geometry, 0) * _moved(by_tap, -1, 0)
            y = self._over_windows("sum", products)
        else:
            inputs = self.Split(x, axis=1, num_outputs=group)
            parts = [
                self._layers.convolve(_moved(part, 1, -1), _moved(own, 1, -1), geometry)
                for part, own in zip(inputs, np.split(weights, group), strict=True)
            ]
            y = _moved(self.Concat(*parts, axis=-1) if group > 1 else parts[0], -1, 1)
        return y if bias is None else y + _by_channel(bias, y)

    def LSTM(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value = None,
        lengths: Value = None,
        hidden: Value = None,
        cell: Value = None,
        peepholes: Value = None,
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        activations: Sequence[bytes] = (),
        input_forget: int = 0,
        layout: int = 0,
    ) -> Value:
        x, w, r = self._graph.tensor(x), np.asarray(w), np.asarray(r)
        usual = [b"Sigmoid", b"Tanh", b"Tanh"] * len(r)
        if peepholes is not None or input_forget or layout or list(activations) not in ([], usual):
            raise Unsupported("it has peepholes, or other gates or another layout than usual")
        if lengths is not None and (np.asarray(lengths) != x.shape[0]).any():
            raise Unsupported("its sequences have lengths of their own")
        shape = len(r), x.shape[1], r.shape[2]
        states = [
            self.Expand(self._graph.tensor(0 if each is None else each), np.array(shape))
            for each in (hidden, cell)
        ]
        both = np.zeros((len(r), 8 * shape[2]), np.float32) if bias is None else np.asarray(bias)
        weights = w, r, both.reshape(len(r), 2, -1).sum(axis=1)
        return list(self._layers.lstm(x, weights, states, int(direction != "reverse")))


def _geometry(
    x: Value,
    sizes: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[Convolution, list[int]]:
    """Also gives how much of each axis's last pad `ceil_mode` has added."""
    strides, dilations = strides or [1] * len(sizes), dilations or [1] * len(sizes)
    both, beyond = [], []
    axes = zip(x.shape[2:], sizes, strides, dilations, strict=True)
    for k, (n, size, step, dilation) in enumerate(axes):
        span, (before, after) = (size - 1) * dilation + 1, pads[k :: len(sizes)] or (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((n - 1) // step * step + span - n, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        more = -(n + before + after - span) % step if ceil_mode else 0
        beyond.append(more if after + more < span else 0)  # No window starts in the padding.
        both.append((before, after + beyond[-1]))
    return Convolution(strides, dilations, both), beyond
