"""Says how to get a library onto a host that was read and does not have it."""

from __future__ import annotations

from torchld.rules.fixes import Advice
from torchld.sources.distributions import Distribution
from torchld.targets import known_hosts
from torchld.targets.real_hosts import RealHost


def cause(host: RealHost, library: str, needer: Distribution | None) -> tuple[str, Advice]:
    """The end of a sentence, and the fix."""
    if found := host.unsearched_folder(library):
        folder, is_configured = found
        text = f"{host.noun} has it only in {folder}, "
        if is_configured:
            fix = f"Run `ldconfig` in {host.noun}, after the library is installed."
            return text + "and its ld.so.cache does not list it.", Advice(fix)
        fix = f"Add {folder} to LD_LIBRARY_PATH, or to ld.so.conf and run `ldconfig`."
        return text + "where the loader does not look.", Advice(fix)
    command = known_hosts.install_command(library, host.family)
    fix = f"run `{command}` in {host.noun}" if command else f"install it in {host.noun}"
    if needer and (twin := known_hosts.headless_twin(needer.name, library)):
        fix = f"take `{twin}` in place of {needer.name}, or {fix}"
    return f"{host.noun} does not have it.", Advice(f"{fix[0].upper()}{fix[1:]}.")
