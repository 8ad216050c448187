"""Walks a Python file as it would run on aarch64 Linux, and yields its strings."""

import ast
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tms_wheelkit.scan.python.flow import Flow, Place
from tms_wheelkit.scan.python.strings import Strings
from tms_wheelkit.scan.python.values import UNKNOWN, Evaluator, dotted
from tms_wheelkit.scan.reach import NEVER, Reach, all_of, negated, undecided
from tms_wheelkit.scan.words import Word

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Names = dict[str, Any]
# A function that does any of this has other places to look than the one that it spells out.
_SEARCHES = re.compile(r"environ|getenv|which|exists|is_?dir|is_?file|glob")


def read_python(path: str, text: str, reach: Reach) -> list[Word]:
    """Raises SyntaxError or ValueError for a file that this Python cannot parse."""
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(text)
    return _Reader(path, text, module).read(reach)


class _Reader:
    def __init__(self, path: str, text: str, module: ast.Module) -> None:
        self._path = path
        self._lines = text.split("\n")
        self._module = module
        self._flow = Flow()
        self._imports: dict[str, str] = {}
        self._functions: dict[str, _Function] = {}
        self._rebound: set[str] = set()  # by `global`, at some time that is not followed
        for node in ast.walk(module):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                self._imports |= {name.asname or name.name: prefix + name.name for name in node.names}
            elif isinstance(node, _Function):
                self._functions[node.name] = node
            elif isinstance(node, ast.Global):
                self._rebound.update(node.names)
        self._globals: _Names = {}
        self._results: _Names = {}
        self._returned: list[Any] = []
        self._waiting: list[tuple[_Function, Place]] = []

    def read(self, reach: Reach) -> list[Word]:
        self._block(self._module.body, Place(reach), self._globals)
        while self._waiting:  # functions run after the module has set its names
            function, place = self._waiting.pop()
            searches = _SEARCHES.search("\n".join(self._lines[function.lineno : function.end_lineno]))
            self._run_function(function, place._replace(function=function.name, fallback=bool(searches)))
        return list(self._flow.words())

    def _run_function(self, function: _Function, place: Place) -> Reach:
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        names = {name: value for name, value in self._globals.items() if name not in parameters}
        for default in function.args.defaults:
            self._strings(names).read(default, place._replace(fallback=True))
        return self._block(function.body, place, names)

    def _result(self, name: str) -> Any:
        """What one of the file's own functions returns, if that is always the same."""
        if name not in self._results and (function := self._functions.get(name)):
            self._results[name] = UNKNOWN
            outer = self._flow, self._returned, self._waiting
            self._flow, self._returned, self._waiting = Flow(), [], []
            falls_off = self._run_function(function, Place()).possible
            values = self._returned + [None] * falls_off
            self._flow, self._returned, self._waiting = outer
            if values and all(value == values[0] for value in values):
                self._results[name] = values[0]
        return self._results.get(name, UNKNOWN)

    def _evaluator(self, names: _Names) -> Evaluator:
        return Evaluator(names, self._imports, self._result)

    def _strings(self, names: _Names) -> Strings:
        return Strings(self._path, self._lines, self._evaluator(names), self._flow, self._functions)

    def _block(self, statements: Iterable[ast.stmt], place: Place, names: _Names) -> Reach:
        """Return the reach of what follows the block."""
        for statement in statements:
            after = self._statement(statement, place, names if place.reach.possible else dict(names))
            place = place._replace(reach=after)
        return place.reach

    def _statement(self, node: ast.stmt, place: Place, names: _Names) -> Reach:
        if isinstance(node, ast.If):
            truth = self._evaluator(names).truth(node.test)
            self._strings(names).read_test(node.test, place)
            branches = [(truth, node.body), (negated(truth), node.orelse)]
            return self._choose(branches, ast.unparse(node.test), place, names)
        if isinstance(node, ast.Match):
            return self._match(node, place, names)
        if isinstance(node, ast.For | ast.While | ast.Try | ast.With | ast.ClassDef):
            return self._compound(node, place, names)
        if isinstance(node, _Function):
            self._waiting.append((node, place))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            self._assign(node, place, names)
        elif isinstance(node, ast.Return):
            if node.value:
                self._strings(names).read(node.value, place)
            if place.reach.possible:
                self._returned.append(self._evaluator(names).value(node.value) if node.value else None)
        elif isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant):
            self._strings(names).read(node.value, place)
            if isinstance(node.value, ast.Call):  # a method may change its object
                names.pop(dotted(node.value.func).rpartition(".")[0], None)
        return NEVER if isinstance(node, ast.Return | ast.Continue | ast.Break) else place.reach

    def _choose(
        self,
        branches: Sequence[tuple[bool | None, Sequence[ast.stmt]]],
        guard: str,
        place: Place,
        names: _Names,
    ) -> Reach:
        outcomes: list[tuple[_Names, Reach]] = []
        for truth, body in branches:
            inner = dict(names)
            here = place.given(truth, undecided(guard))
            after = self._block(body, here._replace(fallback=place.fallback or truth is None), inner)
            if here.reach.possible:
                outcomes.append((inner, after))
        going_on = [(inner, after) for inner, after in outcomes if after.possible]
        if going_on:
            first, *others = (inner for inner, _ in going_on)
            names.clear()
            names |= {n: v for n, v in first.items() if all(other.get(n, UNKNOWN) == v for other in others)}
        if len(going_on) == len(outcomes) > 1:
            return place.reach
        return max((after for _, after in going_on), default=NEVER)

    def _match(self, node: ast.Match, place: Place, names: _Names) -> Reach:
        evaluator = self._evaluator(names)
        branches: list[tuple[bool | None, Sequence[ast.stmt]]] = []
        unmatched: bool | None = True
        for case in node.cases:
            options = case.pattern.patterns if isinstance(case.pattern, ast.MatchOr) else [case.pattern]
            values = [option.value for option in options if isinstance(option, ast.MatchValue)]
            test = ast.Compare(node.subject, [ast.In()], [ast.Tuple(values)])
            truth = evaluator.truth(test) if values else isinstance(case.pattern, ast.MatchAs) or None
            truth = None if truth and case.guard else truth
            branches.append((all_of((unmatched, truth)), case.body))
            unmatched = all_of((unmatched, negated(truth)))
        return self._choose([*branches, (unmatched, [])], f"match {ast.unparse(node.subject)}", place, names)

    def _compound(
        self, node: ast.For | ast.While | ast.Try | ast.With | ast.ClassDef, place: Place, names: _Names
    ) -> Reach:
        if isinstance(node, ast.With):
            return self._block(node.body, place, names)
        if isinstance(node, ast.ClassDef):
            return self._block(node.body, place, dict(names))
        if isinstance(node, ast.Try):
            after = self._block([*node.body, *node.orelse], place, names)
            handlers = [(None, handler.body) for handler in node.handlers]
            self._choose([*handlers, (None, [])], "except", place, names)
            self._block(node.finalbody, place, names)
            return after if after.possible else place.reach.given(None, undecided("except"))
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                names.pop(inner.id, None)
        if isinstance(node, ast.For):
            picks = any(isinstance(inner, ast.If | ast.Try) for inner in ast.walk(node))
            items = (
                place.given(None, "a loop picks among several")._replace(fallback=True) if picks else place
            )
            self._strings(names).read(node.iter, items._replace(context=dotted(node.target)))
        rounds = self._evaluator(names).rounds(node.target, node.iter) if isinstance(node, ast.For) else [{}]
        for bound in rounds:
            self._block([*node.body, *node.orelse], place, names | bound)
        return place.reach

    def _assign(self, node: ast.Assign | ast.AnnAssign | ast.AugAssign, place: Place, names: _Names) -> None:
        if node.value is None:
            return
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        target = targets[0]
        is_new = isinstance(target, ast.Name) and not isinstance(node, ast.AugAssign)
        if is_new and not any(dotted(inner) == dotted(target) for inner in ast.walk(node.value)):
            self._flow.overwrite(dotted(target), place)
        strings = self._strings(names)
        strings.read(node.value, strings.stored_in(target, place))
        value = UNKNOWN if isinstance(node, ast.AugAssign) else self._evaluator(names).value(node.value)
        for one in targets:
            for part in ast.walk(one):
                names.pop(dotted(part), None)
            if value is not UNKNOWN and dotted(one) and dotted(one) not in self._rebound and value != ():
                names[dotted(one)] = value
