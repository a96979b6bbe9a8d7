"""Adds to the loader's error what it leaves out: who needs the library, and the cause."""

from __future__ import annotations

from torchld.launcher import children
from torchld.loader.policy import Patterns
from torchld.loader.search import Link, Search


def amend(error: Exception, search: Search, link: Link, failure: str | None, check: str) -> None:
    """`failure` is the error of the library's own preload, and `check` the command to name."""
    needer = search.roots.relative(link.needer)
    text = (
        f"{error}\ntorchld: {link.name}, needed by {needer}, {_cause(search, link, failure, check)}"
    )
    error.args = (text, *error.args[1:])
    if isinstance(error, ImportError):
        error.msg = text


def _cause(search: Search, link: Link, failure: str | None, check: str) -> str:
    """The check passes if the lock is whole, so it is named only for a fault of the lock's."""
    advice = f"Run `{check}` for the cause and the fix."
    if link.locked_path:
        return f"could not be preloaded ({failure or 'it needs strategy env'}). {advice}"
    if link.distrusted:
        return f"was not loaded because other users can write {link.distrusted[1]}. {advice}"
    if link.name in search.policy.driver:
        return (
            "comes with the NVIDIA driver, and this host does not have it. Install the driver, or"
            " start the container with access to the GPUs."
        )
    if link.name in search.policy.host or link.name in Patterns(
        children.settings()["host_libraries"]
    ):
        return "must come from the host, and this host does not have it. Install it there."
    return f"is in none of the locked wheels. {advice}"
