"""Python's syntax, for the reader of words."""

import ast
import re
import warnings
from collections.abc import Iterable

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Truth, Word, maybe, negated, undecided
from tms_wheelkit.scan.reader import NOT_USED, REFERENCE, Holder, Place, Reader, is_foreign
from tms_wheelkit.urls import redacted

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_NOT_BUILT = re.compile(r"help|\w*description|classifiers|keywords|depends|\w*package_data|exclude\w*")
_PLAIN_KEY = re.compile(
    r"(?i)cxx|c\+\+|cc?|nvcc|cuda|gcc|unix|posix|linux|name|aarch64|\w*(?:args|flags|sources|dirs|macros)"
)
# A function that does any of this has other places to look than the one that it spells out.
_SEARCHES = re.compile(r"environ|getenv|which|exists|is_?dir|is_?file|glob")


def read_python(path: str, text: str, reach: Reach) -> list[Word]:
    """Raises SyntaxError or ValueError for a file that this Python cannot parse."""
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(text)
    return _Python(path, text, reach).read(module)


class _Python:
    def __init__(self, path: str, text: str, reach: Reach) -> None:
        self._path, self._lines = path, text.split("\n")
        self._reader = Reader(reach, {"machine": "aarch64", "__name__": "__main__"})
        self._functions: dict[str, Holder] = {}
        self._rebound: set[str] = set()  # by `global`, at some time that is not followed
        self._waiting: list[tuple[_Function, Reach]] = []

    def read(self, module: ast.Module) -> list[Word]:
        reader = self._reader
        for node in ast.walk(module):
            if isinstance(node, _Function):
                self._functions[node.name] = Holder(ALWAYS)  # what this file never uses, another may
            elif isinstance(node, ast.Global):
                self._rebound.update(node.names)
        self._block(module.body, Place())
        for function, reader.reach in self._waiting:  # functions run after the module has set its names
            reader.function, reader.holders = self._functions[function.name], reader.holders.new_child()
            searches = _SEARCHES.search("\n".join(self._lines[function.lineno : function.end_lineno]))
            reader.values = reader.values.new_child()
            self._forget(function.args)
            for default in function.args.defaults:
                self._expression(default, Place(maybe("it is only a default")))
            with reader.block(catches=True):
                self._block(function.body, Place(fallback=bool(searches)))
            reader.holders, reader.values = reader.holders.parents, reader.values.parents
        return list(reader.words())

    def _forget(self, names: ast.AST) -> None:
        for node in ast.walk(names):
            if isinstance(node, ast.arg | ast.Name):
                self._reader.set(node.arg if isinstance(node, ast.arg) else node.id, None)

    def _block(self, statements: Iterable[ast.stmt], place: Place) -> None:
        for statement in statements:
            self._statement(statement, place)

    def _statement(self, node: ast.stmt, place: Place) -> None:
        reader = self._reader
        match node:
            case ast.If(test, body, orelse):
                reader.open(self._test(test), ast.unparse(test))
                self._block(body, place)
                reader.otherwise()
                self._block(orelse, place)
                reader.close()
            case ast.Match(subject, cases):
                reader.open(False)
                for case in cases:
                    options = ast.unparse(case.pattern).replace(" | ", ", ")
                    test_text = "1" if options == "_" else f"{ast.unparse(subject)} in ({options})"
                    reader.otherwise(f"{test_text} and ?" if case.guard else test_text, f"case {options}")
                    self._block(case.body, place)
                reader.close()
            case ast.For(body=body) | ast.While(body=body):
                inside = set(map(type, ast.walk(node)))
                with reader.block(repeats=True, catches=ast.Return not in inside):
                    if isinstance(node, ast.For):
                        items = place.given(None if ast.Try in inside else True, "a loop tries several")
                        self._assign(node.target, node.iter, items, is_item=True)
                    self._block([*body, *node.orelse], place)
            case ast.Try(body, handlers, orelse, finalbody):
                with reader.block(repeats=True):
                    self._block([*body, *orelse], place)
                for handler in handlers:
                    reader.open(None, "except")
                    self._block(handler.body, place)
                    reader.close()
                self._block(finalbody, place)
            case ast.With(body=body) | ast.ClassDef(body=body):
                self._block(body, place)
            case _:
                self._simple_statement(node, place)

    def _simple_statement(self, node: ast.stmt, place: Place) -> None:
        reader = self._reader
        match node:
            case ast.FunctionDef(name, body=body) | ast.AsyncFunctionDef(name, body=body):
                self._waiting.append((node, reader.reach))
                first, *_ = body[1:] if len(body) > 1 and ast.get_docstring(node) else body
                result = first.value if isinstance(first, ast.Return) and not node.args.args else None
                reader.set(name, reader.value(ast.unparse(result)) if result else None)
            case ast.Assign(targets, value):
                self._assign(ast.Tuple(targets) if targets[1:] else targets[0], value, place)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value, place)
            case ast.AugAssign(target, _, value):
                self._expression(value, self._added_to(target, place))
            case ast.Delete(targets):
                for target in targets:
                    self._thin_out(target)
            case ast.Expr(ast.Call(ast.Attribute(target, "pop" | "clear"))):
                self._thin_out(target)
            case ast.Expr(ast.Call() | ast.Yield() | ast.YieldFrom() as value):
                self._expression(value, place)
            case ast.Return() | ast.Continue() | ast.Break():
                self._parts(node, place)
                reader.leave()

    def _test(self, test: ast.expr) -> Truth:
        """A condition's strings go nowhere, but its functions are called."""
        for node in ast.walk(test):
            if isinstance(node, ast.NamedExpr):
                self._forget(node.target)
            elif isinstance(node, ast.Name):
                self._reader.use(self._functions.get(node.id), Place())
                self._reader.use(self._reader.holders.get(node.id), Place(NEVER))
        return self._reader.holds(ast.unparse(test))

    def _assign(self, target: ast.expr, value: ast.expr, place: Place, *, is_item: bool = False) -> None:
        reader = self._reader
        if isinstance(target, ast.Tuple):  # which name gets which part is not followed
            new, truth = Holder(ALWAYS), isinstance(value, ast.Call) or None
            self._expression(value, place._replace(holder=new).given(truth, undecided(ast.unparse(target))))
            self._forget(target)
            for part in target.elts:
                reader.replace(ast.unparse(part), new)
            return
        if not isinstance(target, ast.Name):
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
                self._thin_out(target)
            self._expression(value, self._added_to(target, place))
            return
        name, new = ast.unparse(target), Holder(ALWAYS)
        place = place.given(None if name in self._rebound else True, f"a function may change {name}")
        self._expression(value, place._replace(holder=new).inside(name))
        keeps = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value))
        if reader.reach.possible:  # what it held is lost, unless something has used it
            reader.use(reader.holders.maps[0].get(name), Place(NEVER))
        adds = keeps and isinstance(value, ast.BinOp | ast.List)
        reader.replace(name, new, keeps=adds)
        known = reader.value(ast.unparse(value))
        reader.set(name, None if name in self._rebound or (is_item and isinstance(known, str)) else known)

    def _thin_out(self, target: ast.expr) -> None:
        """Some of a list's items go, and which is not followed."""
        self._reader.replace(ast.unparse(target).partition("[")[0], Holder(ALWAYS), keeps=None)

    def _added_to(self, target: ast.expr, place: Place) -> Place:
        place = place.inside(ast.unparse(target))
        while isinstance(target, ast.Subscript):
            place, target = self._keyed(target.slice, place, otherwise=True), target.value
        if not isinstance(target, ast.Attribute):  # which belongs to an object that others may read
            self._forget(target)
        is_name = isinstance(target, ast.Name)
        return place._replace(holder=self._reader.holder(ast.unparse(target), ALWAYS) if is_name else None)

    def _keyed(self, key: ast.expr, place: Place, *, otherwise: Truth) -> Place:
        name = ast.unparse(key).strip("'")
        truth = False if is_foreign(name) else True if _PLAIN_KEY.fullmatch(name) else otherwise
        return place.given(truth, undecided(f"the key {name}")).inside(name)

    def _expression(self, node: ast.expr, place: Place) -> None:
        reader = self._reader
        match node:
            case ast.Name(name):
                reader.use(reader.holders.get(name), place)
                reader.use(self._functions.get(name), place)
            case ast.Attribute(ast.Name(owner), name) if owner in ("self", "cls") or owner[0].isupper():
                self._parts(ast.List([ast.Name(owner), ast.Name(name)]), place)
            case _ if REFERENCE.sub("", template := _template(node)).strip(f"{GAP}/"):
                for piece in template.split() if re.search(r"(?:^|\s)-\w", template) else [template]:
                    self._add(piece, node, place)
                self._gaps(node, place)
            case ast.Call():
                self._call(node, place)
            case ast.Tuple([ast.Constant(str(name)), value]) if re.search(r"(?i)macro|define", place.context):
                if isinstance(value, ast.IfExp) and (truth := self._test(value.test)) is not None:
                    value = value.body if truth else value.orelse
                given: object = value.value if isinstance(value, ast.Constant) else _template(value)
                self._add(f"-D{name}={1 if given is None else given}", node, place)
            case _:
                self._choice(node, place)

    def _choice(self, node: ast.expr, place: Place) -> None:
        """An expression of which only a part may count."""
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    self._expression(value, self._keyed(key, place, otherwise=None) if key else place)
            case ast.IfExp(test, body, orelse):
                truth, doubt = self._test(test), undecided(ast.unparse(test))
                self._expression(body, place.given(truth, doubt))
                self._expression(orelse, place.given(negated(truth), doubt))
            case ast.BoolOp(operator, values):
                for value in values:
                    self._expression(value, place)
                    truth = self._test(value) if isinstance(operator, ast.And) else negated(self._test(value))
                    place = place.given(truth, undecided(ast.unparse(value)))
            case ast.BinOp(left, ast.Mult(), right):  # ["-mavx2"] * is_x86
                self._expression(left, place.given(self._test(right), undecided(ast.unparse(right))))
            case ast.ListComp(item, loops) | ast.SetComp(item, loops) | ast.GeneratorExp(item, loops):
                self._comprehension(item, loops, place)
            case ast.Subscript(value, ast.Constant(int()) | ast.Slice() | ast.UnaryOp()):
                self._expression(value, place.given(None, undecided(ast.unparse(node))))
            case ast.Compare():
                self._test(node)
            case _:
                self._parts(node, place)

    def _comprehension(self, item: ast.expr, loops: list[ast.comprehension], place: Place) -> None:
        with self._reader.block(repeats=True):
            for loop in loops:
                self._forget(loop.target)
                if isinstance(items := self._reader.value(ast.unparse(loop.iter)), tuple):
                    self._reader.set(ast.unparse(loop.target), items)
                for test in loop.ifs:
                    place = place.given(self._test(test), undecided(ast.unparse(test)))
                self._expression(loop.iter, place)
            self._expression(item, place)

    def _gaps(self, text: ast.expr, place: Place) -> None:
        """The parts of a string that are not literals."""
        for part in ast.iter_child_nodes(text):
            if isinstance(part, ast.expr):
                is_gap = isinstance(part, ast.Name) or _template(part) == GAP
                (self._expression if is_gap else self._gaps)(part, place)

    def _parts(self, node: ast.AST, place: Place) -> None:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self._expression(part, place)

    def _add(self, template: str, node: ast.expr, place: Place) -> None:
        # Of a string that runs over several lines, the line that holds this piece.
        lines = range(node.lineno, min(node.end_lineno or 0, node.lineno + 50) + 1)
        line = next((number for number in lines if template in self._lines[number - 1]), node.lineno)
        for text in self._reader.spell_word(template):
            self._reader.add(Word(text, self._path, line), place)

    def _call(self, node: ast.Call, place: Place) -> None:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Attribute) and name in ("append", "extend", "insert", "add", "update"):
            inner = self._added_to(node.func.value, place)
        else:
            self._expression(node.func, place.given(name not in ("remove", "discard"), ""))
            inner = place.inside(name)
        if name in ("remove", "discard", "replace") and node.args:
            for text in self._reader.spell(_template(node.args[0]).strip()):
                self._reader.add(Word(text, self._path, node.lineno, removed="text"), Place(place.reach))
            return
        doubt, is_own = f"it depends on what {name}() does with it", name in self._functions
        is_lookup = name == "get" and node.args and self._reader.value(ast.unparse(node.args[0])) == "aarch64"
        if NOT_USED.search(name):
            inner = inner.given(None if is_own and not x86.is_in_probe(ast.unparse(node)) else False, doubt)
        elif name == "filter" or is_lookup or (is_own and re.search(r"(?i)flag|option|simd", name)):
            inner = inner.given(None, doubt)
        if name in ("get", "getenv", "setdefault", "add_argument", "which"):
            inner = inner._replace(fallback=True).inside(redacted(ast.unparse(node))[:80])
        for argument in node.args:
            self._expression(argument, inner)
        for keyword in node.keywords:
            if not _NOT_BUILT.fullmatch(keyword.arg or ""):
                self._expression(keyword.value, inner.inside(keyword.arg or ""))


def _template(node: ast.expr) -> str:
    """The string that an expression makes, with `${name}` for a variable and GAP for anything else."""
    match node:
        case ast.Constant(str(text)):
            return re.sub(r"%[sd]|\$?\{\w*\}", GAP, text)
        case ast.Name(name) | ast.FormattedValue(ast.Name(name)):
            return f"${{{name}}}"
        case ast.JoinedStr(parts):
            return "".join(map(_template, parts))
        case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
            return ("/" if isinstance(operator, ast.Div) else "").join(map(_template, (left, right)))
        case ast.Call(function, parts) if re.search(r"(?:path\.|^p?)join$|Path$", ast.unparse(function)):
            return "/".join(map(_template, parts))
    return GAP
