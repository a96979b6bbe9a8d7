"""The launcher's stand-ins behave as the standard library does."""

import fnmatch
import json
import random

import pytest

from harness.tools import REPOSITORY
from torchld import standins


def test_globs():
    chance, outcomes = random.Random(0), set()
    pieces = [*"ab1.*?[]!", "[ab]", "[!a]", "[0-9]", "[]a]", "[a-]"]
    for _ in range(20000):
        glob = "".join(chance.choices(pieces, k=chance.randint(0, 4)))
        text = "".join(chance.choices("ab1.]-[", k=chance.randint(0, 3)))
        outcomes.add(expected := fnmatch.fnmatchcase(text, glob) or text == glob)
        assert standins.matches(text, glob) == expected, (text, glob)
    assert outcomes == {True, False}


def test_json():
    texts = [path.read_text() for path in REPOSITORY.glob("py/torchld/loader/policy/*.json")]
    for text in (*texts, json.dumps([{"é\n": [1, 2.5, None, True]}])):
        assert standins.parse_json(text) == json.loads(text)


def test_records_are_frozen_values():
    class Pair(standins.Record):
        first: int
        second: int = 2

    assert Pair(1) == Pair(second=2, first=1) == Pair(1, 3)._replace(second=2) == (1, 2)
    with pytest.raises(AttributeError):
        Pair(1).first = 0
