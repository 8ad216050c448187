"""Which statements of a Python file are sure to run, and what they import."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import takewhile

_ASKS_FOR_THE_SYSTEM = re.compile(r"(?i)\A(?!.* and ).*'(linux|posix|win32|windows|nt|darwin)'")
_NOT_RUN_IN_PLACE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ExceptHandler)


def goes_on(node: ast.AST) -> bool:
    """Whether it is a statement that swallows a failure in its body."""
    if isinstance(node, ast.With):
        return "suppress" in source_of(node.items[0])
    return isinstance(node, ast.Try) and not all(_gives_up(handler.body[-1]) for handler in node.handlers)


def _gives_up(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and last_name(call.func) == "exit")


def unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run whenever this one does on Linux, and whose failure nothing handles."""
    pending = [node]  # generated code nests more deeply than recursion can follow
    while pending:
        yield (node := pending.pop())
        children = list(ast.iter_child_nodes(node))
        if goes_on(node):
            children = []
        elif isinstance(node, ast.If | ast.IfExp) and not _ASKS_FOR_THE_SYSTEM.search(source_of(node.test)):
            children = [node.test]
        pending += (child for child in reversed(children) if not isinstance(child, _NOT_RUN_IN_PLACE))


def top_level_imports(statements: list[ast.stmt], path: str) -> Iterator[str]:
    """Those that are sure to be tried: not the ones in functions or under a condition."""
    for statement in statements:
        if isinstance(statement, ast.Try | ast.With):
            yield from top_level_imports(statement.body, path)
        elif isinstance(statement, ast.Import):
            yield from (alias.name.replace(".", "/") for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            package = path.split("/")[: -statement.level] if statement.level else []
            base = "/".join([*package, *filter(None, (statement.module or "").split("."))])
            yield base
            yield from (f"{base}/{alias.name}" for alias in statement.names)


def parsed(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def source_of(node: ast.AST) -> str:
    """Empty where it is nested too deeply to write out."""
    try:
        return ast.unparse(node)
    except RecursionError:
        return ""


def last_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def run_with(tree: ast.Module, blocks: Iterable[ast.AST]) -> list[ast.AST]:
    """The nodes that surely run with these, in the module's own functions that they call too."""
    functions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef)}
    nodes = [node for block in blocks for node in unguarded(block)]
    for node in nodes:
        if isinstance(node, ast.Call) and (function := functions.pop(getattr(node.func, "id", ""), None)):
            for statement in takewhile(_never_returns_early, function.body):
                nodes += unguarded(statement)
    return nodes


def _never_returns_early(statement: ast.stmt) -> bool:
    is_branch = isinstance(statement, ast.If | ast.Try)
    return not is_branch or not any(isinstance(node, ast.Return) for node in ast.walk(statement))
