"""Combines the user's configuration and a lock's own options into the settings that uv gets."""

from __future__ import annotations

import itertools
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

# The settings of pip that uv takes as environment variables.
_VARIABLE_BY_PIP_SETTING = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
}


@dataclass(frozen=True)
class Indexes:
    """Where packages come from, with the credentials and certificates for those places."""

    settings: Table  # The content of the `uv.toml` that uv is given.
    variables: Mapping[str, str] = field(default_factory=dict)  # Added to uv's environment.

    @property
    def searched(self) -> list[Table]:
        """The indexes in which uv looks for a project that is not tied to one particular index."""
        if self.settings.get("no-index"):
            return []
        return [index for index in self.settings["index"] if not index.get("explicit")]

    @property
    def urls(self) -> list[str]:
        """The URLs or paths of the searched indexes, and of the `find-links` locations."""
        return [*(index["url"] for index in self.searched), *self.settings["find-links"]]

    def entry_for(self, url: str) -> Table:
        """Return the `[[index]]` entry for a URL.

        If the URL has no login of its own and the user has configured that index, the entry has
        the configured name and login.
        """
        url_without_login = secrets.strip_login(url)
        plain_url = url_without_login.rstrip("/")
        if url_without_login == url:
            for index in self.settings["index"]:
                if secrets.strip_login(index["url"]).rstrip("/") == plain_url:
                    return {key: index[key] for key in index if key not in ("default", "explicit")}
        is_flat = plain_url in self.settings["find-links"] or _is_folder_of_wheels(url)
        return {"url": url, "format": "flat" if is_flat else "simple"}

    def with_logins(self, urls: Iterable[str]) -> Indexes:
        """Return a copy that gives uv the logins in these index URLs, without searching them."""
        with_login = [{"url": url} for url in sorted(set(urls)) if secrets.strip_login(url) != url]
        entries = [*self.settings["index"], *_keep_only_for_logins(with_login)]
        return self.with_settings({"index": _name_explicit_indexes(entries)})

    def with_settings(self, settings: Table) -> Indexes:
        """Return a copy in which these settings of `uv.toml` are added or replaced."""
        return Indexes({**self.settings, **settings}, self.variables)

    def restricted_to(self, url: str) -> Indexes:
        """Return a copy in which one index is the only place that is searched."""
        only_index = {**self.entry_for(url), "default": True}
        others = [index for index in self.settings["index"] if index["url"] != only_index["url"]]
        return self.with_settings(
            {
                "index": _name_explicit_indexes([only_index, *_keep_only_for_logins(others)]),
                "find-links": [],
                "no-index": False,
                # With any other strategy, uv does not say when an index refuses the login.
                "index-strategy": "first-index",
            }
        )


def read_uv_indexes(folder: Path, member_folders: Sequence[Path]) -> Indexes:
    """Return the indexes for a lock that uv installs, from uv's configuration."""
    return _build_indexes(uv_config.read_settings(folder, member_folders), {})


def read_pip_indexes(folder: Path, lock_options: Sequence[tuple[str, ...]] = ()) -> Indexes:
    """Return the indexes that the lock and pip's configuration name, or else those of uv.

    `lock_options` are a requirements file's own options, such as `("--index-url", URL)`.
    """
    pip_settings = pip_config.read_settings()
    settings = uv_config.read_settings(folder)
    pip_has_no_index = uv_config.is_truthy(pip_settings.get("no-index"))
    pip_names_index = "index-url" in pip_settings or "extra-index-url" in pip_settings
    lock_names_index = any(name == "--index-url" for name, *_ in lock_options)
    if lock_names_index or pip_has_no_index or pip_names_index:
        settings |= {
            "index": _keep_only_for_logins(settings["index"]),
            "find-links": [],
            "no-index": pip_has_no_index,
            "index-strategy": "unsafe-best-match",
        }
    # pip compares the releases of all its indexes. uv must do the same, unless the indexes come
    # from uv's own configuration.
    uses_uv_indexes = any(not index.get("explicit") for index in settings["index"])
    settings.setdefault("index-strategy", "first-index" if uses_uv_indexes else "unsafe-best-match")
    keys = ["find-links", "trusted-host"]
    if not lock_names_index:  # A lock's `--index-url` replaces all the configured indexes.
        keys += ["index-url", "extra-index-url"]
    for key in keys:
        for value in pip_settings.get(key, "").split():
            _apply_pip_option(settings, f"--{key}", value)
    for option in lock_options:
        _apply_pip_option(settings, *option)
    if pip_settings.get("keyring-provider") in ("import", "subprocess"):
        settings["keyring-provider"] = "subprocess"
    return _build_indexes(settings, _connection_variables(pip_settings))


def validate_url(url: str, subject: str) -> None:
    """Raise `InputError` if an HTTP URL is malformed. The message starts with `subject`.

    If a password has an unescaped `/`, a tool takes the login for a host and a port, and so would
    print the password in its own error.
    """
    if not url.lower().startswith(("http://", "https://")):
        return
    try:
        parts = urlsplit(url)
        is_login_cut_short = "@" not in parts.netloc and parts.port is not None and "@" in url
        is_valid = bool(parts.hostname) and not is_login_cut_short and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\x00-\x1f]", url):
        raise InputError(
            f"{subject} is not valid: {secrets.redact(url)}. If it has a password, write the"
            " characters / # ? and @ in it as %2F %23 %3F and %40"
        )


def _is_folder_of_wheels(url_or_path: str) -> bool:
    return "://" not in url_or_path and any(Path(url_or_path).glob("*.whl"))


def _apply_pip_option(settings: Table, option: str, value: str = "") -> None:
    """Add one of pip's options to uv's settings."""
    if option == "--no-index":
        settings["no-index"] = True
    elif option == "--trusted-host":
        settings["allow-insecure-host"] = [*settings.get("allow-insecure-host", ()), value]
    elif option == "--find-links":
        source = uv_config.make_absolute(value, Path())
        if "://" in source or os.path.exists(source):  # pip ignores a folder that does not exist.
            settings["find-links"].append(source)
    else:  # `--index-url` or `--extra-index-url`.
        new_index: Table = {"url": uv_config.make_absolute(value, Path())}
        if option == "--index-url":
            new_index["default"] = True
            settings["index"] = [index for index in settings["index"] if not index.get("default")]
        settings["index"].append(new_index)


def _keep_only_for_logins(indexes: Sequence[Table]) -> list[Table]:
    """Mark indexes as explicit, so that uv still uses their credentials but never searches them."""
    return [{**index, "explicit": True, "default": False} for index in indexes]


def _name_explicit_indexes(indexes: Sequence[Table]) -> list[Table]:
    """Give each explicit index that has no name one that no other index of the list has.

    uv requires a name for an explicit index, and ignores an index whose name is taken.
    """
    taken = {index.get("name") for index in indexes}
    names = (f"login-{number}" for number in itertools.count())
    free_names = (name for name in names if name not in taken)
    return [
        {"name": next(free_names), **index}
        if index.get("explicit") and "name" not in index
        else index
        for index in indexes
    ]


def _connection_variables(pip_settings: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give uv the same certificates, timeouts and proxy as pip has."""
    ca_bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if ca_bundle:
        pip_settings = {"cert": ca_bundle, **pip_settings}
    variables = {}
    for key, variable in _VARIABLE_BY_PIP_SETTING.items():
        if key not in pip_settings:
            continue
        value = os.path.expanduser(pip_settings[key])
        if key == "cert" and os.path.isdir(value):
            variable = "SSL_CERT_DIR"
        elif key == "timeout":
            value = value.partition(".")[0]  # uv takes only whole seconds.
        variables[variable] = value
    if "proxy" in pip_settings:
        variables |= {"HTTP_PROXY": pip_settings["proxy"], "HTTPS_PROXY": pip_settings["proxy"]}
    if sys.platform != "linux" or os.path.isdir("/etc/ssl/certs"):
        variables["UV_SYSTEM_CERTS"] = "1"  # pip trusts the system's certificates too.
    return variables


def _build_indexes(settings: Table, variables: Mapping[str, str]) -> Indexes:
    """Return `Indexes` with validated URLs.

    As in uv, only the first index of each name counts, and only the first default index.
    """
    kept: list[Table] = []
    for index in settings["index"]:
        if "name" in index and any(earlier.get("name") == index["name"] for earlier in kept):
            continue
        is_second_default = index.get("default") and any(earlier.get("default") for earlier in kept)
        if is_second_default:
            (index,) = _keep_only_for_logins([index])
        kept.append(index)
    indexes = Indexes({**settings, "index": _name_explicit_indexes(kept)}, variables)
    for url in indexes.urls:
        validate_url(url, "the URL of an index")
    return indexes
