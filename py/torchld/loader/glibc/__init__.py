"""How glibc finds libraries."""

from torchld.binaries.names import is_so_name
from torchld.loader.glibc import host, library_path, offered
from torchld.loader.glibc.search import GlibcSearch
from torchld.loader.system import System

SYSTEM = System(
    name="Linux",
    platform="linux",
    markers={"os_name": "posix", "platform_system": "Linux"},
    search=GlibcSearch,
    is_library_name=is_so_name,
    file_name=str,
    library_path="LD_LIBRARY_PATH",
    host=host.this_machine,
    conda_python="bin/python",
    folders=library_path.for_everything,
    offered=offered.on_paper,
)
