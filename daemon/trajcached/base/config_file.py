"""Reads the TOML file. A fault is one line with the file, the line, the setting and what to write."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import FieldInfo, fields

from trajcache.errors import InvalidInput
from trajcache.text import documents
from trajcache.text.quantities import parse_duration, parse_size
from trajcached.base.config import Config, DaemonLimits, Tls

_MOST_BYTES = 1 << 20
SECTIONS: dict[str, type[Struct]] = {"": Config, "limits": DaemonLimits, "tls": Tls}


def read_settings(path: Path) -> dict[str, Any]:
    """The arguments of `Config` that the file sets. Its relative paths start at its folder."""
    try:
        text = documents.read_bytes(path, _MOST_BYTES).decode("utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeError:
        raise InvalidInput(f"{path}: not UTF-8; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        hint = 'write each setting once, as name = "text" or name = 123'
        raise InvalidInput(f"{path}: not TOML: {str(error)[:200]}; {hint}") from None
    return _File(path, text).section("", table)


class _File:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text

    def section(self, name: str, table: dict[str, Any]) -> dict[str, Any]:
        known = {each.name: each for each in fields(SECTIONS[name])}
        settings = {}
        for key, value in table.items():
            if key not in known:
                self._refuse(name, key, _why_unknown(key))
            if key in SECTIONS:
                if not isinstance(value, dict):
                    self._refuse(name, key, f"is a section; write [{key}] on a line, and its settings below")
                settings[key] = SECTIONS[key](**self.section(key, value))
            else:
                try:
                    settings[key] = self._value(known[key], value)
                except InvalidInput as error:
                    self._refuse(name, key, str(error))
        return settings

    def _value(self, setting: FieldInfo, value: Any) -> Any:
        name = setting.name
        if isinstance(value, str):
            if "\0" in value:
                raise InvalidInput("holds a NUL character")
            if setting.type in (Path, Path | None):
                return self._located(value)
            if name.endswith("_bytes"):
                value = parse_size(value)
            elif name.endswith(("_seconds", "_days")):
                value = parse_duration(value, 86_400 if name.endswith("_days") else 1)
            elif name == "listen":
                value = [value]
        elif setting.type in (Path, Path | None):
            raise InvalidInput("expected a path in quotes")
        elif name in ("metrics", "socket_group") and type(value) is int:
            value = str(value)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)  # as in 50e9
        value = _converted(value, setting.type)
        return tuple(map(self._address, value)) if name == "listen" else value

    def _located(self, text: str) -> Path:
        if not text.strip():
            raise InvalidInput("the path is empty; remove the line to get the default")
        if text.startswith("$"):
            raise InvalidInput("variables are not expanded; write the path in full, or start it with ~")
        return self._path.absolute().parent / os.path.expanduser(text)

    def _address(self, text: str) -> str:
        if text.startswith("unix:") or (":" not in text and not text.isdigit()):
            return f"unix:{self._located(text.removeprefix('unix://').removeprefix('unix:'))}"
        return text

    def _refuse(self, section: str, key: str, problem: str) -> NoReturn:
        header = re.search(rf"(?m)^[ \t]*\[[ \t]*{section}[ \t]*\]", self._text) if section else None
        pattern = re.compile(rf"""(?m)^[ \t\[]*(?:{section}\.)?["']?{re.escape(key)}["']?[ \t]*[=.\]]""")
        found = pattern.search(self._text, header.end() if header else 0)
        line = ":" + str(self._text.count("\n", 0, found.start()) + 1) if found else ""
        shown = key[:80] if key.isprintable() else ascii(key[:80])
        raise InvalidInput(f"{self._path}{line}: {section}{'.' * bool(section)}{shown}: {problem}")


def _converted(value: Any, kind: Any) -> Any:
    try:
        return documents.convert(value, kind, "")
    except InvalidInput as error:
        raise InvalidInput(str(error).lstrip(": ")) from None


def _why_unknown(key: str) -> str:
    for name, model in SECTIONS.items():
        if key in model.__struct_fields__:
            return f"belongs under [{name}]" if name else "belongs above the first [section]"
    known = [name for model in SECTIONS.values() for name in model.__struct_fields__]
    longer = [name for name in known if name.startswith(key.replace("-", "_") + "_")]
    return "unknown setting" + (
        f"; did you mean {longer[0]!r}?" if longer else documents.suggestion(key, known)
    )
