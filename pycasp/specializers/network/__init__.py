"""Neural networks, which ONNX Runtime runs."""
