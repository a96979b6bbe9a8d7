"""Keeps credentials out of messages, reports and caches.

A token can be anywhere in a URL: in the login, the path, the query or the fragment. So a message
shows only the parts that are known to be safe, which are the scheme, the host and the name of a
package's file. The "login" of a URL is its `user:password@` part.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A URL, or a login and a host that lack the scheme. A password may have spaces in it.
_URL = re.compile(r"(?:[A-Za-z][\w+.-]*://(?:[^\s/@]*:[^\n/@]*@)?|(?<!\S)[^\s:@]+:[^\s@/]+@)\S*")
# An IPv6 address or a host name, and then an optional port.
_HOST = re.compile(r"(?P<name>\[[0-9a-fA-F:]+\]|[\w.-]+)(?P<port>:\d{1,5})?")
_FILE_NAME = re.compile(r"[\w.+!%-]+\.(whl|tar\.gz|zip|txt)")
# What a token looks like: 12 or more characters, with both a digit and a letter.
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%=+.-]{12,}")
# One word of a repository's name, such as `remote`, `PyPI`, `cu128`, `01` or the date `20250131`.
_NAME_WORD = re.compile(r"PyPI|[A-Za-z][a-z]{0,11}\d{0,4}|\d{1,4}|20\d{6}")
# Words that say what a repository holds or how it is used.
_REPOSITORY_WORD = re.compile(
    r"(pypi|python|py|pip|wheels?|whl|packages?|repo|index|feed"
    r"|remote|local|virtual|proxy|mirror|cache|hosted|group|internal|public|private"
    r"|releases?|snapshots?|nightly|stable|dev|test|staging|prod"
    r"|cpu|gpu|cuda|cu|rocm)\d*",
    re.IGNORECASE,
)
_PUNCTUATION = "`'\")>,.:;"  # What may follow a URL in a sentence.
_REDACTED = "****"


def redact(text: str) -> str:
    """Return the text with each URL reduced to its scheme, its host and its file name.

    For example, `https://me:pw@example.com/a/b/c.whl?t=1` becomes `https://example.com/****/c.whl`.
    A `file:` URL is left as it is.
    """
    return _URL.sub(lambda match: _redact_url(match[0]), text)


def _redact_url(word: str) -> str:
    """Redact one URL, and keep the punctuation that follows it."""
    url = word.rstrip(_PUNCTUATION)
    punctuation = word[len(url) :]
    scheme, _, rest = url.partition("://")
    if scheme == "file":
        return word
    authority = re.split(r"[/?#\\]", rest, maxsplit=1)[0]
    after_host = rest[len(authority) :]
    host = _HOST.fullmatch(authority.rpartition("@")[2])
    # If an `@` comes later, what looks like a host may be the start of an unescaped login.
    if not host or ("@" in after_host and (host["port"] or "." not in host["name"])):
        prefix = f"{scheme}://" if rest else ""
        return f"{prefix}{_REDACTED}{punctuation}"
    folder, _, name = re.split(r"[?#]", after_host, maxsplit=1)[0].rpartition("/")
    if _FILE_NAME.fullmatch(name):
        path = f"/{_REDACTED}/{name}" if folder else f"/{name}"
    else:
        path = f"/{_REDACTED}" if after_host.strip("/") else after_host
    return f"{scheme}://{host[0]}{path}{punctuation}"


def expand_variables(line: str) -> str:
    """Replace each `${NAME}` by that environment variable's value if it is set, as pip does."""
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), line)


def restore_variables(line: str, lock_text: str) -> str:
    """Undo `expand_variables`, for the variables that the lock's text mentions."""
    for name in set(_VARIABLE.findall(lock_text)):
        if value := os.environ.get(name):
            line = line.replace(value, f"${{{name}}}")
    return line


def strip_login(url: str) -> str:
    """Return a URL without its `user:password@` part."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def strip_credentials(line: str) -> str:
    """Remove the login and the query from each URL in a line.

    A login that ends in a `${NAME}` is kept, and so is a query that has one, because the secret is
    then in the variable.
    """

    def replace_login(login: re.Match[str]) -> str:
        return login[0] if login[0].endswith("}@") else ""

    def replace_query(url: re.Match[str]) -> str:
        return url[0] if "${" in url["query"] else url["start"]

    line = re.sub(r"(?<=://)[^\s/]*@", replace_login, line)
    return re.sub(r"(?P<start>://\S*?)(?P<query>\?[^\s#;]*)", replace_query, line)


def may_be_cached(index_urls: Iterable[str], file_urls: Iterable[str], lock_text: str) -> bool:
    """Tell whether these URLs are safe to store in uv's cache.

    The cache records all of a URL except its login. So a URL is unsafe if it has a query, or if
    its path has the value of a variable that the lock mentions. An index's URL is also unsafe if a
    part of its path looks like a token. A wheel's URL is spared that test, because its path often
    has a harmless hash.
    """
    values = [os.environ.get(name, "") for name in set(_VARIABLE.findall(lock_text))]
    for urls, is_index in ((index_urls, True), (file_urls, False)):
        for url in urls:
            if not url.lower().startswith(("http://", "https://")):
                continue
            path = strip_login(url).partition("://")[2].partition("/")[2]
            if "?" in path or any(value and value in path for value in values):
                return False
            if is_index and any(map(_may_be_token, path.split("/"))):
                return False
    return True


def _may_be_token(segment: str) -> bool:
    """Tell whether a segment of a URL's path looks like a token, and not like a repository's name.

    A name such as `pypi-remote-01` has only plain words and short numbers. It must also have a word
    that is usual for repositories, because a key such as `abcd-1234-efgh` has the same shape.
    """
    words = re.split(r"[-_.]", segment)
    is_name = all(map(_NAME_WORD.fullmatch, words)) and any(map(_REPOSITORY_WORD.fullmatch, words))
    return _TOKEN.fullmatch(segment) is not None and not is_name
