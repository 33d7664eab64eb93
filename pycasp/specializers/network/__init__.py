"""Neural networks: a compiler from ONNX graphs to kernels, with ONNX Runtime as its twin.

`operators.py` runs a graph on the tensors of `tensors.py`, which records stages of loops.
`layers.py` makes the stages of products and LSTMs, and `fusion.py` joins stages together.
`emission.py` turns them into a `Program`, which `programs.py` caches, checks and runs.
"""
