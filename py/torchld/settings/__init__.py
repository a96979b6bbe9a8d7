"""Reads the user's settings: `torchld.toml`, or `[tool.torchld]` in `pyproject.toml`."""

from __future__ import annotations

import os
import re

from torchld.errors import InputError
from torchld.formats import text_files
from torchld.runtime import disk
from torchld.runtime.model import policy
from torchld.runtime.model.settings import STRATEGIES, TOOLKITS, LaunchSettings
from torchld.runtime.stdlib import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, Literal

FILE_NAMES = ("torchld.toml", "pyproject.toml")
_MAX_BYTES = 4 << 20
# As a table's name or a key, and not, say, among a project's dependencies.
_OUR_TABLE = r"""(?im)tool["']?\s*\.\s*["']?torchld|(^|[{,])[ \t"']*torchld["']?\s*(\.|=\s*\{)"""


class Waiver(Record):
    code: str
    reason: str
    library: str = "*"
    distribution: str = "*"


class Settings(Record):
    strategy: Literal["preload", "env"] = "preload"
    platform: str | None = None
    strict: bool = False
    host_libraries: tuple[str, ...] = ()
    dll_folders: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    opens: Mapping[str, tuple[str, ...]] = {}
    waivers: tuple[Waiver, ...] = ()
    severity: Mapping[str, Literal["error", "warning", "note"]] = {}
    image: str | None = None
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    toolkit: str | None = None
    imports: tuple[str, ...] = ()

    def validated(self) -> Settings:
        if self.strategy not in STRATEGIES:
            raise InputError(f'strategy must be "preload" or "env", not "{self.strategy}"')
        if self.toolkit not in (None, *TOOLKITS):
            raise InputError(f'toolkit must be "auto", "locked" or "host", not "{self.toolkit}"')
        if self.platform:
            from torchld.formats import platforms

            platforms.require(self.platform)
        for folder in self.dll_folders:
            if not re.fullmatch(r"([A-Za-z]:[/\\]|[/\\%])[^;\0]*", folder):
                raise InputError(f"dll-folders: {folder!r} must be one absolute path")
        for name in self.imports:
            if not all(map(str.isidentifier, name.split("."))):
                raise InputError(f"imports: {name!r} is not the name of a module, such as a.b")
        if self.gpus or self.driver:
            from torchld.nvidia import drivers, gpus

            gpus.parse_all(self.gpus)
            if self.driver:
                drivers.branch(self.driver)
        return self

    def overridden(self, **values: Any) -> Settings:
        """With the flags, arguments or attributes that were given in place of the file's values."""
        return self._replace(**{key: value for key, value in values.items() if value}).validated()

    def policy(self) -> policy.Policy:
        return policy.default().with_settings(self.for_launcher())

    def for_launcher(self) -> LaunchSettings:
        values = {key: getattr(self, key, None) for key in LaunchSettings._fields}
        return LaunchSettings(**{key: value for key, value in values.items() if value})


def load(path: str | None) -> Settings:
    """Read the given file, or else the nearest one at or above the current directory."""
    if path is not None:
        return _read(path) or Settings()
    # The current directory may be gone, or closed to this user. Then it has no settings.
    folder, below = disk.absolute(os.curdir), ""
    while os.path.isdir(os.path.dirname(folder)) and folder != below:
        for file in (os.path.join(folder, name) for name in FILE_NAMES):
            if os.path.isfile(file) and (settings := _read(file, discovered=True)):
                return settings
        if os.path.exists(os.path.join(folder, ".git")):
            break
        folder, below = os.path.dirname(folder), folder
    return Settings()


def _read(file: str, discovered: bool = False) -> Settings | None:
    try:
        text = text_files.read(file, _MAX_BYTES)
        if _is_shared(file) and discovered and not re.search(_OUR_TABLE, text):
            return None  # Another tool's file: its faults are not ours to report.
        settings = of_table(text_files.parse_toml(text), file)
        return settings and settings.validated()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: {error}") from error


def of_table(table: dict[str, Any], file: str) -> Settings | None:
    """Not yet validated, and None for a `pyproject.toml` that has none. Raises `ValueError`."""
    table = _folded(table)
    if _is_shared(file) or list(table) == ["tool"]:
        tools = _folded(_typed("tool", table.get("tool", {}), dict))
        if "torchld" not in tools and _is_shared(file):
            return None
        table = _folded(_typed("tool.torchld", tools.get("torchld"), dict))
    return _settings(table, os.path.dirname(file))


def _is_shared(file: str) -> bool:
    return os.path.basename(file).lower() == "pyproject.toml"


def _settings(table: dict[str, Any], folder: str) -> Settings:
    _reject_unknown(table, Settings._fields, "key")
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key == "strict":
            values[key] = _typed(key, value, bool)
        elif key in ("strategy", "platform", "toolkit"):
            values[key] = _typed(key, value, str).strip().lower()
        elif key == "image":
            values[key] = os.path.join(folder, os.path.expanduser(_typed(key, value, str).strip()))
        elif key == "gpus":
            values[key] = _strings(key, list(map(_number_as_text, _typed(key, value, list))))
        elif key == "driver":
            values[key] = _typed(key, _number_as_text(value), str).strip()
        elif key == "opens":
            values[key] = {
                k: _strings(f"opens.{k}", v) for k, v in _typed(key, value, dict).items()
            }
        elif key == "severity":
            values[key] = _severities(_folded(_typed(key, value, dict)))
        elif key == "waivers":
            values[key] = tuple(_waiver(entry) for entry in _typed(key, value, list))
        else:
            values[key] = _strings(_spelled(key), value)
    return Settings(**values)


def _codes() -> list[str]:
    from torchld import finding_table  # Few settings name a code, and `torchld run` must be quick.

    return finding_table.codes()


def _severities(table: dict[str, Any]) -> dict[str, str]:
    _reject_unknown(table, _codes(), "code")
    levels = {
        _spelled(k): _typed(f"severity.{_spelled(k)}", v, str).strip().lower()
        for k, v in table.items()
    }
    for code, level in levels.items():
        if level not in ("error", "warning", "note"):
            raise ValueError(f'severity.{code} must be "error", "warning" or "note", not "{level}"')
    return levels


def _waiver(entry: Any) -> Waiver:
    table = _folded(_typed("a waiver", entry, dict))
    _reject_unknown(table, Waiver._fields, "waiver key")
    values = {key: _typed(f"a waiver's {key}", value, str).strip() for key, value in table.items()}
    for key in ("code", "reason"):
        if not values.get(key):
            raise ValueError(f"a waiver needs a {key}: {entry}")
    _reject_unknown({values["code"].lower(): None}, _codes(), "code")
    return Waiver(**values)


def _folded(table: Mapping[str, Any]) -> dict[str, Any]:
    folded = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(folded) < len(table):
        raise ValueError(f"one key is spelled in two ways among {', '.join(table)}")
    return folded


def _spelled(key: str) -> str:
    return key.replace("_", "-")


def _reject_unknown(table: Mapping[str, Any], names: Iterable[str], kind: str) -> None:
    known = [_spelled(name) for name in names]
    for key in map(_spelled, table):
        if key not in known:
            import difflib

            close = difflib.get_close_matches(key, known, n=1)
            hint = f'did you mean "{close[0]}"?' if close else f"the {kind}s are {', '.join(known)}"
            raise ValueError(f'unknown {kind} "{key}"; {hint}')


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _strings(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_typed(f"each of {key}", item, str).strip() for item in _typed(key, value, list))


def _typed(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        wanted = {bool: "true or false", str: "a string", list: "a list", dict: "a table"}[kind]
        raise ValueError(f"{key} must be {wanted}, not {value!r}")
    return value
