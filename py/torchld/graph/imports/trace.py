"""Simulates an import, and records how surely it reaches each module and each native file.

The simulation computes few values. Apart from the constants that decide `if` statements, it tracks
only the strings that may name a native file. It follows those through variables, arguments and
return values, to a call such as `ctypes.CDLL` that loads the file.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchld.graph import knowledge
from torchld.graph.imports import conditions, names
from torchld.graph.imports.conditions import UNKNOWN, KnownValues, dotted_name
from torchld.graph.imports.guards import UNGUARDED, Reach, ReachByError, reach_inside_try
from torchld.graph.imports.modules import Module, Modules

_Strings = frozenset[str]  # The names and globs of native files that a value may contain.
_NO_STRINGS: _Strings = frozenset()
_RTLD_GLOBAL = "RTLD_GLOBAL"  # This flag is tracked like a string, to see which loads get it.
_LOADS_LIBRARY = re.compile(r"(?i)(c|py|win|ole)dll|dlopen|_?load_?\w*(lib|dll|plugin)\w*")
_IMPORTS_BY_NAME = ("import_module", "__import__")
_LOADS_MODULE = (*_IMPORTS_BY_NAME, "spec_from_file_location", "ExtensionFileLoader")


class TracedLoad(NamedTuple):
    """How a package's Python loads one native file."""

    reach: Reach
    variants: tuple[str, ...] = ()  # If the name is computed, all the files that it may stand for.

    def sort_key(self) -> tuple[bool, Reach]:
        """Sort the surest load first. A load by an exact name precedes any by a computed name."""
        return bool(self.variants), self.reach


@dataclass
class _Frame:
    """The variables of a module, or of one call of a function in it."""

    module: Module
    strings: ChainMap[str, _Strings]  # What each variable may contain.
    constants: ChainMap[str, Any]  # The value of each variable, or UNKNOWN.
    aliases: ChainMap[str, str]  # The full name behind each name that an import has bound.
    class_name: str = ""  # The class of `self`.
    returned: set[str] = field(default_factory=set)  # The strings that are returned or yielded.

    def for_call(self, class_name: str) -> _Frame:
        """Return a frame for a function, which sees this frame's variables as its globals."""
        return _Frame(
            self.module,
            self.strings.new_child(),
            self.constants.new_child(),
            self.aliases.new_child(),
            class_name,
        )


class Trace:
    """One simulated Python process. Run imports in it, and then read the public attributes.

    It looks for loads of `files`. It reads only the modules whose names `should_enter` accepts.
    """

    def __init__(
        self,
        modules: Modules,
        platform_values: KnownValues,
        files: Iterable[str],
        should_enter: Callable[[str], bool],
    ) -> None:
        # Each imported module. After `from a import b`, "a.b" is here even if it is no module.
        self.imports: dict[str, ReachByError] = {}
        # Each imported module that does not exist, with the module that imports it.
        self.absent: dict[str, tuple[Reach, Module]] = {}
        self.loads: dict[str, TracedLoad] = {}  # By the path of the native file.
        self.made_global: set[str] = set()  # The paths and modules loaded with RTLD_GLOBAL.
        self.is_cut_short = False  # A module was skipped, because the budget was spent.
        self._modules = modules
        self._platform_values = platform_values
        self._should_enter = should_enter
        self._paths_by_stem: dict[str, list[str]] = {}
        for path in files:
            self._paths_by_stem.setdefault(names.stem(path), []).append(path)
        self._frames: dict[str, _Frame] = {}  # By the name of the module.
        self._call_results: dict[object, _Strings] = {}
        self._imports_are_global = False  # `sys.setdlopenflags` has set RTLD_GLOBAL.
        self._budget = 0
        self._absent_count = 0  # How many imports so far have asked for a module that is absent.

    def run(self, name: str, budget: int, reach: Reach = Reach.CERTAIN) -> None:
        """Simulate the import of a module, and enter no more modules after `budget` source bytes.

        Nothing that this import runs counts as surer than `reach`.
        """
        self._budget = budget
        self._import(name, UNGUARDED.weakened_to(reach), None)

    def run_script(self, path: str, budget: int) -> None:
        """Simulate a script. It may lie outside the roots, so its relative imports lead nowhere."""
        self._budget = budget
        self._run_module(Module(f"<script {len(self._frames)}>.main", path, ()), UNGUARDED)

    def has_run(self, name: str) -> bool:
        """Tell whether the trace has entered a module."""
        return name in self._frames

    def run_functions(self, name: str) -> None:
        """Simulate a call of each function in a module, as the module's users may call any of them.

        This does nothing unless the trace has already run the module.
        """
        if frame := self._frames.get(name):
            for function in self._modules.parse(str(frame.module.file)).functions:
                self._call(f"{name}.{function}", _NO_STRINGS, UNGUARDED.weakened_to(Reach.LAZY))

    def _import(
        self, name: str, reach: ReachByError, importer: Module | None, *, is_module: bool = True
    ) -> None:
        """Record an import. Run the module if it is new, or is now reached more surely.

        `is_module` is False for the `b` of `from a import b`, which may be any attribute.
        """
        earlier = self.imports.get(name)
        self.imports[name] = reach.surest(earlier or reach)
        parent_name = name.rpartition(".")[0]
        module = self._modules.find(name)
        parent = self._modules.find(parent_name) if parent_name else None
        # A regular package can create submodules as it runs, but a namespace package cannot.
        is_in_namespace = parent is not None and (
            not parent.file or (is_module and self._modules.extends_path(parent))
        )
        if not module and (is_in_namespace or not parent_name):
            self._absent_count += 1
            if importer and (name not in self.absent or reach.absent < self.absent[name][0]):
                self.absent[name] = (reach.absent, importer)
        if parent_name:
            self._import(parent_name, reach, importer)
        if self._imports_are_global and not earlier:
            self.made_global.add(name)
        needs_run = self.imports[name] != earlier or name not in self._frames
        if module and module.file and needs_run and self._should_enter(name):
            if self._budget <= 0 and importer:  # What `run` itself asks for is always entered.
                self.is_cut_short = True
                return
            self._run_module(module, self.imports[name])

    def _run_module(self, module: Module, reach: ReachByError) -> None:
        assert module.file
        self._budget -= self._modules.source_size(module.file)
        constants: ChainMap[str, Any] = ChainMap(
            {"__name__": module.name, "__package__": module.package}, dict(self._platform_values)
        )
        frame = _Frame(module, ChainMap(), constants, ChainMap())
        self._frames[module.name] = frame
        with contextlib.suppress(RecursionError):
            self._run_block(self._modules.parse(module.file).body, frame, reach)

    def _run_block(
        self, body: Sequence[ast.stmt], frame: _Frame, reach: ReachByError
    ) -> bool | None:
        """Run statements, and tell whether they leave their function or loop.

        None means that they may. The other `_run_*` methods that return a value do the same.
        """
        leaves: bool | None = False
        for index, node in enumerate(body):
            if isinstance(node, ast.Try):
                # Code often catches an error, and raises its own in one of the next statements.
                may_raise_later = any(map(_has_raise, body[index + 1 : index + 4]))
                outcome = self._run_try(node, frame, reach, may_raise_later=may_raise_later)
            else:
                outcome = self._run_statement(node, frame, reach)
            if outcome:
                return True
            if outcome is None:
                leaves = None
                reach = reach.weakened_to(Reach.MAYBE)
            if reach.absent == Reach.GUARDED and self._imports_absent_module(node):
                reach = reach.weakened_to(Reach.GUARDED)  # The rest of the block is skipped.
        return leaves

    def _imports_absent_module(self, node: ast.stmt) -> bool:
        """Tell whether a statement imports from a top-level module that is not installed."""
        if isinstance(node, ast.Import):
            imported = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported = [node.module]
        else:
            return False
        for name in imported:
            top = name.partition(".")[0]
            if not (self._modules.find(top) or knowledge.is_standard_module(top)):
                return True
        return False

    def _run_statement(self, node: ast.stmt, frame: _Frame, reach: ReachByError) -> bool | None:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            self._run_import(node, frame, reach)
        elif isinstance(node, ast.If):
            self._evaluate(node.test, frame, reach)
            test = conditions.evaluate_condition(node.test, frame.constants)
            if test is not None:
                return self._run_block(node.body if test else node.orelse, frame, reach)
            return self._run_both_branches(node, frame, reach.weakened_to(Reach.MAYBE))
        elif isinstance(node, (ast.For, ast.While)):
            is_over_literal = False  # The body of a loop over a literal is sure to run.
            if isinstance(node, ast.For):
                self._assign(node.target, self._evaluate(node.iter, frame, reach), UNKNOWN, frame)
                is_over_literal = isinstance(node.iter, (ast.List, ast.Tuple))
            body_reach = reach if is_over_literal else reach.weakened_to(Reach.MAYBE)
            return False if self._run_block(node.body, frame, body_reach) is False else None
        elif isinstance(node, ast.With):
            for item in node.items:
                call = item.context_expr
                self._evaluate(call, frame, reach)
                if isinstance(call, ast.Call) and dotted_name(call.func).endswith("suppress"):
                    handlers = [ast.ExceptHandler(ast.Tuple(call.args), None, [])]
                    reach = reach_inside_try(
                        reach, handlers, frame.constants, may_raise_later=False
                    )
            return self._run_block(node.body, frame, reach)
        elif isinstance(node, ast.ClassDef):
            self._run_block(node.body, frame, reach)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
            strings = self._evaluate(node.value, frame, reach)
            constant = UNKNOWN
            if not isinstance(node, ast.AugAssign):
                constant = conditions.evaluate(node.value, frame.constants)
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                self._assign(target, strings, constant, frame)
        elif isinstance(node, ast.Expr):
            strings = self._evaluate(node.value, frame, reach)
            if isinstance(node.value, (ast.Yield, ast.YieldFrom)):
                frame.returned |= strings
        elif isinstance(node, ast.Return) and node.value:
            frame.returned |= self._evaluate(node.value, frame, reach)
        return isinstance(node, (ast.Return, ast.Continue, ast.Break))

    def _run_both_branches(self, node: ast.If, frame: _Frame, reach: ReachByError) -> bool | None:
        """Run both branches of an `if` whose condition is unknown.

        Later imports count as using RTLD_GLOBAL if either branch leaves that flag set.
        """
        global_before = self._imports_are_global
        global_after = False
        outcomes = set()
        for branch in (node.body, node.orelse):
            self._imports_are_global = global_before
            outcomes.add(self._run_block(branch, frame, reach))
            global_after |= self._imports_are_global
        self._imports_are_global = global_after
        return outcomes.pop() if len(outcomes) == 1 else None

    def _run_try(
        self, node: ast.Try, frame: _Frame, reach: ReachByError, *, may_raise_later: bool
    ) -> bool | None:
        body_reach = reach_inside_try(
            reach, node.handlers, frame.constants, may_raise_later=may_raise_later
        )
        absent_before = self._absent_count
        outcomes = {self._run_block(node.body, frame, body_reach)}
        # The `else` is sure to run if the handlers catch only absent modules, and none is absent.
        catches_no_failed_load = (
            body_reach.module == reach.module and body_reach.library == reach.library
        )
        is_else_sure = body_reach == reach or (
            catches_no_failed_load and self._absent_count == absent_before
        )
        for handler in node.handlers:
            outcomes.add(self._run_block(handler.body, frame, reach.weakened_to(Reach.GUARDED)))
        else_reach = reach if is_else_sure else reach.weakened_to(Reach.MAYBE)
        outcomes.add(self._run_block(node.orelse, frame, else_reach))
        self._run_block(node.finalbody, frame, reach)
        return False if outcomes == {False} else None

    def _run_import(
        self, node: ast.Import | ast.ImportFrom, frame: _Frame, reach: ReachByError
    ) -> None:
        """Import the modules of one statement, and bind its names in the frame."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, reach, frame.module)
                top = alias.name.partition(".")[0]
                frame.aliases[alias.asname or top] = alias.name if alias.asname else top
            return
        base = _absolute_name("." * node.level + (node.module or ""), frame.module)
        self._import(base, reach, frame.module)
        module = self._modules.find(base)
        source_frame = self._frames.get(base)
        for alias in node.names:
            if alias.name == "*":
                continue
            full_name = f"{base}.{alias.name}"
            local_name = alias.asname or alias.name
            if module and module.folders:
                self._import(full_name, reach, frame.module, is_module=False)
            frame.aliases[local_name] = full_name
            if source_frame:
                frame.strings[local_name] = source_frame.strings.get(alias.name, _NO_STRINGS)
                frame.constants[local_name] = source_frame.constants.get(alias.name, UNKNOWN)
            else:
                frame.strings[local_name] = _NO_STRINGS
                frame.constants[local_name] = self._platform_values.get(full_name, UNKNOWN)

    def _assign(self, target: ast.expr, strings: _Strings, constant: Any, frame: _Frame) -> None:
        """Add strings to what the variables in `target` may contain, and note their constant."""
        for node in ast.walk(target):
            if isinstance(node, ast.Attribute):
                # All attributes of one name count as one global variable of the module.
                earlier = frame.strings.get(node.attr, _NO_STRINGS)
                frame.strings.maps[-1][node.attr] = strings | earlier
            elif isinstance(node, ast.Name) and node.id != "self":
                frame.strings[node.id] = strings | frame.strings.get(node.id, _NO_STRINGS)
                # Both branches of an `if` may have been run. So a variable that gets a second,
                # different value is unknown from then on.
                is_sure = node is target and frame.constants.get(node.id, constant) == constant
                frame.constants[node.id] = constant if is_sure else UNKNOWN

    def _evaluate(self, node: ast.AST, frame: _Frame, reach: ReachByError) -> _Strings:
        """Run the calls in an expression, and return the strings that its value may contain."""
        if isinstance(node, ast.Call):
            return self._evaluate_call(node, frame, reach)
        if isinstance(node, (ast.Lambda, ast.expr_context)):
            return _NO_STRINGS
        if isinstance(node, (ast.IfExp, ast.BoolOp, ast.GeneratorExp, ast.ListComp)):
            reach = reach.weakened_to(Reach.MAYBE)
        strings: set[str] = set()
        if isinstance(node, (ast.Name, ast.Attribute)):
            name = dotted_name(node).rpartition(".")[2]
            if name == _RTLD_GLOBAL:
                strings.add(name)
            else:
                strings |= frame.strings.get(name, _NO_STRINGS)
        elif isinstance(node, (ast.Constant, ast.JoinedStr, ast.BinOp)) and self._paths_by_stem:
            glob = names.expression_to_glob(node)
            if names.match_files(glob, self._paths_by_stem):
                return frozenset([glob])
        for child in ast.iter_child_nodes(node):
            strings |= self._evaluate(child, frame, reach)
        return frozenset(strings)

    def _evaluate_call(self, node: ast.Call, frame: _Frame, reach: ReachByError) -> _Strings:
        """Enter the called function if its source was traced. Otherwise go by the function's name.

        An unknown function, such as `os.path.join`, is assumed to return its arguments.
        """
        operands = (node.func, *node.args, *(keyword.value for keyword in node.keywords))
        strings = _NO_STRINGS.union(*(self._evaluate(part, frame, reach) for part in operands))
        callee = dotted_name(node.func)
        first, dot, rest = callee.partition(".")
        local_name = frame.class_name if first in ("self", "cls") else first
        full_name = frame.aliases.get(first, f"{frame.module.name}.{local_name}") + dot + rest
        result = self._call(full_name, strings, reach)
        if result is not None:
            return result
        last = callee.rpartition(".")[2]
        if last in ("append", "extend", "insert", "add") and isinstance(node.func, ast.Attribute):
            self._assign(node.func.value, strings, UNKNOWN, frame)
        elif last == "setdlopenflags":
            self._imports_are_global = _RTLD_GLOBAL in strings and reach.module <= Reach.MAYBE
        elif last in _LOADS_MODULE:
            self._record_load(strings, reach.module)
            name = conditions.evaluate(node.args[0], frame.constants) if node.args else None
            if last in _IMPORTS_BY_NAME and isinstance(name, str) and len(node.args) < 3:
                self._import(_absolute_name(name, frame.module), reach, frame.module)
            return _NO_STRINGS
        elif _LOADS_LIBRARY.fullmatch(last):
            self._record_load(strings, reach.library)
            return _NO_STRINGS
        return strings

    def _call(self, full_name: str, arguments: _Strings, reach: ReachByError) -> _Strings | None:
        """Run a function, and return the strings that it returns.

        The result is None if no module that has run defines the function. Every parameter gets the
        strings of all the arguments.
        """
        # Split the name into a module and a function. Take the longest module name that has run.
        module = full_name
        function = ""
        while module and (module not in self._frames or not function):
            module, _, last = module.rpartition(".")
            function = f"{last}.{function}".rstrip(".")
        if not module:
            return None
        module_frame = self._frames[module]
        node = self._modules.parse(str(module_frame.module.file)).functions.get(function)
        key = (full_name, arguments, reach)
        if key in self._call_results:
            result = self._call_results[key]
            return result if node or result else None
        self._call_results[key] = _NO_STRINGS  # In case the function calls itself.
        if node is None:  # The module may have imported the function from another.
            original = module_frame.aliases.get(function)
            return self._call(original, arguments, reach) if original else None
        frame = module_frame.for_call(function.partition(".")[0])
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                defaults = self._evaluate(node.args, module_frame, reach.weakened_to(Reach.LAZY))
                frame.strings[parameter.arg] = arguments | defaults
                frame.constants[parameter.arg] = UNKNOWN
        self._run_block(node.body, frame, reach)
        self._call_results[key] = frozenset(frame.returned)
        return self._call_results[key]

    def _record_load(self, strings: _Strings, reach: Reach) -> None:
        """Record the load of each native file that one of the strings may name."""
        for text in strings - {_RTLD_GLOBAL}:
            paths = names.match_files(text, self._paths_by_stem)
            builds = tuple(paths) if "*" in names.stem(text) and len(paths) > 1 else ()
            load = TracedLoad(reach, builds)
            for path in paths:
                self.loads[path] = min(self.loads.get(path, load), load, key=TracedLoad.sort_key)
                if _RTLD_GLOBAL in strings and reach != Reach.LAZY:
                    self.made_global.add(path)


def _absolute_name(name: str, importer: Module) -> str:
    """Resolve a module name that may start with dots, as in a relative import."""
    level = len(name) - len(name.lstrip("."))
    base = importer.package.rsplit(".", level - 1)[0] if level else ""
    return f"{base}.{name[level:]}".strip(".")


def _has_raise(node: ast.stmt) -> bool:
    """Tell whether a statement is a `raise`, or an `if` with a `raise` directly in its body."""
    if isinstance(node, ast.If):
        return any(isinstance(statement, ast.Raise) for statement in node.body)
    return isinstance(node, ast.Raise)
