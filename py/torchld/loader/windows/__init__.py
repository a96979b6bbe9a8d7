"""How Windows finds DLLs."""

from torchld.binaries import pe
from torchld.binaries.names import is_dll_name
from torchld.loader.system import System
from torchld.loader.windows import dll_folders, host
from torchld.loader.windows.search import WindowsSearch

SYSTEM = System(
    name="Windows",
    platform="win32",
    markers={"os_name": "nt", "platform_system": "Windows"},
    search=WindowsSearch,
    is_library_name=is_dll_name,
    file_name=pe.library_name,
    library_path="PATH",
    host=host.this_machine,
    conda_python="python.exe",
    folders=lambda search: (dll_folders.of_wheels(search), {}),
    offered=lambda search: {},  # Added folders have no order, so plans do not count on them.
)
