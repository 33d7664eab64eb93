"""The speech detector's weights as an ONNX file, which computes what `detector.forward` does."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pycasp_apps.speech import detector


def export(weights: Mapping[str, np.ndarray], path: Path) -> None:
    """The file keeps them in half precision, under their own names."""
    nodes: list[onnx.NodeProto] = []

    def node(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value: object) -> str:
        return node("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    w = {name: node("Cast", name, to=TensorProto.FLOAT) for name in weights}
    x = node("Relu", node("Add", node("MatMul", "steps", w["first"]), w["first_bias"]))
    x = node("Transpose", x, perm=[0, 2, 1])
    for k, d in enumerate(detector.DILATIONS):
        taps, bias = (node("Gather", w[name], constant(k)) for name in ("taps", "biases"))
        sums = node("Conv", x, node("Transpose", taps), bias, dilations=[d])
        here = node("Slice", x, constant([d]), constant([-d]), constant([2]))
        x = node("Add", node("Relu", sums), here)
    x = node("Transpose", x, perm=[0, 2, 1])
    odds = node("Add", node("MatMul", x, w["last"]), w["last_bias"])

    shapes = {
        "steps": ["N", "S", len(weights["first"])],
        odds: ["N", "T", len(weights["last_bias"])],
    }
    given, made = (
        helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in shapes.items()
    )
    halves = [numpy_helper.from_array(np.asarray(v, np.float16), k) for k, v in weights.items()]
    graph = helper.make_graph(nodes, "speech detector", [given], [made], halves)
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
