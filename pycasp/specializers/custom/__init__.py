"""The user's own Python, lowered from its syntax tree into our templates.

`functions.py` has the decorators. `source.py` finds a function's syntax tree, `lowering.py` turns
the tree into a `Program`, and `launches.py` runs that on arrays.
"""
