"""Small ONNX models, made on the spot."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, inputs, outputs, **weights):
    """`nodes` are (operator, inputs, output, attributes). Tensors are {name: shape} of float32, or
    {name: (type, shape)}."""

    def tensors(shapes):
        typed = {
            k: v if isinstance(v, tuple) else (TensorProto.FLOAT, v) for k, v in shapes.items()
        }
        return [helper.make_tensor_value_info(name, *rest) for name, rest in typed.items()]

    steps = [
        helper.make_node(op, ins.split(), [out], **dict(*rest)) for op, ins, out, *rest in nodes
    ]
    constants = [numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()]
    graph = helper.make_graph(steps, "test", tensors(inputs), tensors(outputs), constants)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path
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
