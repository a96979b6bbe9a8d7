"""Works out the value of an `if` on the target, where it depends only on the platform.

No environment variable is taken to be set.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torchld.formats.platforms import numbers

Known = Mapping[str, Any]  # Values, by the text of their expressions.
UNKNOWN: Any = type("Unknown", (), {})()

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_TEXT_METHODS = ("startswith", "endswith", "lower", "upper", "strip")


def on_target(markers: Mapping[str, str]) -> Known:
    version = numbers(markers["python_full_version"])
    return {
        "os.environ": {},
        "os.name": markers["os_name"],
        "platform.machine()": markers["platform_machine"],
        "platform.python_implementation()": "CPython",
        "platform.system()": markers["platform_system"],
        "sys.implementation.name": "cpython",
        "sys.platform": markers["sys_platform"],
        "sys.version_info": version,
        "sys.version_info.major": version[0],
        "sys.version_info.minor": version[1],
        "TYPE_CHECKING": False,
        "environ": {},
        "version_info": version,
    }


def dotted(node: ast.AST) -> str:
    """`a.b.c`, if the expression is no more than that. Otherwise it starts with a dot."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def truth(node: ast.expr, known: Known) -> bool | None:
    result = value(node, known)
    return None if result is UNKNOWN else bool(result)


def value(node: ast.expr, known: Known) -> Any:
    try:
        return _value(node, known)
    except (TypeError, ValueError, LookupError):
        return UNKNOWN


def _sure(node: ast.expr, known: Known) -> Any:
    if (result := _value(node, known)) is UNKNOWN:
        raise LookupError
    return result


def _value(node: ast.expr, known: Known) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, (ast.Name, ast.Attribute)):
        name = dotted(node).lstrip("_") if isinstance(node, ast.Attribute) else node.id
        return False if name.endswith("TYPE_CHECKING") else known[name]
    if isinstance(node, ast.Tuple):  # Not a list, since it may be changed.
        return tuple(_sure(each, known) for each in node.elts)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return not _sure(node.operand, known)
    if isinstance(node, ast.BoolOp):
        decisive, values = isinstance(node.op, ast.Or), [value(x, known) for x in node.values]
        results = [each for each in values if each is not UNKNOWN and bool(each) == decisive]
        return results[0] if results else UNKNOWN if UNKNOWN in values else values[-1]
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        left, right = _sure(node.left, known), node.comparators[0]
        if isinstance(left, str) and left.startswith("No module named"):
            return known["module is absent"] == isinstance(node.ops[0], ast.In)
        if isinstance(right, (ast.List, ast.Set)):
            right = ast.Tuple(right.elts)
        return _COMPARISONS[type(node.ops[0])](left, _sure(right, known))
    if isinstance(node, ast.Subscript):
        if isinstance(part := node.slice, ast.Slice):
            bounds = (each and _sure(each, known) for each in (part.lower, part.upper))
            return _sure(node.value, known)[slice(*bounds)]
        return _sure(node.value, known)[_sure(part, known)]
    return _call(node, known) if isinstance(node, ast.Call) else UNKNOWN


def _call(node: ast.Call, known: Known) -> Any:
    name = dotted(node.func).lstrip("_")
    if name.endswith(("getenv", "environ.get")):
        defaults = [*node.args[1:], *(each.value for each in node.keywords)]
        return _sure(defaults[0], known) if defaults else None
    if name in ("bool", "int") and len(node.args) == 1:
        return {"bool": bool, "int": int}[name](_sure(node.args[0], known))
    if isinstance(node.func, ast.Attribute) and node.func.attr in _TEXT_METHODS:
        arguments = (_sure(each, known) for each in (node.func.value, *node.args))
        return getattr(str, node.func.attr)(*arguments)
    return known[f"{name}()"]
