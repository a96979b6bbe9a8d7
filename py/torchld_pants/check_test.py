"""Generates the two targets behind a `torch_check_test`: the checker, and a test that runs it."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import Any

from pants.backend.shell.goals import test as shell_test
from pants.backend.shell.target_types import (
    ShellCommandRunnableDependenciesField,
    ShellCommandTestTarget,
)
from pants.engine.rules import collect_rules, rule
from pants.engine.target import GeneratedTargets, GenerateTargetsRequest
from pants.engine.unions import UnionMembership, UnionRule

from torchld_pants.target_types import (
    BinariesField,
    DriverField,
    GpusField,
    ImageField,
    LiveField,
    PlatformField,
    SettingsField,
    StrictField,
    TimeoutField,
    TorchCheckTest,
    TorchPexBinary,
)


class _CommandTest(ShellCommandTestTarget):
    # Pants 2.17 honours this field on a test, but does not declare it.
    core_fields = tuple(  # type: ignore[assignment, unused-ignore]
        dict.fromkeys((*ShellCommandTestTarget.core_fields, ShellCommandRunnableDependenciesField))
    )


class GenerateCheck(GenerateTargetsRequest):  # type: ignore[type-arg, unused-ignore]
    generate_from = TorchCheckTest


@rule
async def generate_check(request: GenerateCheck, unions: UnionMembership) -> GeneratedTargets:
    check, address = request.generator, request.template_address
    settings, platform = check[SettingsField].value, check[PlatformField].value
    image, driver = check[ImageField].value, check[DriverField].value
    checker = TorchPexBinary(
        {
            **request.template,
            "entry_point": "torchld.front_ends.pants",
            "layout": "zipapp",
            # Hidden, or it would be taken for one of the binaries to check.
            "output_path": f".torchld/{address.path_safe_spec}.pex",
        },
        address.create_generated("checker"),
        unions,
    )
    # Pants puts a runnable dependency on PATH under its target's name.
    command = ["exec", address.target_name]
    command += ["--has-settings"] if settings else []
    command += ["--strict"] if check[StrictField].value else []
    if (live := check[LiveField].value) is not None:
        command.append("--live" if live else "--no-live")
    command += ["--platform", platform] if platform else []
    command += ["--has-image"] if image else []
    command += [f"--gpu={gpu}" for gpu in check[GpusField].value or ()]
    command += [f"--driver={driver}"] if driver else []
    command += [f"--timeout={timeout}"] if (timeout := check[TimeoutField].value) else []
    test = _CommandTest(
        {
            **{key: request.template.get(key) for key in ("tags", "description")},
            "command": shlex.join(command),
            "execution_dependencies": [
                *check[BinariesField].value,
                *filter(None, [settings, image]),
            ],
            "runnable_dependencies": [checker.address.spec],
            "timeout": timeout,
            "workdir": "/",
        },
        address.create_generated("test"),
        unions,
    )
    return GeneratedTargets(check, [checker, test])


def rules() -> Iterable[Any]:
    return [*collect_rules(), *shell_test.rules(), UnionRule(GenerateTargetsRequest, GenerateCheck)]
