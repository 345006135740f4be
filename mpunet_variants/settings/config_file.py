"""Read and write `config.yaml`, and apply `KEY=VALUE` overrides."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from mpunet_variants.errors import MpvError, raise_all, unknown
from mpunet_variants.settings.schema import PROJECT_FORMAT, Section, Settings
from mpunet_variants.support.files import read_text

M = TypeVar("M", bound=BaseModel)

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = [name for name in Settings.model_fields if name not in SECTIONS] + [
    f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields
]
# No two sections share a name, so the last part alone will do.
_FULL_KEY = {key: key for key in KEYS} | {key.rpartition(".")[2]: key for key in KEYS}
_CLASS_NAME = "data.classes."


def full_key(key: str) -> str:
    """Return `section.name` for a setting typed in any case, with or without its section.

    >>> full_key("Batch-Size"), full_key("classes.2")
    ('training.batch_size', 'data.classes.2')
    """
    key = key.strip().lower().replace("-", "_").replace(" ", "_")
    parent, _, value = key.rpartition(".")
    if value.isdecimal() and _FULL_KEY.get(parent) == "data.classes":
        return _CLASS_NAME + value
    if key not in _FULL_KEY:
        raise unknown("setting", key, _FULL_KEY)
    return _FULL_KEY[key]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise MpvError(f"--set takes KEY=VALUE, such as --set batch_size=4, not '{assignment}'.")
        is_text = full_key(key).startswith(_CLASS_NAME) or full_key(key) in ("network.core", "data.series")
        overrides[key] = value.strip() if is_text else _parse_yaml(value, f"--set {assignment}")
    return overrides


def parse_relabelling(assignments: Iterable[str], source: str = "--relabel") -> dict[str, int]:
    """Read `OLD=NEW` pairs, where OLD is a label's value or name.

    >>> parse_relabelling(["7=1", "medial meniscus = 0"])
    {'7': 1, 'medial meniscus': 0}
    """
    table: dict[str, int] = {}
    for assignment in assignments:
        old, _, new = (part.strip() for part in assignment.rpartition("="))
        if not (old and new.isdecimal()) or table.setdefault(old, int(new)) != int(new):
            raise MpvError(f"{source} takes OLD=NEW, such as 7=1, once for each label; not '{assignment}'.")
    return table


def overridden(values: dict[str, Any], overrides: Mapping[str, Any], source: str = "--set") -> Settings:
    """Validate nested `values`, after putting in `overrides`."""
    for typed, value in overrides.items():
        *parents, name = full_key(typed).split(".")
        target: dict[Any, Any] = values
        for parent in parents:
            target = target.setdefault(parent, {})
        if parents == ["data", "classes"] and int(name) not in target:
            raise MpvError(f"{source} names label {name}, but the labels are {sorted(target)}. Name one of those.")
        target[int(name) if name.isdecimal() else name] = value
    return validated(Settings, values, source)


def changed(settings: Settings, **overrides: Any) -> Settings:
    return overridden(settings.model_dump(), overrides)


def differences(settings: Settings, other: Settings) -> dict[str, Any]:
    """The overrides that turn `other` into `settings`."""
    theirs = dict(_flattened(other.model_dump()))
    return {key: value for key, value in _flattened(settings.model_dump()) if value != theirs[key]}


def validated(model: type[M], values: Mapping[str, Any], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for item in error.errors():
            key = ".".join(map(str, item["loc"]))
            given = "" if item["type"] == "missing" or isinstance(item["input"], dict) else f" is {item['input']!r}"
            problems.append(f"{source}: {key}{given}: {item['msg'].removeprefix('Value error, ')}.")
        raise_all(problems)
        raise


def _flattened(values: Mapping[Any, Any]) -> Iterable[tuple[str, Any]]:
    """Turn sections into dotted keys."""
    for key, value in values.items():
        name = str(key).strip().lower()
        if name in SECTIONS and isinstance(value, dict | None):
            yield from ((f"{name}.{inner}", item) for inner, item in (value or {}).items())
        else:
            yield name, value


def read_settings(path: Path) -> Settings:
    values = _parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise MpvError(f"{path} holds no settings. Restore it, or make the project again with `mpv init-project`.")
    pairs = list(_flattened(values))
    flat = dict(pairs)
    if isinstance(version := flat.get("format"), int) and version > PROJECT_FORMAT:
        raise MpvError(f"{path} has the newer format {version}. Upgrade mpunet-variants to open it.")
    try:
        keys = [full_key(key) for key, _ in pairs]
    except MpvError as error:
        raise MpvError(f"{path}: {error}") from None
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise MpvError(f"{path} sets {repeated[0]} twice. Remove one.")
    return overridden({}, flat, str(path))


def settings_bytes(settings: Settings) -> bytes:
    lines = ["# Settings of this project. Edit them before `mpv train`; after it, train again with --restart.", ""]
    return "\n".join([*lines, *_commented(settings, ""), ""]).encode()


def _commented(section: BaseModel, indent: str) -> Iterable[str]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from ("", f"{name}:", *_commented(value, "  "))
            continue
        yield f"{indent}# {field.description}"
        if isinstance(value, dict) and value:
            yield f"{indent}{name}:"
            yield from (f"{indent}  {_as_json(key)}: {_as_json(item)}" for key, item in value.items())
        elif isinstance(value, list):
            yield f"{indent}{name}:"
            yield from (f"{indent}  - {json.dumps(item)}" for item in value)
        else:
            yield f"{indent}{name}: {_as_json(value)}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text.expandtabs(2))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise MpvError(f"{source} is not valid YAML{where}: {getattr(error, 'problem', error)}. Correct it.") from None
