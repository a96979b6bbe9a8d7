"""Calls C functions through `_ctypes`, since the launcher must not import `ctypes` itself."""

from __future__ import annotations

import _ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_module: Any = _ctypes

# What `ctypes` loads libraries with, as it was before the hook.
OPENER = "dlopen" if hasattr(_module, "dlopen") else "LoadLibrary"
open_library = getattr(_module, OPENER)


def c_type(code: str) -> Any:
    """By its `ctypes` type code: i int, I unsigned, P pointer, z and Z narrow and wide string."""
    if code not in _types:
        _types[code] = type(code, (_module._SimpleCData,), {"_type_": code})
    return _types[code]


_types: dict[str, Any] = {}


def function(handle: int, name: str, signature: str, flags: str) -> Any:
    """`signature` has the type codes of the result and the arguments. `flags` is a FUNCFLAG."""
    result, *arguments = map(c_type, signature)
    bits = _module.FUNCFLAG_CDECL | getattr(_module, f"FUNCFLAG_{flags}")
    fields = {"_restype_": result, "_argtypes_": tuple(arguments), "_flags_": bits}
    return type(name, (_module.CFuncPtr,), fields)((name, type("Library", (), {"_handle": handle})))


def address(value: Any) -> int:
    return int(_module.addressof(value))
