"""The check against a real import, on every wheel of the corpus, whole and broken."""

import pytest

from harness import corpus


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("part", "wheel"), [(part, each) for part, wheels in corpus.LISTS.items() for each in wheels]
)
def test_verdict(part, wheel, tmp_path, record_property):
    wrong = {}
    for case, outcome, evidence in corpus.outcomes(wheel, tmp_path):
        record_property("corpus", (part, outcome))
        if outcome in ("missed", "false alarm"):
            wrong[case] = evidence
    assert not wrong
