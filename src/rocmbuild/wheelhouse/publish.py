"""Add one build to a wheelhouse, with its bill of materials, and leave the others as they are."""

import itertools
import re
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from packaging.version import Version

from rocmbuild import checks, files, owned, stored
from rocmbuild.errors import UsageError
from rocmbuild.packages import pins
from rocmbuild.packages.download import require_disk
from rocmbuild.packages.pins import Pin
from rocmbuild.shipped import shipped
from rocmbuild.wheelhouse import edit
from rocmbuild.wheelhouse.lock import LockedBuild
from rocmbuild.wheelhouse.manifest import DEPENDENCIES, SETUP_SCRIPT, TOOL, Manifest, Wheelhouse
from rocmbuild.wheels import contents


def bill_of_materials(manifest: Manifest, packages: Iterable[Pin]) -> dict[str, object]:
    components = {pin.name: _component(pin) for pin in packages}
    vllm = components.pop("vllm")
    vllm["pedigree"] = {
        "patches": [
            {"type": "unofficial", "diff": {"text": {"content": f"{name} sha256:{sha256}"}}}
            for name, sha256 in manifest.patches.items()
        ]
    }
    tool = {"type": "application", "name": "rocmbuild", "version": version("rocmbuild")}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, manifest.name).urn,
        "version": 1,
        "metadata": {
            "timestamp": manifest.sealed,
            "tools": {"components": [tool]},
            "component": vllm,
            "properties": [
                {"name": f"rocmbuild:toolchain:{name}", "value": value}
                for name, value in manifest.toolchain.items()
            ],
        },
        "components": list(components.values()),
        "dependencies": [
            {"ref": vllm["bom-ref"], "dependsOn": [c["bom-ref"] for c in components.values()]}
        ],
    }


def require_ours(house: Wheelhouse) -> None:
    """Raise an error if writing the wheelhouse would replace files that aren't rocmbuild's.

    A wheelhouse has files with common names, which an unrelated folder may have too.
    """
    owned.require_outside(house.root)
    draft = edit.draft_of(house)
    index = house.root / "simple/index.html"
    for file in (*house.documents(), house.sums_file, house.choices_file, index):
        # A run that publishes at this moment may have listed the file since.
        name = str(file.relative_to(house.root))
        if not (draft.is_free(name) or edit.draft_of(house).is_free(name)):
            raise UsageError(
                f"{file} is not rocmbuild's, and would be replaced.", "Pass another --out."
            )


def publish(
    house: Wheelhouse,
    manifest: Manifest,
    locked: LockedBuild,
    packages: Sequence[Pin],
    *,
    tool: Sequence[Path] = (),
    given_name: str | None = None,
    force: bool = False,
) -> tuple[Manifest, list[Pin]]:
    """Add a build to the wheelhouse: each package that has a path, and rocmbuild's wheels `tool`.

    Return the manifest with its name, and the packages with paths that are relative to the
    wheelhouse. A published file is never given other contents, and the build counts only once it is
    in SHA256SUMS. Unless `force` is set, a failed build takes neither the default nor a name from
    a build that hasn't failed.
    """
    house.root.mkdir(parents=True, exist_ok=True)
    with edit.changing(house) as draft:
        sums = draft.sums
        placed = [_place(house, pin, draft) for pin in packages]
        manifest = replace(manifest, contents=files.digest([manifest, locked, placed]))
        name = _name_for(house, manifest, locked.settings["rocm"], draft)
        manifest, is_new = replace(manifest, name=name), house.manifest(name).name not in sums
        if not all(_is_as_listed(document, sums) for document in house.documents(name)):
            for document in house.documents(name):
                draft.claim(document.name)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            manifest = replace(manifest, sealed=now, glibc=_glibc_needed(packages))
            table = msgspec.to_builtins(locked)
            files.write(house.pylock(name), pins.to_pylock(placed, manifest.python, table))
            files.write_json(house.sbom(name), bill_of_materials(manifest, placed))
            files.write_json(house.manifest(name), manifest)
        sums |= {document.name: files.sha256(document) for document in house.documents(name)}
        if tool:
            _place_tool(house, manifest.python, tool, draft)
        _choose(house, draft, manifest, given_name, is_new=is_new, force=force)
    return manifest, placed


def _component(pin: Pin) -> dict[str, object]:
    purl = f"pkg:pypi/{pin.name}@{quote(pin.version)}"
    return {
        "type": "library",
        "bom-ref": purl,
        "name": pin.name,
        "version": pin.version,
        "purl": purl,
        "hashes": [{"alg": "SHA-256", "content": pin.sha256}],
        "externalReferences": [{"type": "distribution", "url": pin.url}] if pin.url else [],
    }


def _choose(
    house: Wheelhouse,
    draft: edit.Draft,
    manifest: Manifest,
    given_name: str | None,
    *,
    is_new: bool,
    force: bool,
) -> None:
    """Give the build its place in the order, and its name or the default."""
    choices, name = draft.choices, manifest.name
    # Where a build was written with several results, their order says which came last.
    has_others = sum(manifest.id in other for other in choices.order) > 1
    if is_new or has_others or not given_name:
        choices.order = [*(other for other in choices.order if other != name), name]
    if rechecked := choices.rechecked.get(manifest.id):
        choices.rechecked[manifest.id] = checks.updated_checks(rechecked, manifest.checks)
    failed = {entry.name: entry.failed for entry in house.entries_in(draft.sums, choices)}
    is_barred = failed[name] and not force
    if given_name:
        if not is_barred or failed.get(choices.names.get(given_name, ""), True):
            choices.names[given_name] = name
        choices.aside += [name] * is_new
        return
    choices.aside = [other for other in choices.aside if other != name]
    if failed.get(choices.marked or "") and choices.marked != choices.forced:
        choices.marked = None
    if not is_barred:
        draft.default = choices.marked or name
        if failed[name] and not choices.marked:
            choices.forced = name


def _name_for(house: Wheelhouse, manifest: Manifest, rocm: str, draft: edit.Draft) -> str:
    """Return a name that ends with the build's id, or with a number after it if that is taken."""
    words = [f"vllm-{Version(manifest.vllm).public}-rocm{rocm}", *manifest.archs, manifest.id]
    stem = "-".join(words).replace(".", "_")  # A pylock's name can't have dots.
    for name in (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1)):
        file = house.manifest(name)
        if all(draft.is_free(document.name) for document in house.documents(name)) and (
            not _is_as_listed(file, draft.sums)
            or stored.read(file, dict[str, object]).get("contents") == manifest.contents
        ):
            break
    return name


def _place_tool(house: Wheelhouse, python: str, wheels: Sequence[Path], draft: edit.Draft) -> None:
    """Replace the bundled rocmbuild for this Python. The new copy reads all earlier builds too."""
    folder, sums = f"{TOOL}/{python}/", draft.sums
    for name in [name for name in sums if name.startswith(folder)]:
        del sums[name]
    wanted = {f"{folder}{files.sha256(wheel)[:12]}/{wheel.name}": wheel for wheel in wheels}
    for name, file in (wanted | {SETUP_SCRIPT: shipped("build") / SETUP_SCRIPT}).items():
        sums[name] = files.sha256(file)
        if not edit.holds(house.root / name, sums[name]):
            files.copy(file, draft.claim(name))


def _is_as_listed(file: Path, sums: dict[str, str]) -> bool:
    return edit.holds(file, sums.get(file.name))


def _place(house: Wheelhouse, pin: Pin, draft: edit.Draft) -> Pin:
    if pin.path is None:
        return pin
    folder = Path(DEPENDENCIES if pin.url else "")
    relative = folder / pin.filename
    # Another build, or the user, may have a file of that name.
    if draft.sums.get(str(relative), pin.sha256) != pin.sha256 or not draft.is_free(str(relative)):
        relative = folder / pin.sha256[:12] / pin.filename
    target = draft.claim(str(relative))
    if not edit.holds(target, pin.sha256):
        require_disk(house.root, pin.path.stat().st_size, pin.filename)
        files.copy(pin.path, target)
    draft.sums[str(relative)] = pin.sha256
    return replace(pin, path=relative)


def _glibc_needed(packages: Sequence[Pin]) -> str:
    """Return the newest glibc version that any package needs.

    The version comes from a wheel's tag, or from the symbols of a wheel that rocmbuild built.
    """
    needs = ["2.17"]
    for pin in packages:
        if tags := re.findall(r"manylinux_(\d+)_(\d+)", pin.filename):
            needs.append(min(map(".".join, tags), key=Version))
        elif pin.path and not pin.url:
            needs += filter(None, (lib.glibc for lib in contents.of_wheel(pin.path).libraries))
    return max(needs, key=Version)
