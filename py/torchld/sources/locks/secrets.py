"""Keeps a lock's credentials out of every message and report."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from urllib.parse import quote, unquote

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_USER = re.compile(r"(?<=://)[^\s/]*@")
_QUERY = re.compile(r"""\?[^\s=]+=[^\s'"]*[^\s'":,)]""")
_WITH_A_VARIABLE = re.compile(r"((\w+|\$\{\w+\}):)?\$\{\w+\}@|\?\w+=\$\{\w+\}")
_SHORTEST_PART = 8  # A shorter part of a URL, such as `simple`, is no token.


class Secrets:
    """Fills in a lock's variables, and remembers their values so that it can hide them."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}  # By each form in which a value may be printed.

    def expanded(self, line: str) -> str:
        whole = _VARIABLE.sub(lambda name: os.environ.get(name[1], name[0]), line)
        for name in _VARIABLE.findall(line) if "://" in whole else ():
            value = os.environ.get(name, "")
            parts = [x for x in re.split(r"[/:@?&=#;\s]", value) if len(x) >= _SHORTEST_PART]
            for text in filter(None, (value, *parts)):
                forms = (text, quote(text, safe=""), unquote(text), repr(text)[1:-1])
                self._variables.update(dict.fromkeys(forms, name))
        return whole

    def hidden(self, text: str) -> str:
        """With variables by their names again, and no URL's user, password or query."""
        if values := sorted(self._variables, key=len, reverse=True):
            pattern = "|".join(map(re.escape, values))
            text = re.sub(pattern, lambda value: f"${{{self._variables[value[0]]}}}", text)
        return _QUERY.sub(_unless_variable("?****"), _USER.sub(_unless_variable(""), text))


def _unless_variable(replacement: str) -> Callable[[re.Match[str]], str]:
    """A part of a URL may stay if its one secret is a variable."""
    return lambda part: part[0] if _WITH_A_VARIABLE.fullmatch(part[0]) else replacement
