"""The rules as a stranger would use them, with no wheel to download."""

import os

import torchld

assert "torchld" in os.environ["PYTHONPATH"], "the launcher did not start"
assert any(library.distribution == "host" for library in torchld.loaded())
