"""The codes that a finding can have. `docs/findings.md` explains each."""

from __future__ import annotations

from torchld.runtime.model import policy

_CODES = """
    badly-packed cannot-install cannot-preload cannot-start container-toolkit damaged-library
    damaged-metadata driver-too-new driver-too-old duplicate-distribution duplicate-library
    executable-stack host-library host-too-old import-order live-crash live-failure live-mismatch
    live-timeout missing-library missing-module missing-symbol no-gpu-code no-variant-loads
    not-checked numpy-abi
    overwritten-file path-too-long python-abi repaired split-package unmet-requirement
    unreadable-folder unusable-toolkit unused-setting unused-waiver wrong-architecture
    wrong-interpreter
"""


def known() -> list[str]:
    return _CODES.split() + [f"{each.package}-mismatch" for each in policy.default().frameworks]
