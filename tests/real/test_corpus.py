"""The check against a real import, on every wheel of the corpus, whole and broken."""

import pytest

from harness import corpus

# These fail to import and get no error. docs/tested.md says why.
KNOWN_MISSES = {
    **{
        x: {"without numpy"}
        for x in ("dartpy", "dpctl", "openexr", "praat-parselmouth", "pymeshlab")
    },
    "btrees": {"without persistent"},
    "libigl": {"without scipy"},
    "pyemd": {"without pot"},
    "tensorstore": {"without ml-dtypes"},
    "thinc": {"with an older blis"},
    "xgrammar": {"without pyyaml", "without safetensors", "without tokenizers"},
    "xmlsec": {"without lxml"},
}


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
    assert set(wrong) == KNOWN_MISSES.get(wheel, set()), wrong
