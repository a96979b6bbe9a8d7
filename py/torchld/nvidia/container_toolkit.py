"""What NVIDIA's container toolkit makes of an image's variables.

The sources are its guide, "Specialized Configurations with Docker", and its code.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping

from torchld.formats.platforms import numbers
from torchld.nvidia import drivers
from torchld.nvidia.gpus import Gpu

_CONDITION = re.compile(r"(?i)(cuda|driver|arch)(!=|[<>]?=|[<>])\d[\d.]*|brand!?=[^<>=!].*")
_COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONSUMER_MODEL = re.compile(r"(?i)geforce|titan|gtx|rtx\W?\d0[5-9]0")
_CONSUMER_BRANDS = ("geforce", "geforcertx", "titan", "titanrtx")


def mounts_libcuda(variables: Mapping[str, str]) -> bool:
    text = variables.get("NVIDIA_DRIVER_CAPABILITIES") or "compute"
    return not {"all", "compute"}.isdisjoint(each.strip() for each in text.split(","))


def requirements(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The name of each variable that a host must meet, and what it asks for."""
    if variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return
    for name, value in variables.items():
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK"):
            yield name, value
    release = numbers(variables.get("CUDA_VERSION", ""))[:2]
    if release and not variables.get("NVIDIA_REQUIRE_CUDA"):
        yield "CUDA_VERSION", f"cuda>={'.'.join(map(str, release))}"


def unmet_condition(requirement: str, gpu: Gpu | None, driver: int) -> str | None:
    """What makes the toolkit refuse a host: its first choice, or a condition that it cannot read.

    A space means "or", and a comma "and". What was not declared may be anything.
    """
    choices = requirement.split()
    for choice in choices:
        unmet = next((x for x in _conditions(choice) if _holds(x, gpu, driver) is False), None)
        if unmet is None or not is_readable(unmet):
            return unmet
    return next(iter(choices), None)


def is_surely_met(requirement: str, gpu: Gpu | None, driver: int) -> bool:
    choices = requirement.split() or [""]
    return any(all(_holds(x, gpu, driver) for x in _conditions(each)) for each in choices)


def is_readable(choice: str) -> bool:
    return all(map(_CONDITION.fullmatch, _conditions(choice)))


def _conditions(choice: str) -> Iterator[str]:
    return filter(None, choice.split(","))


def _holds(condition: str, gpu: Gpu | None, driver: int) -> bool | None:
    """None if what was declared of the host does not settle it."""
    if not is_readable(condition):
        return False
    key, sign, value = re.split(r"([<>=!]+)", condition.lower(), maxsplit=1)
    if key == "brand":
        is_consumers = gpu and sign == "=" and _CONSUMER_MODEL.search(gpu.model)
        return False if is_consumers and value not in _CONSUMER_BRANDS else None
    version = numbers(value)
    release = (*version, 0)[:2]
    if key == "arch" and gpu:
        return bool(_COMPARE[sign](divmod(gpu.number, 10), release))
    if key == "cuda" and driver and sign == ">=":
        return driver >= drivers.for_release(release)
    if key == "cuda" and (own := drivers.release_of(driver)):
        return bool(_COMPARE[sign](own, release))
    # Of a driver only the branch is known, and its own number is a little above that.
    if key == "driver" and driver and not (len(version) > 1 and version[0] == driver):
        return bool(_COMPARE[sign]((driver, 1), version))
    return None
