"""Writes `targets/data/packaged.txt` from the indexes on apt's Debian mirror.

Run it in `tests/`, as `python -m harness.debian_libraries`.
"""

import gzip
import lzma
import re
from collections import Counter, defaultdict

from harness import tools
from torchld.targets.debian_packages import DATA, RELEASES, policy_name

_HEADER = """\
# The shared libraries that Debian has in the loader's default folders, and the package of each.
# tests/harness/debian_libraries.py writes this file from the Contents and Packages indexes of
# Debian (main, amd64). Unversioned files in -dev packages are left out. If several packages have
# a file, it takes the one that the most other packages depend on.
#
# A line has a name up to its `.so`, a column for Debian 13 (trixie), and one for Debian 12
# (bookworm) unless that is the same without `t64`. A column is `-` if the release lacks the
# library. Otherwise it lists the library's versions, the most used first, in these forms:
#   libportaudio 2          libportaudio.so.2 is in libportaudio2, as Debian's policy names it
#   libmagic 1*             libmagic.so.1 is in libmagic1t64, because `*` stands for `t64`
#   libz 1=zlib1g           libz.so.1 is in zlib1g
#   libnss3 _               libnss3.so, which has no version, is in libnss3
"""
_ROW = re.compile(
    r"(?:usr/)?lib(?:64|/x86_64-linux-gnu)?/([^/\s]+?)\.so(?:\.(\d[\w.+~-]*))?\s+(\S+)$"
)
_FOR_BUILDING = re.compile(r"^libdevel/|^debug/|-dev(-|$)|-dbg$")


def _index(release, path):
    def build(folder):
        folder.mkdir(parents=True)
        url = f"{tools.debian_mirror()}/dists/{release}/main/{path}"
        tools.run("/usr/lib/apt/apt-helper", "download-file", url, folder / "index")

    return tools.cached(f"debian/{release}-{path.rpartition('/')[2]}", build) / "index"


def _dependents(release):
    """Count the packages that depend on each package. Of alternatives, only the first counts."""
    with lzma.open(_index(release, "binary-amd64/Packages.xz"), "rt") as lines:
        rows = (line for line in lines if line.startswith("Depends:"))
        return Counter(name for row in rows for name in re.findall(r"[:,] ([\w.+-]+)", row))


def _libraries(release):
    """Return the packages that have each version of each library."""
    found = defaultdict(dict)
    with gzip.open(_index(release, "Contents-amd64.gz"), "rt", errors="replace") as lines:
        for match in filter(None, (_ROW.match(line) for line in lines if ".so" in line)):
            stem, version, listed = match.groups("")
            packages = listed.split(",")
            at_run_time = [each for each in packages if not _FOR_BUILDING.search(each)]
            if packages := at_run_time or (packages if version else []):
                found[stem][version] = [each.rpartition("/")[2] for each in packages]
    return found


def _column(stem, versions, dependents):
    def popularity(package):
        return -dependents[package], len(package), package

    chosen = {version: min(packages, key=popularity) for version, packages in versions.items()}
    entries = []
    for version in sorted(chosen, key=lambda x: (popularity(chosen[x]), not x, len(x), x)):
        package, by_policy = chosen[version], policy_name(stem, version)
        has_link = any(version.startswith(f"{other}.") for other in versions)
        is_link = any(other.startswith(f"{version}.") for other in versions)
        if package in (by_policy, f"{by_policy}t64"):
            entries.append(f"{version or '_'}{'' if package == by_policy else '*'}")
        elif is_link or not has_link:  # Nothing asks for libz.so.1.3.1 by that name.
            entries.append(f"{version or '_'}={package}")
    column = ",".join(entries) or "-"
    return re.sub(r"(=[^,]*)t64(?=,|$)", r"\1*", column)


def main():
    releases = [(_libraries(each), _dependents(each)) for each in RELEASES]
    lines = []
    for stem in sorted({stem for libraries, _ in releases for stem in libraries}):
        new, old = (_column(stem, found.get(stem, {}), counts) for found, counts in releases)
        lines.append(f"{stem} {new}\n" if old == new.replace("*", "") else f"{stem} {new} {old}\n")
    DATA.write_text(_HEADER + "".join(lines))


if __name__ == "__main__":
    main()
