"""Neural networks: a compiler from ONNX graphs to kernels, with ONNX Runtime as its twin.

`operators.py` runs a graph on the tensors of `tensors.py`, which records stages of loops, and
`layers.py` or `gpu_layers.py` makes the stages of products and LSTMs. `compiler.py` fuses the
stages, and `emitting.py` turns them into kernels. The result is a `Program`, which `engines.py`
caches, checks and runs.
"""
