"""Reads an image's variables as NVIDIA's container toolkit does in its legacy mode.

In CDI mode the toolkit ignores NVIDIA_REQUIRE_*, and mounts libcuda whatever the capabilities are.
Its runtime defaults to CDI from 1.18, by `internal/info/auto.go`. But its prestart hook still
defaults to legacy mode, by `cmd/nvidia-container-runtime-hook/hook_config.go`, and `docker run
--gpus` calls that hook before Docker 29.2, by `daemon/devices_nvidia_linux.go` in Moby.

The source for the variables is the toolkit's guide, "Specialized Configurations with Docker".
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
_CONSUMER_BRANDS = ("geforce", "geforcertx", "titan", "titanrtx")


def mounts_libcuda(variables: Mapping[str, str]) -> bool:
    """Tell whether the image's capabilities include `compute`, which is the default."""
    text = variables.get("NVIDIA_DRIVER_CAPABILITIES") or "compute"
    return not {"all", "compute"}.isdisjoint(each.strip() for each in text.split(","))


def requirements(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each variable that a host must meet, and what it asks for."""
    if variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return
    for name, value in variables.items():
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK"):
            yield name, value
    release = numbers(variables.get("CUDA_VERSION", ""))[:2]
    if release and not variables.get("NVIDIA_REQUIRE_CUDA"):
        yield "CUDA_VERSION", f"cuda>={'.'.join(map(str, release))}"


def unmet_condition(requirement: str, gpu: Gpu | None, driver: int) -> str | None:
    """Return a requirement's first alternative if the host surely meets none of them.

    A space separates alternatives, and a comma separates the conditions of one alternative.
    """
    alternatives = requirement.split()
    for alternative in alternatives:
        if all(_holds(each, gpu, driver) is not False for each in alternative.split(",")):
            return None
    return next(iter(alternatives), None)


def _holds(condition: str, gpu: Gpu | None, driver: int) -> bool | None:
    """Tell whether the host meets a condition, or return None if that is not known."""
    if not _CONDITION.fullmatch(condition):
        return None
    key, sign, value = re.split(r"([<>=!]+)", condition.lower(), maxsplit=1)
    if key == "brand":
        is_other_brand = gpu and gpu.is_consumer and value not in _CONSUMER_BRANDS
        return False if sign == "=" and is_other_brand else None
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
