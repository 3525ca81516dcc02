"""Open a work folder that was moved, or made by a rocmbuild that kept no records of builds."""

import contextlib
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from rocmbuild import files, stored
from rocmbuild.builds import environment
from rocmbuild.builds.record import BuildRecord
from rocmbuild.engine import records
from rocmbuild.engine.workspace import FORMAT, Links, Workspace
from rocmbuild.sources.git import Commit, GitRef, PinnedRefs
from rocmbuild.wheelhouse.manifest import Manifest


def record_of(workspace: Workspace, venv: Path, links: Links) -> BuildRecord | None:
    """Reconstruct the build record of an environment that has none. Writes nothing."""
    if venv.parent != workspace.envs.resolve():
        return None
    marker, wheel = environment.marker_of(venv), venv / environment.WHEEL_LINK
    finished = links.lead_to(venv) or (
        marker and not marker.recorded and (wheel.is_symlink() or published_files(workspace, venv))
    )
    if not (marker and finished):
        return None
    vllm, torch = (marker.packages.get(name, "0").partition(" ")[0] for name in ("vllm", "torch"))
    record = BuildRecord.of_versions(venv.name.split("-")[1], vllm, torch)
    beside = sorted(wheel.resolve().parent.glob("manifest.*.json"))
    for file in (*published_files(workspace, venv), *beside):
        found = stored.recall(file, Manifest) if file.name.startswith("manifest.") else None
        if found and found.vllm == vllm:
            record = BuildRecord.of_manifest(found)
            named = _source_named(workspace, found)
            record = msgspec.structs.replace(record, settings=record.settings | named)
            break
    made = datetime.fromtimestamp((venv / environment.MARKER).stat().st_mtime, UTC)
    return msgspec.structs.replace(record, date=made.isoformat(timespec="seconds"))


def published_files(workspace: Workspace, venv: Path) -> list[Path]:
    """Return the files that `all` wrote to wheelhouses for the build in `venv`."""
    every = records.every(workspace.records("wheelhouse"))
    published = [record for record in every if _environment_in(record) == venv.name]
    return [Path(name) for record in published for name in ("", *record.stamps)]


def bring_up_to_date(workspace: Workspace) -> None:
    """Migrate the work folder, whose lock the caller holds. A second call does nothing."""
    marker = stored.recall(workspace.marker, dict[str, Any], FORMAT) or {}
    if marker.get("path") == str(workspace.root):
        return
    ledger = workspace.ledger
    readable = (f for f in ledger.paths("records") if f.suffix == ".json" and records.read(f))
    texts = {file: files.read_text(file, "record", files.MOST_DATA) for file in readable}
    named = re.search(r'"(/[^"]*)/(?:out/[\w-]+|envs/build)-[0-9a-f]{10}/', "".join(texts.values()))
    if "path" not in marker:
        _keep_pinned_commits(workspace)
    if (old := marker.get("path") or (named and named[1])) and old != str(workspace.root):
        for file, text in texts.items():
            files.write(file, text.replace(f'"{old}/', f'"{workspace.root}/'))
        # The SDK in a build environment has links with the old path. Recreating it is quick.
        for made in ledger.paths("records/venv", "envs"):
            if made.name.startswith("run-"):
                environment.follow_move(made)
            else:
                ledger.remove(made)
    with contextlib.suppress(OSError):  # On a full disk, `clean` still has to work.
        workspace.claim()


def _source_named(workspace: Workspace, manifest: Manifest) -> dict[str, str]:
    """Return the setting `vllm` for a folder or a git ref, which only the `source` stage stored."""
    for record in records.every(workspace.records("source")):
        if record.outcome.get("identity") == manifest.inputs.get("source"):
            match record.inputs.get("vllm"):
                case {"folder": str(named)}:
                    return {"vllm": named}
                case {"git": str(named), **rest} if "commit" not in rest:  # Later, it has no ref.
                    return {"vllm": named}
    return {}


def _environment_in(record: records.StageRecord) -> str:
    match record.inputs:
        case {"environment": str(name)} | {"manifest": {"environment": str(name)}}:
            return name.partition(" (")[0]
    return ""


def _keep_pinned_commits(workspace: Workspace) -> None:
    """Copy each git ref's commit from the old `source` records into the git pins.

    Before refs had pins, only a ref's newest `source` record held its commit.
    """
    folder = workspace.records("source")
    for file in sorted(folder.glob("*.json"), key=lambda file: file.stat().st_mtime_ns):
        record = records.read(file)
        match record and (record.inputs["vllm"], record.outcome):
            case {"git": str(ref)}, {"commit": str(sha), "version": str(version)}:
                commit = Commit(sha, version)
                PinnedRefs(workspace.git_pins).set(GitRef.parse(ref), commit)
