"""Evaluates a requirement's environment marker. The user's process has no `packaging`."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# A check that knows only Python's series, such as 3.11, takes this for the patch release.
UNKNOWN_PATCH = "99"
_VERSIONS = ("python_version", "python_full_version", "implementation_version")
_ORDERS = {"<": [-1], "<=": [-1, 0], "==": [0], "!=": [-1, 1], ">=": [0, 1], ">": [1], "===": [0]}


def of_this_process() -> dict[str, str]:
    version = ".".join(map(str, sys.version_info[:3]))
    if sys.platform == "win32":
        system, machine = "Windows", os.environ.get("PROCESSOR_ARCHITECTURE", "")
    else:
        system, machine = os.uname().sysname, os.uname().machine
    return {
        "implementation_name": "cpython",
        "implementation_version": version,
        "os_name": os.name,
        "platform_machine": machine,
        "platform_python_implementation": "CPython",
        "platform_system": system,
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
        "sys_platform": sys.platform,
    }


def holds(marker: str, environment: Mapping[str, str]) -> bool:
    """A marker that cannot be evaluated promises nothing, so it does not hold."""
    tokens = _tokens(marker)[::-1]
    try:
        return _either(tokens, environment) and not tokens
    except (LookupError, ValueError, RecursionError):
        return False


def _tokens(text: str) -> list[str]:
    """A quoted text keeps its opening quote."""
    tokens = []
    while text := text.lstrip():
        if text[0] in "\"'":
            value, _, text = text[1:].partition(text[0])
            tokens.append(f'"{value}')
        else:
            rest = text.lstrip("<>=!~" if text[0] in "<>=!~" else "abcdefghijklmnopqrstuvwxyz_.")
            length = len(text) - len(rest) or 1
            tokens.append(text[:length].replace(".", "_"))
            text = text[length:]
    return tokens


def _either(tokens: list[str], environment: Mapping[str, str]) -> bool:
    """`tokens` is a stack. `and` binds more tightly than `or`."""
    groups = [_term(tokens, environment)]
    while tokens and tokens[-1] in ("and", "or"):
        word, value = tokens.pop(), _term(tokens, environment)
        groups[-1:] = [groups[-1] and value] if word == "and" else [groups[-1], value]
    return any(groups)


def _term(tokens: list[str], environment: Mapping[str, str]) -> bool:
    if (first := tokens.pop()) == "(":
        value = _either(tokens, environment)
        return tokens.pop() == ")" and value
    operator = tokens.pop()
    operator += tokens.pop() if operator == "not" else ""
    sides = (first, tokens.pop())
    left, right = (each[1:] if each[0] == '"' else environment[each] for each in sides)
    if operator in ("in", "notin"):
        return (left in right) == (operator == "in")
    if "extra" in sides:
        left, right = (each.lower().replace("_", "-").replace(".", "-") for each in (left, right))
    if any(each in _VERSIONS for each in sides):
        return _compare_versions(left, operator, right)
    return (left > right) - (left < right) in _ORDERS[operator]


def _compare_versions(left: str, operator: str, right: str) -> bool:
    one, other = ([int(n) for n in each.removesuffix(".*").split(".")] for each in (left, right))
    one += [0] * len(other)
    if operator == "~=":
        return one[: len(other) - 1] == other[:-1] and one >= other
    if right.endswith(".*"):
        del one[len(other) :]
    other += [0] * (len(one) - len(other))
    return (one > other) - (one < other) in _ORDERS[operator]
