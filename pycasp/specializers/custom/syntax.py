"""Which syntax can be compiled, and what to say of the rest."""

import ast
from collections.abc import Iterator

from pycasp.specializers.custom.source import Tree

_ALLOWED = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr, ast.Pass),
    *(ast.If, ast.For, ast.Break, ast.Continue),
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.UAdd, ast.USub),
    *(ast.Not, ast.And, ast.Or, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    ast.expr_context,
)

_LOOP = "Use a for loop over a constant range."
_REFUSED = [
    ("While", "a while loop", f"{_LOOP} It may break."),
    ("ListComp SetComp DictComp GeneratorExp", "a comprehension", _LOOP),
    ("List Set Dict", "a list, set or dict", "Use a tuple, or make it outside the function."),
    ("Slice", "a slice", "Take one element at a time."),
    ("Lambda FunctionDef AsyncFunctionDef ClassDef", "an inner definition", "Move it outside."),
    ("Import ImportFrom", "an import", "Move it outside the function."),
    ("Global Nonlocal", "global or nonlocal", "Names outside can be read without it."),
    ("Try TryStar Raise Assert", "try, raise or assert", "Test with if, and return math.nan."),
    ("BitAnd BitOr BitXor Invert LShift RShift", "a bitwise operator", "Use and, or and not."),
    ("Is IsNot In NotIn", "is or in", "Compare with == or !=."),
    ("NamedExpr", "the := operator", "Assign in a statement of its own."),
    ("Starred", "unpacking with *", "Name each value."),
    ("Yield YieldFrom", "yield", "Return one number."),
    ("MatMult", "the @ operator", _LOOP),
    ("JoinedStr", "an f-string", "Compute only with numbers."),
]
_REASONS = {
    kind: f"{what} is not supported. {fix}"
    for kinds, what, fix in _REFUSED
    for kind in kinds.split()
}


def faults(tree: Tree) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    """What cannot be compiled and why, even where it would never run."""
    if tree.args.vararg or tree.args.kwarg:
        yield tree, "*args and **kwargs are not supported. Name each parameter."
    for statement in tree.body if isinstance(tree.body, list) else [tree.body]:
        yield from _faults(statement, statement)


def _faults(node: ast.AST, place: ast.stmt | ast.expr) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    place, kind = node if isinstance(node, ast.stmt | ast.expr) else place, type(node).__name__
    if not isinstance(node, _ALLOWED):
        yield place, _REASONS.get(kind, f"`{kind.lower()}` is not supported.")
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield place, "only local variables can be assigned to. Return the result."
    elif isinstance(node, ast.keyword) and node.arg is None:
        yield place, "unpacking with ** is not supported. Name each value."
    for child in ast.iter_child_nodes(node):
        if child is not getattr(node, "annotation", None):
            yield from _faults(child, place)
