"""What becomes of a failed import or load, given the `try` statements around it."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torchld.graph.imports.conditions import Known, dotted, truth


class Reach(IntEnum):
    """How a statement is reached, from the surest way to the least sure."""

    CERTAIN = 0  # The import runs it, and fails if it fails.
    MAYBE = 1
    LAZY = 2  # A function runs it, which the import does not call.
    GUARDED = 3


class Context(NamedTuple):
    """The reach for each way of failing."""

    absent: Reach  # A module is not there.
    module: Reach  # An extension module does not load.
    library: Reach  # `ctypes`, or the like, does not load a file.

    def then(self, reach: Reach) -> Context:
        return Context(*(max(each, reach) for each in self))

    def best(self, other: Context) -> Context:
        return Context(*map(min, self, other))


UNGUARDED = Context(Reach.CERTAIN, Reach.CERTAIN, Reach.CERTAIN)
_RAISED = (ModuleNotFoundError, ImportError, OSError)  # In the order of a context's fields.


def inside(
    context: Context, handlers: Sequence[ast.ExceptHandler], known: Known, *, may_give_up: bool
) -> Context:
    """For the body of a `try`. If it `may_give_up`, later code can raise on its behalf."""
    reaches = []
    for raised, outer in zip(_RAISED, context):
        reach = Reach.CERTAIN
        for handler in handlers:
            catches = _catches(handler.type, raised)
            if catches is not False:
                absent = raised is ModuleNotFoundError
                raises = _raises(handler.body, {**known, "module is absent": absent})
                is_sure = catches and raises is False and not may_give_up
                reach = max(reach, Reach.GUARDED if is_sure else Reach(not raises))
            if catches:
                break
        reaches.append(max(outer, reach))
    return Context(*reaches)


def _catches(types: ast.expr | None, raised: type[Exception]) -> bool | None:
    if types is None:
        return True
    answers = []
    for node in types.elts if isinstance(types, ast.Tuple) else [types]:
        caught = vars(builtins).get(dotted(node))
        if isinstance(caught, type) and issubclass(raised, caught):
            return True
        # Loaders often turn the error into one of these, or into a class of their own.
        answers.append(caught in (None, ImportError, OSError, RuntimeError))
    return None if any(answers) else False


def _raises(body: Sequence[ast.stmt], known: Known) -> bool | None:
    result: bool | None = False
    for node in body:
        if isinstance(node, ast.Raise):
            return True
        if isinstance(node, (ast.Return, ast.Continue, ast.Break)):
            break
        if isinstance(node, ast.If):
            test = truth(node.test, known)
            branches = [node.body] * (test is not False) + [node.orelse] * (test is not True)
            outcomes = {_raises(branch, known) for branch in branches}
            if outcomes == {True}:
                return True
            result = result if outcomes == {False} else None
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            name = dotted(node.value.func)
            if name in ("sys.exit", "exit"):
                return True
            if "raise" in name.lower():
                result = None  # A function's name is no proof of what it does.
    return result
