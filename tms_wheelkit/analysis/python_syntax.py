"""Parse Python source, and find the statements that are sure to run and the modules that they import."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator

# A condition that tests only the operating system. Its branches are treated as if they always ran.
_TESTS_THE_SYSTEM = re.compile(r"(?i)\A(?!.* and ).*'(linux|posix|win32|windows|nt|darwin)'")
_NOT_RUN_IN_PLACE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ExceptHandler)


def continues_after_error(node: ast.AST) -> bool:
    """Return whether a node is a `try` or a `with suppress(...)` that swallows an error in its body."""
    if isinstance(node, ast.With):
        return "suppress" in source_of(node.items[0])
    if isinstance(node, ast.Try):
        return not all(_raises_or_exits(handler.body[-1]) for handler in node.handlers)
    return False


def _raises_or_exits(statement: ast.stmt) -> bool:
    """Return whether a statement is a `raise` or a call of exit()."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return last_name(statement.value.func) == "exit"
    return isinstance(statement, ast.Raise)


def unguarded_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and the nodes in it that always run on Linux, and whose errors nothing catches."""
    pending = [node]  # not recursive, since generated code can nest more deeply than Python's stack allows
    while pending:
        node = pending.pop()
        yield node
        if continues_after_error(node):
            continue
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If | ast.IfExp) and not _TESTS_THE_SYSTEM.search(source_of(node.test)):
            children = [node.test]
        pending += (child for child in reversed(children) if not isinstance(child, _NOT_RUN_IN_PLACE))


def top_level_imports(statements: list[ast.stmt], path: str) -> Iterator[str]:
    """Yield the modules, as paths like "a/b", that these statements of the file `path` always try to import.

    Imports in a function or under a condition do not count. `from a import b` gives both "a" and "a/b".
    """
    for statement in statements:
        if isinstance(statement, ast.Try | ast.With):
            yield from top_level_imports(statement.body, path)
        elif isinstance(statement, ast.Import):
            for alias in statement.names:
                yield alias.name.replace(".", "/")
        elif isinstance(statement, ast.ImportFrom):
            parts = path.split("/")[: -statement.level] if statement.level else []
            if statement.module:
                parts += statement.module.split(".")
            base = "/".join(parts)
            yield base
            for alias in statement.names:
                yield f"{base}/{alias.name}"


def parse_source(source: bytes) -> ast.Module | None:
    """Parse Python source. Return None if this Python cannot parse it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def source_of(node: ast.AST) -> str:
    """Return a node as source text, or an empty string if it is nested too deeply to write out."""
    try:
        return ast.unparse(node)
    except RecursionError:
        return ""


def last_name(function: ast.expr) -> str:
    """Return the last part of a dotted name, such as "CDLL" for `ctypes.CDLL`. Other expressions give ""."""
    if isinstance(function, ast.Attribute):
        return function.attr
    return function.id if isinstance(function, ast.Name) else ""


def nodes_run_with(tree: ast.Module, blocks: Iterable[ast.AST]) -> list[ast.AST]:
    """Return the nodes that always run when these blocks do, following calls into the module's own functions."""
    unvisited = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef)}
    nodes = [node for block in blocks for node in unguarded_nodes(block)]
    for node in nodes:  # the list grows as calls are followed
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in unvisited):
            continue
        for statement in unvisited.pop(node.func.id).body:
            if _may_return_early(statement):
                break
            nodes += unguarded_nodes(statement)
    return nodes


def _may_return_early(statement: ast.stmt) -> bool:
    """Return whether a statement is an `if` or a `try` with a `return` inside."""
    is_branch = isinstance(statement, ast.If | ast.Try)
    return is_branch and any(isinstance(node, ast.Return) for node in ast.walk(statement))
