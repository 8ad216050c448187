"""Read the words of setup.py or another Python file from its syntax tree, without running it."""

import ast
import re
import warnings
from collections.abc import Iterable

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.collector import (
    NON_BUILDING_CALL,
    VARIABLE_REFERENCE,
    WordCollector,
    WordHolder,
    WordPosition,
)
from tms_wheelkit.scan.conditions import names_other_platform
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Truth, Word, doubt_about, maybe, negated
from tms_wheelkit.urls import redacted

_Function = ast.FunctionDef | ast.AsyncFunctionDef
# Keyword arguments whose values never reach a compiler.
_IGNORED_KEYWORD = re.compile(r"help|\w*description|classifiers|keywords|depends|\w*package_data|exclude\w*")
# Dictionary keys whose values apply to a build on aarch64 Linux.
_APPLICABLE_KEY = re.compile(
    r"(?i)cxx|c\+\+|cc?|nvcc|cuda|gcc|unix|posix|linux|name|aarch64|\w*(?:args|flags|sources|dirs|macros)"
)
# In a function that has one of these, a path that is written out is only one of several places to look.
_SEARCHES_FOR_PATH = re.compile(r"environ|getenv|which|exists|is_?dir|is_?file|glob")
_MACRO_CONTEXT = re.compile(r"(?i)macro|define")
_ADDING_METHODS = ("append", "extend", "insert", "add", "update")
_CALLS_WITH_DEFAULT = ("get", "getenv", "setdefault", "add_argument", "which")
_MOST_LINES_IN_STRING = 50


def read_python(path: str, text: str, reach: Reach) -> list[Word]:
    """Return the flags, paths and other strings in a Python file. Raise SyntaxError or ValueError if unparsable."""
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(text)
    return _PythonReader(path, text, reach).read(module)


class _PythonReader:
    """Walks one module's syntax tree, and reports its branches, variables and strings to a WordCollector."""

    def __init__(self, path: str, text: str, reach: Reach) -> None:
        self._path = path
        self._lines = text.split("\n")
        self._collector = WordCollector(reach, {"machine": "aarch64", "__name__": "__main__"})
        self._functions: dict[str, WordHolder] = {}
        self._globals: set[str] = set()  # a function may change these at any time
        self._unread_functions: list[tuple[_Function, Reach]] = []

    def read(self, module: ast.Module) -> list[Word]:
        """Return the module's flags, paths and other strings, each with how surely the build uses it."""
        for node in ast.walk(module):
            if isinstance(node, _Function):
                # Another file may call a function that this one never uses.
                self._functions[node.name] = WordHolder(reach_if_unused=ALWAYS)
            elif isinstance(node, ast.Global):
                self._globals.update(node.names)
        self._read_block(module.body, WordPosition())
        # Functions run after the module has set its variables. Nested ones join the list during this loop.
        for function, reach in self._unread_functions:
            self._read_function(function, reach)
        return self._collector.finish()

    def _read_function(self, function: _Function, reach: Reach) -> None:
        """Read a function's defaults and body, in a scope of its own."""
        collector = self._collector
        collector.reach = reach
        collector.function = self._functions[function.name]
        collector.holders = collector.holders.new_child()
        collector.values = collector.values.new_child()
        self._forget_values(function.args)
        for default in function.args.defaults:
            self._read_expression(default, WordPosition(maybe("it is only a default")))
        body_text = "\n".join(self._lines[function.lineno : function.end_lineno])
        with collector.block(catches_exit=True):
            self._read_block(function.body, WordPosition(fallback=bool(_SEARCHES_FOR_PATH.search(body_text))))
        collector.holders = collector.holders.parents
        collector.values = collector.values.parents

    def _forget_values(self, names: ast.AST) -> None:
        """Mark the value of every variable or parameter under this node as unknown."""
        for node in ast.walk(names):
            if isinstance(node, ast.arg):
                self._collector.set_value(node.arg, None)
            elif isinstance(node, ast.Name):
                self._collector.set_value(node.id, None)

    def _read_block(self, statements: Iterable[ast.stmt], position: WordPosition) -> None:
        """Read statements in order."""
        for statement in statements:
            self._read_statement(statement, position)

    def _read_statement(self, node: ast.stmt, position: WordPosition) -> None:
        """Read one statement, with the blocks that it contains."""
        collector = self._collector
        match node:
            case ast.If(test, body, orelse):
                collector.open_block(self._evaluate(test), ast.unparse(test))
                self._read_block(body, position)
                collector.next_branch()
                self._read_block(orelse, position)
                collector.close_block()
            case ast.Match():
                self._read_match(node, position)
            case ast.For() | ast.While():
                self._read_loop(node, position)
            case ast.Try(body, handlers, orelse, finalbody):
                with collector.block(may_not_run=True):
                    self._read_block([*body, *orelse], position)
                for handler in handlers:
                    collector.open_block(None, "except")
                    self._read_block(handler.body, position)
                    collector.close_block()
                self._read_block(finalbody, position)
            case ast.With(body=body) | ast.ClassDef(body=body):
                self._read_block(body, position)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define_function(node)
            case _:
                self._read_simple_statement(node, position)

    def _read_match(self, node: ast.Match, position: WordPosition) -> None:
        """Read a `match` statement as if it were a chain of `elif subject in (...)`."""
        self._collector.open_block(False)
        for case in node.cases:
            options = ast.unparse(case.pattern).replace(" | ", ", ")
            condition = "1" if options == "_" else f"{ast.unparse(node.subject)} in ({options})"
            if case.guard:
                condition += " and ?"  # the guard counts as undecided
            self._collector.next_branch(condition, f"case {options}")
            self._read_block(case.body, position)
        self._collector.close_block()

    def _read_loop(self, node: ast.For | ast.While, position: WordPosition) -> None:
        """Read a loop's body once. If the body has a `try`, the build may use any of the loop's items or none."""
        node_types = {type(inner) for inner in ast.walk(node)}
        with self._collector.block(may_not_run=True, catches_exit=ast.Return not in node_types):
            if isinstance(node, ast.For):
                items = position.only_if(None, "a loop tries several") if ast.Try in node_types else position
                self._assign(node.target, node.iter, items, is_loop_variable=True)
            self._read_block([*node.body, *node.orelse], position)

    def _define_function(self, node: _Function) -> None:
        """Queue a function to be read. If it has no parameters and only returns a value, its name gets that value."""
        self._unread_functions.append((node, self._collector.reach))
        first = node.body[0]
        if len(node.body) > 1 and ast.get_docstring(node):
            first = node.body[1]
        value = None
        if isinstance(first, ast.Return) and first.value and not node.args.args:
            value = self._collector.value_of(ast.unparse(first.value))
        self._collector.set_value(node.name, value)

    def _read_simple_statement(self, node: ast.stmt, position: WordPosition) -> None:
        """Read a statement that contains no block."""
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value, position)
            case ast.Assign(targets, value):
                self._assign(ast.Tuple(targets), value, position)
            case ast.AugAssign(target, _, value):
                self._read_expression(value, self._position_in(target, position))
            case ast.Delete(targets):
                for target in targets:
                    self._remove_unknown_items(target)
            case ast.Expr(ast.Call(ast.Attribute(target, "pop" | "clear"))):
                self._remove_unknown_items(target)
            case ast.Expr(ast.Call() | ast.Yield() | ast.YieldFrom() as value):
                self._read_expression(value, position)
            case ast.Return() | ast.Continue() | ast.Break():
                self._read_children(node, position)
                self._collector.exit_branch()

    def _evaluate(self, test: ast.expr) -> Truth:
        """Return whether a condition holds. Its functions count as called, but its strings are not collected."""
        collector = self._collector
        for node in ast.walk(test):
            if isinstance(node, ast.NamedExpr):
                self._forget_values(node.target)
            elif isinstance(node, ast.Name):
                collector.add_use(self._functions.get(node.id), WordPosition())
                collector.add_use(collector.holders.get(node.id), WordPosition(NEVER))
        return collector.truth_of(ast.unparse(test))

    def _assign(
        self, target: ast.expr, value: ast.expr, position: WordPosition, *, is_loop_variable: bool = False
    ) -> None:
        """Read `target = value`, or with `is_loop_variable` the head of `for target in value`."""
        if isinstance(target, ast.Name):
            self._assign_variable(target.id, value, position, is_loop_variable=is_loop_variable)
        elif isinstance(target, ast.Tuple):
            self._assign_several(target, value, position)
        else:
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
                self._remove_unknown_items(target)
            self._read_expression(value, self._position_in(target, position))

    def _assign_variable(
        self, name: str, value: ast.expr, position: WordPosition, *, is_loop_variable: bool
    ) -> None:
        """Read `name = value`: record the strings in `value` under the variable, and its value if that is known."""
        collector = self._collector
        holder = WordHolder(reach_if_unused=ALWAYS)
        if name in self._globals:
            position = position.only_if(None, f"a function may change {name}")
        self._read_expression(value, position._replace(holder=holder).inside(name))
        if collector.reach.possible:
            # The variable's earlier words are lost, unless something has used them.
            collector.add_use(collector.holders.maps[0].get(name), WordPosition(NEVER))
        uses_itself = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value))
        collector.rebind(name, holder, keeps_old=uses_itself and isinstance(value, ast.BinOp | ast.List))
        known = collector.value_of(ast.unparse(value))
        if name in self._globals or (is_loop_variable and isinstance(known, str)):
            known = None
        collector.set_value(name, known)

    def _assign_several(self, targets: ast.Tuple, value: ast.expr, position: WordPosition) -> None:
        """Read `a, b = value`. The names count as one variable, since which gets which part is not tracked."""
        holder = WordHolder(reach_if_unused=ALWAYS)
        position = position._replace(holder=holder)
        if not isinstance(value, ast.Call):
            position = position.only_if(None, doubt_about(ast.unparse(targets)))
        self._read_expression(value, position)
        self._forget_values(targets)
        for target in targets.elts:
            self._collector.rebind(ast.unparse(target), holder)

    def _remove_unknown_items(self, target: ast.expr) -> None:
        """Note that unknown items are removed from a list, so that the build may or may not use each item."""
        name = ast.unparse(target).partition("[")[0]
        self._collector.rebind(name, WordHolder(reach_if_unused=ALWAYS), keeps_old=None)

    def _position_in(self, target: ast.expr, position: WordPosition) -> WordPosition:
        """Return a copy of `position` for strings that are added to `target`, such as `flags` or `args["cxx"]`."""
        position = position.inside(ast.unparse(target))
        while isinstance(target, ast.Subscript):
            position = _under_key(target.slice, position, if_unknown=True)
            target = target.value
        if not isinstance(target, ast.Attribute):
            self._forget_values(target)
        if not isinstance(target, ast.Name):
            return position._replace(holder=None)  # it belongs to an object that other code may read
        holder = self._collector.holders.setdefault(target.id, WordHolder(reach_if_unused=ALWAYS))
        return position._replace(holder=holder)

    def _read_expression(self, node: ast.expr, position: WordPosition) -> None:
        """Collect an expression's strings, and record the variables and functions that it uses."""
        match node:
            case ast.Name(name):
                self._use_name(name, position)
                return
            case ast.Attribute(ast.Name(owner), name) if owner in ("self", "cls") or owner[0].isupper():
                self._use_name(owner, position)
                self._use_name(name, position)
                return
        template = _template_of(node)
        if VARIABLE_REFERENCE.sub("", template).strip(f"{GAP}/"):  # a string with some literal text
            is_command_line = re.search(r"(?:^|\s)-\w", template)
            pieces = template.split() if is_command_line else [template]
            for piece in pieces:
                self._add_word(piece, node, position)
            self._read_interpolated(node, position)
            return
        match node:
            case ast.Call():
                self._read_call(node, position)
            case ast.Tuple([ast.Constant(str(name)), value]) if _MACRO_CONTEXT.search(position.context):
                self._add_word(f"-D{name}={self._macro_value(value)}", node, position)
            case _:
                self._read_conditional_parts(node, position)

    def _use_name(self, name: str, position: WordPosition) -> None:
        """Record a use of the variable or function that has this name."""
        self._collector.add_use(self._collector.holders.get(name), position)
        self._collector.add_use(self._functions.get(name), position)

    def _macro_value(self, node: ast.expr) -> str:
        """Return the value of a (name, value) pair in `define_macros`, as it would follow -Dname=."""
        if isinstance(node, ast.IfExp):
            truth = self._evaluate(node.test)
            if truth is not None:
                node = node.body if truth else node.orelse
        if not isinstance(node, ast.Constant):
            return _template_of(node)
        return "1" if node.value is None else str(node.value)

    def _read_conditional_parts(self, node: ast.expr, position: WordPosition) -> None:
        """Read the parts of an expression, each under the condition that selects it."""
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    inner = _under_key(key, position, if_unknown=None) if key else position
                    self._read_expression(value, inner)
            case ast.IfExp(test, body, orelse):
                truth = self._evaluate(test)
                doubt = doubt_about(ast.unparse(test))
                self._read_expression(body, position.only_if(truth, doubt))
                self._read_expression(orelse, position.only_if(negated(truth), doubt))
            case ast.BoolOp(operator, values):
                for value in values:
                    self._read_expression(value, position)
                    truth = self._evaluate(value)
                    continues = truth if isinstance(operator, ast.And) else negated(truth)
                    position = position.only_if(continues, doubt_about(ast.unparse(value)))
            case ast.BinOp(left, ast.Mult(), right):  # ["-mavx2"] * is_x86
                self._read_expression(left, self._under_test(right, position))
            case ast.ListComp(item, loops) | ast.SetComp(item, loops) | ast.GeneratorExp(item, loops):
                self._read_comprehension(item, loops, position)
            case ast.Subscript(value, ast.Constant(int()) | ast.Slice() | ast.UnaryOp()):
                self._read_expression(value, position.only_if(None, doubt_about(ast.unparse(node))))
            case ast.Compare():
                self._evaluate(node)
            case _:
                self._read_children(node, position)

    def _under_test(self, test: ast.expr, position: WordPosition) -> WordPosition:
        """Return a copy of `position` for strings that the build uses only if `test` holds."""
        return position.only_if(self._evaluate(test), doubt_about(ast.unparse(test)))

    def _read_comprehension(
        self, item: ast.expr, loops: list[ast.comprehension], position: WordPosition
    ) -> None:
        """Read a comprehension as a loop, whose strings are used only if its `if` clauses hold."""
        with self._collector.block(may_not_run=True):
            for loop in loops:
                self._forget_values(loop.target)
                items = self._collector.value_of(ast.unparse(loop.iter))
                if isinstance(items, tuple):
                    self._collector.set_value(ast.unparse(loop.target), items)
                for test in loop.ifs:
                    position = self._under_test(test, position)
                self._read_expression(loop.iter, position)
            self._read_expression(item, position)

    def _read_interpolated(self, string: ast.expr, position: WordPosition) -> None:
        """Read the variables and other expressions that a string is built from, but not its literal text."""
        for part in ast.iter_child_nodes(string):
            if not isinstance(part, ast.expr):
                continue
            if isinstance(part, ast.Name) or _template_of(part) == GAP:
                self._read_expression(part, position)
            else:
                self._read_interpolated(part, position)

    def _read_children(self, node: ast.AST, position: WordPosition) -> None:
        """Read each expression directly below a node."""
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self._read_expression(part, position)

    def _add_word(self, template: str, node: ast.expr, position: WordPosition) -> None:
        """Record one flag, path or name from the string `node`. In a multi-line string, find the line that it is on."""
        last_line = min(node.end_lineno or 0, node.lineno + _MOST_LINES_IN_STRING)
        lines = range(node.lineno, last_line + 1)
        line = next((number for number in lines if template in self._lines[number - 1]), node.lineno)
        for text in self._collector.expand_word(template):
            self._collector.add_word(Word(text, self._path, line), position)

    def _read_call(self, node: ast.Call, position: WordPosition) -> None:
        """Read a call. The function's name tells whether its arguments are added, removed or only looked at."""
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Attribute) and name in _ADDING_METHODS:
            inner = self._position_in(node.func.value, position)
        else:
            # Removing an item from a list is not a use of the list's words.
            self._read_expression(node.func, position.only_if(name not in ("remove", "discard"), ""))
            inner = position.inside(name)
        if name in ("remove", "discard", "replace") and node.args:
            for text in self._collector.expand(_template_of(node.args[0]).strip()):
                removal = Word(text, self._path, node.lineno, removed="text")
                self._collector.add_word(removal, WordPosition(position.reach))
            return
        inner = inner.only_if(self._uses_arguments(name, node), f"it depends on what {name}() does with it")
        if name in _CALLS_WITH_DEFAULT:
            inner = inner._replace(fallback=True).inside(redacted(ast.unparse(node))[:80])
        for argument in node.args:
            self._read_expression(argument, inner)
        for keyword in node.keywords:
            if not _IGNORED_KEYWORD.fullmatch(keyword.arg or ""):
                self._read_expression(keyword.value, inner.inside(keyword.arg or ""))

    def _uses_arguments(self, name: str, call: ast.Call) -> Truth:
        """Return whether a call to the function `name` passes its arguments on to the build."""
        is_defined_here = name in self._functions
        if NON_BUILDING_CALL.search(name):
            if is_defined_here and not x86.probe_needs_x86(ast.unparse(call)):
                return None
            return False
        if name == "get" and call.args and self._collector.value_of(ast.unparse(call.args[0])) == "aarch64":
            return None  # the table may have an entry for aarch64, and then the default is not used
        if name == "filter" or (is_defined_here and re.search(r"(?i)flag|option|simd", name)):
            return None
        return True


def _under_key(key: ast.expr, position: WordPosition, *, if_unknown: Truth) -> WordPosition:
    """Return a copy of `position` for a dictionary's value, which is unused if its key names another platform.

    `if_unknown` says whether the value is used under a key that is not recognized.
    """
    name = ast.unparse(key).strip("'")
    applies = if_unknown
    if names_other_platform(name):
        applies = False
    elif _APPLICABLE_KEY.fullmatch(name):
        applies = True
    return position.only_if(applies, doubt_about(f"the key {name}")).inside(name)


def _template_of(node: ast.expr) -> str:
    """Return the string that an expression makes, with `${name}` for a variable and GAP for any unknown part."""
    match node:
        case ast.Constant(str(text)):
            return re.sub(r"%[sd]|\$?\{\w*\}", GAP, text)
        case ast.Name(name) | ast.FormattedValue(ast.Name(name)):
            return f"${{{name}}}"
        case ast.JoinedStr(parts):
            return "".join(map(_template_of, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _template_of(left) + _template_of(right)
        case ast.BinOp(left, ast.Div(), right):
            return f"{_template_of(left)}/{_template_of(right)}"
        case ast.Call(function, parts) if re.search(r"(?:path\.|^p?)join$|Path$", ast.unparse(function)):
            return "/".join(map(_template_of, parts))
    return GAP
