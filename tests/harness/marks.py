"""Marks that decide which tests CI runs."""

import pytest


def repeat(*values):
    """A case of a kind that other cases already cover, so that only `tests/run --all` runs it."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
