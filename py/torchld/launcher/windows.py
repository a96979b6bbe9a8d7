"""Talks to the loader of this process."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_uint32, c_void_p, c_wchar_p

assert sys.platform == "win32"

_OWN_FOLDER_AND_DEFAULTS = 0x1100  # The search that Python asks for when it imports a module.
_LONGEST_PATH = 32768

# By its handle, since loading it by name would come back through the hook.
_kernel32 = ctypes.WinDLL("kernel32", handle=ctypes.windll.kernel32._handle, use_last_error=True)
_load, _handle_of = _kernel32.LoadLibraryExW, _kernel32.GetModuleHandleW
_path_of, _list_modules = _kernel32.GetModuleFileNameW, _kernel32.K32EnumProcessModules
_load.argtypes, _load.restype = (c_wchar_p, c_void_p, c_uint32), c_void_p
_handle_of.argtypes, _handle_of.restype = (c_wchar_p,), c_void_p
_path_of.argtypes = (c_void_p, c_wchar_p, c_uint32)
_list_modules.argtypes = (c_void_p, c_void_p, c_uint32, c_void_p)


def preload(path: str) -> str | None:
    """Load a DLL for good, and return the error if that fails."""
    if _load(path, None, _OWN_FOLDER_AND_DEFAULTS):
        return None
    return str(ctypes.WinError(ctypes.get_last_error()))


def loaded(name: str) -> str | None:
    """The path of the DLL that already answers to this name."""
    handle = _handle_of(name)
    return _path(handle) if handle else None


def mapped_libraries() -> list[str]:
    this_process, size = -1, c_uint32()
    _list_modules(this_process, None, 0, ctypes.byref(size))
    handles = (c_void_p * (size.value // ctypes.sizeof(c_void_p) + 64))()
    _list_modules(this_process, handles, ctypes.sizeof(handles), ctypes.byref(size))
    paths = (_path(handle) for handle in handles if handle)
    return sorted(path for path in paths if not path.lower().endswith(".exe"))


def _path(handle: int) -> str:
    buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
    _path_of(handle, buffer, _LONGEST_PATH)
    return buffer.value
