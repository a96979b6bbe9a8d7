"""Where Windows looks for a DLL under Python 3.8 and later, and where the wheels have it."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld import disk
from torchld.binaries import pe
from torchld.loader.policy import Policy
from torchld.loader.roots import Roots, data_base, is_prefix
from torchld.loader.search import Chain, Host, Search, Step


class WindowsSearch(Search):
    read = staticmethod(pe.read)

    def __init__(self, roots: Roots, policy: Policy, host: Host) -> None:
        super().__init__(roots, policy, host)
        self._spellings: dict[str, dict[str, str]] = {}

    def path_in(self, folder: str, name: str) -> str:
        if folder not in self._spellings:
            self._spellings[folder] = {each.lower(): each for each in disk.listdir(folder)}
        return os.path.join(folder, self._spellings[folder].get(name, name))

    def steps(self, chain: Chain, name: str) -> Iterator[Step]:
        if name in self.policy.known_dlls:
            return
        host, header, first = self._host, self.header(chain[0]), chain[-1]
        # Delay imports and `LoadLibrary` take the old search: PATH, but no folder of a DLL.
        is_import = bool(header and name in header.needed)
        if is_import:
            yield Step(f"the folder of {os.path.basename(first)}", os.path.dirname(first))
        if host.interpreter:
            home = os.path.dirname(host.interpreter)
            yield Step("the folder of Python", home)
            if is_import and disk.isdir(os.path.join(home, "conda-meta")):
                yield Step("added by conda's Python", os.path.join(home, "Library", "bin"))
        if is_import and self._is_torchs(first):
            yield from (Step("added by torch", folder) for folder in self._added_by_torch())
        yield from (Step("System32", folder) for folder in host.system_folders(name))
        if not is_import or self._is_torchs(first):  # Torch tries again, the old way.
            yield from (Step("PATH", folder) for folder in host.library_path)

    def meant_folders(self, chain: Chain) -> Iterator[str]:
        yield from dict.fromkeys(map(os.path.dirname, reversed(chain)))

    def _anywhere(self, chain: Chain, name: str, thorough: bool) -> Iterator[str]:
        if place := self.roots.locate(chain[-1]):
            # Where delvewheel vendors DLLs. The folder is named for the project, not the package.
            vendored = [each for each in self._listdir(place.root) if each.endswith(".libs")]
            for folder in sorted(vendored, key=lambda each: each != f"{place.package}.libs"):
                yield self.path_in(os.path.join(place.root, folder), name)
        yield from filter(self.is_public, self.roots.bare_libraries.get(name, ()))
        yield from super()._anywhere(chain, name, thorough and not self._is_torchs(chain[-1]))

    def _nearby(self, chain: Chain) -> Iterator[str]:
        # Torch loads its DLLs unseen by the hook, so only the exposed folders can serve them.
        if not self._is_torchs(chain[-1]):
            yield from super()._nearby(chain)

    def _is_torchs(self, path: str) -> bool:
        return self.roots.relative(path).startswith("torch/")

    def _added_by_torch(self) -> Iterator[str]:
        yield from self.roots.merged("torch/lib")
        for base in dict.fromkeys(filter(None, map(data_base, self.roots.folders))):
            if is_prefix(base):
                yield os.path.join(base, "Library", "bin")
