"""Names the target platform as a wheel's tag would."""

PlatformTagInfo = provider("The target platform.", fields = {"tag": "Such as `linux_aarch64`. Empty if no wheel has it."})

_WINDOWS = {"aarch64": "win_arm64", "x86_64": "win_amd64"}

def _platform_tag_impl(ctx):
    cpu = ctx.attr.cpu
    tags = {"linux": cpu and "linux_" + cpu, "windows": _WINDOWS.get(cpu, "")}
    return [PlatformTagInfo(tag = tags.get(ctx.attr.os, ""))]

_platform_tag = rule(
    implementation = _platform_tag_impl,
    attrs = {"cpu": attr.string(), "os": attr.string()},
)

def _one_of(setting, values):
    return select({"@platforms//{}:{}".format(setting, each): each for each in values} | {"//conditions:default": ""})

def platform_tag(name):
    _platform_tag(
        name = name,
        cpu = _one_of("cpu", ["aarch64", "riscv64", "s390x", "x86_64"]),
        os = _one_of("os", ["linux", "windows"]),
    )
