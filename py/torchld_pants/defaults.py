"""Lets `torch_pex_binary` take the `__defaults__` of `pex_binary`, below those of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pants.backend.python.target_types import PexBinary
from pants.engine.internals.defaults import BuildFileDefaultsParserState

from torchld_pants.target_types import TorchPexBinary


def inherit() -> None:
    """Pants looks defaults up by a target type's name, and has no public way to change that."""
    of_type = BuildFileDefaultsParserState.get

    def get(self: BuildFileDefaultsParserState, target_alias: str) -> Mapping[str, Any]:
        inherited = of_type(self, PexBinary.alias) if target_alias == TorchPexBinary.alias else {}
        return {**inherited, **of_type(self, target_alias)}

    BuildFileDefaultsParserState.get = get  # type: ignore[method-assign]
