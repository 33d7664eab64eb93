"""Finding the syntax tree of a function, and saying what in it cannot be compiled.

Text is never trusted, since a file may have been edited since it was imported and a line may hold
two lambdas. A tree is taken only if it compiles to the very bytecode that the function runs.
"""

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import sys
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType

from pycasp.errors import CompilerError, recorded_warnings

Tree = ast.FunctionDef | ast.Lambda

trees: dict[Hashable, Tree] = {}
"""The trees found so far and those that came in pickles, each under `key_of` its code."""

_MAX_HISTORY = 300  # Lines typed at the prompt.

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


def key_of(code: CodeType) -> Hashable:
    return _bytecode(code), tuple(code.co_lines())


def tree_of(function: FunctionType) -> Tree:
    """The tree, with the running code's line numbers. Raises CompilerError if there is none."""
    code = function.__code__
    if (key := key_of(code)) not in trees:
        trees[key] = _find(function)
    return trees[key]


def error_message(function: FunctionType, line: int, reason: str) -> str:
    file = function.__code__.co_filename
    return f"{file}, line {line}: cannot compile {function.__name__}: {reason}"


def _find(function: FunctionType) -> Tree:
    code = function.__code__
    for text in _texts(function):
        with recorded_warnings():  # Python has already given any about this text.
            if (tree := _match(text, code)) is not None:
                return ast.increment_lineno(copy.deepcopy(tree), code.co_firstlineno - _start(tree))
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        reason = "it is async. Write a plain function."
    elif linecache.getlines(code.co_filename):
        reason = (
            "the source there is not what Python is running. If the file has changed, reload it. "
            "If pytest has rewritten an assert in the function, remove the assert."
        )
    else:
        reason = "Python has not kept its source. Define it in a file, or in IPython or a notebook."
    raise CompilerError(error_message(function, code.co_firstlineno, reason))


def _texts(function: FunctionType) -> Iterator[str]:
    """The texts that may hold the function's definition, the likeliest first."""
    file = function.__code__.co_filename
    yield "".join(linecache.getlines(file, function.__globals__))
    with contextlib.suppress(OSError):  # This reads a changed file again.
        yield "".join(inspect.findsource(function)[0])
    if file == "<string>":  # python -c
        yield from sys.orig_argv[1:]
    if file == "<stdin>" and (readline := sys.modules.get("readline")):  # The prompt, until 3.13.
        last = readline.get_current_history_length()
        numbers = range(max(last - _MAX_HISTORY, 0) + 1, last + 1)
        lines = [readline.get_history_item(number) or "" for number in numbers]
        starts = [k for k, line in enumerate(lines) if not line[:1].isspace()]
        for start, stop in reversed(list(zip(starts, [*starts[1:], None], strict=False))):
            yield "\n".join(lines[start:stop])
            above = lines[start - 1] if start and lines[start - 1].startswith("@") else ""
            yield "\n".join([above, *lines[start:stop]])


def _match(text: str, code: CodeType) -> Tree | None:
    module, definitions = _parse(text)
    named = definitions.get(code.co_name, [])
    for tree, statement in sorted(named, key=lambda d: abs(_start(d[0]) - code.co_firstlineno)):
        # Bytecode depends on what was imported in the same unit: a file, or in IPython a statement.
        for unit in (module, statement):
            with contextlib.suppress(SyntaxError):
                if _bytecode(_compile(tree, _imports(unit), code.co_freevars)) == _bytecode(code):
                    return tree
    return None


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> tuple[ast.Module, dict[str, list[tuple[Tree, ast.stmt]]]]:
    """The module, and its functions by name, each with the top-level statement that holds it."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):
        module = ast.Module([], [])
    definitions: dict[str, list[tuple[Tree, ast.stmt]]] = {}
    for statement in module.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                name = getattr(node, "name", "<lambda>")
                definitions.setdefault(name, []).append((node, statement))
    return module, definitions


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    """The imports that bind global names."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from [node] * (getattr(node, "module", "") != "__future__")
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _compile(tree: Tree, imports: Iterator[ast.stmt], closure: tuple[str, ...]) -> CodeType:
    """The tree's code, as if within a function that holds its closure. Nothing is run."""
    outer = ast.parse(f"def _outer({', '.join(closure)}): pass").body[0]
    assert isinstance(outer, ast.FunctionDef)
    if isinstance(tree, ast.Lambda):
        outer.body = [ast.copy_location(ast.Expr(tree), tree)]
    else:
        outer.body = [tree] if tree.name in closure else [ast.Global([tree.name]), tree]
    module = ast.fix_missing_locations(ast.Module([*imports, outer], []))
    code: CodeType = compile(module, "", "exec", dont_inherit=True)
    for _ in range(2):
        code = [each for each in code.co_consts if isinstance(each, CodeType)][-1]
    return code


def _bytecode(code: CodeType) -> Hashable:
    constants = tuple(
        _bytecode(each) if isinstance(each, CodeType) else repr(each)
        for each in code.co_consts
        if not (isinstance(each, str) and "<locals>" in each)  # 3.10's names of inner functions.
    )
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, counts


def _start(tree: Tree) -> int:
    return min(node.lineno for node in [tree, *getattr(tree, "decorator_list", [])])


def unsupported_syntax(tree: Tree) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    """Each node that cannot be compiled, with the reason, even if it would never run."""
    if tree.args.vararg or tree.args.kwarg:
        yield tree, "*args and **kwargs are not supported. Name each parameter."
    for statement in tree.body if isinstance(tree.body, list) else [tree.body]:
        yield from _unsupported_nodes(statement, statement)


def _unsupported_nodes(
    node: ast.AST, place: ast.stmt | ast.expr
) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    place, kind = node if isinstance(node, ast.stmt | ast.expr) else place, type(node).__name__
    if not isinstance(node, _ALLOWED):
        yield place, _REASONS.get(kind, f"`{kind.lower()}` is not supported.")
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield place, "only local variables can be assigned to. Return the result."
    elif isinstance(node, ast.keyword) and node.arg is None:
        yield place, "unpacking with ** is not supported. Name each value."
    for child in ast.iter_child_nodes(node):
        if child is not getattr(node, "annotation", None):
            yield from _unsupported_nodes(child, place)
