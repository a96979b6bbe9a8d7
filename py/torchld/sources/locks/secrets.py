"""Keeps credentials out of messages, reports and caches.

A token can stand anywhere in a URL: in the login, the path, the query or the fragment. So a
message shows only the parts that are known to be safe, which are the scheme, the host and the name
of a package's file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A URL, or a login and a host that lack the scheme. A password may have spaces in it.
_URL = re.compile(r"(?:[A-Za-z][\w+.-]*://(?:[^\s/@]*:[^\n/@]*@)?|(?<!\S)[^\s:@]+:[^\s@/]+@)\S*")
_HOST = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?")
_FILE_NAME = re.compile(r"[\w.+!%-]+\.(whl|tar\.gz|zip|txt)")
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%=+.-]{12,}")
_PUNCTUATION = "`'\")>,.:;"
_HIDDEN = "****"


def hidden(text: str) -> str:
    """Return the text with each URL reduced to its scheme, its host and its file name."""
    return _URL.sub(lambda match: _safe_form(match[0]), text)


def _safe_form(word: str) -> str:
    url = word.rstrip(_PUNCTUATION)
    scheme, _, rest = url.partition("://")
    if scheme == "file":
        return word
    authority = re.split(r"[/?#\\]", rest, maxsplit=1)[0]
    after = rest[len(authority) :]
    host = _HOST.fullmatch(authority.rpartition("@")[2])
    # If an `@` comes later, what looks like a host may be the start of an unescaped login.
    if not host or ("@" in after and (host[2] or "." not in host[1])):
        return (f"{scheme}://" if rest else "") + _HIDDEN + word[len(url) :]
    folder, _, name = re.split(r"[?#]", after, maxsplit=1)[0].rpartition("/")
    if _FILE_NAME.fullmatch(name):
        path = f"/{_HIDDEN}/{name}" if folder else f"/{name}"
    else:
        path = f"/{_HIDDEN}" if after.strip("/") else after
    return f"{scheme}://{host[0]}{path}{word[len(url) :]}"


def expand_variables(line: str) -> str:
    """Replace each `${NAME}` by the variable's value, as pip does."""
    return _VARIABLE.sub(lambda name: os.environ.get(name[1], name[0]), line)


def with_variables(line: str, lock_text: str) -> str:
    """Undo `expand_variables`, for the variables that a lock names."""
    for name in set(_VARIABLE.findall(lock_text)):
        if value := os.environ.get(name):
            line = line.replace(value, f"${{{name}}}")
    return line


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def without_password(line: str) -> str:
    """Remove the login and the query from a line's URLs, unless a variable stands for them."""
    line = re.sub(r"(?<=://)[^\s/]*@", lambda x: x[0] if x[0].endswith("}@") else "", line)
    return re.sub(r"(://\S*?)(\?[^\s#;]*)", lambda x: x[0] if "${" in x[2] else x[1], line)


def may_be_cached(indexes: Iterable[str], files: Iterable[str], lock_text: str) -> bool:
    """Tell whether uv's cache may keep these URLs. It records each one whole, but for its login.

    `files` are the URLs of wheels, whose paths often hold a harmless hash.
    """
    values = [os.environ.get(name, "") for name in set(_VARIABLE.findall(lock_text))]
    for url, is_index in (*((x, True) for x in indexes), *((x, False) for x in files)):
        if not url.lower().startswith(("http://", "https://")):
            continue
        path = without_login(url).partition("://")[2].partition("/")[2]
        if "?" in path or any(value and value in path for value in values):
            return False
        if is_index and any(map(_TOKEN.fullmatch, path.split("/"))):
            return False
    return True
