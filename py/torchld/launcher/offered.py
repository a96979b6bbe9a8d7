"""Makes the search path for what the wheels offer, with its folder of links if it needs one."""

from __future__ import annotations

import os

from torchld.launcher import children, switches
from torchld.loader import policy, trust
from torchld.loader.glibc import offered
from torchld.loader.roots import Roots


def folders(roots: Roots) -> list[str]:
    rules = policy.default()
    made = offered.search_path(roots, rules)
    for path, folder in made.distrusted.items():
        say = switches.tell if path in rules.cuda else switches.log
        say(f"{os.path.dirname(path)} is not searched, because other users can write {folder}.")
    # glibc gives up on a name at the first file that it cannot load.
    names = [*made.links, *offered.index(made.folders)]
    strays = offered.strays(names, rules, children.users_library_path())
    links = {**made.links, **dict.fromkeys(strays, os.devnull)}
    for name in strays:
        switches.log(f"keeping the host's {name} out, since the locked release has no such part")
    try:
        return [*made.folders, _folder_of_links(links)] if links else made.folders
    except OSError as error:
        switches.tell(f"a load by name may miss the lock's {min(links)}, and others: {error}")
        return made.folders


def _folder_of_links(links: dict[str, str]) -> str:
    """It is named for its content, so that programs with the same wheels can share it."""
    top = trust.private_folder(trust.temporary_folders()[0])
    os.makedirs(folder := os.path.join(top, trust.digest(links)), 0o700, exist_ok=True)
    for name in links.keys() - set(os.listdir(folder)):
        try:  # noqa: SIM105
            os.symlink(links[name], os.path.join(folder, name))
        except FileExistsError:
            pass  # Another process is making the same folder.
    return folder
