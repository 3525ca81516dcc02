"""A build's lock, and what else a wheelhouse's pylock.toml records to repeat the build."""

from pathlib import Path
from typing import TypedDict

import msgspec
from msgspec import Struct

from rocmbuild import stored
from rocmbuild.errors import UsageError
from rocmbuild.packages import pins
from rocmbuild.packages.pins import Pin
from rocmbuild.settings import Settings

FORMAT = 1
# The settings that decide the pins, and so can't be changed when a build is repeated.
PINNED = ("arch", "rocm", "python", "with", "without")
LockedSettings = TypedDict(
    "LockedSettings",
    {
        "arch": list[str],
        "rocm": str,
        "python": str,
        "with": list[str],
        "without": list[str],
        "vllm": str,
        "flash-attn": bool,
        "triton": str,
        "triton-git": str,
        "stock": bool,
        "all-kernels": bool,
        "debug": bool,
        "rust": bool,
        "only-for": list[str],
        "attention-for": list[str],
    },
    total=False,
)
REPEATED = tuple(name for name in LockedSettings.__annotations__ if name not in PINNED)


class Lock(Struct, frozen=True, omit_defaults=True):
    """The packages that come from an index. Wheels that rocmbuild builds are not included."""

    triton_name: str
    triton_version: str
    build: tuple[Pin, ...]
    runtime: tuple[Pin, ...]
    lacking_extras: tuple[str, ...] = ()
    """The optional extras of vLLM's requirements that the index lacked, as `package[extra]`."""

    def pin(self, name: str) -> Pin | None:
        return next((pin for pin in (*self.runtime, *self.build) if pin.name == name), None)


class LockedBuild(Struct, frozen=True):
    format: int
    settings: LockedSettings
    patches: dict[str, str]
    lock: Lock


def read_locked_build(path: Path) -> LockedBuild:
    file = path / "pylock.toml" if path.is_dir() else path
    table = (pins.read_pylock(file).tool or {}).get("rocmbuild")
    if not table:
        raise UsageError(f"{file} records no rocmbuild build.", "Use a wheelhouse's pylock.toml.")
    return stored.convert(table, LockedBuild, file, FORMAT)


def repeating(settings: Settings, locked: LockedBuild) -> Settings:
    """Return `settings`, with the lock's value for each setting that the user didn't give."""
    recorded = stored.convert(locked.settings, Settings, settings.lock or Path(), None)
    changes = {}
    for info in msgspec.structs.fields(Settings):
        name, value = info.encode_name, getattr(recorded, info.name)
        mine = getattr(settings, info.name)
        if name not in locked.settings and not (name == "without" and mine):
            continue
        if name not in settings.given:
            changes[info.name] = value
        # A path is validated later, by its contents.
        elif name in PINNED and mine != value and not str(mine).startswith("/"):
            raise UsageError(
                f"{settings.lock} is for {name} {locked.settings.get(name, [])}, not {mine}.",
                f"Leave out --{name}, or --lock.",
            )
    if "vllm" not in {*locked.settings, *settings.given}:
        raise UsageError(f"{settings.lock} was built from a folder.", "Name it with --vllm.")
    return msgspec.structs.replace(settings, **changes)
