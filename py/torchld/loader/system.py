"""The one interface behind which glibc and Windows differ, as far as the model is concerned."""

from __future__ import annotations

from torchld.loader.search import Host, Search
from torchld.standins import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


class System(Record):
    name: str
    platform: str  # As `sys.platform` names it.
    markers: Mapping[str, str]  # The other environment markers that depend on the system.
    search: type[Search]
    is_library_name: Callable[[str], bool]
    file_name: Callable[[str], str]  # Of the library that the loader looks for under a bare name.
    library_path: str  # The variable that adds folders to a search.
    host: Callable[[str, str | None], Host]  # This machine, given that variable and an interpreter.
    conda_python: str  # Below the prefix.
    # What that variable must hold for every locked file, and the copies that are left out of it
    # because other users can write a folder.
    folders: Callable[[Search], tuple[list[str], dict[str, str]]]
    # For `Host.offered`, as a program that the launcher has started has it.
    offered: Callable[[Search], Mapping[str, str]]
