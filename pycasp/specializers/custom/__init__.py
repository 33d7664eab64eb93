"""The user's own Python, lowered from its syntax tree into our templates.

`functions.py` has the decorators, `lowering.py` turns a function into a `Program`, and
`launches.py` runs that on arrays.
"""
