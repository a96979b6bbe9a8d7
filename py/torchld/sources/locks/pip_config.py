"""Reads from pip's configuration where packages come from. pip itself need not be installed."""

from __future__ import annotations

import configparser
import os
import sys
from pathlib import Path

from torchld.errors import InputError
from torchld.sources.locks.files import text_of

_KEYS = (
    *("index-url", "extra-index-url", "find-links", "no-index", "trusted-host"),
    *("cert", "client-cert", "proxy", "keyring-provider", "retries", "timeout"),
)
_ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
_SECTIONS = ("global", "install", "download")  # A later one overrides an earlier one.


def settings() -> dict[str, str]:
    """Return the settings that name indexes, credentials and certificates, by pip's names."""
    parser = configparser.RawConfigParser(strict=False)
    for file in filter(Path.is_file, _files()):
        try:
            parser.read_string(text_of(file))
        except configparser.Error:  # Its message quotes the line, which may hold a password.
            raise InputError(f"{file}: it is not a valid configuration file of pip") from None
    rows = [row for name in _SECTIONS if parser.has_section(name) for row in parser.items(name)]
    rows += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    found = {}
    for name, value in rows:
        key = name.lower().replace("_", "-").removeprefix("--")
        key = _ALIASES.get(key, key)
        if key in _KEYS and value.strip():
            found[key] = value.strip()
    return found


def _files() -> list[Path]:
    """Return the files that pip reads, in its order. A later one overrides an earlier one."""
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    home = os.path.expanduser("~")
    if sys.platform == "win32":
        name = "pip.ini"
        system = [f"{os.environ.get('PROGRAMDATA', 'C:/ProgramData')}/pip"]
        user = [f"{home}/pip", f"{os.environ.get('APPDATA', home)}/pip"]
    else:
        name = "pip.conf"
        folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
        system = [*(f"{each}/pip" for each in folders), "/etc"]
        user = [f"{home}/.pip", f"{os.environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip"]
    if sys.platform == "darwin":
        system.append("/Library/Application Support/pip")
        user.append(f"{home}/Library/Application Support/pip")
    if os.path.isfile(chosen):
        user = []
    environments = dict.fromkeys((sys.prefix, os.environ.get("VIRTUAL_ENV") or sys.prefix))
    return [*(Path(each, name) for each in (*system, *user, *environments)), Path(chosen)]
