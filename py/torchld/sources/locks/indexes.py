"""Combines the user's configuration and a lock's own options into the settings that uv gets."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from torchld.errors import InputError
from torchld.sources.locks import pip_config, secrets, uv_config
from torchld.sources.locks.uv_config import Table

# Each of pip's settings that uv takes as a variable.
_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
}


@dataclass(frozen=True)
class Indexes:
    """Where packages come from, with the credentials and certificates for those places."""

    settings: Table  # As in a `uv.toml`.
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def searched(self) -> list[Table]:
        """The indexes in which uv looks for a project that is not tied to one of them."""
        if self.settings.get("no-index"):
            return []
        return [each for each in self.settings["index"] if not each.get("explicit")]

    @property
    def urls(self) -> list[str]:
        return [*(each["url"] for each in self.searched), *self.settings["find-links"]]

    def table_for(self, url: str) -> Table:
        """Return an index's entry, with the name and the login that the user has configured."""
        plain = secrets.without_login(url).rstrip("/")
        for index in self.settings["index"] if secrets.without_login(url) == url else ():
            if secrets.without_login(index["url"]).rstrip("/") == plain:
                return {k: v for k, v in index.items() if k not in ("default", "explicit")}
        is_flat = plain in self.settings["find-links"]
        is_flat = is_flat or ("://" not in url and any(Path(url).glob("*.whl")))
        return {"url": url, "format": "flat" if is_flat else "simple"}

    def with_logins(self, urls: Iterable[str]) -> Indexes:
        """Return the same settings, with the logins that the URLs of further indexes hold."""
        more = [{"url": url} for url in sorted(set(urls)) if secrets.without_login(url) != url]
        logins = [{**each, "name": f"lock-{n}"} for n, each in enumerate(_for_logins(more))]
        return Indexes(
            {**self.settings, "index": [*self.settings["index"], *logins]}, self.variables
        )

    def only(self, url: str) -> Indexes:
        """Return the same settings, with one index as the only place to look in."""
        own = {**self.table_for(url), "default": True}
        others = _for_logins([x for x in self.settings["index"] if x["url"] != own["url"]])
        changes = {"index": [own, *others], "find-links": [], "no-index": False}
        # With any other strategy, uv does not say when an index refuses the login.
        changes["index-strategy"] = "first-index"
        return Indexes({**self.settings, **changes}, self.variables)


def from_uv(folder: Path, members: Sequence[Path]) -> Indexes:
    """Return the indexes for a lock that uv installs."""
    return _validated(uv_config.settings(folder, members), {})


def from_pip(folder: Path, options: Sequence[tuple[str, ...]] = ()) -> Indexes:
    """Return the indexes of the lock's options and of pip, or those of uv if pip names none."""
    pip, settings = pip_config.settings(), uv_config.settings(folder)
    is_without_index = uv_config.is_on(pip.get("no-index"))
    replaces_all = any(name == "--index-url" for name, *_ in options)
    if replaces_all or is_without_index or pip.keys() & {"index-url", "extra-index-url"}:
        settings |= {"index": _for_logins(settings["index"]), "find-links": []}
        settings |= {"no-index": is_without_index, "index-strategy": "unsafe-best-match"}
    # pip compares the releases of all its indexes, and so must uv unless it is the user's tool.
    has_own_index = any(not each.get("explicit") for each in settings["index"])
    settings.setdefault("index-strategy", "first-index" if has_own_index else "unsafe-best-match")
    keys = ["find-links", "trusted-host"]
    if not replaces_all:
        keys += ["index-url", "extra-index-url"]
    configured = [(f"--{key}", value) for key in keys for value in pip.get(key, "").split()]
    for name, *values in (*configured, *options):
        _apply(settings, name, *values)
    if pip.get("keyring-provider") in ("import", "subprocess"):
        settings["keyring-provider"] = "subprocess"
    return _validated(settings, _variables(pip))


def _apply(settings: Table, option: str, value: str = "") -> None:
    """Add one of pip's options to uv's settings."""
    if option == "--no-index":
        settings["no-index"] = True
    elif option == "--trusted-host":
        settings["allow-insecure-host"] = [*settings.get("allow-insecure-host", ()), value]
    elif option == "--find-links":
        source = uv_config.located(value, Path())
        if "://" in source or os.path.exists(source):  # pip passes over a folder that is not there.
            settings["find-links"].append(source)
    else:
        index: Table = {"url": uv_config.located(value, Path())}
        if option == "--index-url":
            index["default"] = True
            settings["index"] = [each for each in settings["index"] if not each.get("default")]
        settings["index"].append(index)


def _for_logins(indexes: Sequence[Table]) -> list[Table]:
    """Keep indexes only for their credentials. uv does not search an index that is explicit."""
    return [
        {"name": f"login-{number}", **index, "explicit": True, "default": False}
        for number, index in enumerate(indexes)
    ]


def _variables(pip: Mapping[str, str]) -> dict[str, str]:
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    given = {"cert": bundle, **pip} if bundle else pip
    variables = {}
    for key in _VARIABLES.keys() & given.keys():
        value = os.path.expanduser(given[key])
        name = "SSL_CERT_DIR" if key == "cert" and os.path.isdir(value) else _VARIABLES[key]
        variables[name] = value.partition(".")[0] if key == "timeout" else value
    if "proxy" in pip:
        variables |= {"HTTP_PROXY": pip["proxy"], "HTTPS_PROXY": pip["proxy"]}
    if sys.platform != "linux" or os.path.isdir("/etc/ssl/certs"):
        variables["UV_SYSTEM_CERTS"] = "1"  # pip trusts the system's certificates too.
    return variables


def _validated(settings: Table, variables: Mapping[str, str]) -> Indexes:
    """Keep the first index of each name and the first default one, as uv does."""
    kept: list[Table] = []
    for index in settings["index"]:
        if "name" in index and any(each.get("name") == index["name"] for each in kept):
            continue
        is_second_default = index.get("default") and any(each.get("default") for each in kept)
        if is_second_default:
            index = {"name": f"other-{len(kept)}", **index, "explicit": True, "default": False}
        kept.append(index)
    indexes = Indexes({**settings, "index": kept}, variables)
    for url in indexes.urls:
        require_valid(url, "the URL of an index")
    return indexes


def require_valid(url: str, subject: str) -> None:
    """Refuse a URL whose password a tool would take for a host or a port, and so would print."""
    if not url.lower().startswith(("http://", "https://")):
        return
    try:
        parts = urlsplit(url)
        is_cut = "@" not in parts.netloc and parts.port is not None and "@" in url
        is_valid = bool(parts.hostname) and not is_cut and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\x00-\x1f]", url):
        raise InputError(
            f"{subject} is not valid: {secrets.hidden(url)}. If it has a password, write the"
            " characters / # ? and @ in it as %2F %23 %3F and %40"
        )
