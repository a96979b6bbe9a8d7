"""Parses a module alike on every Python that runs the checker, whichever it was written for.

It takes the grammar of the oldest. A statement in newer syntax is put into older words or left
out, and the rest of its module still counts.
"""

from __future__ import annotations

import ast
import contextlib
import io
import re
import tokenize
import warnings
from collections.abc import Iterator

_OLDEST = (3, 9)
_LAYOUT = (tokenize.INDENT, tokenize.DEDENT, tokenize.NL, tokenize.COMMENT, tokenize.ENDMARKER)
# The first line of a block, and an older one to the same effect.
_OLDER_HEADERS = (
    (r"((?:async )?def \w+).*", r"\1(*arguments):"),
    (r"(class \w+).*", r"\1:"),
    (r"except\b\s*\*?([\w\s.,()]+?)(?:\bas \w+)?:", r"except (\1):"),
    (r"except\b.*", "except ():"),
    (r"(?:async )?with\b.*", "if True:"),
    (r"elif\b.*", "elif unknown:"),
    (r".*", "if unknown:"),
)
# What must stand before a statement that starts with one of these words.
_CONTEXTS = dict.fromkeys(("elif", "else"), "if 0: pass\n")
_CONTEXTS |= dict.fromkeys(("except", "finally"), "try: pass\n")


def statements(text: str) -> list[ast.stmt]:
    if (body := _parsed(text)) is not None:
        return body
    lines = [indent + _in_older_words(line) for indent, line in _logical_lines(text)]
    # If even those make no module, the ones outside any block still do.
    outermost = (line for line in lines if _parsed(line))
    return _parsed("\n".join(lines)) or _parsed("\n".join(outermost)) or []


def _parsed(text: str) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text, feature_version=_OLDEST).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _logical_lines(text: str) -> Iterator[tuple[str, str]]:
    """Each with its indentation, up to the point where the text is no Python at all."""
    rows, tokens = io.StringIO(text.replace("\0", "")).readlines(), []
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(iter(rows).__next__):
            if token.type not in (*_LAYOUT, tokenize.NEWLINE):
                tokens.append(token)
            elif token.type == tokenize.NEWLINE and tokens:
                (first, start), (last, end) = tokens[0].start, tokens[-1].end
                line = "".join([*rows[first - 1 : last - 1], rows[last - 1][:end]])
                yield line[:start], line[start:]
                tokens = []


def _in_older_words(line: str) -> str:
    word, is_header = re.split(r"\W", line)[0], line.endswith(":")
    ending = " pass" * is_header + "\nfinally: pass" * (word == "try")
    if _parsed(_CONTEXTS.get(word, "") + line + ending):
        return line
    for pattern, older in _OLDER_HEADERS if is_header else ():
        if match := re.fullmatch(pattern, line, re.DOTALL):
            return match.expand(older)
    return "pass"
