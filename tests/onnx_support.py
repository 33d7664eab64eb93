"""Small ONNX models, made on the spot."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, inputs, outputs, opset=13, **weights):
    """`nodes` are (operator, inputs, output, attributes). Tensors are {name: shape} of float32, or
    {name: (type, shape)}. An input of "-" is left out."""

    def tensors(shapes):
        typed = {
            k: v if isinstance(v, tuple) else (TensorProto.FLOAT, v) for k, v in shapes.items()
        }
        return [helper.make_tensor_value_info(name, *rest) for name, rest in typed.items()]

    steps = [
        helper.make_node(op, [name.strip("-") for name in ins.split()], out.split(), **dict(*rest))
        for op, ins, out, *rest in nodes
    ]
    constants = [numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()]
    graph = helper.make_graph(steps, "test", tensors(inputs), tensors(outputs), constants)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]), path
    )
    return path


def dense(path, weights):
    """tanh(x @ weights)."""
    nodes = [("MatMul", "x w", "h"), ("Tanh", "h", "y")]
    rows, columns = weights.shape
    return save(path, nodes, {"x": ["N", rows]}, {"y": ["N", columns]}, w=weights)


def segmenter(path, bias=0.0):
    """Of the segmentation model's shape. One person speaks wherever there is sound."""
    nodes = [
        ("Abs", "x", "size"),
        ("AveragePool", "size", "level", {"kernel_shape": [991], "strides": [270]}),
        ("Transpose", "level", "column", {"perm": [0, 2, 1]}),
        ("Mul", "column gains", "scaled"),
        ("Add", "scaled biases", "y"),
    ]
    weights = {"gains": [0, 2000, 0, 0, 0, 0, 0], "biases": np.add([0, *[-6] * 6], bias)}
    weights = {name: np.float32(values) for name, values in weights.items()}
    return save(path, nodes, {"x": ["N", 1, "S"]}, {"y": ["N", "F", 7]}, **weights)


def embedder(path, n_filters=80):
    """Of the speaker model's shape. Every voice is the same to it."""
    nodes = [("Abs", "x", "size"), ("ReduceMean", "size", "y", {"axes": [1], "keepdims": 0})]
    return save(path, nodes, {"x": ["N", "T", n_filters]}, {"y": ["N", n_filters]})


def recurrent(path):
    """A bidirectional LSTM over 9 steps of 8 features."""
    rng = np.random.default_rng(0)
    nodes = [
        ("Transpose", "x", "steps", {"perm": [1, 0, 2]}),
        ("LSTM", "steps w r", "states", {"hidden_size": 16, "direction": "bidirectional"}),
        ("Transpose", "states", "y", {"perm": [2, 0, 1, 3]}),
    ]
    w, r = (rng.normal(0, 0.3, (2, 64, n)).astype(np.float32) for n in (8, 16))
    return save(path, nodes, {"x": ["N", 9, 8]}, {"y": ["N", 9, 2, 16]}, w=w, r=r)


class Builder:
    """Each method is an operator, which takes names or constants and gives its output's name."""

    def __init__(self, seed=0, opset=17, **inputs):
        self.rng, self.opset, self.inputs = np.random.default_rng(seed), opset, inputs
        self.nodes, self.weights = [], {}

    def __getattr__(self, operator):
        def add(*inputs, n_outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{k}" for k in range(n_outputs)]
            given = " ".join(map(self._named, inputs))
            self.nodes.append((operator, given, " ".join(names), attributes))
            return names[0] if n_outputs == 1 else names

        return add

    def _named(self, value):
        if value is None or isinstance(value, str):
            return value or "-"
        array = np.asarray(value)
        self.weights[name := f"c{len(self.weights)}"] = (
            array.astype(np.float32) if array.dtype.kind == "f" else array
        )
        return name

    def random(self, *shape):
        """Weights that keep a layer's outputs about as large as its inputs."""
        return self.rng.normal(0, np.prod(shape[1:] or 4) ** -0.5, shape)

    def batch_norm(self, x, n):
        positive = self.rng.uniform(0.5, 2, (2, n))
        return self.BatchNormalization(x, positive[0], self.random(n), self.random(n), positive[1])

    def save(self, path, *outputs):
        outputs = dict.fromkeys(outputs)
        return save(path, self.nodes, self.inputs, outputs, self.opset, **self.weights)


def random_network(path, seed):
    """A seeded chain of the layers of audio networks, with awkward sizes. Gives a row's shape."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    sizes = [pick(37, 64, 101)] if seed % 2 else [pick(9, 16), pick(21, 40)]
    shape = (channels := pick(1, 3, 20), *sizes)
    b, x, n_axes = Builder(seed, pick(11, 13, 17), x=["N", *shape]), "x", len(sizes)

    def activated(x):
        return getattr(b, pick("Relu", "Relu", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "Elu"))(x)

    def convolved(x, n_in, n_out):
        """Of the same size."""
        taps, dilation = [pick(1, 3, 5) for _ in sizes], pick(1, 1, 2)
        pads = [dilation * (n // 2) for n in taps] * 2
        weights = b.random(n_out, n_in, *taps), *[b.random(n_out)] * pick(0, 1)
        return b.Conv(x, *weights, pads=pads, dilations=[dilation] * n_axes)

    for _ in range(rng.integers(3, 7)):
        width, kind = pick(7, 16, 24, 33, 60, 80), rng.integers(8)
        if kind == 0:
            taps, steps = ([pick(*some) for _ in sizes] for some in [(1, 2, 3), (1, 2)])
            pads = [pick(0, 1, 2) for _ in 2 * sizes]
            if all(n >= k for n, k in zip(sizes, taps, strict=True)):
                x = activated(b.Conv(x, b.random(width, channels, *taps), pads=pads, strides=steps))
                spans = np.add(sizes, pads[:n_axes]) + pads[n_axes:] - taps
                channels, sizes = width, (spans // steps + 1).tolist()
        elif kind == 1:
            inner = activated(convolved(x, channels, width))
            x = b.Relu(b.Add(b.batch_norm(convolved(inner, width, channels), channels), x))
        elif kind == 2:
            grown = convolved(b.Relu(b.batch_norm(x, channels)), channels, width)
            x, channels = b.Concat(*pick((x, grown), (grown, x)), axis=1), channels + width
        elif kind == 3 and min(sizes) > 5:
            (size, step), is_ceiled = pick((2, 2), (3, 3), (3, 2)), pick(0, 1)
            window = {"kernel_shape": [size] * n_axes, "strides": [step] * n_axes}
            pool = pick(b.MaxPool, b.AveragePool)
            x = pool(convolved(x, channels, width), ceil_mode=is_ceiled, **window)
            channels, sizes = (
                width,
                [(n - size + is_ceiled * (step - 1)) // step + 1 for n in sizes],
            )
        elif kind == 4 and min(sizes) > 2:
            x = activated(b.InstanceNormalization(x, 1 + b.random(channels), b.random(channels)))
        elif kind == 5:
            gate = b.Conv(b.GlobalAveragePool(x), b.random(channels, channels, *[1] * n_axes))
            x = b.Mul(convolved(x, channels, channels), b.Sigmoid(gate))
        elif kind == 6:
            taps = b.random(channels, 1, *[3] * n_axes)
            x = activated(b.Conv(x, taps, group=channels, pads=[1, 1] * n_axes))
        else:
            x, channels = activated(convolved(x, channels, width)), width

    channels *= int(np.prod(sizes[:-1]))
    x = b.Reshape(x, [0, channels, -1])
    if pick(0, 1):
        n, (direction, count) = (
            pick(5, 32, 40),
            pick(("forward", 1), ("reverse", 1), ("bidirectional", 2)),
        )
        weights = (b.random(count * 4 * n, k).reshape(count, -1, k) for k in (channels, n))
        steps = b.Transpose(x, perm=[2, 0, 1])
        y = b.LSTM(steps, *weights, b.random(count, 8 * n), hidden_size=n, direction=direction)
        x, channels = b.Reshape(b.Transpose(y, perm=[2, 1, 3, 0]), [0, count * n, -1]), count * n
    frames = b.MatMul(b.Transpose(x, perm=[0, 2, 1]), b.random(11, channels).T)
    mean = b.ReduceMean(x, axes=[2], keepdims=0)
    statistics = b.Concat(mean, b.ReduceMax(x, axes=[2], keepdims=0), axis=1)
    embedding = b.Gemm(statistics, b.random(19, 2 * channels), b.random(19), transB=1)
    b.save(path, frames, embedding)
    return shape


def every_product(path):
    """Folded filters, 16 bits, 8 bits with and without a sign, pooling, and both kinds of LSTM."""
    b = Builder(x=["N", 1, 700])
    halves = b.random(20, 1, 51)
    filters = halves + np.where(np.arange(20) < 9, 1, -1)[:, None, None] * halves[:, :, ::-1]
    x = b.MaxPool(b.Abs(b.Conv("x", filters, strides=[5])), kernel_shape=[3], strides=[3])
    x = b.Relu(b.Conv(x, b.random(70, 20, 3), b.random(70), pads=[1, 1]))
    x = b.Transpose(b.Conv(x, b.random(50, 70, 3), pads=[2, 2], dilations=[2]), perm=[2, 0, 1])
    for n_inputs in (50, 54):
        weights = (b.random(216, n).reshape(2, -1, n) for n in (n_inputs, 27))
        y = b.LSTM(x, *weights, b.random(2, 216), hidden_size=27, direction="bidirectional")
        x = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
    x = b.MatMul(b.MatMul(x, b.random(40, 54).T), b.random(3, 40).T)
    return b.save(path, b.Transpose(x, perm=[1, 0, 2]))
