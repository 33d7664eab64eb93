"""What a program's source says about whether a call may wait."""

import ast
import dis
import functools
import linecache
from types import CodeType

_CATCHERS = ("suppress", "raises", "warns", "catch_warnings", "assertRaises")
_CHANGERS = {
    *("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "setdefault"),
    *("fill", "put", "resize", "partition"),
}


@functools.lru_cache(maxsize=4096)
def catching_from(code: CodeType, line: int) -> int:
    """The first line of the innermost statement that would catch an error from this line, or 0."""
    if not linecache.getlines(code.co_filename):
        return line * _has_handler(code, line)
    first = 0
    for node in _nodes(code):
        if isinstance(node, ast.With):
            catches = any(
                name in ast.dump(i.context_expr) for i in node.items for name in _CATCHERS
            )
        else:
            catches = bool(getattr(node, "handlers", None))
        if catches and (body := node.body)[0].lineno <= line <= body[-1].end_lineno:  # type: ignore[attr-defined]
            first = max(first, node.lineno)  # type: ignore[attr-defined]
    return first


def _has_handler(code: CodeType, line: int) -> bool:
    """From the bytecode, for a program that has no file. Python 3.10's does not say."""
    offsets = [start for start, _, own in code.co_lines() if own == line]
    return any(
        entry.start <= offset < entry.end and not entry.lasti  # Which `with` sets.
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
        for offset in offsets
    )


@functools.lru_cache(maxsize=1024)
def edited_names(code: CodeType) -> frozenset[str]:
    """Those whose objects this code plainly changes, as by `x[0] = 1`, `x += 1` or `out=x`."""
    targets: list[ast.expr] = []
    for node in _nodes(code):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.AugAssign):
            targets.append(node.target)
        elif (isinstance(node, ast.keyword) and node.arg == "out") or (
            isinstance(node, ast.Attribute) and node.attr in _CHANGERS
        ):
            targets.append(node.value)
    names = set()
    for target in targets:
        while isinstance(target, ast.Subscript):
            target = target.value
        names.add(getattr(target, "id", ""))
    return frozenset(names)


def _nodes(code: CodeType) -> list[ast.AST]:
    """Those that begin on the lines of this code."""
    lines = {line for *_, line in code.co_lines()}
    nodes = _parsed("".join(linecache.getlines(code.co_filename)))
    return [node for node in nodes if getattr(node, "lineno", None) in lines]


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> list[ast.AST]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if hasattr(node, "lineno")]
    except (SyntaxError, ValueError):
        return []
