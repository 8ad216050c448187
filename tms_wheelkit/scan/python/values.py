"""The value of a Python expression on aarch64 Linux, where it can be told without running anything."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.reach import Truth, all_of, any_of, negated
from tms_wheelkit.scan.words import GAP

UNKNOWN: Any = type("Unknown", (), {})()
_UNAME = SimpleNamespace(machine="aarch64", processor="aarch64", system="Linux", sysname="Linux")
_CALLS: dict[str, object] = {
    "platform.machine": "aarch64",
    "platform.processor": "aarch64",
    "platform.system": "Linux",
    "platform.uname": _UNAME,
    "os.uname": _UNAME,
    "sysconfig.get_platform": "linux-aarch64",
    "distutils.util.get_platform": "linux-aarch64",
}
_ATTRIBUTES: dict[str, object] = {
    "sys.platform": "linux",
    "sys.byteorder": "little",
    "sys.maxsize": 2**63 - 1,
    "os.name": "posix",
    "torch.utils.cpp_extension.IS_WINDOWS": False,
}
_STRING_METHODS = (
    "lower",
    "upper",
    "casefold",
    "strip",
    "startswith",
    "endswith",
    "split",
    "find",
    "replace",
)
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.In: lambda left, right: left in right,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OPPOSITES: dict[type, type] = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_LONGEST_TEXT = 2000
_MOST_ROUNDS = 16
_IN_LOOP = "<in a loop>"


def dotted(node: ast.AST) -> str:
    """`a.b.c` for a chain of attributes; any other start is left out."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class Evaluator:
    """`names` holds the values that are known; `call` gives the result of one of the file's own functions."""

    def __init__(
        self, names: Mapping[str, Any], imports: Mapping[str, str], call: Callable[[str], Any]
    ) -> None:
        self._names = names
        self._imports = imports
        self._call = call

    def truth(self, node: ast.expr) -> Truth:
        if isinstance(node, ast.BoolOp):
            return (all_of if isinstance(node.op, ast.And) else any_of)(map(self.truth, node.values))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negated(self.truth(node.operand))
        if isinstance(node, ast.Call) and x86.is_in_probe(ast.unparse(node)):  # has_flag(compiler, "-mavx2")
            return False
        value = self.value(node)
        return None if value is UNKNOWN else bool(value)

    def value(self, node: ast.expr) -> Any:
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        try:
            return method(node) if method and not isinstance(node, ast.Call) else self._result(node)
        except (TypeError, ValueError, LookupError, AttributeError, re.error):
            return UNKNOWN

    def text(self, node: ast.expr) -> str:
        """A string or path, with a gap for each part that is not known."""
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self.text, node.values))
        if isinstance(node, ast.FormattedValue):
            number = self.value(node.value)
            return str(number) if type(number) is int else self.text(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
            return f"{self.text(node.left)}{'/' * isinstance(node.op, ast.Div)}{self.text(node.right)}"
        if parts := path_parts(node):
            return "/".join(map(self.text, parts))
        value = self.value(node)
        return value[:_LONGEST_TEXT] if isinstance(value, str) else GAP

    def rounds(self, target: ast.expr, items: ast.expr) -> list[dict[str, Any]]:
        """The names that each round of a loop sets. One round, which sets none, if they are not known."""
        values = self.value(items)
        is_known = (
            isinstance(target, ast.Name)
            and isinstance(values, tuple | list)
            and 0 < len(values) <= _MOST_ROUNDS
        )
        # A nested loop is not unrolled, which keeps the work linear.
        if not is_known or _IN_LOOP in self._names:
            return [{}]
        return [{dotted(target): value, _IN_LOOP: True} for value in values]

    def with_names(self, names: Mapping[str, Any]) -> "Evaluator":
        return Evaluator({**self._names, **names}, self._imports, self._call)

    def _qualified(self, node: ast.expr) -> str:
        first, dot, rest = dotted(node).partition(".")
        return self._imports.get(first, first) + dot + rest

    def _constant(self, node: ast.Constant) -> Any:
        return node.value

    def _name(self, node: ast.Name) -> Any:
        return self._names.get(node.id, _ATTRIBUTES.get(self._qualified(node), UNKNOWN))

    def _attribute(self, node: ast.Attribute) -> Any:
        if node.attr == "compiler_type":
            return "unix"
        if (name := self._qualified(node)) in _ATTRIBUTES or name in self._names:
            return _ATTRIBUTES.get(name, self._names.get(name))
        return getattr(_UNAME, node.attr) if self.value(node.value) is _UNAME else UNKNOWN

    def _tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Any:
        items = tuple(map(self.value, node.elts))
        return UNKNOWN if any(item is UNKNOWN for item in items) else items

    _list = _set = _tuple

    def _subscript(self, node: ast.Subscript) -> Any:
        whole = self.value(node.value)
        if isinstance(part := node.slice, ast.Slice):
            return whole[
                slice(*(bound and self.value(bound) for bound in (part.lower, part.upper, part.step)))
            ]
        index = self.value(part)
        return {0: "Linux", 4: "aarch64", -1: "aarch64"}[index] if whole is _UNAME else whole[index]

    def _ifexp(self, node: ast.IfExp) -> Any:
        truth = self.truth(node.test)
        return UNKNOWN if truth is None else self.value(node.body if truth else node.orelse)

    def _boolop(self, node: ast.BoolOp) -> Any:
        for operand in node.values:
            value = self.value(operand)
            if value is UNKNOWN:
                truth = self.truth(node)
                return False if truth is False else UNKNOWN
            if bool(value) == isinstance(node.op, ast.Or):
                break
        return value

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.USub):
            return -self.value(node.operand)
        truth = self.truth(node) if isinstance(node.op, ast.Not) else None
        return UNKNOWN if truth is None else truth

    def _compare(self, node: ast.Compare) -> Any:
        (test,), (other,) = node.ops, node.comparators
        left, right = self.value(node.left), self.value(other)
        kind = _OPPOSITES.get(type(test), type(test))
        if left == "__main__" or right == "__main__":
            result = True
        elif left is UNKNOWN or right is UNKNOWN:
            # What is compared with x86's name is the processor's; what is searched for AVX is its features.
            known = str(right if left is UNKNOWN else left)
            is_feature = kind is ast.In and right is UNKNOWN and re.match(r"(?i)avx|s?sse\d", known)
            if kind not in (ast.Eq, ast.In) or not (x86.names_only_x86(known) or is_feature):
                return UNKNOWN
            result = False
        else:
            result = _COMPARISONS[kind](left, right)
        return result != (type(test) in _OPPOSITES)

    def _result(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return UNKNOWN
        name = self._qualified(node.func)
        if name in _CALLS:
            return _CALLS[name]
        if name in ("any", "all") and isinstance(node.args[0], ast.GeneratorExp | ast.ListComp):
            return self._quantified(name, node.args[0])
        arguments = [self.value(argument) for argument in node.args]
        if name in ("re.match", "re.search", "re.fullmatch"):
            return bool(getattr(re, name[3:])(*arguments[:2], re.IGNORECASE * (len(arguments) > 2)))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _STRING_METHODS:
            receiver = self.value(node.func.value)
            return getattr(receiver, node.func.attr)(*arguments) if len(receiver) < _LONGEST_TEXT else UNKNOWN
        return self._call(name.removeprefix("self."))

    def _quantified(self, name: str, node: ast.GeneratorExp | ast.ListComp) -> Any:
        (loop,) = node.generators
        if loop.ifs:
            return UNKNOWN
        truths = [
            self.with_names({dotted(loop.target): item}).truth(node.elt) for item in self.value(loop.iter)
        ]
        truth = (any_of if name == "any" else all_of)(truths)
        return UNKNOWN if truth is None else truth


def path_parts(node: ast.expr) -> list[ast.expr]:
    """The parts of `os.path.join(a, b)`, `Path(a, b)` or `a.glob(b)`; none for anything else."""
    if not isinstance(node, ast.Call) or not node.args:
        return []
    name = dotted(node.func)
    if re.search(r"(?:path\.join|osp\.join|^p?join|\bPath)$", name):
        return node.args
    if isinstance(node.func, ast.Attribute) and not name.startswith("glob."):
        if node.func.attr in ("glob", "joinpath"):
            return [node.func.value, *node.args]
        if node.func.attr == "rglob":
            return [node.func.value, ast.Constant("**"), *node.args]
    return []
