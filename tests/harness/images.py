"""Container images: real Debian ones, and small ones around this machine's own glibc."""

import functools
import gzip
import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

from harness import tools
from harness.commands import launch_command, run

LIBRARIES = "usr/lib/x86_64-linux-gnu"
_BASE = "libc6 libc-bin base-files dash coreutils libexpat1"


def _programs():
    tools.system_packages(
        {"mmdebstrap": "mmdebstrap", "umoci": "umoci", "skopeo": "skopeo", "bwrap": "bubblewrap"}
    )


def debian(suite, *packages, architecture="amd64"):
    """The tar of a root file system, which has only glibc and these packages."""

    def build(folder):
        _programs()
        folder.mkdir(parents=True)
        options = [f"--include={_BASE} {' '.join(packages)}", f"--architectures={architecture}"]
        mirror = f"deb {tools.debian_mirror()} {suite} main"
        tools.run("mmdebstrap", "--variant=extract", *options, suite, folder / "root.tar", mirror)

    return tools.cached(f"images/{'-'.join((suite, architecture, *packages))}", build) / "root.tar"


def configured(folder, layers, *options):
    """An OCI layout. The options are those of `umoci config`.

    The layers are tars. The first may also be a layout to build on, which saves compressing it.
    """
    _programs()
    image = f"--image={folder}:app"
    folder.parent.mkdir(parents=True, exist_ok=True)
    if layers and Path(layers[0]).is_dir():
        tools.run("cp", "-al", layers[0], folder)
        layers = layers[1:]
    else:
        tools.run("umoci", "init", "--layout", folder)
        tools.run("umoci", "new", image)
    for each in layers:
        tools.run("umoci", "raw", "add-layer", image, each)
    tools.run("umoci", "config", image, *options)
    return folder


def built_with_umoci(folder, *layers, variables=()):
    """An OCI layout, and the root folder that umoci unpacks from it."""
    image = configured(folder / "oci", layers, *(f"--config.env={each}" for each in variables))
    tools.run("umoci", "unpack", "--rootless", f"--image={image}:app", folder / "bundle")
    return folder / "oci", folder / "bundle/rootfs"


def converted(layout, target, *options):
    """`target` is a skopeo transport and a path, such as docker-archive:app.tar."""
    tools.run("skopeo", "copy", "--insecure-policy", *options, f"oci:{layout}:app", target)


def import_inside(root, roots, modules, variables=()):
    """Imports them under the launcher, in the image, with a Python from outside it."""
    _programs()
    python = tools.conda("python-for-images", "60 MB", "python=3.11")
    # Only the image may have these.
    hidden = [p for x in ("stdc++", "gomp", "gcc_s", "z") for p in python.glob(f"lib/lib{x}.so*")]
    for path in hidden:
        path.unlink()
    mounts = (tools.CACHE, tools.REPOSITORY, *roots)
    command = ["bwrap", "--unshare-all", "--bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
    command += [word for each in mounts for word in ("--ro-bind", each, each)]
    command += ["--clearenv", "--setenv", "PYTHONPATH", tools.REPOSITORY / "py"]
    command += [word for each in variables for word in ("--setenv", *each.split("=", 1))]
    _, *options, _, code_flag, code = launch_command(roots, "-c", f"import {modules}")
    launch = [python / "bin/python", "-m", "torchld", *options, python / "bin/python"]
    return run(*command, *launch, code_flag, code)


def with_python():
    """The tar of Debian 12 with its own Python 3.11."""
    return debian("bookworm", "bash", "python3", "libstdc++6")


def base_for_bazel(file):
    """The same, with a link where the toolchain of `harness.bazel` is on this machine."""
    with tempfile.TemporaryDirectory(dir=tools.CACHE) as scratch:
        root = apply_layers(Path(scratch, "root"), with_python())
        root_folder(root, {str(tools.bare_python())[1:]: link("/usr/bin/python3.11")})
        tools.run("chmod", "-R", "a+rX", root)
        tools.run("tar", "-cf", file, "-C", root, ".")
    return file


def apply_layers(root, *tars):
    """Lays them in a folder, as a container runtime does."""
    root.mkdir(parents=True)
    for each in tars:
        tools.run("tar", "--keep-directory-symlink", "--exclude=./dev/*", "-xf", each, "-C", root)
    return root


def run_inside(root, *command, variables=()):
    """Read-only, with no network, and as a user who owns nothing there."""
    _programs()
    for name in ("proc", "dev", "tmp"):
        (root / name).mkdir(exist_ok=True)
    walls = ["--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--unshare-net"]
    walls += ["--perms", "1777", "--tmpfs", "/tmp"]
    for each in (root / "tmp").iterdir():  # The toolchain is there if the tests' cache is.
        walls += ["--ro-bind", each, f"/tmp/{each.name}"]
    walls += ["--clearenv", "--setenv", "PATH", "/usr/bin:/bin"]
    walls += [word for each in variables for word in ("--setenv", *each.split("=", 1))]
    if os.geteuid():  # Only root can really become another user.
        return run("bwrap", *walls, "--unshare-user", "--uid", "65534", *command)
    return run("bwrap", *walls, "/usr/sbin/chroot", "--userspec=65534:65534", "/", *command)


def run_process(root, process):
    """Starts the `process` of a runtime's config.json. As in a runtime, no shell helps it."""
    start = """if True:
        import json, os, sys
        process = json.loads(sys.argv[2])
        os.chroot(sys.argv[1])
        os.chdir(process["cwd"])
        os.setgroups(process["user"].get("additionalGids", []))
        os.setgid(process["user"]["gid"])
        os.setuid(process["user"]["uid"])
        variables = dict(each.split("=", 1) for each in process["env"])
        os.execvpe(process["args"][0], process["args"], variables)
    """
    return run(tools.bare_python(), "-Wignore", "-c", start, root, json.dumps(process))


def members(tar):
    with tarfile.open(tar) as archive:
        return {each.name: each for each in archive}


def link(target):
    return (tarfile.SYMTYPE, target)


def hard_link(target):
    return (tarfile.LNKTYPE, target)


def layer(members, mode=0o755):
    """The bytes of a tar. A member is a text, the path of a file, or a link."""
    with io.BytesIO() as stream:
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name, content in members.items():
                info, data = tarfile.TarInfo(name), b""
                if isinstance(content, tuple):
                    info.type, info.linkname = content
                else:
                    data = content.read_bytes() if isinstance(content, Path) else content.encode()
                info.size, info.mode = len(data), mode
                archive.addfile(info, io.BytesIO(data))
        return stream.getvalue()


@functools.cache
def glibc():
    """The members of a layer that has this machine's glibc, laid out as in Debian."""
    names = "ld-linux-x86-64.so.2 libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1"
    members = {
        f"{LIBRARIES}/{n}": Path("/", LIBRARIES, n) for n in [*names.split(), "libutil.so.1"]
    }
    return members | {
        "lib": link("usr/lib"),
        "lib64/ld-linux-x86-64.so.2": link("/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"),
        "etc/os-release": "ID=debian\n",
    }


@functools.cache
def python():
    """The members of a layer with this Python's program and libraries, but not its modules."""
    program = Path(tools.python()).resolve()
    libraries = map(Path, re.findall(r"=> (/\S+)", tools.run("ldd", program)))
    members = {f"{LIBRARIES}/{each.name}": each for each in libraries}
    return members | {str(program): program, "usr/bin/python3": link(str(program))}


def below(prefix, folder):
    """The members that put a folder's files there."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {f"{prefix}/{path.relative_to(folder)}": path for path in files}


def root_folder(folder, members):
    for name, content in members.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            path.symlink_to(content[1])
        else:
            path.write_bytes(
                content.read_bytes() if isinstance(content, Path) else content.encode()
            )
            path.chmod(0o755)
    return folder


def ldconfig(root):
    tools.run("unshare", "--map-root-user", "/sbin/ldconfig", "-r", root)


def layout(folder, *layers, variables=(), architecture="amd64", tag="app", variant=None):
    """An OCI layout with these members in its layers. A second call adds an image to it."""

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (folder / "blobs/sha256" / digest).write_bytes(data)
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    tars, platform = list(map(layer, layers)), {"architecture": architecture, "os": "linux"}
    platform |= {"variant": variant} if variant else {}
    ids = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in tars]
    config = {
        **platform,
        "config": {"Env": variables},
        "rootfs": {"type": "layers", "diff_ids": ids},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in tars],
    }
    entry = {**blob("manifest.v1+json", json.dumps(manifest).encode()), "platform": platform}
    entry["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = folder / "index.json"
    earlier = json.loads(index.read_text())["manifests"] if index.exists() else []
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*earlier, entry]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def with_and_without_zlib(folder):
    layout(folder / "bare", glibc())
    layout(folder / "whole", glibc(), {f"{LIBRARIES}/libz.so.1": Path("/", LIBRARIES, "libz.so.1")})


def with_app_of_a_user(file):
    """Write a layer in which /app belongs to user 1000 and group 100."""
    with tarfile.open(file, "w") as tar:
        member = tarfile.TarInfo("app")
        member.type, member.mode, member.uid, member.gid = tarfile.DIRTYPE, 0o775, 1000, 100
        tar.addfile(member)
    return file
