"""Recipes and the rest of what serve knows, with the user's own recipes laid over ours."""

import functools
import tomllib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rocmbuild.errors import UsageError, suggest
from rocmbuild.settings import Tables
from rocmbuild.shipped import shipped

FlagName = Annotated[str, Meta(pattern=r"^[A-Za-z][\w.-]*\Z")]
VariableName = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
FlagValue = bool | int | float | str | list[str] | dict[str, Any]
Size = Annotated[float, Meta(ge=0, le=1e6)]
Heads = tuple[int, int, int]
"""The head size, and the numbers of query heads and of KV heads."""


class _Entry(Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True):
    pass


class Layer(_Entry, frozen=True, kw_only=True):
    """Flags and variables, with the reason for each under its name."""

    flags: dict[FlagName, FlagValue] = {}
    env: dict[VariableName, str | int] = {}
    why: dict[str, str] = {}


class ArchLayer(Layer, frozen=True, kw_only=True):
    archs: tuple[str, ...]


class Recipe(Layer, frozen=True, kw_only=True):
    name: str
    model: str
    architecture: str | None = None
    oldest_vllm: Annotated[str, Meta(pattern=r"^\d+(\.\d+)*$")] | None = None
    quantization: str | None = None
    weights_gb: Size = 0
    kv_kib_per_token: Size = 0
    heads: Heads | None = None
    on: tuple[ArchLayer, ...] = ()


class Image(_Entry, frozen=True):
    name: str
    tag: str
    starts_server: bool = False
    deprecated: bool = False


class Knowledge(_Entry, frozen=True):
    fp8_archs: tuple[str, ...]
    why: dict[str, str]
    gpu: tuple[ArchLayer, ...]
    image: tuple[Image, ...]
    steps: dict[str, str]


def knowledge() -> Knowledge:
    return msgspec.convert(_read("serving"), Knowledge)


def load(extra: Tables = ()) -> dict[str, Recipe]:
    """`extra` holds the user's own [[recipe]] tables. One with a name of ours replaces it."""
    tables: dict[str, dict[str, Any]] = {}
    recipes = {}
    for table in (*_read("recipes")["recipe"], *extra):
        name = str(table.get("name", "")).lower()
        tables[name] = _with_base(table, tables)
        try:
            recipes[name] = msgspec.convert(tables[name], Recipe)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"The [[recipe]] {name or 'with no name'} in the settings file is wrong: {error}.",
                "docs/serving.md lists the fields. Flags are written without their dashes.",
            ) from None
    return recipes


def _with_base(table: dict[str, Any], earlier: dict[str, dict[str, Any]]) -> dict[str, Any]:
    own = dict(table)
    if "base" not in own:
        return own
    if (name := str(own.pop("base")).lower()) not in earlier:
        raise UsageError(f"There is no recipe {name} to be a base.", suggest(name, earlier))
    merged = {key: value for key, value in earlier[name].items() if key != "name"}
    for key, value in own.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((shipped("build") / f"catalogue/{name}.toml").read_text())
