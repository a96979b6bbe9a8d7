"""Defines `Binding`, the one interface behind which glibc and Windows differ in a check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from torchld.graph.scopes import Scope
from torchld.runtime.model.links import Link

INTERPRETER = "Python"  # The value of `UnresolvedSymbol.library` for a symbol of Python's C API.


class UnresolvedSymbol(NamedTuple):
    """A symbol that a file needs, and that nothing in its scope was seen to define."""

    name: bytes
    library: str | None  # The file that should define the symbol, if one can be named.
    is_framework_symbol: bool = False  # The name shows that the scope's framework should define it.
    is_delayed: bool = False  # The symbol is looked up only at the first call.
    is_guess: bool = False  # `library` was guessed by elimination.
    is_unchecked: bool = False  # A library that could not be read may define the symbol.
    is_assumed: bool = False  # A file that the package may load with RTLD_GLOBAL defines it.


class LoadOrderConflict(NamedTuple):
    """Two files, of which the first breaks the second if it is loaded earlier."""

    kind: str  # The key of the fault in the table of findings.
    first: str
    second: str
    library: str  # The library name that both files use, if that is the cause.
    symbols: tuple[str, ...] = ()  # The symbols that go missing, or bind to the wrong file.
    facts: Mapping[str, object] = {}  # Further values for the finding's sentence.


class Binding(Protocol):
    """Answers questions about symbols, by the rules of one system's loader."""

    def is_extension(self, path: str) -> bool:
        """Tell whether a file is a Python extension module."""

    def defines(self, path: str, symbol: str) -> bool:
        """Tell whether a file exports a symbol."""

    def opens_libraries(self, path: str) -> bool:
        """Tell whether a file calls a function that loads a library by name, such as `dlopen`."""

    def imports_modules(self, path: str) -> bool:
        """Tell whether a file calls `PyImport_ImportModule`, as code that uses NumPy's API does."""

    def driver_functions(self, path: str) -> list[str]:
        """Return the functions of NVIDIA's driver that a file links."""

    def find_load_order_conflicts(self, scopes: Sequence[Scope]) -> Iterator[LoadOrderConflict]:
        """Yield the conflicts that arise only if one distribution is imported before another."""

    def symbol_table_error(self, path: str) -> str | None:
        """Return why a file's symbol tables cannot be read, or None if they can."""

    def unresolved(self, scope: Scope, path: str) -> Iterator[UnresolvedSymbol]:
        """Yield the symbols that a file needs, and will not get in its scope."""

    def other_cxx_abi(self, scope: Scope, names: Sequence[bytes]) -> int | None:
        """Detect that a file was built with another C++ ABI than the scope's framework.

        `names` are the symbols that the file lacks. If they show such a mismatch, return the
        framework's value of `_GLIBCXX_USE_CXX11_ABI`. Otherwise return None.
        """

    def duplicates_conflict(self, path: str, other: str) -> bool:
        """Tell whether it matters that two wheels each have a file of the same name."""

    def needs_launcher(self, link: Link) -> bool:
        """Tell whether it takes the launcher to serve a link that the loader alone would miss.

        If not, the package is assumed to make the library available by itself.
        """

    def advice_on_host_copy(self, link: Link) -> str:
        """Return a sentence on why a copy of a missing library on PATH does not help, or ""."""

    def minimum_host(self, scopes: Sequence[Scope]) -> dict[str, str]:
        """Return the oldest system libraries that the files accept, as in {"glibc": "2.28"}."""
