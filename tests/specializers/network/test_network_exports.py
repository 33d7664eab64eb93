"""The two pretrained networks compile in whatever form they are exported."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, version_converter

from pycasp import Network
from pycasp_apps.common.pretrained import MODELS

pytestmark = pytest.mark.models


def of_opset_20(model, path):
    onnx.save(version_converter.convert_version(model, 20), path)


def folded(model, path):
    """Its lengths are fixed, and its shape arithmetic and constants are worked out."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    (takes,) = (m.takes for m in MODELS if (m.role == "speaker") == (len(model.graph.node) > 999))
    for axis, n in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, *takes), strict=True):
        axis.dim_value = n
    onnxruntime.InferenceSession(model.SerializeToString(), options)


def unfolded(model, path):
    """Each convolution's bias is a batch norm of its own, and pooling pads by `ceil_mode` alone."""
    graph, nodes = model.graph, []
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "Conv" and len(node.input) == 3:
            bias, name = node.input.pop(), node.output.pop()
            node.output.append(f"{name}/sums")
            made = {f"{name}/{k}": np.full_like(weights[bias], n) for k, n in enumerate([2, 0, 4])}
            graph.initializer.extend(map(numpy_helper.from_array, made.values(), made))
            gain, mean, variance = made
            inputs = [*node.output, gain, bias, mean, variance]
            nodes.append(helper.make_node("BatchNormalization", inputs, [name], epsilon=0.0))
        elif node.op_type == "Pad":
            nodes[-1] = helper.make_node("Identity", node.input[:1], node.output)
        elif node.op_type == "AveragePool":
            node.attribute.append(helper.make_attribute("count_include_pad", 1))
    model.graph.CopyFrom(
        helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer)
    )
    onnx.save(model, path)


@pytest.mark.parametrize("export", [of_opset_20, folded, unfolded])
@pytest.mark.parametrize("k", [0, 1], ids=[model.role for model in MODELS])
def test_another_export_compiles_to_as_little_work(network_files, tmp_path, k, export):
    export(onnx.load(network_files[k], format="protobuf"), path := tmp_path / "other.onnx")
    x = np.random.default_rng(1).normal(size=(1, *MODELS[k].takes))
    usual, other = (Network(each, precision="int8") for each in (network_files[k], path))
    exact = Network(network_files[k], backend="numpy")(x)
    for network in (usual, other):
        assert np.linalg.norm(network(x) - exact) < 0.15 * np.linalg.norm(exact)  # See TOLERANCES.
        assert network.engine == "compiled"
    assert other._programs.latest.program.work < 1.01 * usual._programs.latest.program.work
    assert other._programs.latest.program.n_stages <= usual._programs.latest.program.n_stages


def test_the_speaker_network_pools_a_last_segment_that_is_short(network_files):
    x, network = np.random.default_rng(1).normal(size=(2, 270, 80)), Network(network_files[1])
    np.testing.assert_allclose(network(x), Network(network.path, backend="numpy")(x), atol=1e-4)
    assert network.engine == "compiled"
