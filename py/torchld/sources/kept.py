"""Which of Python's files a check reads, and so keeps of a wheel, an archive or an image."""

from __future__ import annotations

import re

# An editable project's finder is left out, since it names paths on the machine that it was made on.
_TEXTS = re.compile(
    r"/(?!__editable___)[^/]*\.pyx?$|\.(pth|start)$|\.(dist|egg)-info/[A-Z-]+$|/pyvenv\.cfg$"
    r"|/conda-meta/[^/]*\.json$|/crt/host_config\.h$"
    r"|/(PEX-INFO|\.layout\.json|_repo_mapping)$"
)


def is_text(path: str) -> bool:
    """`path` has forward slashes, and starts with one."""
    return _TEXTS.search(path) is not None
