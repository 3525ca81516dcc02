"""The record of a finished build, and the stored results of an environment's checks.

They are in the build's record. If the environment has no record or is read-only, they are in the
user's state folder, and count only until the environment's packages change.
"""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import msgspec
import platformdirs
from msgspec import Struct
from packaging.version import Version

from rocmbuild import files, migrations, stored
from rocmbuild.builds import environment
from rocmbuild.checks import Check
from rocmbuild.shipped import shipped
from rocmbuild.wheelhouse.manifest import Manifest
from rocmbuild.wheels.metadata import Label

FORMAT = 1

Value = str | bool | list[str] | None
_NO_SETTINGS = ("source", "triton_kernels")


class BuildRecord(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    date: str
    vllm: str
    """The wheel's full version."""
    commit: str | None = None
    rocm: str | None = None
    torch: str
    arch: tuple[str, ...] = ()
    patches: dict[str, str] = {}
    settings: dict[str, Value] = {}
    """The settings that define the build, keyed by flag name."""
    flags: tuple[str, ...] = ()
    """The flags with which `rocmbuild all` makes this build again, if it was made here."""
    checks: tuple[Check, ...] = ()
    checked_with: str = ""
    """For an install, a digest of the settings and the GPU with which the checks ran."""
    size: int = 0

    migration = staticmethod(migrations.build_record)

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        settings = {k: v for k, v in manifest.inputs.items() if k not in _NO_SETTINGS}
        _, at, ref = str(settings.get("vllm")).rpartition("@")
        return cls(
            id=manifest.id,
            date=now(),
            vllm=manifest.vllm,
            commit=manifest.commit or (ref if at else None),
            rocm=manifest.toolchain.get("rocm"),
            torch=manifest.toolchain.get("torch", ""),
            arch=manifest.archs,
            patches=manifest.patches,
            settings=msgspec.convert(msgspec.to_builtins(settings), dict[str, Value]),
            checks=manifest.checks,
        )

    @classmethod
    def of_versions(cls, build_id: str, vllm: str, torch: str) -> Self:
        """Return the record of a build of which only the packages are known."""
        label = Label.of(vllm)
        rocm, arch = (label.rocm, label.archs) if label else (None, ())
        return cls(id=build_id, date=now(), vllm=vllm, torch=torch, rocm=rocm, arch=arch)

    @property
    def release(self) -> str:
        """Return vLLM's version, with its commit if the source was git."""
        return Version(self.vllm).public + (f" (commit {self.commit[:12]})" if self.commit else "")

    @property
    def own_patches(self) -> list[str]:
        """Return the names of the patches that don't ship with rocmbuild."""
        ours = {path.name for path in shipped("patches").glob("vllm/*/*.patch")}
        return [name for name in self.patches if name not in ours]

    def differences(self, old: "BuildRecord") -> list[str]:
        """Return how this build differs from `old`, as one phrase for each setting."""

        def facts(one: BuildRecord, other: BuildRecord) -> dict[str, Value]:
            own = one.own_patches
            unshared = [
                f"{name} ({sha256[:8]})" if name in other.patches else name
                for name, sha256 in one.patches.items()
                if other.patches.get(name) != sha256 and name in own
            ]
            versions = {"vLLM": one.release, "ROCm": one.rocm, "torch": one.torch}
            # A setting that only one of the two records has doesn't count as a difference.
            settings = {f"--{k}": v for k, v in one.settings.items() if k in other.settings}
            ours = str(len(one.patches) - len(own))
            return {**versions, **settings, "--patch": unshared, "built-in patches": ours}

        before, after = facts(old, self), facts(self, old)
        changed = [name for name in after if before[name] != after[name]]
        phrases = [f"{name}: {_shown(before[name])} -> {_shown(after[name])}" for name in changed]
        return phrases or ["built-in patches: revised"] * (self.patches != old.patches)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_record(venv: Path) -> BuildRecord | None:
    return stored.recall(venv / environment.RECORD, BuildRecord, FORMAT)


def write_record(venv: Path, record: BuildRecord) -> None:
    """Write `record`. If the environment already has a record, keep its date and size."""
    old = read_record(venv)
    date, size = (old.date, old.size) if old else (record.date, size_of(venv))
    if (record := msgspec.structs.replace(record, date=date, size=size)) != old:
        files.write_json(venv / environment.RECORD, record)


def size_of(venv: Path) -> int:
    return sum(os.lstat(f"{venv}/{name}").st_size for name in files.below(venv))


def checks_of(venv: Path) -> tuple[Check, ...]:
    record = read_record(venv)
    return read_outside(venv) or (record.checks if record else ())


def read_outside(venv: Path) -> tuple[Check, ...]:
    outside = stored.recall(_file(venv), _Outside, FORMAT)
    return outside.checks if outside and outside.packages == _packages(venv) else ()


def write_outside(venv: Path, checks: Sequence[Check]) -> None:
    files.write_json(_file(venv), _Outside(FORMAT, str(venv), _packages(venv), tuple(checks)))


def _shown(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (", ".join(value) if isinstance(value, list) else value) or "none"


class _Outside(Struct, frozen=True):
    format: int
    venv: str
    packages: str
    checks: tuple[Check, ...]


def _file(venv: Path) -> Path:
    return platformdirs.user_state_path("rocmbuild") / f"checks/{files.digest(venv.resolve())}.json"


def _packages(venv: Path) -> str:
    listed = sorted(venv.glob("lib/*/site-packages/*.dist-info/RECORD"))
    watched = (*listed, venv / environment.RECORD)
    return files.digest(
        [(file.parent.name, files.stamp(file)) for file in watched if file.exists()]
    )
