"""Find what `clean` may delete from a work folder and uv's cache: only rocmbuild's files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from rocmbuild.builds.store import Store
from rocmbuild.engine import records
from rocmbuild.engine.workspace import FOLDERS, Workspace, users_of
from rocmbuild.wheelhouse import environment
from rocmbuild.wheels.label import Label


@dataclass(frozen=True)
class Sweep:
    doomed: list[Path]
    in_use: list[Path]
    """Environments that are kept because a process runs from them."""
    unknown_links: list[Path]
    """Environments that are kept because an earlier rocmbuild didn't record their --venv links."""


def in_workspace(workspace: Workspace, *, everything: bool) -> Sweep:
    """Return the paths to delete from the work folder.

    Unless `everything` is set, keep the builds that a link points at, the last good build, the
    locks, and the output of each stage's last run, so that the next run has nothing to do.
    """
    root = workspace.root
    everywhere = (*(name for name in FOLDERS if name != "builds"), "builds/names", "builds/links")
    folders = everywhere if everything else ("envs", "out", "scratch", "trees")
    found = [
        entry
        for folder in (root / name for name in folders)
        if folder.is_dir() and not folder.is_symlink()
        for entry in sorted(folder.iterdir())
    ]
    unknown: list[Path] = []
    if not everything:
        latest = filter(None, map(records.latest, (root / "records").glob("*")))
        kept = [Path(name) for record in latest for name in record.stamps]
        kept += [*filter(workspace.is_pointed_at, workspace.envs.glob("run-*"))]
        kept += root.glob("out/resolve-*")
        store = Store(workspace)
        if any(build.failed for build in store.all()) and (good := store.last_good()):
            kept.append(good.venv)
        found = [entry for entry in found if not any(k.is_relative_to(entry) for k in kept)]
        builds = {build.venv: environment.marker_of(build.venv) for build in store.all()}
        unknown = [e for e in found if (marker := builds.get(e)) and not marker.recorded]
    in_use = [entry for entry in found if entry.parent == workspace.envs and users_of(entry)]
    # Keep a running build's names and recorded links, so that a later `clean` keeps it too.
    spared = (*in_use, *unknown)
    doomed = [entry for entry in found if entry.resolve() not in spared]
    for link in (workspace.previous_link, workspace.current_link):
        if link.is_symlink() and link.resolve() in doomed:
            doomed.insert(0, link)
    return Sweep(doomed + ([] if everything else _old_records(root)), in_use, unknown)


def _old_records(root: Path) -> list[Path]:
    """Return the records and logs of stages' earlier runs.

    Two stages are exempt: `resolve` records are the locks, and `wheelhouse` records describe builds
    made by an older rocmbuild.
    """
    folders = (link.parent for link in root.glob("records/*/latest"))
    return [
        file
        for folder in sorted(folders)
        if folder.name not in ("resolve", "wheelhouse")
        for file in sorted(folder.glob("*.*"))
        if file.stem != (folder / "latest").resolve().stem
    ]


def in_uvs_cache(cache: Path, kept: Collection[str]) -> list[Path]:
    """Return the unpacked vLLM wheels that an older rocmbuild left in uv's cache.

    The versions in `kept` are excluded. `uv cache clean vllm` would also delete vLLM wheels that
    rocmbuild didn't build.
    """
    versions = {
        info.parent: info.stem.removeprefix("vllm-")
        for info in sorted(cache.glob("archive-v*/*/vllm-*.dist-info"))
    }
    return [path for path, version in versions.items() if Label.of(version) and version not in kept]


def size(paths: Iterable[Path]) -> int:
    """Return the bytes freed by deleting `paths`. A file hard-linked elsewhere frees none."""
    seen: Counter[tuple[int, int]] = Counter()
    total = 0
    for path in paths:
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in [path] if path.is_symlink() or path.is_file() else inside:
            status = file.lstat()
            seen[status.st_dev, status.st_ino] += 1
            total += status.st_size if seen[status.st_dev, status.st_ino] == status.st_nlink else 0
    return total
