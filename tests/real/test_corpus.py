"""The check against a real import, on every wheel of the corpus, whole and broken."""

import pytest

from harness import corpus
from harness.commands import errors

# These fail to import and get no error. docs/tested.md says why.
KNOWN_MISSES = {
    ("dpctl", "without numpy"),
    ("tensorstore", "without ml-dtypes"),
    *(("xgrammar", f"without {name}") for name in ("pyyaml", "safetensors", "tokenizers")),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("wheel", corpus.WHEELS)
def test_verdict(wheel, record_property):
    name, failures, wrong = corpus.project(wheel), {}, {}
    for case, roots in corpus.installs(wheel):
        failures[case], found = corpus.import_failure(name, roots), errors(*roots.values())
        outcome = corpus.outcome(case, failures[case], failures[corpus.AS_RESOLVED], found, roots)
        record_property("corpus", (corpus.half(wheel), outcome))
        if outcome in ("missed", "false alarm"):
            wrong[name, case] = failures[case] or found
    assert set(wrong) == {each for each in KNOWN_MISSES if each[0] == name}, wrong
