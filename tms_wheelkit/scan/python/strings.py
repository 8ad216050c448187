"""The strings of one Python expression, each with where it goes."""

import ast
import re
from collections.abc import Collection, Sequence

from tms_wheelkit.scan import kinds, x86
from tms_wheelkit.scan.python.flow import Flow, Place
from tms_wheelkit.scan.python.values import UNKNOWN, Evaluator, dotted, path_parts
from tms_wheelkit.scan.reach import ALWAYS, Truth, negated, undecided
from tms_wheelkit.scan.words import GAP, Word

# Calls whose strings are for people, or only tried out, or only compared.
_NOT_USED = re.compile(
    r"(?i)(?:^|[._])(?:print|warn(?:ing)?|info|debug|error|exit|write|announce|has|have|check(?!_call|_output)|try|test"
    r"|supports?|supported|probe|accepts?|startswith|endswith|search|match|sub|exists|is_?dir|is_?file)(?:_|$|flag)"
)
_ADDS = ("append", "extend", "insert", "add", "update")
_NOT_BUILT = re.compile(r"help|\w*description|classifiers|keywords|depends|\w*package_data|exclude\w*")
_PLAIN_KEY = re.compile(
    r"(?i)cxx|c\+\+|cc?|nvcc|cuda|gcc|unix|posix|linux|name|\w*(?:args|flags|sources|dirs|macros)"
)


class Strings:
    def __init__(
        self, path: str, lines: Sequence[str], evaluator: Evaluator, flow: Flow, functions: Collection[str]
    ) -> None:
        self._path = path
        self._lines = lines
        self._evaluator = evaluator
        self._flow = flow
        self._functions = functions

    def read(self, node: ast.expr, place: Place) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self._read_name(node, place)
        elif self._is_text(node):
            self._read_text(node, place)
        elif isinstance(node, ast.Call):
            self._read_call(node, place)
        elif isinstance(node, ast.Dict):
            self._read_dict(node, place)
        elif isinstance(node, ast.IfExp | ast.BoolOp):
            self._read_choice(node, place)
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
            self._read_comprehension(node, place)
        elif isinstance(node, ast.Compare):
            self.read_test(node, place)
        else:
            self._read_parts(node, place)

    def read_test(self, node: ast.expr, place: Place) -> None:
        """A condition's strings go nowhere, but its functions are called."""
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name):
                self._flow.add_read(
                    inner.id, place.given(inner.id in self._functions, "")._replace(holder=None)
                )

    def stored_in(self, target: ast.expr, place: Place) -> Place:
        """The place of a value that is assigned to, or appended to, `target`."""
        context = f"{place.context} {ast.unparse(target)}"
        while isinstance(target, ast.Subscript):
            place = place.given(self._key_applies(target.slice, plain=True), undecided(ast.unparse(target)))
            target = target.value
        # An attribute belongs to an object that others may read, such as an Extension.
        return place._replace(holder=target.id if isinstance(target, ast.Name) else None, context=context)

    def _read_name(self, node: ast.Name | ast.Attribute, place: Place) -> None:
        if isinstance(node, ast.Name):
            self._flow.add_read(node.id, place)
            return
        if re.fullmatch(r"self|cls|[A-Z]\w+", dotted(node.value)):  # a method or attribute of a class
            self._flow.add_read(node.attr, place)
        self.read(node.value, place)

    def _is_text(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.Add | ast.Div) and (
                self._is_text(node.left) or self._is_text(node.right)
            )
        is_literal = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return is_literal or isinstance(node, ast.JoinedStr) or bool(path_parts(node))

    def _read_text(self, node: ast.expr, place: Place) -> None:
        text = re.sub(r"%[sd]|\{\w*\}", GAP, self._evaluator.text(node))
        for piece in text.split() if re.search(r"(?:^|\s)-\w", text) else [text]:
            self._add(piece, node, place)
        self._read_gaps(node, place)

    def _read_gaps(self, node: ast.expr, place: Place) -> None:
        """The parts of a string that are not literals."""
        parts = path_parts(node) or [
            part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
        ]
        for part in parts:
            if self._is_text(part) or isinstance(part, ast.FormattedValue):
                self._read_gaps(part, place)
            else:
                self.read(part, place)

    def _add(self, text: str, node: ast.expr, place: Place) -> None:
        # Of a string that runs over several lines, the line that holds this piece.
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        line = next((number for number in lines if text in self._lines[number - 1]), node.lineno)
        if "/cuda" in text and "cuda" not in self._lines[line - 1]:
            place = place._replace(fallback=True)  # a variable's folder is judged where it is written
        self._flow.add_word(Word(text, self._path, line, ALWAYS), place)

    def _read_call(self, node: ast.Call, place: Place) -> None:
        name = dotted(node.func)
        last = name.rpartition(".")[2]
        if last in ("remove", "discard", "replace") and node.args:
            if isinstance(text := self._evaluator.value(node.args[0]), str) and text.strip(" -/\\."):
                self._flow.remove(text.strip(), place)
            if last == "replace":
                self.read(node.func, place)
            return
        if last in _ADDS and isinstance(node.func, ast.Attribute):
            inner = self.stored_in(node.func.value, place)
        else:
            self.read(node.func, place)
            inner = place._replace(context=f"{place.context} {last}")
        if _NOT_USED.search(last):
            picks = last in self._functions and not x86.is_in_probe(ast.unparse(node))
            inner = inner.given(None if picks else False, f"it depends on what {last}() does with it")
        elif last in self._functions and re.search(r"(?i)flag|option|simd", last):
            inner = inner.given(None, f"it depends on what {last}() does with it")
        if last in ("get", "getenv", "setdefault", "add_argument", "which"):
            inner = inner._replace(fallback=True, context=f"{inner.context} {ast.unparse(node)[:80]}")
        for argument in node.args:
            self.read(argument, inner)
        for keyword in node.keywords:
            if not _NOT_BUILT.fullmatch(keyword.arg or ""):
                self.read(keyword.value, inner._replace(context=f"{inner.context} {keyword.arg}"))

    def _read_dict(self, node: ast.Dict, place: Place) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            name = ast.unparse(key) if key else ""
            here = place.given(
                self._key_applies(key, plain=False) if key else True, undecided(f"the key {name}")
            )
            self.read(value, here._replace(context=f"{place.context} {name}"))

    def _key_applies(self, key: ast.expr, *, plain: bool) -> Truth:
        name = self._evaluator.value(key)
        if not isinstance(name, str):
            return plain or None
        if x86.names_only_x86(name) or kinds.names_other_system(name) or name == "nt":
            return False
        return True if plain or _PLAIN_KEY.fullmatch(name) or x86.arm_is_mentioned(name) else None

    def _read_choice(self, node: ast.IfExp | ast.BoolOp, place: Place) -> None:
        if isinstance(node, ast.IfExp):
            truth = self._evaluator.truth(node.test)
            self.read_test(node.test, place)
            place = place._replace(fallback=place.fallback or truth is None)
            self.read(node.body, place.given(truth, doubt := undecided(ast.unparse(node.test))))
            self.read(node.orelse, place.given(negated(truth), doubt))
            return
        for operand in node.values:
            self.read(operand, place)
            truth = self._evaluator.truth(operand)
            goes_on = truth if isinstance(node.op, ast.And) else negated(truth)
            place = place.given(goes_on, undecided(ast.unparse(operand)))._replace(fallback=True)

    def _read_comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp, place: Place) -> None:
        for loop in node.generators:
            for test in loop.ifs:
                self.read_test(test, place)
                place = place.given(self._evaluator.truth(test), undecided(ast.unparse(test)))._replace(
                    fallback=True
                )
            self.read(loop.iter, place)
        outer, first = self._evaluator, node.generators[0]
        for bound in outer.rounds(first.target, first.iter):
            self._evaluator = outer.with_names(bound)
            self.read(node.elt, place)
        self._evaluator = outer

    def _read_parts(self, node: ast.expr, place: Place) -> None:
        if (
            isinstance(node, ast.Tuple)
            and len(node.elts) == 2
            and re.search(r"(?i)macro|define", place.context)
        ):
            name, value = map(self._evaluator.value, node.elts)
            if isinstance(name, str) and name.isidentifier():
                self._add(
                    f"-D{name}={GAP if value is UNKNOWN else 1 if value is None else value}", node, place
                )
                return
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):  # ["-mavx2"] * is_x86
            place = place.given(self._evaluator.truth(node.right), undecided(ast.unparse(node.right)))
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self.read(part, place)
