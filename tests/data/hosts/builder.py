"""Made-up saved hosts: the healthy Strix Halo beside this file, with one thing changed."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

import pytest

from rocmbuild import files, settings
from rocmbuild.checks import Check
from rocmbuild.doctor.examination import examine
from rocmbuild.host import saved
from rocmbuild.host.resources import GIB
from rocmbuild.stacks.layouts import CMAKE_PACKAGES

HEALTHY = tomllib.loads(Path(__file__).with_name("strix-halo.toml").read_text()) | {
    f"opt/rocm/lib/cmake/{name}/{name}-config.cmake": "" for name in CMAKE_PACKAGES
}
NODES = "sys/class/kfd/kfd/topology/nodes"
GPU = f"{NODES}/1/properties"
CARD = "sys/class/drm/card1/device"
KERNEL = "proc/sys/kernel/osrelease"
Changes = dict[str, str | None]


def write_tree(root: Path, contents: Changes) -> Path:
    """Write each file in turn; None deletes a file or a folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        if text is None:
            files.remove(root / name)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    return root


def write_host(root: Path, changes: Changes | None = None, **facts: Any) -> Path:
    """`facts` replace those of the manifest."""
    write_tree(write_tree(root, dict(HEALTHY)), changes or {})
    manifest = {
        "format": saved.FORMAT,
        "platform": "Linux x86_64",
        "programs": {path.name: f"/usr/bin/{path.name}" for path in root.glob("usr/bin/*")},
        "disks": disks(500),
    }
    (root / saved.MANIFEST).write_text(json.dumps(manifest | facts))
    return root


def disks(work: int, cache: int | None = None, writable: bool = True) -> dict[str, Any]:
    """Free GiB for the two folders; with no `cache`, they share a disk."""
    first = {"device": 0, "free": work * GIB, "writable": writable}
    second = {"device": 1, "free": cache * GIB, "writable": True} if cache else first
    return {"work": first, "cache": second}


def gpu(version: int, minor: int = 128, more: str = "") -> str:
    return f"gfx_target_version {version}\ndrm_render_minor {minor}\n{more}"


def package(name: str, version: str, status: str = "install ok installed") -> Changes:
    return {"var/lib/dpkg/status": f"Package: {name}\nStatus: {status}\nVersion: {version}\n"}


def checks_of(root: Path, flags: dict[str, object] | None = None) -> dict[str, Check]:
    report = examine(settings.load(flags or {}), saved.open_root(root))
    return {check.id: check for check in (*report.build, *report.serve)}


def clear_variables(monkeypatch: pytest.MonkeyPatch, folder: Path) -> None:
    """Keep the developer's own settings out of a test."""
    ours = ("ROCM", "HSA_", "UV_PYTHON", "XDG_", "PYTORCH_ROCM_ARCH", "MAX_JOBS", "SUDO_USER")
    for name in list(os.environ):
        if name.startswith(ours) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(folder)
