"""The check against a real import, on every project of the corpus, whole and broken."""

import pytest

from harness import corpus, corpus_fixes, corpus_run, corpus_verdicts
from harness.corpus_cases import SLIM, UNLISTED

# The false greens that docs/tested.md lists.
_KNOWN = dict.fromkeys(("python-gdcm", "rtree", "spglib", "unicorn"), UNLISTED)
_KNOWN["pygit2"] = SLIM


@pytest.mark.exhaustive
@pytest.mark.parametrize("wheel", corpus.WHEELS)
def test_verdict(wheel, tmp_path, record_property):
    """Both modes agree with the import, and a lock, its wheels and its venv get one verdict."""
    rows = list(corpus_verdicts.rows(wheel, tmp_path))
    for row in rows:
        record_property("corpus", corpus_run.label(row))
    wrong = list(filter(corpus_verdicts.is_wrong, rows))
    if wheel in _KNOWN:
        found = [(row["case"].partition(":")[0], row["outcome"]) for row in wrong]
        assert found == [(_KNOWN[wheel], corpus_verdicts.FALSE_GREEN)]
        pytest.xfail(f"a false green {_KNOWN[wheel]}")
    assert not wrong


@pytest.mark.exhaustive
@pytest.mark.parametrize("wheel", corpus.WHEELS)
def test_fix(wheel, tmp_path, record_property):
    outcomes = list(corpus_fixes.fixes(wheel, tmp_path))
    for _, outcome, _ in outcomes:
        record_property("corpus", f"fix | {outcome}")
    assert not [each for each in outcomes if each[1] == corpus_fixes.STILL_FAILS]
