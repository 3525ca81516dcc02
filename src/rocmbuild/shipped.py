"""Access to the `build/` and `patches/` folders, which ship inside the installed package."""

import functools
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal


def shipped(folder: Literal["build", "patches"]) -> Path:
    return Path(str(files("rocmbuild") / folder))


@functools.cache
def catalogue(name: str) -> dict[str, Any]:
    """Return the tables of build/catalogue/`name`.toml. Callers must not edit them."""
    return tomllib.loads((shipped("build") / f"catalogue/{name}.toml").read_text())
