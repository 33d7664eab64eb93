"""Rounding the weights of a network's LSTMs to 8-bit integers.

An LSTM reads all its weights again at each step, so it gains from their being small. Convolutions
gained nothing in trials, and are left as they are. So is the first half of the LSTMs, whose errors
the later ones amplify: rounding all four of the segmentation network's made five times the error.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Without VNNI, x86 adds pairs of products in 16 bits. Seven bits of weight cannot overflow that.
_MAX_LEVEL = 63
_DOMAIN = "com.microsoft"


def quantized(content: bytes) -> bytes:
    """The model, with ONNX Runtime's DynamicQuantizeLSTM in the place of its later LSTMs."""
    model = onnx.load_from_string(content)
    graph, inputs = model.graph, {each.name for each in model.graph.input}
    held = (t for t in graph.initializer if t.data_location != t.EXTERNAL and t.name not in inputs)
    constants = {t.name: t for t in held if t.data_type == t.FLOAT}
    layers = [node for node in graph.node if node.op_type == "LSTM"]
    for number, node in enumerate(layers[len(layers) // 2 :]):
        has_layout = any(attribute.name == "layout" for attribute in node.attribute)
        if has_layout or not constants.keys() >= set(node.input[1:3]):
            continue
        node.input.extend([""] * (8 - len(node.input)))
        for place in (1, 2):  # The weights of the input, and those of the last state.
            weights = numpy_helper.to_array(constants[node.input[place]])
            scales = (abs(weights).max(axis=2) / np.float32(_MAX_LEVEL)).clip(1e-30)
            levels = np.rint(weights / scales[:, :, None]).astype(np.int8).swapaxes(1, 2)
            names = [f"quantized/{number}/{place}/{part}" for part in ("levels", "scales", "zeros")]
            arrays = levels, scales, np.zeros_like(scales, np.int8)
            graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
            node.input[place] = names[0]
            node.input.extend(names[1:])
        node.op_type, node.domain = "DynamicQuantizeLSTM", _DOMAIN
    if all(each.domain != _DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return bytes(model.SerializeToString())
